"""The strongest things that a user already has at a plan's size, to be measured beside it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mxlab.errors import InputError
from mxlab.plans import llama_cpp, mixes, presets, stock
from mxlab.plans.placements import Configuration
from mxlab.plans.slots import Slot, slots
from mxlab.tasks.experiment import Experiment

SIZE_COLUMNS = {"kv": "kv_bits", "weights": "weight_bits"}
# A rival may be this much larger than the plan, in bits per value, so that rounding a budget can't shut it out.
SLACK = 0.125
NO_ENGINE = "no stock engine"
_ROTATED_FORMATS = ("turboquant2", "turboquant3", "turboquant4", "q4_0", "turboquant5", "q5_0", "int6", "int7", "q8_0")


class Rival(NamedTuple):
    name: str
    recipes: dict[Slot, str]
    source: str


def _everywhere(experiment: Experiment, sites: Iterable[str], recipe: str, source: str) -> Rival:
    return Rival(recipe, {slot: recipe for site in sites for slot in slots(experiment.architecture, site)}, source)


def _ladders(experiment: Experiment, budget: str) -> list[list[Rival]]:
    """What stock tools give, and the best of the known methods; each at many sizes."""
    if budget == "weights":
        sources = {
            "llama-quantize with an imatrix": [
                f"{mixes.as_ggml_weighs(name)}:imatrix" for name in stock.WORTH_MEASURING
            ],
            "mxlab export, for llama.cpp": list(map(stock.best_recipe, stock.WORTH_MEASURING)),
        }
        return [
            [_everywhere(experiment, ["weights"], recipe, source) for recipe in recipes]
            for source, recipes in sources.items()
        ]
    by_flag = [
        Rival(
            f"llama_cpp_{name}",
            llama_cpp.cache(experiment.architecture, name),
            llama_cpp.flags(experiment.architecture, name),
        )
        for name in llama_cpp.CACHE_TYPES
    ]
    kept = [
        _everywhere(experiment, "kv", f"{name}:rotate=head:sink=1:recent=4", NO_ENGINE) for name in _ROTATED_FORMATS
    ]
    return [by_flag, kept]


def _configuration(experiment: Experiment, rival: Rival) -> Configuration:
    by_site = {slot.site: recipe for slot, recipe in rival.recipes.items()}
    if all(by_site[slot.site] == recipe for slot, recipe in rival.recipes.items()):
        return experiment.uniform(by_site)
    return experiment.planned(presets.plan_for(rival.name, experiment.architecture, rival.recipes))


def _sized(experiment: Experiment, budget: str, ladder: list[Rival]) -> Iterator[tuple[float, Rival]]:
    """Those that fit this model's rows."""
    for rival in ladder:
        try:
            configuration = _configuration(experiment, rival)
        except InputError:
            continue  # a rotation that this model's heads don't allow
        if not experiment.sizes.padded_sites(configuration):
            yield round(experiment.sizes.of(configuration)[SIZE_COLUMNS[budget]], 3), rival


def _at_size(experiment: Experiment, budget: str, ladder: list[Rival], bits: float) -> list[Rival]:
    """The largest within the size, or else the smallest."""
    sized = list(_sized(experiment, budget, ladder))
    least = min((size for size, _ in sized), default=0)
    best = max((size for size, _ in sized if size <= bits + SLACK), default=least)
    return [rival for size, rival in sized if size == best]


def rivals(experiment: Experiment, budgets: Iterable[str], planned: Configuration) -> dict[Configuration, str]:
    """Each rival, and where a user gets it."""
    sizes, found = experiment.sizes.of(planned), {}
    by_budget = [
        [_at_size(experiment, budget, ladder, sizes[SIZE_COLUMNS[budget]]) for ladder in _ladders(experiment, budget)]
        for budget in budgets
    ]
    for of_a_kind in zip(*by_budget, strict=True):
        for parts in itertools.product(*filter(None, of_a_kind)) if any(of_a_kind) else ():
            recipes = {slot: recipe for part in parts for slot, recipe in part.recipes.items()}
            joined = Rival(
                " with ".join(part.name for part in parts), recipes, "; ".join(part.source for part in parts)
            )
            found[_configuration(experiment, joined)] = joined.source
    return found
