"""What a configuration stores."""

import functools
import math
from collections.abc import Collection

from mxlab.formats.geometry import Geometry
from mxlab.models import gguf_layout, gguf_tokenizer
from mxlab.models.architecture import HEAD, Architecture, for_any_expert
from mxlab.models.model import Model
from mxlab.plans.placements import Configuration, Placement
from mxlab.plans.slots import Slot, heads_at, input_of, slots, tensor_name, width_at
from mxlab.recipes.recipe import KEPT_BITS, UNQUANTIZED, Recipe
from mxlab.recipes.step import TABLE_BITS, fitted_among
from mxlab.sites import CACHE_SITES, HEAD_SITES, SITES, TOKEN_SITES, WEIGHT_SITES

TENSOR_SCALE_BITS = HESSIAN_BITS = 32
# What a GGUF header's other keys, and each tensor's entry in it, usually take.
KEY_BYTES, ENTRY_BYTES = 1200, 58


@functools.lru_cache(maxsize=2**17)
def geometry_at(architecture: Architecture, slot: Slot, recipe: Recipe) -> Geometry:
    """A weight's blocks, or those of one token, or one group of tokens, in one head."""
    width = width_at(architecture, slot)
    if slot.site in TOKEN_SITES:
        return recipe.token_geometry(width)
    shape = architecture.linear_shape(slot.layer, slot.name) if slot.name else (architecture.vocabulary, width)
    return Geometry(recipe.format, shape)


@functools.lru_cache(maxsize=2**17)
def is_padded(architecture: Architecture, slot: Slot, recipe: Recipe) -> bool:
    return geometry_at(architecture, slot, recipe).is_padded


@functools.lru_cache(maxsize=2**17)
def _slot_size(architecture: Architecture, slot: Slot, recipe: Recipe, context: int) -> tuple[float, int]:
    if slot.site in TOKEN_SITES:
        window = architecture.attention(slot.layer).window if slot.site in CACHE_SITES else None
        heads, held, width = heads_at(architecture, slot), min(context, window or context), width_at(architecture, slot)
        return heads * recipe.token_bits(context, held, width), heads * held * width
    geometry = geometry_at(architecture, slot, recipe)
    return geometry.stored_bits, math.prod(geometry.shape)


def _own_table_bits(architecture: Architecture, slot: Slot, recipe: Recipe) -> int:
    """The tables of K, V, Q or an input that it shares with no partner."""
    heads, width = heads_at(architecture, slot), width_at(architecture, slot)
    bits = TENSOR_SCALE_BITS if recipe.format.tensor_scale else 0
    bits += TABLE_BITS * heads * width if recipe.imatrix else 0
    return bits + (HESSIAN_BITS * heads * width**2 if recipe.rounding and recipe.rounding.needs(slot.site) else 0)


@functools.lru_cache(maxsize=2**17)
def _cache_table_bits(architecture: Architecture, slot: Slot, recipe: Recipe) -> int:
    if recipe.is_none or slot.site not in CACHE_SITES:
        return 0
    of_steps = heads_at(architecture, slot) * recipe.table_bits(width_at(architecture, slot))
    return of_steps + _own_table_bits(architecture, slot, recipe)


def _other_table_bits(architecture: Architecture, placements: Collection[Placement]) -> dict[str, int]:
    """By site. Tables that several tensors share count once: with the weights, or with K."""
    counted, bits = set(), dict.fromkeys(SITES, 0)
    calibrated = [placed for placed in placements if placed.calibration and placed.site not in CACHE_SITES]
    with_keys = {placed.layer for placed in placements if placed.site == "k"} if calibrated else set()
    for placed in sorted(calibrated, key=lambda placed: placed.site in TOKEN_SITES):
        slot, recipe = placed.slot, placed.recipe
        if slot.site in TOKEN_SITES:
            bits[slot.site] += _own_table_bits(architecture, slot, recipe)
        counts_with_keys = slot.site in HEAD_SITES and architecture.cache_layer(slot.layer) in with_keys
        for step in recipe.steps:
            chain = tuple(own.spelling for own in (step, *fitted_among(recipe.steps, step)))
            owner = slot.layer, input_of(architecture, slot) or slot.site, slot.heads, chain
            if owner not in counted and not (step.mirrored and counts_with_keys):
                bits[slot.site] += heads_at(architecture, slot) * step.bits(width_at(architecture, slot))
            counted.add(owner)
    return bits


def _stored_bits(model: Model, name: str) -> int:
    return round(model.tensors[name].size * model.tensors[name].bits)


def _in_the_file(model: Model) -> list[str]:
    return [name for name in model.tensors if name != HEAD or not model.architecture.tied]


def _file_bits(model: Model) -> float:
    """The size of a checkpoint as it is."""
    if model.path.is_file():
        return 8 * sum(path.stat().st_size for path in model.files)
    return sum(_stored_bits(model, name) for name in _in_the_file(model))


def _bits_as_gguf(model: Model) -> float:
    """The size of an unquantized model as a 16-bit GGUF file, to within a few thousand bytes."""
    tensors = {name: model.tensors[name] for name in _in_the_file(model)}
    data = sum(x.size * (32 if gguf_layout.is_float32(name, x.shape) else KEPT_BITS) for name, x in tensors.items())
    if model.path.is_file():
        return data + 8 * model.header_bytes
    listed = set(map(for_any_expert, tensors))
    vocabulary = gguf_tokenizer.stored_bytes(model.tokenizer, model.architecture.vocabulary)
    return data + 8 * (vocabulary + KEY_BYTES + ENTRY_BYTES * len(listed))


class Sizes:
    """Sizes for one model at one context. A cache's tables are spread over `cache_tokens`, by default the context.

    A model that is quantized already counts as it is stored; any other counts 16 bits a value.
    """

    def __init__(self, model: Model, context: int, cache_tokens: int | None = None) -> None:
        self.model, self.architecture, self.context = model, model.architecture, context
        self.table_share = context / (cache_tokens or context)
        self.plain = {slot: self._plain(slot) for site in SITES for slot in slots(self.architecture, site)}
        self._bits, self._values = (
            {site: sum(self.plain[slot][part] for slot in slots(self.architecture, site)) for site in SITES}
            for part in (0, 1)
        )

    @functools.cached_property
    def _file_bits(self) -> float:
        return _file_bits(self.model) if self.model.quantized_as else _bits_as_gguf(self.model)

    def _plain(self, slot: Slot) -> tuple[float, int]:
        values = _slot_size(self.architecture, slot, UNQUANTIZED, self.context)[1]
        if self.model.quantized_as and slot.site not in TOKEN_SITES:
            return _stored_bits(self.model, tensor_name(self.architecture, slot)), values
        return KEPT_BITS * values, values

    def plain_bits(self, slot: Slot) -> float:
        return (self._plain(slot) if slot.heads else self.plain[slot])[0]

    def untabled_bits(self, slot: Slot, recipe: Recipe) -> float:
        return self.plain_bits(slot) if recipe.is_none else _slot_size(self.architecture, slot, recipe, self.context)[0]

    def bits(self, slot: Slot, recipe: Recipe) -> float:
        """With a cache's share of its tables. Weights' tables belong to their input, and aren't in this."""
        return self.untabled_bits(slot, recipe) + self.table_share * _cache_table_bits(self.architecture, slot, recipe)

    def padded_sites(self, configuration: Configuration) -> list[str]:
        """Where rows hold no whole number of blocks."""
        padded = {
            placed.site
            for placed in configuration.placements
            if is_padded(self.architecture, placed.slot, placed.recipe)
        }
        return [site for site in SITES if site in padded]

    def of(self, configuration: Configuration) -> dict[str, float]:
        """Bits per value, and bytes in all."""
        bits, cache_tables = dict(self._bits), 0
        for placed in configuration.placements:
            slot = placed.slot
            bits[placed.site] += self.bits(slot, placed.recipe) - self.plain_bits(slot)
            cache_tables += _cache_table_bits(self.architecture, slot, placed.recipe)
        tables = _other_table_bits(self.architecture, configuration.placements)
        for site in WEIGHT_SITES:
            bits[site] += tables.pop(site)
        file_bits = self._file_bits + sum(bits[site] - self._bits[site] for site in WEIGHT_SITES if site != "head")
        if not self.architecture.tied:
            file_bits += bits["head"] - self._bits["head"]
        elif not configuration.has_one_table:
            file_bits += bits["head"]
        if other := configuration.checkpoint:
            names = (tensor_name(self.architecture, slot) for slot in slots(self.architecture, "weights"))
            bits["weights"], file_bits = sum(_stored_bits(other, name) for name in names), _file_bits(other)

        def per_value(*sites: str) -> float:
            return sum(bits[site] for site in sites) / (sum(self._values[site] for site in sites) or math.nan)

        return {
            "kv_bits": per_value("k", "v"),
            "k_bits": per_value("k"),
            "v_bits": per_value("v"),
            "weight_bits": per_value("weights"),
            "activation_bits": per_value("activations"),
            "cache_bytes": (bits["k"] + bits["v"]) / 8,
            "table_bytes": (cache_tables + sum(tables.values())) / 8,
            "file_bytes": file_bits / 8,
        }
