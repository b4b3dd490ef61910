"""Float32 arithmetic that stays IEEE under `jit`.

XLA turns division into a reciprocal product, fuses multiply and add, regroups sums, drops NaN from
maxima and flushes subnormals. Each function here is a form that survives that.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

SIGN = np.int32(-(2**31))
MAGNITUDE = 0x7FFFFFFF
FRACTION = 0x007FFFFF
INFINITY = 0x7F800000
NAN = 0x7FC00000
UNROLLED_SUM = 32
# XLA splits a longer reduction into windows, which run several times slower than folding it in halves.
SHORT_REDUCTION = 32
# Below this size a fence costs more to compile than it saves.
FENCED_SIZE = 2**15
Tree = TypeVar("Tree")


def to_bits(x: ArrayLike) -> Array:
    return lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def constant_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def with_sign_of(x: Array, magnitude_bits: Array) -> Array:
    return from_bits(magnitude_bits | (to_bits(x) & SIGN))


def peak(x: Array) -> Array:
    """max |x| over the last axis, kept; NaN and subnormals survive."""
    # Other devices' abs may flush subnormals, and a CPU's mask of integer loads compiles to slow gathers.
    magnitudes = lax.platform_dependent(x, cpu=lambda x: to_bits(jnp.abs(x)), default=lambda x: to_bits(x) & MAGNITUDE)
    while magnitudes.shape[-1] > SHORT_REDUCTION:
        half = -(-magnitudes.shape[-1] // 2)
        magnitudes = jnp.maximum(magnitudes[..., :half], magnitudes[..., -half:])
    return from_bits(magnitudes.max(-1, keepdims=True, initial=0))


def finite_peak(x: Array) -> Array:
    """max |x| over all finite values."""
    rows = jnp.where(jnp.isfinite(x), x, 0)
    return peak(peak(rows).reshape(-1))[0]


def first_sign(x: Array, chosen: Array, magnitude: Array) -> Array:
    """`magnitude`, signed as the first chosen value on the last axis of `x`."""
    earliness = jnp.arange(x.shape[-1], 0, -1, dtype=jnp.int32)
    ranked = jnp.where(chosen, 2 * earliness + jnp.signbit(x), 0).max(-1, keepdims=True)
    return from_bits((to_bits(magnitude) & MAGNITUDE) | (ranked << 31))


def power_of_two(exponent: Array) -> Array:
    """2^exponent; 0 below 2^-126, and held at 2^127 above."""
    return from_bits(jnp.clip(exponent + 127, 0, 254) << 23)


def shift_down(x: Array, exponent: Array) -> Array:
    """x / 2^exponent, for subnormal x too."""
    magnitude = to_bits(x) & MAGNITUDE
    lifted = with_sign_of(x, to_bits(magnitude.astype(jnp.float32))) * power_of_two(-149 - exponent)
    half = exponent >> 1
    return jnp.where(magnitude <= FRACTION, lifted, x * power_of_two(-half) * power_of_two(half - exponent))


def shift_up(x: Array, exponent: Array) -> Array:
    """x · 2^exponent, for subnormal results too."""
    least_steps = jnp.abs(x) * power_of_two(exponent + 149)
    subnormal = with_sign_of(x, jnp.minimum(least_steps, 2.0**23).astype(jnp.int32))
    half = exponent >> 1
    return jnp.where(least_steps < 2.0**23, subnormal, x * power_of_two(half) * power_of_two(exponent - half))


def settle(x: Array) -> Array:
    """x as a rounded float32: the compiler can't fuse or regroup across this."""
    return jnp.where(x != x, jnp.nan, x)


def divide(x: ArrayLike, y: ArrayLike) -> Array:
    """x / y, correctly rounded on every device."""
    x, y = jnp.broadcast_arrays(jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32))
    return lax.platform_dependent(x, y, cpu=_hardware_quotient, default=corrected_quotient)


def reciprocal(x: Array, numerator: ArrayLike = 1.0) -> Array:
    """numerator / x, with division by zero taken as 0."""
    return jnp.where(x == 0, 0, divide(numerator, x))


def _hardware_quotient(x: Array, y: Array) -> Array:
    # A divisor that depends on x, even on a constant x, is no constant or broadcast, so it stays a division.
    return settle(x / jnp.where(to_bits(x) == to_bits(y), x, y))


def corrected_quotient(x: Array, y: Array) -> Array:
    """x / y for devices whose own division is approximate: the exact remainder mends its last digits."""
    top, bottom = to_bits(x) & MAGNITUDE, to_bits(y) & MAGNITUDE
    dividend, divisor = (top & FRACTION) | (1 << 23), (bottom & FRACTION) | (1 << 23)
    short = (dividend < divisor).astype(jnp.int32)
    dividend, exponent = dividend << short, (top >> 23) - (bottom >> 23) + 127 - short
    inverse = 1 / divisor.astype(jnp.float32)
    guess = (dividend.astype(jnp.float32) * inverse * 2.0**24).astype(jnp.int32)
    # Both terms overflow, but their difference is right while the guess is within 128.
    rest = (dividend << 24) - guess * divisor
    nearer = jnp.floor(rest.astype(jnp.float32) * inverse + 0.5).astype(jnp.int32)
    quotient = guess + nearer - (rest < nearer * divisor)
    # A quotient of two 24-bit numbers is never an exact tie, so the guard digit decides.
    rounded = ((exponent - 1) << 23) + ((quotient + 1) >> 1)
    rounded = jnp.where(exponent > 254, INFINITY, jnp.where(exponent < 1, 0, rounded))
    ordinary = (top > FRACTION) & (top < INFINITY) & (bottom > FRACTION) & (bottom < INFINITY)
    return jnp.where(ordinary, from_bits(rounded | ((to_bits(x) ^ to_bits(y)) & SIGN)), x / y)


def ordered_sum(terms: Array) -> Array:
    """The sum over the last axis, kept, in an order that no batch shape changes.

    Up to 32 terms add in index order, as C does; longer axes add in runs of 32.
    """
    count = terms.shape[-1]
    if count > UNROLLED_SUM:
        padded = jnp.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, -count % UNROLLED_SUM)])
        return ordered_sum(ordered_sum(padded.reshape(*terms.shape[:-1], -1, UNROLLED_SUM))[..., 0])
    terms = settle(terms)
    return functools.reduce(lax.add, [lax.slice_in_dim(terms, i, i + 1, axis=-1) for i in range(count)])


def choose(condition: Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def fenced(function: Callable[..., Any], *operands: Any) -> Any:
    """function(*operands), compiled apart from what follows.

    XLA's CPU backend folds a reshape into the loop before it, which then runs at a fraction of its speed. It
    doesn't look through a branch, and can't tell that this one is always taken.
    """
    first = jax.tree.leaves(operands)[0]
    if jax.default_backend() != "cpu" or first.size < FENCED_SIZE:
        return function(*operands)
    traced = jax.jit(function)
    blank = functools.partial(
        jax.tree.map, lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(traced, *operands)
    )
    return lax.cond(to_bits(first[(0,) * first.ndim]) | 1 != 0, traced, lambda *_: blank(), *operands)
