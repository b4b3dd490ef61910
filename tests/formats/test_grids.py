"""Every code and every tie, against gfloat and ml_dtypes."""

import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mxlab
from mxlab.formats import grids
from mxlab.formats.custom import parse_element
from tests.helpers import assert_same_bits

TYPES = {
    "mxfp4": (grids.E2M1, ml_dtypes.float4_e2m1fn, gfloat.formats.format_info_ocp_e2m1),
    "mxfp6_e2m3": (grids.E2M3, ml_dtypes.float6_e2m3fn, gfloat.formats.format_info_ocp_e2m3),
    "mxfp6_e3m2": (grids.E3M2, ml_dtypes.float6_e3m2fn, gfloat.formats.format_info_ocp_e3m2),
    "mxfp8_e4m3": (grids.E4M3, ml_dtypes.float8_e4m3fn, gfloat.formats.format_info_ocp_e4m3),
    "mxfp8_e5m2": (grids.E5M2, ml_dtypes.float8_e5m2, gfloat.formats.format_info_ocp_e5m2),
    "f16": (grids.F16, np.float16, gfloat.formats.format_info_binary16),
    "bf16": (grids.BF16, ml_dtypes.bfloat16, gfloat.formats.format_info_bfloat16),
}
MX = list(TYPES)[:5]


def all_values(name):
    grid, dtype, _ = TYPES[name]
    codes = np.arange(2**grid.bits, dtype=np.uint8 if grid.bits <= 8 else np.uint16)
    return codes.astype(np.int32), codes.view(dtype).astype(np.float32)


def probes(values):
    """Each level, each midpoint, and the floats on either side of both."""
    levels = np.unique(values[np.isfinite(values)]).astype(np.float64)
    points = np.concatenate([levels, (levels[1:] + levels[:-1]) / 2]).astype(np.float32)
    around = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return around[np.abs(around) <= np.abs(levels).max()]


@pytest.mark.parametrize("name", TYPES)
def test_every_code(name):
    grid, _, info = TYPES[name]
    codes, values = all_values(name)
    assert_same_bits(jax.jit(grid.decode)(codes), values)
    assert_same_bits(jax.jit(grid.decode)(codes), gfloat.decode_ndarray(info, codes.astype(np.int64)))
    numbers = ~np.isnan(values)
    np.testing.assert_array_equal(jax.jit(grid.encode)(values)[numbers], codes[numbers])


def test_every_e8m0_code():
    codes = np.arange(256, dtype=np.uint8)
    assert_same_bits(jax.jit(grids.E8M0.decode)(codes.astype(np.int32)), codes.view(ml_dtypes.float8_e8m0fnu))


@pytest.mark.parametrize("name", TYPES)
def test_every_tie(name):
    grid, dtype, info = TYPES[name]
    x = probes(all_values(name)[1])
    rounded = jax.jit(grid.round, static_argnums=1)
    wide = x.astype(np.float64)
    assert_same_bits(rounded(x, "even"), x.astype(dtype))
    np.testing.assert_array_equal(rounded(x, "even"), gfloat.round_ndarray(info, wide))
    np.testing.assert_array_equal(rounded(x, "away"), gfloat.round_ndarray(info, wide, gfloat.RoundMode.TiesToAway))
    np.testing.assert_array_equal(rounded(x, "inward"), gfloat.round_ndarray(info, np.nextafter(wide, 0)))


@pytest.mark.parametrize("exponent", [-100, 0, 13, 90])
@pytest.mark.parametrize("name", MX)
def test_every_tie_inside_a_block(name, exponent):
    grid, dtype, _ = TYPES[name]
    u = probes(all_values(name)[1])
    blocks = np.stack([np.full_like(u, grid.largest), u], -1)
    scale = np.float32(2.0**exponent)
    assert_same_bits(mxlab.fake_quantize(blocks * scale, name)[:, 1], u.astype(dtype).astype(np.float32) * scale)


def test_mxint8_agrees_with_gfloat_apart_from_minus_two():
    u = probes(np.arange(-127, 128, dtype=np.float32) / 64)
    expected = gfloat.round_ndarray(gfloat.formats.format_info_ocp_int8, u.astype(np.float64), sat=True)
    np.testing.assert_array_equal(mxlab.fake_quantize(np.stack([np.ones_like(u), u], -1), "mxint8")[:, 1], expected)
    np.testing.assert_array_equal(mxlab.fake_quantize([1.99, -1.999], "mxint8"), [1.984375, -1.984375])


@pytest.mark.parametrize("ties", ["even", "away", "inward"])
@pytest.mark.parametrize(
    "spec", ["e3m0", "e2m0", "e1m2", "e4m0", "e3m4", "int3", (-3, -1, 0, 0.3, 2), tuple(range(-40, 30))]
)
def test_any_grid_rounds_to_the_nearest_of_its_codes(spec, ties):
    grid = parse_element(spec)
    values = np.asarray(grid.decode(jnp.arange(2**grid.bits)))
    codes = np.flatnonzero((values >= grid.bounds[0]) & (values <= grid.bounds[1]))
    levels = values[codes].astype(np.float64)
    x = probes(values[codes])
    x = x[(np.abs(x) > 1e-30) | (x == 0)]
    preference = {"even": codes % 2, "away": -np.abs(levels), "inward": np.abs(levels)}[ties]
    expected = [levels[np.lexsort((preference, np.abs(levels - value)))[0]] for value in x]
    np.testing.assert_array_equal(jax.jit(grid.round, static_argnums=1)(x, ties), expected)
