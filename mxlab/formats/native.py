"""Decoding through the device's own E2M1 and E4M3 conversions, where that is the faster path."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxlab.formats.grids import E2M1, E4M3, Grid

_TYPES: dict[Grid, tuple[type, type]] = {E2M1: (jnp.uint4, jnp.float4_e2m1fn), E4M3: (jnp.uint8, jnp.float8_e4m3fn)}

# (platform, grid) pairs on which the `decode` benchmark shows the native conversion to be faster.
FASTER: set[tuple[str, Grid]] = set()


def convert(grid: Grid, codes: Array) -> Array:
    carrier, narrow_float = _TYPES[grid]
    return lax.bitcast_convert_type(codes.astype(carrier), narrow_float).astype(jnp.float32)


def decode(grid: Grid, codes: Array) -> Array:
    return convert(grid, codes) if (jax.default_backend(), grid) in FASTER else grid.decode(codes)
