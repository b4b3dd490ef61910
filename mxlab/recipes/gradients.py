"""Gradients through a rounding, whose own is zero.

A value passes straight through. But its error grows with its block's scale, and without that term no step could learn
to shrink a block's peak, and every gain would seem to lessen the error.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxlab.formats import codec
from mxlab.formats.format import Format
from mxlab.formats.geometry import Geometry
from mxlab.formats.grids import E2M1, E8M0
from mxlab.formats.schemes.round_trip import RoundTrip
from mxlab.formats.schemes.scaled import exactly_scaled

_SIZES = {
    "peak": lambda blocks: jnp.abs(blocks).max(-1, keepdims=True),
    "range": lambda blocks: jnp.ptp(blocks, -1, keepdims=True),
    "rms": lambda blocks: jnp.sqrt((blocks * blocks).mean(-1, keepdims=True) + jnp.finfo(jnp.float32).tiny),
}


def _size_rule(fmt: Format, width: int) -> tuple[str, tuple[int, int]]:
    """What a block's scale is taken to follow, and the block."""
    if fmt.scale == "rms" or isinstance(fmt.scheme, RoundTrip):
        return "rms", fmt.tile(width)
    return "range" if "offsets" in fmt.fields else "peak", fmt.tile(width) if fmt.fields else (1, 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _through(size: str, tile: tuple[int, int], x: Array, rounded: Array) -> Array:
    return rounded


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tangent(size: str, tile: tuple[int, int], x: Array, rounded: Array, change: Array) -> Array:
    geometry = Geometry(exactly_scaled(E2M1, tile), x.shape)
    scale, growth = jax.jvp(lambda own: _SIZES[size](geometry.to_blocks(own)), (x,), (change,))
    per_scale = geometry.to_blocks(rounded - x) / jnp.where(scale > 0, scale, jnp.inf)
    return change + geometry.from_blocks(per_scale * growth)


@_through.defjvp
def _through_jvp(size: str, tile: tuple[int, int], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return primals[1], _tangent(size, tile, *primals, tangents[0])


def straight_through(fmt: Format, x: Array, rounded: Array) -> Array:
    """`rounded`, as a function of x."""
    return _through(*_size_rule(fmt, x.shape[-1]), x, rounded)


@functools.partial(jax.jit, static_argnums=0)
def _by_levels(top_sets_scale: bool, levels: Array, codes: Array, scales: Array) -> Array:
    top = jnp.abs(levels).max() if top_sets_scale else 1.0
    values = levels[codes].reshape(len(codes), -1) * scales * (jax.lax.stop_gradient(top) / top)
    return values - jax.lax.stop_gradient(values)


def of_levels(fmt: Format, levels: Array, encoded: codec.Encoded, shape: tuple[int, ...]) -> Array:
    """Zeros, whose gradient in a codebook's `levels` is that of the decoded tensor, with its codes held."""
    fields = {name: codes.astype(jnp.int32) for name, codes in encoded.fields.items()}
    scales = fmt.scheme.restore(fmt, jnp.ones((1, 1)), fields, encoded.tensor_scale)
    top_sets_scale = str(fmt.scale) not in ("rms", "function") and fmt.scale_type != E8M0
    return Geometry(fmt, shape).from_blocks(_by_levels(top_sets_scale, levels, encoded.codes, scales))
