"""A format that is known only by what it decodes as, and by the size that its author gives."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import exact
from mxlab.formats.block_functions import RoundTripFunction
from mxlab.formats.format import MAX_BLOCK, Blocks, Fields, FieldShape, Format, Scheme
from mxlab.formats.grids import F32, Grid


@dataclass(frozen=True)
class Decoded(Grid):
    """All that a function can return for a block. The real codes are unknown, so each value's float32 stands in."""

    function: RoundTripFunction = field(compare=False, repr=False)
    fingerprint: str
    block: int
    bits_per_value: float
    has_ends = False

    def __str__(self) -> str:
        return f"round trip {self.fingerprint} in {self.bits_per_value} bits"

    @property
    def bits(self) -> int:
        return F32.bits

    @property
    def bounds(self) -> tuple[float, float]:
        return F32.bounds

    @property
    def group(self) -> int:
        return self.block

    def code_count(self, values: int) -> int:
        return values

    def stored_bits(self, values: int) -> float:
        return values * self.bits_per_value

    def round(self, u: Array, ties: str = "even", noise: Array | None = None) -> Array:
        return self.function(u)

    def encode(self, levels: Array) -> Array:
        return exact.to_bits(levels)

    def decode(self, codes: Array) -> Array:
        return exact.from_bits(codes)


@dataclass(frozen=True)
class RoundTrip(Scheme):
    def check(self, fmt: Format) -> None:
        if fmt.block != fmt.group or fmt.stochastic:
            raise InputError("a round_trip format's bits hold for its own block and rounding; define another format")

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        return {}

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        return {}

    def round(self, fmt: Format, blocks: Blocks, fields: Fields) -> Array:
        decoded = fmt.round(blocks.values, blocks)
        # A block of zeros, such as padding, makes most scales divide 0 by 0.
        decoded = jnp.where((blocks.peak == 0) & ~jnp.isfinite(decoded), 0, decoded)
        return jnp.where(jnp.isfinite(blocks.peak), decoded, jnp.nan)

    def restore(self, fmt: Format, levels: Array, fields: Fields, tensor_scale: Array | None) -> Array:
        return levels


def from_definition(definition: Mapping[str, Any]) -> Format:
    if others := sorted(set(definition) - {"round_trip", "block", "bits"}):
        raise InputError(f"round_trip does all the coding, scales included, so {others[0]} has no place beside it")
    function, block, bits = definition["round_trip"], definition.get("block", 32), definition.get("bits")
    if not callable(function):
        raise InputError("round_trip is a function, which only a call of mxlab.define_format can give")
    if isinstance(bits, bool) or not (isinstance(bits, numbers.Real) and math.isfinite(bits) and 0 < float(bits) <= 64):
        raise InputError("round_trip needs bits: what each value takes to store, with its share of any scale")
    if not (isinstance(block, int) and 1 <= block <= MAX_BLOCK):
        raise InputError(f"round_trip needs a block of 1 to {MAX_BLOCK} values, such as a head's size, not {block!r}")
    traced = RoundTripFunction(function, block)
    return Format(Decoded(traced, traced.fingerprint, block, float(bits)), block, F32, "none", RoundTrip())
