"""Research formats against plain NumPy versions, and against their published figures."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import mxlab
from tests.formats import plain
from tests.helpers import assert_same_bits, gaussian, nmse, weight_like

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("recipe", plain.PLAIN)
def test_agrees_with_the_plain_version(recipe):
    tile, function, bits = plain.PLAIN[recipe]
    rng = np.random.default_rng(5)
    rows = max(tile[0], 32)
    x = (rng.standard_t(6, (rows, 256)) * np.exp(rng.standard_normal((rows, 1)))).astype(np.float32)
    # The Lloyd-Max levels are tabulated to five decimals.
    tolerance = 1e-4 if "turbo" in recipe else 2e-6
    np.testing.assert_allclose(mxlab.fake_quantize(x, recipe), plain.by_tiles(x, tile, function), rtol=tolerance)
    packed = mxlab.quantize(x, recipe)
    assert packed.bits == bits + 32 * (packed.tensor_scale is not None) / x.size


def test_importance_weights_guide_the_least_error_scale():
    x, importance = gaussian(64, 32), np.exp(3 * gaussian(32, seed=1))

    def weighted(block, _):
        return plain.best(
            block, [plain.scaled(block, 2.0**k, plain.signed(plain.E2M1)) for k in range(-20, 9)], importance
        )

    y = mxlab.fake_quantize(x, "mxfp4:scale=mse", imatrix=importance)
    np.testing.assert_array_equal(y, plain.by_tiles(x, (1, 32), weighted))
    assert (y != mxlab.fake_quantize(x, "mxfp4:scale=mse")).any()


GAUSSIAN_NMSE = {
    "nvfp4": 9.03,
    "four_over_six": 7.56,
    "nvfp4:block=16x16": 12.37,
    "nvfp4:rounding=stochastic": 23.45,
    "nvfp4:scale=mse": 6.59,
    "nvint4": 7.45,
    "if4": 6.15,
    "razer": 6.21,
    "razer_weights": 5.66,
    "hif4": 6.89,
    "mxfp4": 13.22,
    "mxfp4:scale=rceil": 13.32,
    "mxfp4:scale=even": 12.51,
    "mxfp4:scale=mse": 12.45,
    "mxfp4_macro": 11.51,
    "mxfp4_plus": 10.32,
    "amxfp4": 9.60,
    "nf4": 8.45,
    "mxint4": 20.67,
    "mxint6": 1.142,
    "mxint8:scale=rceil": 10 ** (3 - 4.161),
    "mxfp6_e2m3": 0.805,
    "mxfp6_e3m2": 2.915,
    "mxfp8": 0.862,
    "mxfp8:scale=rceil": 0.703,
    "mx4": 26.8,
    "mx6": 1.48,
    "mx9": 10 ** (3 - 4.653),
    "turboquant2": 117.5,
    "turboquant3": 34.5,
    "turboquant4": 9.5,
}
SAMPLE = gaussian(1024, 1024)


def error(recipe, sigma=1.0):
    x = SAMPLE * np.float32(sigma)
    return 1e3 * nmse(x, mxlab.fake_quantize(x, recipe))


@pytest.mark.parametrize("recipe", GAUSSIAN_NMSE)
def test_gaussian_error(recipe):
    assert error(recipe) == pytest.approx(GAUSSIAN_NMSE[recipe], rel=0.015)


def test_hif4_ratio():
    hif4, nvfp4, mxfp4 = (error(recipe, 1.28) for recipe in ("hif4", "nvfp4", "mxfp4"))
    assert (nvfp4 / hif4, mxfp4 / hif4) == pytest.approx((1.32, 1.89), rel=0.015)


@pytest.mark.parametrize(("sigma", "errors"), [(0.1, (7.33, 9.06)), (0.015, (13.01, 11.96)), (0.005, (55.4, 18.5))])
def test_block_8_loses_to_block_16_on_small_values(sigma, errors):
    assert [error(f"fp4_ue4m3:block={n}", sigma) for n in (8, 16)] == pytest.approx(errors, rel=0.015)
    assert [error(f"fp4_ue5m3:block={n}", sigma) for n in (8, 16)] == pytest.approx((7.3, 9.05), rel=0.015)


@pytest.mark.parametrize(
    "name", ["q4_0", "q4_1", "q5_0", "q8_0", "iq4_nl", "nf4", "if4", "mxint4", "kivi2", "fp8_channel"]
)
def test_a_search_beats_the_plain_rule(name):
    x = weight_like(256, 256)
    assert nmse(x, mxlab.fake_quantize(x, f"{name}:scale=mse")) < 0.99 * nmse(x, mxlab.fake_quantize(x, name))


def test_a_definition_rebuilds_catalogue_formats():
    x = weight_like(16, 128)
    assert_same_bits(
        mxlab.fake_quantize(x, mxlab.define_format("mine", element="e2m1")), mxlab.fake_quantize(x, "mxfp4")
    )
    mxlab.define_format("mine", element=plain.NF4, block=64, scale_type="f32")
    assert_same_bits(mxlab.fake_quantize(x, "mine"), mxlab.fake_quantize(x, "nf4"))


def test_a_scale_function_and_its_redefinition():
    x = gaussian(8, 16)
    for factor in (0.5, 0.75):
        rule = lambda blocks, factor=factor: factor * jnp.abs(blocks).mean(-1)  # noqa: E731
        mxlab.define_format("ternary", element="int2", block=16, scale_type="f16", scale=rule)
        scale = (factor * np.abs(x).mean(-1, keepdims=True)).astype(np.float16).astype(np.float32)
        np.testing.assert_array_equal(mxlab.fake_quantize(x, "ternary"), np.clip(np.round(x / scale), -1, 1) * scale)


@pytest.mark.parametrize("size", [1, 2, 32, 128])
def test_hadamard_is_sylvester(size):
    expected = np.kron(np.eye(128 // size), scipy.linalg.hadamard(size) / np.sqrt(size))
    np.testing.assert_allclose(mxlab.hadamard(np.eye(128), size), expected, atol=1e-7)


@pytest.mark.parametrize("size", [12, 28, 80, 96, 576, 2880])
def test_other_widths_are_orthogonal_and_flat(size):
    matrix = np.asarray(mxlab.hadamard(np.eye(size), signs=True, seed=7))
    np.testing.assert_allclose(np.abs(matrix), size**-0.5, rtol=1e-5)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-5)
    np.testing.assert_allclose(mxlab.hadamard(matrix, signs=True, seed=7, inverse=True), np.eye(size), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "published"),
    [
        (("e4m3", 1.5), (7.55, 31.86)),
        (("e2m3", 1.5), (1.96, 31.54)),
        (("e2m1", 1.5), (2.04, 19.14)),
        (("e2m1", 1.05, 16), (2.39, 21.14)),
    ],
)
def test_int_against_fp_crossovers(arguments, published):
    assert mxlab.crossover(*arguments) == pytest.approx(published, abs=0.006)


@pytest.mark.parametrize(
    ("integer", "floating", "crests"),
    [
        ("nvint4", "nvfp4", (1.7, 3.0)),
        ("mxint4", "mxfp4:scale=rceil", (1.5, 2.8)),
        ("mxint6", "mxfp6:scale=rceil", (1.5, 2.8)),
    ],
)
def test_integers_win_below_the_crossover_and_lose_above_it(integer, floating, crests):
    blocks = (SAMPLE * np.exp2(np.linspace(0, 1, 1024, dtype=np.float32))[:, None]).reshape(
        -1, 16 if "nv" in integer else 32
    )
    crest = np.abs(blocks).max(1) / np.sqrt((blocks**2).mean(1))
    flat, peaked = blocks[crest < max(crests[0], np.quantile(crest, 0.002))], blocks[crest > crests[1]]
    assert [
        nmse(x, mxlab.fake_quantize(x, integer)) < nmse(x, mxlab.fake_quantize(x, floating)) for x in (flat, peaked)
    ] == [True, False]


@pytest.mark.parametrize("recipe", ["mxfp4", "mxfp8_e5m2:scale=rceil", "mxint8", "nvfp4"])
def test_the_quick_way_for_large_tensors_gives_the_same_bits(recipe):
    x = weight_like(256, 1024) * np.exp2(np.linspace(-24, 24, 256, dtype=np.float32))[:, None]
    x[7], x[9, ::3], x[11, :32] = 0, 1e-41, -0.0
    extreme = x.copy()
    extreme[0, 0] = np.nan
    assert_same_bits(mxlab.fake_quantize(x, recipe)[1:], mxlab.fake_quantize(extreme, recipe)[1:])
    assert_same_bits(mxlab.fake_quantize(x, recipe), mxlab.dequantize(mxlab.quantize(x, recipe)))
