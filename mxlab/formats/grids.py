"""Grids: the sets of values that an element or a scale can take, and their codes."""

import abc
import itertools
import math
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import exact
from mxlab.formats.exact import INFINITY, MAGNITUDE, NAN, constant_bits, from_bits, to_bits

# "up" is ggml's rule: towards plus infinity.
TIES = ("even", "away", "inward", "up")
COMPARED_LEVELS = 32


class Grid(abc.ABC):
    """Levels are float32; codes are int32 in [0, 2^bits)."""

    # Whether a value can be said to lie beyond the last level.
    has_ends = True

    @property
    @abc.abstractmethod
    def bits(self) -> int: ...

    @property
    @abc.abstractmethod
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest finite level."""

    @abc.abstractmethod
    def round(self, u: Array, ties: str = "even", noise: Array | None = None) -> Array:
        """The nearest level; with `noise`, uniform in [0, 1), a stochastic neighbour."""

    @abc.abstractmethod
    def encode(self, levels: Array) -> Array: ...

    @abc.abstractmethod
    def decode(self, codes: Array) -> Array: ...

    @property
    def group(self) -> int:
        """How many neighbouring values round together."""
        return 1

    @property
    def spelling(self) -> str:
        """Its one canonical text."""
        return str(self)

    def code_count(self, values: int) -> int:
        return values // self.group

    def stored_bits(self, values: int) -> float:
        return self.code_count(values) * self.bits

    @property
    def largest(self) -> float:
        return max(abs(bound) for bound in self.bounds)

    @property
    def top_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @property
    def precision(self) -> int:
        """Fraction bits of the levels in the top binade."""
        return max(self.bits - 2, 0)

    @property
    def nan_code(self) -> int | None:
        return None

    def nearest_code(self, u: Array, ties: str = "even") -> Array:
        return self.encode(self.round(u, ties))


def _round_to_integer(u: Array, ties: str, noise: Array | None) -> Array:
    if noise is None and ties == "even":
        return jnp.round(u)
    below = jnp.floor(jnp.abs(u))
    fraction = jnp.abs(u) - below
    if noise is not None:
        outward = noise < fraction
    else:
        outward = fraction >= 0.5 if ties == "away" else fraction > 0.5
    return jnp.copysign(jnp.where(outward, below + 1, below), u)


@dataclass(frozen=True)
class Minifloat(Grid):
    """An ExMy float. `specials` reserves the top code for NaN ("nan") or the top exponent ("ieee")."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["none", "nan", "ieee"] = "none"
    signed: bool = True
    saturates: bool = True
    negative_zero: bool = True
    subnormals: bool = True

    def __str__(self) -> str:
        name = f"{'' if self.signed else 'U'}E{self.exponent_bits}M{self.mantissa_bits}"
        return {"E5M10": "f16", "E8M7": "bf16", "E8M23": "f32"}.get(name, name)

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def precision(self) -> int:
        return self.mantissa_bits

    @property
    def top_code(self) -> int:
        """The code of the greatest finite level."""
        reserved = {"none": 0, "nan": 1, "ieee": 1 << self.mantissa_bits}[self.specials]
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1 - reserved

    @property
    def nan_code(self) -> int | None:
        return None if self.specials == "none" else (1 << (self.exponent_bits + self.mantissa_bits)) - 1

    @property
    def bounds(self) -> tuple[float, float]:
        exponent, mantissa = divmod(self.top_code, 1 << self.mantissa_bits)
        top = ((exponent > 0) + mantissa / 2**self.mantissa_bits) * 2.0 ** (max(exponent, 1) - self.bias)
        return -top if self.signed else 0.0, top

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def _least_positive(self) -> float:
        return self.least_normal / 2**self.mantissa_bits

    @property
    def _dropped_bits(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def _code_offset(self) -> int:
        return (127 - self.bias) << self.mantissa_bits

    @property
    def _has_own_subnormals(self) -> bool:
        """False where they are float32's too, and so need no case of their own."""
        return self.subnormals and self.bias != 127

    def round(self, u: Array, ties: str = "even", noise: Array | None = None) -> Array:
        if not self._dropped_bits:
            return u
        top = constant_bits(self.largest)
        magnitude = to_bits(u) & MAGNITUDE
        if self.saturates:
            magnitude = jnp.minimum(magnitude, top)
        step = 1 << self._dropped_bits
        bump: Array | int
        if noise is not None:
            bump = (noise * step).astype(jnp.int32)
        elif ties == "even":
            bump = step // 2 - 1 + (((magnitude >> self._dropped_bits) + self._code_offset % 2) & 1)
        else:
            bump = step // 2 - (ties == "inward")
        rounded = (magnitude + bump) & -step
        if self._has_own_subnormals:
            steps = _round_to_integer(from_bits(magnitude) * (1 / self._least_positive), ties, noise)
            is_subnormal = magnitude < constant_bits(self.least_normal)
            rounded = jnp.where(is_subnormal, to_bits(steps * self._least_positive), rounded)
        if not self.saturates:
            rounded = jnp.where(magnitude > INFINITY, NAN, jnp.where(rounded > top, INFINITY, rounded))
        levels = exact.with_sign_of(u, rounded) if self.signed else from_bits(rounded)
        return levels if self.negative_zero else jnp.where(rounded == 0, 0, levels)

    def encode(self, levels: Array) -> Array:
        magnitude = to_bits(levels) & MAGNITUDE
        codes = (magnitude >> self._dropped_bits) - self._code_offset
        if self._has_own_subnormals:
            steps = (from_bits(magnitude) * (1 / self._least_positive)).astype(jnp.int32)
            codes = jnp.where(magnitude < constant_bits(self.least_normal), steps, codes)
        if self.nan_code is not None:
            codes = jnp.where(magnitude == INFINITY, self.top_code + 1, codes)
            codes = jnp.where(magnitude > INFINITY, self.nan_code, codes)
        return codes | (jnp.signbit(levels).astype(jnp.int32) << (self.bits - 1)) if self.signed else codes

    def decode(self, codes: Array) -> Array:
        unsigned = codes & ((1 << (self.bits - self.signed)) - 1)
        magnitude = (unsigned + self._code_offset) << self._dropped_bits
        if self._has_own_subnormals:
            subnormal = to_bits(unsigned.astype(jnp.float32) * self._least_positive)
            magnitude = jnp.where(unsigned >> self.mantissa_bits == 0, subnormal, magnitude)
        if self.specials != "none":
            magnitude = jnp.where(unsigned > self.top_code, NAN, magnitude)
        if self.specials == "ieee":
            magnitude = jnp.where(unsigned == self.top_code + 1, INFINITY, magnitude)
        sign = (codes >> (self.bits - 1)) << 31 if self.signed else 0
        return from_bits(magnitude | sign if self.negative_zero else jnp.where(unsigned == 0, 0, magnitude | sign))


@dataclass(frozen=True)
class Exponents(Grid):
    """E8M0: byte b is 2^(b − 127), and 255 is NaN."""

    def __str__(self) -> str:
        return "E8M0"

    @property
    def bits(self) -> int:
        return 8

    @property
    def precision(self) -> int:
        return 0

    @property
    def bounds(self) -> tuple[float, float]:
        return 2.0**-127, 2.0**127

    @property
    def nan_code(self) -> int:
        return 255

    def round(self, u: Array, ties: str = "even", noise: Array | None = None) -> Array:
        return self.decode(jnp.minimum((jnp.minimum(to_bits(u) & MAGNITUDE, INFINITY) + (1 << 22)) >> 23, 254))

    def encode(self, levels: Array) -> Array:
        return (to_bits(levels) & MAGNITUDE) >> 23

    def decode(self, codes: Array) -> Array:
        return from_bits(jnp.where(codes == 255, NAN, jnp.maximum(codes << 23, 1 << 22)))


@dataclass(frozen=True)
class Integers(Grid):
    """The levels low … high times `unit`, coded in two's complement, from `low` up, or as sign and magnitude."""

    low: int
    high: int
    unit: float = 1.0
    coding: Literal["complement", "offset", "magnitude"] = "complement"

    def __str__(self) -> str:
        return f"{'INT' if self.low else 'UINT'}{self.bits}"

    @property
    def bits(self) -> int:
        return (self.high - self.low).bit_length()

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low * self.unit, self.high * self.unit

    def _levels(self, integers: Array) -> Array:
        return integers if self.unit == 1 else exact.settle(integers * self.unit)

    def round(self, u: Array, ties: str = "even", noise: Array | None = None) -> Array:
        steps = u if self.unit == 1 else exact.settle(u) * (1 / self.unit)
        if ties == "up" and noise is None:
            # ggml adds the offset and the half in one float32 sum.
            integers = jnp.floor(exact.settle(steps) + (0.5 - self.low)) + self.low
        else:
            integers = _round_to_integer(steps, ties, noise)
        return self._levels(jnp.where(integers == 0, 0, jnp.clip(integers, self.low, self.high)))

    def encode(self, levels: Array) -> Array:
        integers = jnp.round(levels * (1 / self.unit)).astype(jnp.int32)
        if self.coding == "magnitude":
            return jnp.abs(integers) | ((integers < 0).astype(jnp.int32) << (self.bits - 1))
        return integers - self.low if self.coding == "offset" else integers & ((1 << self.bits) - 1)

    def decode(self, codes: Array) -> Array:
        half = 1 << (self.bits - 1)
        if self.coding == "offset":
            integers = codes + self.low
        elif self.coding == "complement":
            integers = (codes ^ half) - half
        else:
            # Where the range has room for it, the code of −0 holds −half.
            integers = jnp.where(codes < half, codes, half - codes)
            integers = jnp.where(codes == half, -half if self.low == -half else 0, integers)
        return self._levels(integers.astype(jnp.float32))


@dataclass(frozen=True)
class Codebook(Grid):
    """Any levels, in code order. A level listed twice is written with its first code."""

    levels: tuple[float, ...]

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            levels = np.asarray(self.levels, np.float32)
        if not (np.isfinite(levels).all() and len(set(levels)) >= 2 and len(levels) <= 256):
            raise InputError("a codebook needs 2 to 256 different, finite levels")
        object.__setattr__(self, "levels", tuple((levels + 0.0).tolist()))

    def __str__(self) -> str:
        return f"{len(set(self.levels))} levels"

    @property
    def spelling(self) -> str:
        return str(list(self.levels))

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def bounds(self) -> tuple[float, float]:
        return min(self.levels), max(self.levels)

    @property
    def _rising(self) -> list[float]:
        return sorted(set(self.levels))

    def _threshold(self, lower: float, upper: float, ties: str) -> float:
        """The least float32 that rounds to `upper`."""
        middle = (lower + upper) / 2
        parity = self.levels.index(lower) % 2 - self.levels.index(upper) % 2
        tie_rises = {
            "up": True,
            "away": middle >= 0,
            "inward": middle < 0,
            "even": parity > 0 or (not parity and middle < 0),
        }
        nearest = np.float32(middle)
        if float(nearest) > middle or (float(nearest) == middle and tie_rises[ties]):
            return float(nearest)
        return float(np.nextafter(nearest, np.float32(np.inf))) if middle else float(np.finfo(np.float32).tiny)

    def round(self, u: Array, ties: str = "even", noise: Array | None = None) -> Array:
        rising = self._rising
        if noise is not None:
            below, above = _step_function(u, rising[1:-1], rising[:-1]), _step_function(u, rising[1:-1], rising[1:])
            return jnp.where(noise * (above - below) < u - below, above, below)
        thresholds = [self._threshold(lower, upper, ties) for lower, upper in itertools.pairwise(rising)]
        half = len(rising) // 2
        if rising == [-level for level in reversed(rising)] and ties in ("away", "inward") and len(rising) % 2:
            # A mirrored grid needs only half the comparisons. Its zero has no sign.
            magnitude = _step_function(jnp.abs(u), thresholds[half:], rising[half:])
            return jnp.where(u < 0, 0 - magnitude, magnitude)
        return _step_function(u, thresholds, rising)

    def encode(self, levels: Array) -> Array:
        rising = self._rising
        return _step_function(levels, rising[1:], [self.levels.index(level) for level in rising]).astype(jnp.int32)

    def decode(self, codes: Array) -> Array:
        unused = [math.nan] * (2**self.bits - len(self.levels))
        return jnp.asarray([*self.levels, *unused], jnp.float32).at[codes].get(mode="promise_in_bounds")


def _step_function(u: Array, thresholds: list[float], values: list[float]) -> Array:
    """values[i], where i counts the thresholds at or below u."""
    if len(values) > COMPARED_LEVELS:
        index = jnp.searchsorted(jnp.asarray(thresholds, jnp.float32), u, side="right", method="scan_unrolled")
        return jnp.asarray(values, jnp.float32)[index]
    result = jnp.full(u.shape, values[0], jnp.float32)
    for threshold, value in zip(thresholds, values[1:], strict=True):
        result = jnp.where(u >= threshold, np.float32(value), result)
    return result


def symmetric_integers(bits: int, unit: float = 1.0) -> Integers:
    return Integers(1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1, unit)


E2M1 = Minifloat(2, 1, 1)
E2M3 = Minifloat(2, 3, 1)
E3M2 = Minifloat(3, 2, 3)
E4M3 = Minifloat(4, 3, 7, "nan")
E5M2 = Minifloat(5, 2, 15, "ieee")
UE4M3 = Minifloat(4, 3, 7, "nan", signed=False)
UE5M3 = Minifloat(5, 3, 15, "nan", signed=False)
F16 = Minifloat(5, 10, 15, "ieee", saturates=False)
BF16 = Minifloat(8, 7, 127, "ieee", saturates=False)
F32 = Minifloat(8, 23, 127, "ieee", saturates=False)
E8M0 = Exponents()
