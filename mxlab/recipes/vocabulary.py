"""The built-in options of a recipe."""

from mxlab.formats import custom
from mxlab.recipes.roundings import ROUNDINGS
from mxlab.recipes.step import Part
from mxlab.recipes.steps import STEPS
from mxlab.sites import ARRAY, CACHE_SITES, SITES

PARTS: dict[str, type[Part]] = {kind.name: kind for kind in (*STEPS, *ROUNDINGS)}
FORMAT_OPTIONS = (*custom.OPTIONS, "variant")
# Where each may stand. `rope` leaves V alone, so one recipe can serve both.
OPTION_SITES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(FORMAT_OPTIONS, (*SITES, ARRAY)),
    "imatrix": (*CACHE_SITES, "weights", ARRAY),
    **dict.fromkeys(("sink", "recent", "rope", "axis"), CACHE_SITES),
    **{name: kind.sites for name, kind in PARTS.items()},
}
