"""Calibrated weight steps against their definitions."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import mxlab
from mxlab.formats import codec
from mxlab.recipes import gptq, tables, weights
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.recipe import Shaping
from tests.helpers import SMALL, bench_of, gaussian, weight_like

INPUTS = np.float64(gaussian(2000, 72, seed=1) @ (np.eye(72) + 0.3 * gaussian(72, 72, seed=2)))
PRODUCTS = INPUTS.T @ INPUTS / len(INPUTS)


def with_gptq(weight, name, products):
    recipe = parse_recipe(f"{name}:gptq", "weights")
    inputs = weights.InputModel(None, gptq.feedback(products))
    return np.asarray(
        codec.decode(recipe.format, weights.encode(recipe, weight, codec.Guide(), inputs)[0], weight.shape)
    )


def test_gptq_is_the_published_update():
    weight = gaussian(40, 72)
    scales = np.float16(np.abs(weight).max(1) / 7).astype(np.float64)
    order = np.argsort(-np.diag(PRODUCTS))
    upper = scipy.linalg.cholesky(np.linalg.inv(PRODUCTS[np.ix_(order, order)]))
    rest, expected = np.float64(weight[:, order]), np.zeros(weight.shape)
    for j, column in enumerate(order):
        expected[:, column] = np.clip(np.round(rest[:, j] / scales), -7, 7) * scales
        rest[:, j:] -= np.outer((rest[:, j] - expected[:, column]) / upper[j, j], upper[j, j:])
    np.testing.assert_allclose(with_gptq(weight, "int4", PRODUCTS), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["mxfp4", "nvfp4:block=16x16", "q4_1", "q4_k", "if4", "hif4", "mx4", "mxfp4_plus", "amxfp4", "fp8"]
)
def test_gptq_with_each_kind_of_format(name):
    weight = weight_like(24, 72) / 8
    plain, diagonal = np.asarray(mxlab.fake_quantize(weight, name)), with_gptq(weight, name, np.diag(np.diag(PRODUCTS)))
    # q4_1 rounds under its scale before that is stored, and GPTQ under the stored one.
    assert (plain != diagonal).mean() <= 0.01 * (name == "q4_1")
    errors = [
        np.sum((INPUTS @ (own - weight).T) ** 2)
        for own in (with_gptq(weight, name, PRODUCTS + 0.1 * np.eye(72)), plain)
    ]
    assert errors[0] < 0.9 * errors[1]


def test_wush_gives_both_sides_one_second_moment():
    data = np.cov(gaussian(500, 72).T * np.arange(1, 73)[:, None])
    matrix = tables.balancing_matrix(data, PRODUCTS, damping=0)
    inverse = np.linalg.inv(matrix)
    singular = np.linalg.svd(scipy.linalg.cholesky(PRODUCTS) @ scipy.linalg.cholesky(data).T, compute_uv=False)[::-1]
    for moment in (matrix.T @ data @ matrix, inverse @ PRODUCTS @ inverse.T):
        np.testing.assert_allclose(moment, np.diag(singular), atol=1e-6 * singular.max())


def test_smoothquant_s_gains_and_the_imatrix(tiny):
    bench = bench_of(tiny)
    calibration = {"text": mxlab.bundled("data/calibration.txt"), "chunks": 2, "layers": 1, "quiet": True}
    x = mxlab.capture(tiny, **calibration)["layers.1.mlp.hidden"].reshape(1024, -1)
    weight, place = np.asarray(bench.model.load("layers.1.mlp.down_proj.weight")), ("weights", "mlp.down_proj")
    smoothed, weighted = (
        bench.uniform({"weights": r}).by_layer[1][place] for r in ("q4_0:smooth=0.7", "mxfp4:imatrix")
    )
    expected = np.abs(x).max(0) ** 0.7 / np.abs(weight).max(0) ** 0.3
    np.testing.assert_allclose(bench.quantizers.change(smoothed).tables.gain, expected, rtol=2**-8)
    np.testing.assert_array_equal(
        bench.quantizers.weight(weighted).values, mxlab.fake_quantize(weight, "mxfp4", imatrix=(x**2).mean(0))
    )


@pytest.mark.parametrize("steps", ["rotate=row:signs", "smooth", "awq:rotate=32", "wush"])
def test_a_weight_and_its_input_share_a_basis_that_keeps_their_product(tiny, steps):
    bench = bench_of(tiny)
    own = bench.uniform({"weights": f"mxfp4:{steps}", "activations": "mxfp8"}).by_layer[0]
    changes = [
        bench.quantizers.change(own[place]) for place in (("activations", "mlp.input"), ("weights", "mlp.up_proj"))
    ]
    x, weight = jnp.asarray(gaussian(5, 128)), bench.model.load("layers.0.mlp.up_proj.weight")
    assert not np.allclose(changes[0].enter(x), x, atol=0.01) or "awq" in steps
    np.testing.assert_allclose(changes[0].enter(x) @ changes[1].enter(weight).T, x @ weight.T, atol=2e-5)


def test_calibrated_steps_lower_kl_and_count_their_tables(tiny):
    recipes = ["mxfp4", "mxfp4:imatrix", "mxfp4:awq", "mxfp4:wush", "mxfp4:gptq", "mxfp4:gptq=mr"]
    rows = mxlab.table(mxlab.sweep(tiny, weights=recipes, **SMALL | {"chunks": 16, "calibration_chunks": 8})).set_index(
        "weights"
    )
    assert (rows["kl"][[recipes[1], *recipes[3:]]] < rows["kl"]["mxfp4"]).all()
    inputs, values = 128 + 256 + 128 + 256, 128 * (256 + 128 + 128 + 256 + 3 * 256)
    assert list(rows["weight_bits"][recipes[2:5]]) == pytest.approx(
        [4.25 + 16 * inputs / values, 4.25 + 16 * 32 * inputs / values, 4.25]
    )


def test_awq_protects_the_weights_of_large_inputs():
    x, weight = gaussian(500, 64) * np.where(np.arange(64) % 16, 1, 30), gaussian(48, 64, seed=1)
    moments = tables.Moments(500, x.mean(0), np.abs(x).mean(0), (x**2).mean(0), *[np.abs(x).max(0)] * 2)
    statistics = SimpleNamespace(moments=lambda: moments, products=lambda: x.T @ x / 500)
    gain = tables.weight_shaping(
        Shaping(awq=True, awq_format=parse_recipe("q4_0").format), statistics, [weight], 0
    ).gain

    def error(gain):
        return np.sum((x @ (np.asarray(mxlab.fake_quantize(weight * gain, "q4_0")) / gain - weight).T) ** 2)

    assert error(gain) == pytest.approx(min(error(moments.magnitude**a) for a in np.linspace(0, 1, 20)), rel=0.05)
    assert error(gain) < error(1) / 2


def test_calibration_is_gathered_once_and_kept(tiny, tmp_path, monkeypatch):
    mxlab.sweep(tiny, weights="q4_0:gptq", k="nvfp4:balance", out=tmp_path, **SMALL)
    for name in ("_forward", "_backward"):
        monkeypatch.delattr(f"mxlab.engine.calibration.Calibration.{name}")
    again = mxlab.sweep(tiny, weights="mxfp4:wush", v="fp8:center:balance=matrix", out=tmp_path, **SMALL)
    assert again["kl"].values[-1, -1] > 0


def test_calibration_tokens_are_never_scored_tokens(tiny):
    text = mxlab.bundled("data/evaluation.txt")
    bench = bench_of(tiny, text=text, calibration=text, context=512, chunks=3)
    np.testing.assert_array_equal(bench.calibration_chunks, bench_of(tiny, text=text, context=512, chunks=5).chunks[3:])
