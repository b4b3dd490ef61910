"""Worked examples at the places where implementations are known to part."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mxlab
from tests.helpers import assert_same_bits, gaussian, weight_like

TIES = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]


@pytest.mark.parametrize(
    ("recipe", "x", "expected"),
    [
        ("mxfp4", [7.9999995, 0.5], [6, 0.5]),
        ("mxfp4", [255, 16], [192, 16]),
        ("mxfp4", TIES, [6, 0, 1, 1, 2, 2, 4, 4]),
        ("ggml_mxfp4", TIES, [6, 0, 0.5, 1, 1.5, 2, 3, 4]),
        ("mxfp4:ties=away", TIES, [6, 0.5, 1, 1.5, 2, 3, 4, 6]),
        ("mxfp4:ties=away", [6, 0.24999999], [6, 0]),
        ("mxfp4", [2.0**-126, 2.0**-127], [2.0**-126, 2.0**-127]),
        ("mxfp4", [3.4028235e38], [6 * 2.0**125]),
        ("mxfp4:scale=ceil", [3.4028235e38], [np.inf]),
        ("mxint8", [3.4028235e38], [127 * 2.0**121]),
        ("mxfp8", [957], [896]),
        ("q8_0", [127, 0.5, 2.5, -2.5], [127, 1, 3, -3]),
        ("q4_0", [-8, 0.5, -0.5, -1.5], [-8, 1, 0, -1]),
        ("q4_0", [2.5, 2.03125], [2.5, 1.875]),
        ("q4_0", [1e7, 1], [np.inf, np.nan]),
        ("nvfp4:tensor_scale=none", [1e4, 5e3], [2688, 2688]),
        ("nvfp4:tensor_scale=none", [1e-3, 5e-4], [0, 0]),
        ("nvfp4:tensor_scale=none", [6, 0.75, 1.75, 3.5], [6, 1, 2, 4]),
        ("mxfp4_plus", [-0.39, -9.84, -0.20, 0.99], [-0.0, -10, -0.0, 1]),
        ("f16", [3e-5, 65520, -np.inf], [np.float16(3e-5), np.inf, -np.inf]),
    ],
)
def test_worked_example(recipe, x, expected):
    np.testing.assert_array_equal(mxlab.fake_quantize(np.float32(x), recipe), np.float32(expected))


@pytest.mark.parametrize(
    ("rule", "scales"),
    [
        ("floor", [127] * 3),
        ("even", [127, 127, 128]),
        ("rceil", [127, 128, 128]),
        ("ceil", [128] * 3),
        ("round", [127, 128, 128]),
    ],
)
def test_scale_rules(rule, scales):
    assert mxlab.quantize([[5], [6.5], [7]], f"mxfp4:scale={rule}").scales.ravel().tolist() == scales


def test_nibble_orders():
    x = np.zeros(32, np.float32)
    x[[0, 1, 16]] = 6, 1, -2
    packed = mxlab.quantize(x, "mxfp4")
    assert packed.to_bytes("ggml")[:3] == packed.to_bytes("aos")[:3] == bytes.fromhex("7fc702")
    assert packed.to_bytes("soa") == bytes.fromhex("c702" + "00" * 14 + "7f")
    assert packed.to_bytes() == bytes.fromhex("27" + "00" * 7 + "0c" + "00" * 7 + "7f")


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis_with_padding_inside_each_row(axis):
    x = gaussian(40, 3, 80)
    last = np.moveaxis(x, axis, -1)
    padded = np.pad(last, [(0, 0), (0, 0), (0, -last.shape[-1] % 32)])
    expected = np.moveaxis(np.asarray(mxlab.fake_quantize(padded, "mxfp4"))[..., : last.shape[-1]], -1, axis)
    assert_same_bits(mxlab.fake_quantize(x, "mxfp4", axis=axis), expected)
    packed = mxlab.quantize(x, "mxfp4", axis=axis)
    assert packed.bits == 4.25 * padded.size / x.size
    assert_same_bits(mxlab.dequantize(mxlab.from_bytes(packed.to_bytes(), "mxfp4", x.shape, axis)), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, ml_dtypes.float8_e4m3fn, ">f4"])
def test_any_float_type(dtype):
    x = gaussian(4, 64).astype(dtype)
    expected = mxlab.fake_quantize(x.astype(np.float32), "nvfp4")
    assert_same_bits(mxlab.fake_quantize(x, "nvfp4"), expected)
    if dtype != ">f4":
        assert_same_bits(mxlab.fake_quantize(jnp.asarray(x), "nvfp4"), expected)


def test_a_scalar():
    assert mxlab.fake_quantize(5.1, "mxfp4").shape == ()
    assert mxlab.dequantize(mxlab.quantize(5.1, "mxfp4")) == 6


@pytest.mark.parametrize("recipe", ["mxfp4:rotate=32:signs", "nvfp4", "rocmfp4", "q4_0"])
def test_jit_vmap_and_the_straight_through_gradient(recipe):
    x, cotangent = weight_like(3, 64, 64), gaussian(3, 64, 64)
    expected = np.stack([mxlab.fake_quantize(part, recipe) for part in x])
    batched = jax.vmap(lambda part: mxlab.fake_quantize(part, recipe))
    assert_same_bits(jax.jit(batched)(x), expected)
    assert_same_bits(jax.grad(lambda v: (batched(v) * cotangent).sum())(x), cotangent)
    assert_same_bits(jax.jit(lambda part: mxlab.dequantize(mxlab.quantize(part, recipe)))(x[0]), expected[0])


@pytest.mark.parametrize(
    "recipe", ["rocmfp4", "q4_0:scale=mse", "iq4_nl:imatrix", "q4_k", "int6:scale=mse", "mxfp4_macro", "mx6"]
)
def test_a_large_array_equals_its_parts(recipe):
    x = weight_like(2100, 1024)
    options = {"imatrix": np.abs(gaussian(1024))} if "imatrix" in recipe else {}
    expected = np.concatenate([mxlab.fake_quantize(part, recipe, **options) for part in np.split(x, 70)])
    assert_same_bits(mxlab.fake_quantize(x, recipe, **options), expected)


@pytest.mark.parametrize("recipe", ["mxfp4:scale=rceil", "nvfp4", "nf4", "mxint4"])
def test_stochastic_rounding_is_seeded_and_unbiased(recipe):
    x, recipe = np.tile(gaussian(64), (4096, 1)), f"{recipe}:rounding=stochastic"
    y = mxlab.fake_quantize(x, recipe, seed=3)
    assert_same_bits(mxlab.dequantize(mxlab.quantize(x, recipe, seed=3)), y)
    assert (y != mxlab.fake_quantize(x, recipe, seed=4)).mean() > 0.1
    assert (np.abs(y.mean(0) - x[0]) <= 4.5 * y.std(0) / 64 + 1e-3).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxlab.fake_quantize([1.0], "mxpf4"), "did you mean 'mxfp4'"),
        (lambda: mxlab.fake_quantize([1.0], "mxfp4:rotat=32"), "did you mean 'rotate'"),
        (lambda: mxlab.fake_quantize([1.0], "mxfp4:block=0"), "block must hold"),
        (lambda: mxlab.fake_quantize([1.0], "mxfp4:block=8:block=4"), "twice"),
        (lambda: mxlab.fake_quantize([1.0], "q4_0:scale=floor"), "doesn't apply"),
        (lambda: mxlab.fake_quantize([1.0], "mxfp4:center"), "not of a lone array"),
        (lambda: mxlab.fake_quantize([1.0], "rocmfp4:imatrix"), "pass imatrix="),
        (lambda: mxlab.fake_quantize([1.0], "nvfp4:block=4x4"), "two or more axes"),
        (lambda: mxlab.fake_quantize(np.ones(48), "mxfp4:rotate=32"), "doesn't divide"),
        (lambda: mxlab.fake_quantize(["1.0"], "mxfp4"), "got text"),
        (lambda: mxlab.fake_quantize([1j], "mxfp4"), "real numbers"),
        (lambda: mxlab.fake_quantize([1.0], "mxfp4", axis=1), "out of range"),
        (lambda: mxlab.from_bytes(bytes(17), "q4_0", (32,)), "takes 18 bytes .* got 17"),
        (lambda: mxlab.quantize([1.0], "nf4").to_bytes("ggml"), "ggml has no block"),
        (lambda: mxlab.define_format("wide", element="e9m9"), "out of range"),
        (lambda: mxlab.define_format("flat", element=[1, 1]), "different, finite levels"),
        (lambda: mxlab.define_format("mxfp4", element="e2m1"), "built-in"),
        (lambda: mxlab.define_format("sum", element="e2m1", scale=lambda b: b.sum()), "one scale per block"),
        (lambda: mxlab.define_format("signed", element="int4", scale=lambda b: b.min(-1)), "negative scale"),
        (lambda: mxlab.define_format("host", element="e2m1", scale=lambda b: np.asarray(b).max(-1)), "jax.numpy"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(mxlab.InputError, match=message):
        call()


@pytest.mark.parametrize("element", ["e3m0", [-1, -0.5, 0, 0.5, 1]])
def test_a_new_format_s_default_scale_does_not_clip(element):
    results = mxlab.compare(gaussian(64, 64), "new", define={"new": {"element": element}})
    assert results["error_clipping"].item() < 1e-3


def test_large_arrays_take_huge_pages_to_the_same_bits():
    x = np.tile(gaussian(8, 1024), (1024, 1))
    for function in (
        lambda x: mxlab.fake_quantize(x, "if4"),
        lambda x: mxlab.dequantize(mxlab.quantize(x, "q4_0")),
        mxlab.hadamard,
    ):
        assert_same_bits(function(x)[-8:], function(x[:8]))
    assert_same_bits(jax.jit(lambda: mxlab.fake_quantize(x, "bf16"))()[:8], mxlab.fake_quantize(x[:8], "bf16"))
    assert (jax.grad(lambda x: mxlab.fake_quantize(x, "bf16").sum())(x) == 1).all()
