"""Calibrated methods on a layer whose input has massive activations."""

import numpy as np
import pytest

import mxlab
from mxlab.recipes.feedback import feedback
from tests.helpers import cases
from tests.models import massive

pytestmark = pytest.mark.slow
RUN = {"context": 128, "chunks": 16, "calibration_chunks": 4, "quiet": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return massive.write_checkpoint(tmp_path_factory.mktemp("massive"))


def kl_over_plain(model, sites, name, steps):
    rules = ({"site": sites, "layers": 0, "tensors": "down_proj", "recipe": f"{name}:{own}"} for own in ("", *steps))
    kl = mxlab.sweep(model, plan=[mxlab.plan(rule["recipe"], rule) for rule in rules], **RUN)["kl"].values
    return dict(zip(steps, kl[2:] / kl[1], strict=True))


def test_the_model_has_them(model):
    hidden = massive.hidden(model)
    assert hidden[0, massive.CHANNELS].min() > 500 and hidden[1:].std() == pytest.approx(0.013, rel=0.01)


@pytest.mark.parametrize("name", cases(["q4_0", "mxfp4"], ["q4_0"]))
def test_no_method_loses_to_plain_rounding(model, name):
    with_feedback = ["gptq", "imatrix:gptq", "gptq=mr", "rotate=32:gptq"]
    ratios = kl_over_plain(model, "weights", name, [*with_feedback, "imatrix", "awq", "smooth", "wush"])
    assert max(ratios.values()) <= 1 + 1e-6, ratios
    assert max(ratios[steps] for steps in with_feedback) < 0.5, ratios


def test_nor_with_quantized_activations(model):
    ratios = kl_over_plain(model, "weights,activations", "int8", ["awq", "smooth", "wush=16"])
    assert max(ratios.values()) < 1, ratios


@pytest.mark.parametrize("peak", [1.5, 20])
def test_nor_where_they_are_milder(tmp_path, peak):
    ratios = kl_over_plain(massive.write_checkpoint(tmp_path, peak=peak), "weights", "q4_0", ["gptq", "awq", "smooth"])
    assert max(ratios.values()) <= 1 + 1e-6, ratios


def test_second_moments_that_rounding_left_indefinite():
    products = np.full((32, 32), 3.6e5, np.float32) - np.eye(32, dtype=np.float32) / 16
    assert np.isfinite(feedback(products, 1).shares).all()
