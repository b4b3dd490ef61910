"""How a tensor is cut into blocks, and what that costs in bits."""

import itertools
import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from mxlab.errors import InputError
from mxlab.formats.format import Format, Padding

# Padding may make a tensor this many times larger, or else this large.
MOST_GROWTH, MOST_PADDED_VALUES = 32, 2**26


@dataclass(frozen=True)
class Geometry:
    """Blocks run along the last axis of `shape`; tiles also span the axis before it. Padding is zeros."""

    format: Format
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.tile[0] > 1 and len(self.shape) < 2:
            raise InputError(f"{self.tile[0]}x{self.tile[1]} tiles need a tensor of two or more axes")

    @property
    def tile(self) -> tuple[int, int]:
        return self.format.tile(self.shape[-1])

    @property
    def block_size(self) -> int:
        return math.prod(self.tile)

    @property
    def codes_in_a_block(self) -> int:
        return self.format.element.code_count(self.block_size)

    @property
    def block_counts(self) -> tuple[int, ...]:
        """The shape of an array with one entry per block."""
        rows, columns = self.tile
        grouped = self.format.ggml.blocks if self.format.layout == "ggml" and self.format.ggml else 1
        across = -(-self.shape[-1] // (columns * grouped)) * grouped
        return (*self.shape[:-1], across) if rows == 1 else (*self.shape[:-2], -(-self.shape[-2] // rows), across)

    @property
    def padded(self) -> tuple[int, ...]:
        spans = (1,) * len(self.shape) + self.tile
        return tuple(count * span for count, span in zip(self.block_counts, spans[-len(self.shape) :], strict=True))

    @property
    def block_count(self) -> int:
        return math.prod(self.block_counts)

    @property
    def block_bits(self) -> float:
        """Bits of all blocks, with padding and without the tensor scale."""
        return self.block_count * (self.format.element.stored_bits(self.block_size) + self.format.field_bits)

    @property
    def stored_bits(self) -> float:
        return self.block_bits + (32 if self.format.tensor_scale else 0)

    @property
    def is_padded(self) -> bool:
        return self.padded != self.shape

    def check_padding(self) -> None:
        values, padded = math.prod(self.shape), math.prod(self.padded)
        if padded > max(MOST_GROWTH * values, MOST_PADDED_VALUES):
            raise InputError(
                f"blocks of {self.block_size} values would pad a tensor of shape {self.shape} to "
                f"{4 * padded / 1e9:.1f} GB; use a shorter block, or block=row"
            )

    def padding(self) -> Padding | None:
        if not self.is_padded:
            return None
        (tall, wide), (rows, columns) = self.tile, (1, *self.shape)[-2:]
        cuts = set(itertools.product({tall, rows % tall or tall}, {wide, columns % wide or wide})) - {self.tile}
        patterns = [tuple(row * wide + column for row in range(r) for column in range(c)) for r, c in sorted(cuts)]
        return Padding(self.to_blocks(jnp.ones(self.shape, bool)), tuple(patterns))

    def to_blocks(self, x: Array) -> Array:
        """[blocks, block size], from an array of the plain or the padded shape."""
        self.check_padding()
        x = jnp.pad(x, [(0, padded - length) for padded, length in zip(self.padded, x.shape, strict=True)])
        rows, columns = self.tile
        if rows > 1:
            x = x.reshape(*self.block_counts[:-1], rows, self.block_counts[-1], columns).swapaxes(-2, -3)
        return x.reshape(self.block_count, self.block_size)

    def to_padded(self, blocks: Array) -> Array:
        if self.tile[0] > 1:
            blocks = blocks.reshape(*self.block_counts, *self.tile).swapaxes(-2, -3)
        return blocks.reshape(self.padded)

    def from_blocks(self, blocks: Array) -> Array:
        return self.to_padded(blocks)[tuple(slice(length) for length in self.shape)]
