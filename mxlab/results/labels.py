"""What a configuration is called."""

from collections.abc import Collection, Mapping

from mxlab.results.schema import NONE
from mxlab.sites import SITES

BASELINE, PADDED, WEIGHTS_ONLY = "baseline", " (padded)", " (weights only)"
# On the axis of a site that a sweep's base quantizes, the place of the base's own recipes. Its "none" turns them off.
AS_IN_THE_BASE = "base"


def label_of(recipes: Mapping[str, str], lead: str = "", in_the_base: Collection[str] = ()) -> str:
    """`lead` names a plan or a base."""
    unsaid = {site: AS_IN_THE_BASE if site in in_the_base else NONE for site in SITES}
    own = {site: recipes[site] for site in SITES if recipes.get(site, unsaid[site]) != unsaid[site]}
    if "k" in own and own["k"] == own.get("v"):
        own = {"kv": own.pop("v")} | {site: recipe for site, recipe in own.items() if site not in ("k", "v")}
    return " ".join(filter(None, [lead, *(f"{site}={recipe}" for site, recipe in own.items())])) or BASELINE
