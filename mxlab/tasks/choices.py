"""What a search may choose at each place, with its size and its predicted KL on calibration text."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mxlab.checkpoints.gguf_files import ROCM_TYPES
from mxlab.engine.store import Piece
from mxlab.errors import InputError
from mxlab.exports import gguf_file
from mxlab.formats import grids
from mxlab.formats.catalogue import CATALOGUE
from mxlab.formats.format import Format
from mxlab.options import OptimizeOptions
from mxlab.plans import candidates, llama_cpp, presets
from mxlab.plans.allocation import Part
from mxlab.plans.placements import Placement
from mxlab.plans.rules import Plan, Rule
from mxlab.plans.sizes import Sizes, is_padded
from mxlab.plans.slots import Slot, slots, width_at
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.recipe import Recipe
from mxlab.tasks.experiment import Experiment
from mxlab.tasks.figures import tensor_label

BUDGET_SITES = {"kv": ("k", "v"), "weights": ("weights",)}
_MX_ELEMENTS = (grids.E2M1, grids.E2M3, grids.E3M2, grids.E4M3, grids.E5M2, CATALOGUE["mxint8"].format.element)
_HARDWARE = {*((element, 32, grids.E8M0) for element in _MX_ELEMENTS), (grids.E2M1, 16, grids.E4M3)}


class Option(NamedTuple):
    """A candidate for a whole site. Slots where it is "none" have no placement."""

    recipes: dict[Slot, Recipe]
    placements: dict[Slot, Placement]


def _is_hardware(fmt: Format) -> bool:
    return (fmt.element, fmt.block, fmt.scale_type) in _HARDWARE and list(fmt.fields) == ["scales"]


def _llama_cpp_cache(experiment: Experiment, site: str, text: str) -> Plan:
    architecture = experiment.architecture
    for cache_type in llama_cpp.FAST_CACHE_TYPES:
        recipes = llama_cpp.cache(architecture, cache_type)
        if text == cache_type or text in recipes.values():
            return presets.plan_for("", architecture, {slot: own for slot, own in recipes.items() if slot.site == site})
    raise InputError(
        f"llama.cpp can't run {text!r} in a cache at full speed: its default CUDA builds have attention kernels for K "
        f"and V both {', both '.join(llama_cpp.FAST_CACHE_TYPES)}"
    )


def _option(experiment: Experiment, site: str, text: str, engine: str) -> Option:
    architecture = experiment.architecture
    if engine == "llama.cpp" and site != "weights":
        plan = _llama_cpp_cache(experiment, site, text)
    else:
        plan = Plan("", (Rule(site, parse_recipe(text, site, experiment.defined)),))
    recipes = plan.recipes(architecture)
    for slot, recipe in recipes.items():
        if engine == "hardware" and not (_is_hardware(recipe.format) or recipe.is_none):
            raise InputError(f"{text!r} is not a hardware MX or NVFP4 format")
        width = width_at(architecture, slot)
        if is_padded(architecture, slot, recipe):
            raise InputError(f"{text!r} would be padded on this model's rows of {width}, and no engine stores that")
        is_for_a_file = engine == "llama.cpp" and site == "weights" and not recipe.is_none
        if is_for_a_file and gguf_file.type_id(recipe, width) in ROCM_TYPES:
            raise InputError(f"{text!r} needs the ROCmFPX fork, and not llama.cpp itself")
    return Option(recipes, {placed.slot: placed for placed in experiment.placements(plan)})


def _near(sizes: Sizes, options: list[Option], bits: float) -> list[Option]:
    """The options within reach of a budget, and the nearest on either side of it."""
    values = sum(sizes.plain[slot][1] for slot in options[0].recipes)
    gaps = [sum(sizes.bits(*pair) for pair in own.recipes.items()) / values - bits for own in options]
    nearest = max((gap for gap in gaps if gap <= 0), default=None), min((gap for gap in gaps if gap > 0), default=None)
    return [
        own
        for own, gap in zip(options, gaps, strict=True)
        if abs(gap) <= candidates.REACH or gap in nearest or bits == math.inf
    ]


def options_by_site(
    experiment: Experiment, budgets: Mapping[str, float], options: OptimizeOptions
) -> dict[str, list[Option]]:
    """A listed candidate must fit one of the sites; a default one that fits none is dropped."""
    found: dict[str, list[Option]] = {}
    refusals: dict[str, InputError] = {}
    accepted = set()
    for site, bits in ((site, bits) for budget, bits in budgets.items() for site in BUDGET_SITES[budget]):
        if not slots(experiment.architecture, site):
            raise InputError("this model has no K/V cache")
        for text in options.candidates or candidates.candidates(experiment.architecture, site, options.engine):
            try:
                option = _option(experiment, site, text, options.engine)
            except InputError as error:
                refusals[text] = error
            else:
                found.setdefault(site, []).append(option)
                accepted.add(text)
        if site not in found:
            raise InputError(f"no candidate applies to {site}: {list(refusals.values())[-1]}")
        if not (options.candidates or (options.engine == "llama.cpp" and site != "weights")):
            found[site] = _near(experiment.sizes, found[site], bits)
    for text in (text for text in options.candidates if text not in accepted):
        raise refusals[text]
    return found


class Choices:
    """The parts that each take one option: a site, a layer's K or V, or a tensor and its fellow experts.

    llama.cpp's whole cache is one part. K and V then list their options in the same order.
    """

    def __init__(self, experiment: Experiment, by_site: Mapping[str, list[Option]], options: OptimizeOptions) -> None:
        self.architecture, self.sizes, self.by_site = experiment.architecture, experiment.sizes, by_site
        groups: dict[tuple[object, ...], list[Slot]] = defaultdict(list)
        for site in by_site:
            for slot in slots(self.architecture, site):
                if options.engine == "llama.cpp" and site != "weights":
                    groups["kv",].append(slot)
                else:
                    groups[(site,) if options.uniform else (site, slot.layer, tensor_label(slot.name))].append(slot)
        self.groups = list(groups.values())

    @property
    def placements(self) -> list[Placement]:
        return [
            placed for options in self.by_site.values() for option in options for placed in option.placements.values()
        ]

    def _recipes(self, group: list[Slot], pick: int) -> dict[Slot, Recipe]:
        return {slot: self.by_site[slot.site][pick].recipes[slot] for slot in group}

    def _placements(self, group: list[Slot], pick: int) -> list[Placement]:
        return [placed for slot in group if (placed := self.by_site[slot.site][pick].placements.get(slot))]

    def _bits(self, group: list[Slot], pick: int) -> float:
        """Weights that share an input may share its tables too, so this can overstate them, and never understates."""
        architecture = self.architecture
        weights = (placed for placed in self._placements(group, pick) if placed.site == "weights")
        inputs = {(placed.layer, architecture.group_of(placed.layer, placed.name)): placed for placed in weights}
        tables = sum(placed.recipe.table_bits(width_at(architecture, placed.slot)) for placed in inputs.values())
        return tables + sum(self.sizes.bits(*pair) for pair in self._recipes(group, pick).items())

    def parts(self, terms: Mapping[Placement, Piece] | None = None) -> list[Part]:
        """Without `terms`, only their sizes."""
        parts = []
        for group in self.groups:
            picks, values = range(len(self.by_site[group[0].site])), sum(self.sizes.plain[slot][1] for slot in group)
            kl = [
                sum(terms[s]["by_chunk"].mean() for s in self._placements(group, pick)) if terms else 0
                for pick in picks
            ]
            bits = [self._bits(group, pick) for pick in picks]
            parts.append(
                Part("weights" if group[0].site == "weights" else "kv", values, np.array(bits), np.array(kl, float))
            )
        return parts

    def picked(self, picks: list[int]) -> list[Placement]:
        return [placed for pair in zip(self.groups, picks, strict=True) for placed in self._placements(*pair)]

    def recipes(self, picks: list[int]) -> dict[Slot, Recipe]:
        return {
            slot: recipe
            for pair in zip(self.groups, picks, strict=True)
            for slot, recipe in self._recipes(*pair).items()
        }
