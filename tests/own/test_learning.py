"""An objective's values are a sweep's, and its gradients are those of plain differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxlab
from mxlab.formats import codec
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.quantizer import Quantizer
from mxlab.recipes.step import Basis
from tests.helpers import SMALL, assert_close, gaussian

pytestmark = pytest.mark.slow
LEVELS = [-1.0, -0.8, -0.7, -0.1, 0.2, 0.7, 0.8, 0.9]


def times(x, tables):
    return x * jnp.exp(tables["log"])


def over(y, tables):
    return y / jnp.exp(tables["log"])


@pytest.fixture(scope="module")
def study(tiny):
    mxlab.define_format("odd", element=LEVELS, scale_type="f32")
    mxlab.define_step("gain", times, over, lambda s: {"log": np.linspace(-1, 1, s.width)})
    return mxlab.Study(tiny, sites="k,v,q,weights,activations", **SMALL)


def test_the_round_trip_passes_through_the_rounding_and_not_the_scale():
    def by_hand(x):
        scale = jnp.abs(x).max(-1, keepdims=True) / 7
        return scale * (x / scale + jax.lax.stop_gradient(jnp.round(x / scale) - x / scale))

    mxlab.define_format("sevenths", element="int4", scale_type="f32")
    quantizer, (x, weights) = Quantizer(parse_recipe("sevenths"), Basis(), codec.Guide()), gaussian(2, 5, 32)
    found = jax.grad(lambda x: (quantizer.round_trip(x)[0] * weights).sum())(x)
    assert_close(found, jax.grad(lambda x: (by_hand(x) * weights).sum())(x), 1e-5)


@pytest.mark.parametrize(
    "recipes", [{"k": "odd:center:gain", "q": "mxfp8"}, {"weights": "odd:gain:gptq", "activations": "nvfp4"}]
)
def test_values_are_those_of_a_sweep_with_the_same_parameters(recipes, study):
    objective = study.objective(**recipes)
    moved = jax.tree.map(lambda x: x * (1 + 0.1 * gaussian(*x.shape)), objective.parameters)
    mxlab.define_format("odd2", element=moved["odd"], scale_type="f32")
    mxlab.define_step("gain2", times, over, lambda statistics: moved["gain"][statistics.place])
    again = {site: recipe.replace("odd", "odd2").replace("gain", "gain2") for site, recipe in recipes.items()}
    row = mxlab.table(study.both(**again)).iloc[-1]
    assert jax.value_and_grad(objective.predicted)(moved)[0] == pytest.approx(row["kl_predicted"], rel=1e-3)
    assert objective.measured(moved) == pytest.approx(row["kl"], rel=1e-3)
    assert objective.predicted(objective.parameters) != pytest.approx(row["kl_predicted"], rel=1e-3)


@pytest.mark.parametrize("method", ["predicted", "measured"])
def test_the_gradient_in_levels_is_the_slope_while_no_code_changes(method, study):
    # Two mirrored levels keep their threshold at zero.
    mxlab.define_format("sign", element=[-0.5, 0.5], scale_type="f32", scale="rms")
    kl = getattr(study.objective(weights="sign"), method)
    slope = (kl({"sign": jnp.array([-0.51, 0.51])}) - kl({"sign": jnp.array([-0.49, 0.49])})) / 0.02
    gradient = jax.grad(kl)({"sign": jnp.array([-0.5, 0.5])})["sign"]
    assert float(gradient[1] - gradient[0]) == pytest.approx(float(slope), rel=0.01)


@pytest.mark.parametrize("method", ["predicted", "measured"])
def test_a_gain_on_all_of_a_block_changes_nothing_and_descent_lowers_kl(method, study):
    objective = study.objective(v="odd:gain:recent=2")
    kl, parameters = getattr(objective, method), objective.parameters
    first, gradient = jax.value_and_grad(kl)(parameters)
    by_block = np.array([own["log"] for own in gradient["gain"].values()]).reshape(-1, 32)
    assert np.abs(by_block.sum(1)).max() < 1e-3 * np.abs(by_block).sum(1).max()
    assert abs(gradient["odd"] @ parameters["odd"]) < 1e-3 * np.abs(gradient["odd"]).sum()

    def moved(name, rate):
        return kl({name: jax.tree.map(lambda x, g: x + rate * jnp.sign(g), parameters[name], gradient[name])})

    assert moved("gain", -0.2) < first < moved("gain", 0.2) and moved("odd", -0.05) < first < moved("odd", 0.05)


@pytest.mark.exhaustive
def test_experts_and_shared_caches_are_differentiated(family, study):
    objective = mxlab.Study(family("gemma4")[1], sites="k,v,activations", **SMALL).objective(
        kv="odd:recent=2", activations="mxfp8"
    )
    for kl in (objective.predicted, objective.measured):
        first, gradient = jax.value_and_grad(kl)(objective.parameters)
        assert kl({"odd": objective.parameters["odd"] - 0.05 * jnp.sign(gradient["odd"])}) < first


def test_refusals(study):
    objective = study.objective(k="odd:gain")
    for call, message in {
        lambda: study.objective(k="q4_0:center"): "nothing to learn",
        lambda: study.objective(k="odd,q4_0"): "one configuration",
        lambda: study.objective(head="odd"): "doesn't cover the site head",
        lambda: objective.predicted({"od": 1}): "did you mean 'odd'",
        lambda: objective.predicted({"odd": jnp.ones(3)}): "structure and shapes",
        lambda: jax.jit(jax.grad(objective.predicted))(objective.parameters): "without jit",
    }.items():
        with pytest.raises(mxlab.InputError, match=message):
            call()
