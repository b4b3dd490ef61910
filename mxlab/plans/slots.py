"""The places in a model that take one recipe each."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mxlab.models import decoder
from mxlab.models.architecture import EMBEDDING, HEAD, LAYER_EMBEDDING, Architecture
from mxlab.sites import CACHE_SITES, HEAD_SITES, SITE

OUTSIDE = -1


class Slot(NamedTuple):
    """`name` is a weight's linear layer or an activation's group of them. `heads` is empty unless it has only some."""

    layer: int
    site: str
    name: str = ""
    heads: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.layer}/{self.site}/{self.name}{','.join(map(str, self.heads))}"

    @property
    def whole(self) -> "Slot":
        return self._replace(heads=()) if self.heads else self

    def take(self, x: Any, axis: int = 2) -> Any:
        """Its own heads of x."""
        return x.take(np.array(self.heads), axis) if self.heads else x

    def put(self, x: Any, own: Any) -> Any:
        """[chunks, tokens, heads, channels], with its own heads replaced."""
        return x.at[:, :, np.array(self.heads)].set(own) if self.heads else own


@functools.lru_cache(maxsize=64)
def slots(architecture: Architecture, site: str) -> tuple[Slot, ...]:
    if SITE[site].scope == "model":
        return (Slot(OUTSIDE, site),) if site != "layer_embedding" or architecture.layer_input_width else ()
    found = []
    for index, layer in enumerate(architecture.layers):
        groups = architecture.linears(index)
        names = {
            "linear": [name for group in groups.values() for name in group],
            "input": list(groups),
            "attention": [""] if layer.attention else [],
            "cache": [""] if layer.cache else [],
        }
        found += [Slot(index, site, name) for name in names[SITE[site].scope]]
    return tuple(found)


def input_of(architecture: Architecture, slot: Slot) -> str:
    """The group of linear layers that a weight or an activation belongs to."""
    return architecture.group_of(slot.layer, slot.name) if SITE[slot.site].scope == "linear" else slot.name


@functools.lru_cache(maxsize=2**16)
def width_at(architecture: Architecture, slot: Slot) -> int:
    """The length of the rows that are quantized."""
    if slot.site == "layer_embedding":
        return len(architecture.layers) * architecture.layer_input_width
    if slot.layer == OUTSIDE:
        return architecture.width
    if slot.site in HEAD_SITES:
        return architecture.attention(slot.layer).head_size
    return next(iter(architecture.linears(slot.layer)[input_of(architecture, slot)].values()))[1]


def heads_at(architecture: Architecture, slot: Slot) -> int:
    if slot.site not in HEAD_SITES:
        return 1
    attention = architecture.attention(slot.layer)
    return len(slot.heads) or (attention.kv_heads if slot.site in CACHE_SITES else attention.heads)


def shape_at(architecture: Architecture, slot: Slot) -> tuple[int, int]:
    """A linear layer's weight; elsewhere one row."""
    if SITE[slot.site].scope == "linear":
        rows, columns = architecture.linear_shape(slot.layer, slot.name)
        return rows, columns
    return 1, width_at(architecture, slot)


def tensor_name(architecture: Architecture, slot: Slot) -> str:
    """The model's tensor that holds a weight's values."""
    tables = {
        "embedding": EMBEDDING,
        "head": EMBEDDING if architecture.tied else HEAD,
        "layer_embedding": LAYER_EMBEDDING,
    }
    return tables.get(slot.site, f"layers.{slot.layer}.{slot.name}.weight")


def tensor_at(architecture: Architecture, slot: Slot, before_rope: bool = False) -> str:
    """What calibration calls the slot's tensor, or a weight's input, within its layer."""
    return decoder.tensor_name(slot.site, decoder.BEFORE_ROPE if before_rope else input_of(architecture, slot))


def place_name(architecture: Architecture, slot: Slot, before_rope: bool = False) -> str:
    name = tensor_at(architecture, slot, before_rope)
    return name if slot.layer == OUTSIDE else f"layers.{slot.layer}.{name}"
