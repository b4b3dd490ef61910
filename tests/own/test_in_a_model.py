"""Users' methods in sweeps, searches, plans, exports and scripts. Built-in ones, written again, must give the same."""

import shlex
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from typer.testing import CliRunner

import mxlab
from mxlab import cli
from mxlab.sites import SITES
from tests.helpers import SMALL, assert_close, experiment_of, gaussian, in_layer

pytestmark = pytest.mark.slow
SCRIPT = """
import jax.numpy as jnp
import mxlab

def int4(blocks):
    scale = jnp.abs(blocks).max(-1, keepdims=True) / 7
    return jnp.round(blocks / scale) * scale

mxlab.define_format("coded", round_trip=int4, block=32, bits=5)
mxlab.define_step("shift", enter=lambda x, t: x - t, leave=lambda y, t: y + t, fit=lambda s: s.mean * {share})
mxlab.define_rounding("shrink", lambda x, context: 0.97 * x)
"""


def same(x, tables):
    return x


def kl_of(results, column="kl"):
    return mxlab.table(results)[column].to_numpy()[1:]


@pytest.fixture(scope="module", autouse=True)
def copies():
    hadamard = scipy.linalg.hadamard(32).astype(np.float32) / 32**0.5

    def rotate(x, _):
        return (x.reshape(-1, 32) @ hadamard).reshape(x.shape)

    mxlab.define_step("turn", rotate, rotate)
    mxlab.define_step("middle", lambda x, t: x - t, lambda y, t: y + t, lambda s: s.mean.astype(jnp.bfloat16))
    mxlab.define_format("again", round_trip=lambda b: mxlab.fake_quantize(b, "mxint4"), block=32, bits=4.25)
    mxlab.define_rounding("asis", lambda x, context: x)


def test_a_copy_of_a_built_in_method_gives_its_numbers_at_every_site(tiny):
    plans = [
        mxlab.plan(f"{name} {site}", {"site": site, "recipe": recipe})
        for site in SITES
        if site != "layer_embedding"
        for name, recipe in {"own": "again:turn:asis", "built-in": "mxint4:rotate=32"}.items()
    ]
    rows = mxlab.table(mxlab.sweep(tiny, plan=plans, **SMALL))
    own, built_in = rows.iloc[1::2], rows.iloc[2::2]
    # The two rotations sum in different orders, which flips a rounding now and then.
    np.testing.assert_allclose(own["kl"], built_in["kl"], rtol=0.03)
    for size in ("kv_bits", "weight_bits", "activation_bits", "file_bytes"):
        np.testing.assert_array_equal(own[size], built_in[size])


def test_a_fitted_copy_is_measured_predicted_and_counted_alike(tiny):
    rows = mxlab.table(mxlab.sweep(tiny, kv="q4_0:middle,q4_0:center", q="q4_0", method="both", **SMALL))
    for column in ("kl", "kl_predicted", "kv_bits", "table_bytes"):
        assert rows[column].iloc[1] == pytest.approx(rows[column].iloc[2], rel=1e-5)
    assert rows["table_bytes"].iloc[1] > 0


def test_fit_sees_the_calibration_texts_own_tensors(tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(jnp, "seen", {}, raising=False)
    mxlab.define_step(
        "spy", same, same, lambda s: jnp.seen.update({(s.site, s.place): (s.products, s.hessian)}) or np.ones(1)
    )
    options = SMALL | {"calibration_chunks": 1}
    for site in ("v", "weights", "activations"):
        mxlab.sweep(tiny, **{site: "q8_0:spy"}, method="predict", **options)
    names = "v,mlp.input,gate_proj.weight,up_proj.weight"
    real = mxlab.capture(tiny, text=mxlab.bundled("data/calibration.txt"), layers=1, tensors=names, quiet=True)
    v = real["layers.1.v"][0, 4:, 1]
    assert_close(jnp.seen["v", "layers.1.v.1"][0], v.T @ v / len(v))
    weights = np.concatenate([x for name, x in real.items() if name.endswith("weight")])
    inputs = real["layers.1.mlp.input"][0]
    of_inputs, of_weights = inputs.T @ inputs / len(inputs), weights.T @ weights / len(weights)
    assert_close(jnp.seen["weights", "layers.1.mlp.input"], [of_weights, of_inputs])
    assert_close(jnp.seen["activations", "layers.1.mlp.input"], [of_inputs, of_weights])


@pytest.mark.parametrize(
    ("recipes", "first", "second"),
    [
        ({"k": "q4_0:smooth:skew:rotate=32", "q": "q8_0"}, ("k", ""), ("q", "")),
        ({"weights": "q4_0:skew", "activations": "q8_0"}, ("weights", "mlp.up_proj"), ("activations", "mlp.input")),
        ({"weights": "q4_0:awq", "activations": "q8_0:skew"}, ("weights", "mlp.up_proj"), ("activations", "mlp.input")),
    ],
)
def test_a_partner_keeps_the_product_under_a_linear_step(recipes, first, second, tiny):
    mxlab.define_step(
        "skew",
        enter=lambda x, t: x @ t,
        leave=lambda y, t: y @ jnp.linalg.inv(t),
        fit=lambda s: np.linalg.cholesky(s.products / np.trace(s.products) * s.width + np.eye(s.width)),
    )
    experiment = experiment_of(tiny)
    placed = in_layer(experiment.uniform(recipes), 1)
    bases = [experiment.quantizers.fitter.quantizer(placed[own]).basis for own in (first, second)]
    attention = experiment.architecture.attention(1)
    if "k" in recipes:
        x, y = (gaussian(5, n, attention.head_size, seed=n) for n in (attention.kv_heads, attention.heads))
    else:
        x, y = gaussian(2, 5, 1, experiment.architecture.width)

    def product(x, y):
        return (np.repeat(x, y.shape[1] // x.shape[1], 1) * y).sum(-1)

    assert np.abs(bases[1].enter(y) - y).max() > 0.1
    assert_close(product(bases[0].enter(x), bases[1].enter(y)), product(x, y))


def test_partners_keep_the_order_of_steps_and_unshared_tables_count_apart(tiny):
    experiment = experiment_of(tiny)
    placed = in_layer(experiment.uniform({"k": "q4_0:dct:turn", "q": "q8_0:turn"}), 0)
    assert [step.name for step in placed["q", ""].recipe.steps] == ["dct", "turn"]
    with pytest.raises(mxlab.InputError, match="in one order"):
        experiment.uniform({"k": "q4_0:dct:turn", "q": "q8_0:turn:dct"})

    def file_bytes(of_queries):
        pairs = {"q_proj": of_queries, "k_proj": "q4_0:middle"}.items()
        plan = mxlab.plan("p", *({"site": "weights", "tensors": name, "recipe": recipe} for name, recipe in pairs))
        return experiment.sizes.of(experiment.planned(plan))["file_bytes"]

    assert file_bytes("q4_0:dct:middle") - file_bytes("q4_0:middle") == 2 * 2 * experiment.architecture.width


def test_a_step_that_is_not_linear_is_not_shared(tiny):
    recipes = {"k": "q4_0:compand:rotate=32", "q": "q8_0", "weights": "q4_0:dct", "activations": "q8_0:compand"}
    names = {
        place: [step.name for step in placed.recipe.steps]
        for place, placed in in_layer(experiment_of(tiny).uniform(recipes), 0).items()
    }
    assert [names["q", ""], names["weights", "mlp.up_proj"], names["activations", "mlp.input"]] == [
        [],
        ["dct"],
        ["compand"],
    ]


def test_error_feedback_written_by_a_user_gains_and_counts_its_hessian(tiny):
    weights = kl_of(mxlab.sweep(tiny, weights="q4_0,q4_0:forward,q4_0:gptq,e8,e8:gptq", **SMALL))
    assert weights[1] < weights[0] and weights[1] == pytest.approx(weights[2], rel=0.25) and weights[4] < weights[3]
    cache = mxlab.sweep(tiny, v="q4_0,q4_0:forward", method="predict", **SMALL)
    attention = experiment_of(tiny).architecture.attention(0)
    assert list(kl_of(cache, "table_bytes")) == [0, 2 * attention.kv_heads * 4 * attention.head_size**2]
    assert np.diff(kl_of(cache, "kl_predicted")) < 0


def test_stored_work_follows_what_fit_really_returns(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("mxlab.plots.gallery._drawers", lambda _: {})
    file, found = tmp_path / "gains.npy", []
    mxlab.define_step("filed", lambda x, t: x * t, lambda y, t: y / t, lambda s: np.resize(np.load(str(file)), s.width))
    for gains in ([1.0, 1], [1.0, 9]):
        np.save(file, gains)
        found.append(mxlab.table(mxlab.sweep(tiny, k="q4_0:filed", method="both", out=tmp_path / "out", **SMALL)))
    assert (found[1][["kl", "kl_predicted"]].iloc[1] > 2 * found[0][["kl", "kl_predicted"]].iloc[1]).all()
    assert (tmp_path / "out" / "earlier" / "1" / "results.nc").exists()


def test_a_script_serves_a_search_and_its_plan_keeps_its_tables(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("mxlab.plots.gallery._drawers", lambda _: {})
    script, recipe = tmp_path / "mine.py", "coded:shift:shrink"
    script.write_text(SCRIPT.format(share=1))
    words = ["optimize", "--model", tiny, "--define", script, "--candidates", f"{recipe},q8_0", "--kv-bits", 5.5]
    words += ["--context", 64, "--chunks", 2, "--calibration-chunks", 2, "--quiet", "--out", tmp_path / "best"]
    done = CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)
    assert "apply a step of yours" in done.output and "choose codes by a rounding of yours" in done.output
    best = mxlab.table(mxlab.open_results(tmp_path / "best")).iloc[-1]
    assert (best["k"], best["kv_bits"]) == (recipe, 5 + 32 / 64)
    script.write_text(SCRIPT.format(share=-9))
    edited, saved = kl_of(mxlab.sweep(tiny, kv=recipe, plan=tmp_path / "best", define=script, **SMALL))
    assert saved == best["kl"] and edited > 2 * saved
    study = mxlab.Study(tiny, define=script, **SMALL)
    objective = study.objective(plan=tmp_path / "best")
    assert float(objective.measured(objective.parameters)) == pytest.approx(saved, rel=1e-4)
    with pytest.raises(mxlab.InputError, match="unknown format 'coded'"):
        mxlab.sweep(tiny, plan=tmp_path / "best", **SMALL)


@pytest.mark.exhaustive
def test_reproduce_writes_out_all_that_was_defined(tiny, tmp_path):
    results = mxlab.sweep(tiny, k="e8:pca", weights="pairs:dct:asis", **SMALL)
    command = results.attrs["reproduce"].replace("\nmxlab sweep", f"\n{shlex.quote(sys.executable)} -m mxlab sweep")
    subprocess.run(["sh", "-c", f"{command} --quiet --out again"], cwd=tmp_path, check=True, capture_output=True)
    assert kl_of(mxlab.open_results(tmp_path / "again")) == pytest.approx(kl_of(results), rel=1e-5)


def test_export_takes_a_rounding_and_refuses_the_rest(tiny, tmp_path):
    for out in ("m.gguf", "folder"):
        for recipe, message in {"mxfp4:dct": "can't run the step dct", "e8": "e8", "pairs": "pairs"}.items():
            with pytest.raises(mxlab.InputError, match=message):
                mxlab.export(tiny, weights=recipe, out=tmp_path / out, quiet=True)
    file = mxlab.export(tiny, weights="q4_0:forward", out=tmp_path / "m.gguf", calibration_chunks=2, quiet=True)
    simulated, stored = kl_of(mxlab.sweep(tiny, weights="q4_0:forward", against=file, **SMALL))
    assert stored == pytest.approx(simulated, rel=1e-3)
