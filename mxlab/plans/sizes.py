"""What a configuration stores."""

import functools
import math

from mxlab.checkpoints.tensor import Tensor
from mxlab.formats.geometry import Geometry
from mxlab.models.architecture import HEAD, Architecture
from mxlab.options import SITES
from mxlab.plans.rules import Slot, slots
from mxlab.plans.steps import Configuration, Step, width_at
from mxlab.recipes import tokens
from mxlab.recipes.recipe import CACHE_SITES, KEPT_BITS, NONE, TOKEN_SITES, Recipe
from mxlab.recipes.tables import TABLE_BITS, table_bits


def _heads(architecture: Architecture, slot: Slot) -> int:
    if slot.site not in ("k", "v", "q"):
        return 1
    attention = architecture.attention(slot.layer)
    return attention.heads if slot.site == "q" else attention.kv_heads


@functools.lru_cache(maxsize=2**17)
def slot_size(architecture: Architecture, slot: Slot, recipe: Recipe, context: int) -> tuple[float, int]:
    """(bits, values) at a slot, without calibrated tables."""
    width = width_at(architecture, slot)
    if slot.site in TOKEN_SITES:
        window = architecture.attention(slot.layer).window if slot.site in CACHE_SITES else None
        heads, held = _heads(architecture, slot), min(context, window or context)
        return heads * tokens.stored_bits(recipe, context, window, width), heads * held * width
    shape = architecture.linear_shape(slot.layer, slot.name) if slot.name else (architecture.vocabulary, width)
    values = math.prod(shape)
    return KEPT_BITS * values if recipe.is_none else Geometry(recipe.format, shape).stored_bits, values


def _table_bits(architecture: Architecture, steps: tuple[Step, ...]) -> tuple[int, int]:
    """Tables that belong to the weights, and those that the cache and activations need at run time."""
    of_weights, of_tokens = dict[object, int](), dict[object, int]()
    for step in (step for step in steps if step.calibration):
        slot, shaping = Slot(*step[:3]), step.recipe.shaping
        heads, width = _heads(architecture, slot), width_at(architecture, slot)
        if step.site == "weights":
            of_weights[step.layer, architecture.group_of(step.layer, step.name), shaping] = table_bits(
                shaping, 1, width
            )
            continue
        if step.site != "q":
            of_tokens[step.layer, step.name or step.site, shaping] = table_bits(shaping, heads, width)
        of_tokens[slot] = 32 * step.recipe.format.tensor_scale + TABLE_BITS * heads * width * step.recipe.imatrix
    return sum(of_weights.values()), sum(bits for key, bits in of_tokens.items() if key not in of_weights)


@functools.lru_cache(maxsize=16)
def _unquantized(architecture: Architecture, context: int) -> dict[str, int]:
    return {
        site: sum(slot_size(architecture, s, NONE, context)[1] for s in slots(architecture, site)) for site in SITES
    }


def sizes(architecture: Architecture, parameters: int, configuration: Configuration, context: int) -> dict[str, float]:
    """Bits per value and bytes in all, for a model of `parameters` values."""
    values = _unquantized(architecture, context)
    bits: dict[str, float] = {site: KEPT_BITS * count for site, count in values.items()}
    for step in configuration.steps:
        stored, count = slot_size(architecture, Slot(*step[:3]), step.recipe, context)
        bits[step.site] += stored - KEPT_BITS * count
    weight_tables, token_tables = _table_bits(architecture, configuration.steps)
    bits["weights"] += weight_tables
    ends = [step and step.recipe for step in map(configuration.outside, ("embedding", "head"))]
    others = parameters - values["weights"] - values["embedding"] - values["head"] * (not architecture.tied)
    file_bits = KEPT_BITS * others + bits["weights"] + bits["embedding"]
    file_bits += 0 if architecture.tied and ends[0] == ends[1] else bits["head"]
    if other := configuration.checkpoint:
        names = [f"layers.{slot.layer}.{slot.name}.weight" for slot in slots(architecture, "weights")]
        bits["weights"] = _stored_bits([other.tensors[name] for name in names])
        file_bits = _stored_bits(
            [t for name, t in other.tensors.items() if name != HEAD or not other.architecture.tied]
        )

    def per_value(*sites: str) -> float:
        return sum(bits[site] for site in sites) / (sum(values[site] for site in sites) or math.nan)

    return {
        "kv_bits": per_value("k", "v"),
        "k_bits": per_value("k"),
        "v_bits": per_value("v"),
        "weight_bits": per_value("weights"),
        "activation_bits": per_value("activations"),
        "cache_bytes": (bits["k"] + bits["v"]) / 8,
        "table_bytes": token_tables / 8,
        "file_bytes": file_bits / 8,
    }


def _stored_bits(tensors: list[Tensor]) -> int:
    return round(sum(tensor.size * tensor.bits for tensor in tensors))
