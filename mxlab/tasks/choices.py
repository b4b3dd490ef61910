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
from mxlab.plans import candidates, presets, sizes
from mxlab.plans.allocation import Part
from mxlab.plans.rules import Slot, slots
from mxlab.plans.steps import Step, width_at
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.recipe import Recipe
from mxlab.recipes.tables import table_bits
from mxlab.tasks.bench import Bench
from mxlab.tasks.figures import tensor_label

BUDGET_SITES = {"kv": ("k", "v"), "weights": ("weights",)}
_MX_ELEMENTS = (grids.E2M1, grids.E2M3, grids.E3M2, grids.E4M3, grids.E5M2, CATALOGUE["mxint8"].format.element)
_HARDWARE = {*((element, 32, grids.E8M0) for element in _MX_ELEMENTS), (grids.E2M1, 16, grids.E4M3)}


class Option(NamedTuple):
    """A recipe for a whole site. Slots where it is "none" have no step."""

    recipe: Recipe
    steps: dict[Slot, Step]


def _is_hardware(fmt: Format) -> bool:
    return (fmt.element, fmt.block, fmt.scale_type) in _HARDWARE and list(fmt.fields) == ["scales"]


def _option(bench: Bench, site: str, text: str, engine: str) -> Option:
    architecture = bench.architecture
    if engine == "llama.cpp" and site != "weights":
        allowed = dict(
            zip((*presets.LLAMA_CPP_CACHE_TYPES, "f16"), candidates.candidates(architecture, site, engine), strict=True)
        )
        text = allowed.get(text, text)
        if text not in allowed.values() or any(
            width_at(architecture, slot) % 32 and text != "f16" for slot in slots(architecture, site)
        ):
            raise InputError(f"llama.cpp can't run {text!r} in this model's cache; its types are {', '.join(allowed)}")
    recipe = parse_recipe(text, site, bench.formats)
    if engine == "hardware" and not (_is_hardware(recipe.format) or recipe.is_none):
        raise InputError(f"{text!r} is not a hardware MX or NVFP4 format")
    if engine == "llama.cpp" and site == "weights" and not recipe.is_none:
        for width in {width_at(architecture, slot) for slot in slots(architecture, site)}:
            if gguf_file.type_id(recipe, width) in ROCM_TYPES:
                raise InputError(f"{text!r} needs the ROCmFPX fork, and not llama.cpp itself")
    return Option(recipe, {Slot(*step[:3]): step for step in bench.uniform({site: text}).steps})


def _near(bench: Bench, site: str, options: list[Option], bits: float) -> list[Option]:
    """The options within reach of a budget, and the nearest on either side of it."""
    places, context = slots(bench.architecture, site), bench.options.context
    totals = [
        np.sum([sizes.slot_size(bench.architecture, slot, own.recipe, context) for slot in places], 0)
        for own in options
    ]
    gaps = [stored / values - bits for stored, values in totals]
    nearest = max((gap for gap in gaps if gap <= 0), default=None), min((gap for gap in gaps if gap > 0), default=None)
    return [
        own
        for own, gap in zip(options, gaps, strict=True)
        if abs(gap) <= candidates.REACH or gap in nearest or bits == math.inf
    ]


def options_by_site(bench: Bench, budgets: Mapping[str, float], options: OptimizeOptions) -> dict[str, list[Option]]:
    """A listed candidate must fit one of the sites; a default one that fits none is dropped."""
    found: dict[str, list[Option]] = {}
    refusals: dict[str, InputError] = {}
    accepted = set()
    for site, bits in ((site, bits) for budget, bits in budgets.items() for site in BUDGET_SITES[budget]):
        if not slots(bench.architecture, site):
            raise InputError("this model has no K/V cache")
        for text in options.candidates or candidates.candidates(bench.architecture, site, options.engine):
            try:
                option = _option(bench, site, text, options.engine)
            except InputError as error:
                refusals[text] = error
            else:
                found.setdefault(site, []).append(option)
                accepted.add(text)
        if site not in found:
            raise InputError(f"no candidate applies to {site}: {list(refusals.values())[-1]}")
        if not (options.candidates or (options.engine == "llama.cpp" and site != "weights")):
            found[site] = _near(bench, site, found[site], bits)
    for text in (text for text in options.candidates if text not in accepted):
        raise refusals[text]
    return found


class Choices:
    """The parts that each take one option: a site, a layer's K or V, or a tensor and its fellow experts."""

    def __init__(self, bench: Bench, by_site: Mapping[str, list[Option]], options: OptimizeOptions) -> None:
        self.architecture, self.context, self.by_site = bench.architecture, options.context, by_site
        groups: dict[tuple[object, ...], list[Slot]] = defaultdict(list)
        for site in by_site:
            whole = options.uniform or (options.engine == "llama.cpp" and site != "weights")
            for slot in slots(self.architecture, site):
                groups[(site,) if whole else (site, slot.layer, tensor_label(slot.name))].append(slot)
        self.groups = list(groups.values())

    @property
    def steps(self) -> list[Step]:
        return [step for options in self.by_site.values() for option in options for step in option.steps.values()]

    def _bits(self, group: list[Slot], recipe: Recipe) -> float:
        """Weights that share an input may share its tables too, so this can overstate them, and never understates."""
        architecture, bits = self.architecture, 0.0
        inputs = {
            (s.layer, architecture.group_of(s.layer, s.name)): s
            for s in group
            if s.site == "weights" and not recipe.is_none
        }
        bits += sum(table_bits(recipe.shaping, 1, width_at(architecture, slot)) for slot in inputs.values())
        return bits + sum(sizes.slot_size(architecture, slot, recipe, self.context)[0] for slot in group)

    def parts(self, terms: Mapping[Step, Piece] | None = None) -> list[Part]:
        """Without `terms`, only their sizes."""
        parts = []
        for group in self.groups:
            options = self.by_site[group[0].site]
            values = sum(sizes.slot_size(self.architecture, slot, options[0].recipe, self.context)[1] for slot in group)
            kl = [
                sum(terms[o.steps[s]]["by_chunk"].mean() for s in group if s in o.steps) if terms else 0.0
                for o in options
            ]
            bits = [self._bits(group, option.recipe) for option in options]
            parts.append(
                Part("weights" if group[0].site == "weights" else "kv", values, np.array(bits), np.array(kl, float))
            )
        return parts

    def recipes(self, picks: list[int]) -> dict[Slot, Recipe]:
        return {
            slot: self.by_site[slot.site][pick].recipe
            for group, pick in zip(self.groups, picks, strict=True)
            for slot in group
        }
