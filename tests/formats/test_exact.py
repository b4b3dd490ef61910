"""The guards against the compiler, under jit and vmap, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxlab.formats import exact
from tests.helpers import assert_same_bits, gaussian

pytestmark = pytest.mark.parametrize("run", [jax.jit, lambda f: jax.jit(jax.vmap(f))], ids=["jit", "vmap"])
X, Y = gaussian(4, 512, 32), gaussian(4, 512, 32, seed=1)


def test_division_by_constants_and_broadcasts(run):
    for divisor in (6, 448, 2688, 127):
        assert_same_bits(run(lambda x, d=divisor: exact.divide(x, d))(X), X / np.float32(divisor))
    assert_same_bits(run(lambda x, y: exact.divide(x, y[..., :1]))(X, Y), X / Y[..., :1])
    aims = np.linspace(13, 17, 32, dtype=np.float32)
    assert_same_bits(run(lambda y: exact.divide(aims, y[..., :1]))(Y), aims / Y[..., :1])
    assert_same_bits(run(lambda x, y: exact.divide(exact.divide(x, 6), y))(X, Y), X / np.float32(6) / Y)
    assert_same_bits(run(lambda x, y: x * exact.reciprocal(exact.divide(y, 7)))(X, Y), X * (1 / (Y / np.float32(7))))


def test_corrected_division_is_correctly_rounded(run):
    x, y = (np.random.default_rng(seed).integers(0, 2**32, (4, 50_000), np.uint32).view(np.float32) for seed in (0, 1))
    x[0, :4], y[0, :4] = [3163.328613, 0, 1, np.inf], [3163.328613, 5, 0, 2]
    with np.errstate(all="ignore"):
        expected = x / y
    tiny = np.finfo(np.float32).tiny
    normal = ~np.any([(np.abs(v) <= tiny) & (v != 0) for v in (x, y, expected)], 0)
    assert_same_bits(run(exact.corrected_quotient)(x, y)[normal], expected[normal])


def test_products_are_not_fused(run):
    assert_same_bits(run(lambda x, y: exact.settle(x * y) + 8.5)(X, Y), X * Y + np.float32(8.5))


def test_sums_add_in_index_order(run):
    assert_same_bits(run(lambda x, y: exact.ordered_sum(x * y))(X, Y), np.cumsum(X * Y, -1)[..., -1:])


def test_peak_keeps_nan_and_subnormals(run):
    x = X.copy()
    x[0, 5, 7], x[1, 9], x[2, 2, 0] = np.nan, 1e-40, -np.inf
    assert_same_bits(run(exact.peak)(x), np.abs(x).max(-1, keepdims=True))


def test_shifts_reach_the_subnormals(run):
    exponents = np.tile(np.arange(-127, 128, dtype=np.int32), (6, 1))
    levels = np.float32([0, -0.0, 0.5, -1.5, 1.984375, 2**-16])[:, None] + np.zeros_like(exponents, np.float32) * -1
    values = np.ldexp(levels, exponents)
    assert_same_bits(run(exact.shift_up)(levels, exponents), values)
    assert_same_bits(run(exact.shift_down)(jnp.asarray(values), exponents), levels)
