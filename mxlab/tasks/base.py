"""A sweep's base: the plan, preset or quantized checkpoint that its sites are crossed on top of."""

import re
from dataclasses import replace
from pathlib import Path

from mxlab import files
from mxlab.errors import InputError
from mxlab.plans.placements import Configuration
from mxlab.plans.rules import Plan
from mxlab.results.labels import AS_IN_THE_BASE, PADDED, label_of
from mxlab.results.schema import NONE
from mxlab.sites import WEIGHT_SITES
from mxlab.tasks import against
from mxlab.tasks.experiment import Combinations, Experiment


def is_checkpoint(given: str | Plan) -> bool:
    if isinstance(given, Plan):
        return False
    path = Path(given).expanduser()
    if path.is_dir():
        return not (path / files.PLAN).is_file()
    is_hub_id = not path.exists() and path.suffix.lower() != ".toml" and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given)
    return path.suffix.lower() == ".gguf" or bool(is_hub_id)


def _with_the_base_alone(combinations: Combinations, in_the_base: set[str]) -> Combinations:
    crossed = dict.fromkeys(site for point in combinations for site in point)
    alone = {site: AS_IN_THE_BASE if site in in_the_base else NONE for site in crossed}
    points = (alone | changes(point) for point in combinations)
    return [alone, *(point for point in points if point != alone)]


def changes(point: dict[str, str]) -> dict[str, str]:
    return {site: recipe for site, recipe in point.items() if recipe != AS_IN_THE_BASE}


def on_plan(experiment: Experiment, plan: Plan, combinations: Combinations) -> list[Configuration]:
    in_the_base, found = {slot.site for slot in plan.recipes(experiment.architecture)}, []
    for point in _with_the_base_alone(combinations, in_the_base):
        own = experiment.planned(experiment.overridden(plan, changes(point)))
        label = label_of(point, f"base={plan.name}", in_the_base) + (PADDED if own.label.endswith(PADDED) else "")
        found.append(replace(own, label=label, axes=point | own.axes))
    return found


def on_checkpoint(experiment: Experiment, name: str, combinations: Combinations) -> list[Configuration]:
    if clashes := [site for point in combinations[:1] for site in point if site in WEIGHT_SITES]:
        raise InputError(f"{name} has weights of its own, so {clashes[0]} can't be crossed on top of it")
    base, found = against.configuration(experiment.model, name), []
    for point in _with_the_base_alone(combinations, set()):
        own = experiment.uniform(point)
        label = label_of(point, f"base={base.columns['weights']}") + (PADDED if own.label.endswith(PADDED) else "")
        columns = own.columns | base.columns
        found.append(replace(own, label=label, columns=columns, axes=point | base.axes, checkpoint=base.checkpoint))
    return found
