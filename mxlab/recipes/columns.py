"""Rounding a matrix a few columns at a time, under scales that are already fixed."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxlab.formats import exact
from mxlab.formats.format import Blocks, Fields, Format
from mxlab.formats.geometry import Geometry


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns:
    """`fields` are [blocks across, rows, count], and a block spans `wide` columns."""

    fields: Fields
    tensor_scale: Array | None
    format: Format = field(metadata={"static": True})
    wide: int = field(metadata={"static": True})

    @classmethod
    def of(cls, fmt: Format, shape: tuple[int, ...], fields: Fields, tensor_scale: Array | None) -> "Columns":
        padded = Geometry(fmt, shape).padded
        fmt, fields = fmt.scheme.flattened(fmt, fields)
        geometry = Geometry(fmt, padded)
        tall, wide = geometry.tile
        by_column = {
            name: codes.reshape(*geometry.block_counts, -1).repeat(tall, 0)[: shape[0]].swapaxes(0, 1)
            for name, codes in fields.items()
        }
        return cls(by_column, tensor_scale, fmt, wide)

    def nearest(self, values: Array, first: Any) -> Array:
        """What [rows, the format's group] decodes as, if it stands in the columns from `first` on."""
        fmt, own = self.format, {name: codes[first // self.wide] for name, codes in self.fields.items()}
        if not fmt.scheme.positional:
            return fmt.scheme.requantize(fmt, Blocks(values, exact.peak(values), self.tensor_scale), own)
        block = Blocks(jnp.broadcast_to(values, (len(values), self.wide)), jnp.abs(values), self.tensor_scale)
        return fmt.scheme.requantize(fmt, block, own)[:, first % self.wide, None]
