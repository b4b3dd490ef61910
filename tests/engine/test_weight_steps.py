"""Calibrated weight steps against their definitions."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import mxlab
from mxlab.checkpoints import safetensors_files
from mxlab.models import synthetic
from mxlab.recipes.feedback import feedback
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.quantizer import Quantizer
from mxlab.recipes.statistics import Moments
from mxlab.recipes.step import Basis
from mxlab.recipes.steps.gains import Awq
from mxlab.recipes.steps.matrices import balancing_matrix
from tests.helpers import SMALL, assert_close, experiment_of, gaussian, in_layer, weight_like

INPUTS = np.float64(gaussian(2000, 72, seed=1) @ (np.eye(72) + 0.3 * gaussian(72, 72, seed=2)))
PRODUCTS = INPUTS.T @ INPUTS / len(INPUTS)


def with_gptq(weight, name, products):
    quantizer = Quantizer(parse_recipe(f"{name}:gptq", "weights"), Basis(), model=feedback(products, 1))
    return np.asarray(quantizer.round_trip(weight)[0])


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
    matrix = balancing_matrix(data, PRODUCTS, damping=0)
    inverse = np.linalg.inv(matrix)
    singular = np.linalg.svd(scipy.linalg.cholesky(PRODUCTS) @ scipy.linalg.cholesky(data).T, compute_uv=False)[::-1]
    for moment in (matrix.T @ data @ matrix, inverse @ PRODUCTS @ inverse.T):
        np.testing.assert_allclose(moment, np.diag(singular), atol=1e-6 * singular.max())


def test_smoothquant_s_gains_and_the_imatrix(tiny):
    experiment = experiment_of(tiny)
    calibration = {"text": mxlab.bundled("data/calibration.txt"), "chunks": 2, "layers": 1, "quiet": True}
    x = mxlab.capture(tiny, **calibration)["layers.1.mlp.hidden"].reshape(1024, -1)
    weight, place = np.asarray(experiment.model.load("layers.1.mlp.down_proj.weight")), ("weights", "mlp.down_proj")
    smoothed, weighted = (
        in_layer(experiment.uniform({"weights": r}), 1)[place] for r in ("q4_0:smooth=0.7", "mxfp4:imatrix")
    )
    expected = np.abs(x).max(0) ** 0.7 / np.abs(weight).max(0) ** 0.3
    (tables,) = experiment.quantizers.fitter.quantizer(smoothed).basis.tables
    np.testing.assert_allclose(tables["gain"], expected, rtol=2**-8)
    np.testing.assert_array_equal(
        experiment.quantizers.linear(weighted).values, mxlab.fake_quantize(weight, "mxfp4", imatrix=(x**2).mean(0))
    )


@pytest.mark.parametrize("steps", ["rotate=row:signs", "smooth", "awq", "awq:rotate=32", "wush"])
def test_a_weight_and_its_input_share_a_basis_that_keeps_their_product(tmp_path, steps):
    # A few inputs are made far larger than the rest, or AWQ would leave them all as they are.
    synthetic.write_checkpoint(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    tensors = {name: np.float32(own.read()) for name, own in safetensors_files.open_file(file).items()}
    tensors["model.layers.0.post_attention_layernorm.weight"][::16] *= 30
    safetensors_files.write_file(file, tensors, {})
    experiment = experiment_of(tmp_path)
    own = in_layer(experiment.uniform({"weights": f"mxfp4:{steps}", "activations": "mxfp8"}), 0)
    of_input, of_weight = (
        experiment.quantizers.fitter.quantizer(own[place]).basis
        for place in (("activations", "mlp.input"), ("weights", "mlp.up_proj"))
    )
    weight = experiment.model.load("layers.0.mlp.up_proj.weight")
    x = jnp.asarray(gaussian(5, weight.shape[1]))
    assert not np.allclose(of_input.enter(x), x, atol=0.01)
    assert_close(of_input.enter(x) @ of_weight.enter(weight).T, x @ weight.T, 1e-5)


@pytest.mark.parametrize("steps", ["center:smooth:rotate=32", "center:balance=matrix"])
def test_q_and_k_share_a_basis_that_keeps_differences_of_scores(tiny, steps):
    experiment = experiment_of(tiny)
    own = in_layer(experiment.uniform({"k": f"q4_0:{steps}", "q": "q8_0"}), 1)
    of_q, of_k = (experiment.quantizers.fitter.quantizer(own[site, ""]).basis for site in "qk")
    q, k = gaussian(2, 4, 64), gaussian(2, 2, 64, seed=1)
    scores = (of_q.enter(q) * np.diff(of_k.enter(k), axis=0).repeat(2, 1)).sum(-1)
    assert_close(scores, (q * np.diff(k, axis=0).repeat(2, 1)).sum(-1))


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
    moments = Moments(500, x.mean(0), np.abs(x).mean(0), (x**2).mean(0), *[np.abs(x).max(0)] * 2)
    statistics = SimpleNamespace(moments=lambda: moments, products=lambda: x.T @ x / 500, weights=lambda: [weight])
    step = Awq(parse_recipe("q4_0").format)
    gain = step.fit(statistics, (step,), Basis())["gain"]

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
    experiment = experiment_of(tiny, text=text, calibration=text, context=512, chunks=3)
    np.testing.assert_array_equal(
        experiment.calibration_chunks, experiment_of(tiny, text=text, context=512, chunks=5).chunks[3:]
    )
