"""Guided rounding: its feedback against plain NumPy, its curvature against measured KL, and what it gains."""

import jax.numpy as jnp
import numpy as np
import pytest

import mxlab
from mxlab.engine import factors
from mxlab.formats import codec
from mxlab.plans.slots import Slot
from mxlab.recipes import roundings, two_sided
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.step import Basis
from tests.helpers import SMALL, experiment_of, gaussian

pytestmark = pytest.mark.slow


def correlated(size, seed):
    rows = gaussian(2 * size, size, seed=seed) @ (gaussian(size, size, seed=seed + 1) * gaussian(size, seed=seed + 2))
    products = rows.T @ rows / len(rows)
    return products + np.float32(0.05 * np.diag(products).mean()) * np.eye(size, dtype=np.float32)


def owed(products, errors, done, own):
    """What `own` must add, if all entries that aren't done are still free to make up for the errors so far."""
    free = [*own, *(i for i in range(len(products)) if i not in (*done, *own))]
    return np.linalg.solve(products[np.ix_(free, free)], products[np.ix_(free, done)] @ errors[done])[: len(own)]


def plain_row(target, products):
    """int4 in blocks of 32, by OBQ's least-squares updates."""
    rounded, done = np.zeros_like(target), []
    for block in sorted(np.arange(len(target)).reshape(-1, 32).tolist(), key=lambda own: -np.diag(products)[own].sum()):
        scale = np.float16(np.abs(target[block] + owed(products, target - rounded, done, block)).max() / 7)
        later = [i for i in range(len(target)) if i not in done]
        left = np.linalg.inv(np.linalg.inv(products[np.ix_(later, later)])[np.ix_(*[np.isin(later, block)] * 2)])
        for column in np.array(block)[np.argsort(-np.diag(left))]:
            wanted = target[column] + owed(products, target - rounded, done, [column])[0]
            rounded[column] = np.clip(np.round(wanted / scale), -7, 7) * scale
            done.append(column)
    return rounded


def guided(recipe, weight, inputs, outputs):
    recipe = parse_recipe(f"{recipe}:guided", "weights")
    guide = two_sided.guidance(recipe.format, inputs, outputs)
    encoded, _ = roundings.encode(recipe.format, recipe.rounding, weight, codec.Guide(), guide)
    return np.asarray(codec.decode(recipe.format, encoded, weight.shape))


def test_feedback_along_both_axes_is_that_of_plain_least_squares():
    weight, inputs, outputs = gaussian(6, 96), correlated(96, 1), correlated(6, 4)
    expected, done = np.zeros(weight.shape), []
    for row in np.argsort(-np.diag(outputs)):
        target = weight[row] + owed(np.float64(outputs), weight - expected, done, [row])[0]
        expected[row] = plain_row(target, np.float64(inputs))
        done.append(row)
    np.testing.assert_array_equal(guided("int4:block=32", weight, inputs, outputs), expected)


@pytest.mark.parametrize("recipe", ["q4_k", "nvfp4:scale=mse", "trellis3:rotate=none", "mx6"])
def test_each_side_lowers_the_cost_for_any_kind_of_format_and_any_shape(recipe):
    weight, inputs, outputs = gaussian(50, 300), correlated(300, 1), correlated(50, 4)
    results = mxlab.fake_quantize(weight, recipe), *(guided(recipe, weight, inputs, own) for own in (None, outputs))
    nearest, one_side, both = (np.trace(outputs @ (weight - y) @ inputs @ (weight - y).T) for y in results)
    assert both < 0.9 * one_side and one_side < 0.9 * nearest


def test_a_trellis_keeps_the_codes_that_the_feedback_chose():
    weight, inputs = gaussian(8, 128), correlated(128, 1)
    fmt = parse_recipe("trellis3:rotate=none").format
    guide, blocks = two_sided.guidance(fmt, inputs, None), codec.to_blocks(fmt, weight, codec.Guide())
    moved, fields = two_sided._by_blocks(fmt, weight, blocks, guide)[1]
    searched = fmt.scheme.requantize(fmt, blocks._replace(values=moved[:, 0]), {"scales": fields["scales"][:, 0]})
    np.testing.assert_array_equal(guided("trellis3:rotate=none", weight, inputs, None), searched)


def test_rotated_outputs_keep_the_cost_of_an_error_and_leave_inputs_alone():
    error, inputs, outputs = gaussian(24, 64), correlated(64, 1), correlated(24, 4)
    basis = Basis.without_tables(parse_recipe("q4_0:rotate=32:rotate_outputs", "weights").steps, 3)
    moved = np.asarray(basis.enter(error))
    cost = np.trace(basis.output_products(outputs) @ moved @ basis.partner_products(inputs) @ moved.T)
    assert cost == pytest.approx(np.trace(outputs @ error @ inputs @ error.T), rel=1e-4)
    assert not np.allclose(np.linalg.norm(moved, axis=1), np.linalg.norm(error, axis=1), rtol=0.01)
    np.testing.assert_allclose(basis.leave(moved), error, atol=1e-5)


def test_factors_weigh_tokens_as_documented():
    x, g = gaussian(300, 800), gaussian(300, 8, seed=1)
    x[0] *= 100
    sums = factors.Sums()
    sums.add("down_proj", [jnp.asarray(x), jnp.asarray(g)])
    norms = np.linalg.norm(x, axis=1)
    whole = norms * np.linalg.norm(g, axis=1)
    cut = np.minimum(whole, np.percentile(whole, 99))
    expected = (x.T * (np.r_[whole[0], cut[1:]] / norms**2)) @ x / cut.sum()
    found = factors.factor(sums.arrays, "down_proj/inputs", 800)
    np.testing.assert_allclose(found.products, expected, atol=1e-7)
    assert factors.cost(sums.arrays, "down_proj") == pytest.approx(cut[0] ** 2 + (whole[1:] ** 2).sum(), rel=1e-4)


def test_curvature_predicts_the_kl_of_a_small_error(tiny):
    experiment = experiment_of(tiny, context=512)
    curvatures = experiment.quantizers.fitter.calibration(experiment.calibration_name()).curvatures
    curvatures.gather()
    configuration = experiment.planned(mxlab.plan("p", {"site": "weights", "tensors": "up_proj", "recipe": "q5_0"}))
    predicted = 0
    for placed in configuration.placements:
        nats, inputs, outputs = curvatures.at(Slot(placed.layer, "weights", placed.name))
        error = np.asarray(experiment.quantizers.weight(placed) - experiment.quantizers.linear.exact(placed))
        predicted += nats * np.trace(outputs.products @ error @ inputs.products @ error.T)
    measured = next(experiment.measurer.measure([configuration], experiment.chunks))["kl"].mean()
    assert predicted == pytest.approx(measured, rel=0.35)


def test_gptq_on_the_head(tiny):
    plain, fed_back = mxlab.sweep(tiny, head="q4_0,q4_0:gptq", **SMALL)["kl"].values[1:]
    assert fed_back < 0.8 * plain


def test_tiles_are_refused(tiny):
    with pytest.raises(mxlab.InputError, match="not tiles"):
        mxlab.sweep(tiny, weights="deepseek_fp8:guided", **SMALL)
