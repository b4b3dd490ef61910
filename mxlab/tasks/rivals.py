"""The strongest things that a user already has at a plan's size, to be measured beside it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mxlab.errors import InputError
from mxlab.plans import llama_cpp, presets
from mxlab.plans.rules import Slot, slots
from mxlab.plans.steps import Configuration
from mxlab.tasks.bench import Bench

SIZE_COLUMNS = {"kv": "kv_bits", "weights": "weight_bits"}
# A rival may be this much larger than the plan, in bits per value, so that rounding a budget can't shut it out.
SLACK = 0.125
NO_ENGINE = "no stock engine"
_GGUF_TYPES = ("ggml_mxfp4", "iq4_nl", "q4_k", "q4_1", "q5_0", "q5_k", "q5_1", "q6_k", "q8_0")
_ROTATED_FORMATS = ("turboquant2", "turboquant3", "turboquant4", "q4_0", "turboquant5", "q5_0", "int6", "int7", "q8_0")


class Rival(NamedTuple):
    name: str
    recipes: dict[Slot, str]
    source: str


def _everywhere(bench: Bench, sites: Iterable[str], recipe: str, source: str) -> Rival:
    return Rival(recipe, {slot: recipe for site in sites for slot in slots(bench.architecture, site)}, source)


def _ladders(bench: Bench, budget: str) -> list[list[Rival]]:
    """What stock tools give, and the best of the known methods; each at many sizes."""
    if budget == "weights":
        sources = {"imatrix": "llama-quantize with an imatrix", "imatrix:gptq": "mxlab export, for llama.cpp"}
        return [
            [_everywhere(bench, ["weights"], f"{name}:{steps}", source) for name in _GGUF_TYPES]
            for steps, source in sources.items()
        ]
    stock = [
        Rival(f"llama_cpp_{name}", llama_cpp.cache(bench.architecture, name), llama_cpp.flags(bench.architecture, name))
        for name in llama_cpp.CACHE_TYPES
    ]
    kept = [_everywhere(bench, "kv", f"{name}:rotate=head:sink=1:recent=4", NO_ENGINE) for name in _ROTATED_FORMATS]
    return [stock, kept]


def _configuration(bench: Bench, rival: Rival) -> Configuration:
    by_site = {slot.site: recipe for slot, recipe in rival.recipes.items()}
    if all(by_site[slot.site] == recipe for slot, recipe in rival.recipes.items()):
        return bench.uniform(by_site)
    return bench.planned(presets.plan_for(rival.name, bench.architecture, rival.recipes))


def _sized(bench: Bench, budget: str, ladder: list[Rival]) -> Iterator[tuple[float, Rival]]:
    """Those that fit this model's rows."""
    for rival in ladder:
        try:
            configuration = _configuration(bench, rival)
        except InputError:
            continue  # a rotation that this model's heads don't allow
        if not bench.sizes.padded_sites(configuration):
            yield round(bench.sizes.of(configuration)[SIZE_COLUMNS[budget]], 3), rival


def _at_size(bench: Bench, budget: str, ladder: list[Rival], bits: float) -> list[Rival]:
    """The largest within the size, or else the smallest."""
    sized = list(_sized(bench, budget, ladder))
    least = min((size for size, _ in sized), default=0)
    best = max((size for size, _ in sized if size <= bits + SLACK), default=least)
    return [rival for size, rival in sized if size == best]


def rivals(bench: Bench, budgets: Iterable[str], planned: Configuration) -> dict[Configuration, str]:
    """Each rival, and where a user gets it."""
    sizes, found = bench.sizes.of(planned), {}
    by_budget = [
        [_at_size(bench, budget, ladder, sizes[SIZE_COLUMNS[budget]]) for ladder in _ladders(bench, budget)]
        for budget in budgets
    ]
    for of_a_kind in zip(*by_budget, strict=True):
        for parts in itertools.product(*filter(None, of_a_kind)) if any(of_a_kind) else ():
            recipes = {slot: recipe for part in parts for slot, recipe in part.recipes.items()}
            joined = Rival(
                " with ".join(part.name for part in parts), recipes, "; ".join(part.source for part in parts)
            )
            found[_configuration(bench, joined)] = joined.source
    return found
