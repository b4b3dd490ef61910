"""Predictions against measurements, on small random models."""

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

import mxlab
from mxlab.engine import head
from mxlab.models import decoder
from mxlab.models.model import open_model
from tests.helpers import SMALL, cases, gaussian
from tests.models import families

RUN = SMALL | {"chunks": 32}


def test_probes_have_the_fisher_matrix_as_their_covariance(tiny):
    model, hidden = open_model(tiny), 3 * gaussian(1, 128)
    output = head.Output(hidden, head.plain_rows(model, "float32"))
    (baseline,) = head.summaries(model, np.zeros((1, 4), np.int32), [output])
    probes = np.asarray(head.probes(model, output, baseline, 20_000, jax.random.key(0)))[:, 0]
    table = np.float64(model.load(model.head_name))
    p = scipy.special.softmax(table @ hidden[0])
    fisher = table.T @ (np.diag(p) - np.outer(p, p)) @ table
    assert np.linalg.norm(probes.T @ probes / len(probes) - fisher) < 0.06 * np.linalg.norm(fisher)


@pytest.mark.parametrize(
    "recipes",
    [
        {"k": "q5_0:rotate=32:rope=before"},
        {"v": "q5_0"},
        {"kv": "q5_0:recent=24"},
        {"kv": "q5_0:axis=tokens:block=24:sink=2"},
        {"q": "q5_0", "k": "none:rotate=64"},
        {"weights": "q5_0"},
        {"weights": "q5_0:gptq"},
        {"activations": "q5_0:rotate=32", "weights": "q8_0"},
    ],
    ids=str,
)
def test_each_site(tiny, recipes):
    row = mxlab.table(mxlab.sweep(tiny, method="both", **recipes, **RUN)).iloc[-1]
    assert row["kl_predicted"] == pytest.approx(row["kl"], rel=0.25)
    assert row["kl_predicted_low"] < row["kl"] < row["kl_predicted_high"]


@pytest.mark.parametrize(
    "name",
    cases(
        [name for name in families.MODELS if name not in ("llama", "mistral", "qwen2", "qwen3")],
        ["gemma4", "qwen3_5_moe"],
    ),
)
def test_each_family_predicts(family, name):
    folder = family(name)[1]
    mxlab.define_format("fine", element="int16", block="row", scale_type="f32")
    recipes = {"kv": "fine:recent=3", "q": "fine", "weights": "fine", "activations": "fine"}
    plans = [mxlab.plan(site, {"site": site, "recipe": recipe}) for site, recipe in recipes.items()]
    results = mxlab.sweep(folder, plan=plans, method="predict", **RUN)
    # Errors this small seldom change a token's experts. No gradient foresees that, so such a chunk is left out.
    kl = mxlab.sweep(folder, plan=plans, **RUN)["kl_by_chunk"][1:]
    np.testing.assert_allclose(results["kl_predicted"][1:], kl.where(kl < 1e-4).mean("chunk"), rtol=0.4)
    assert (results["prediction_in_range"][1:] == ("moe" not in name and name != "gpt_oss")).all()


@pytest.mark.parametrize("name", ["gpt2", "gemma4", "qwen3_5_moe"])
@pytest.mark.exhaustive
def test_each_kind_of_layer_optimizes(family, name):
    folder = family(name)[1]
    budgets = {"kv_bits": 7, "weight_bits": 6.5, "candidates": "q4_0:gptq,q4_0:center:balance,q8_0"}
    *_, chosen = mxlab.table(mxlab.optimize(folder, **budgets, **SMALL)).itertuples()
    assert 4.5 < chosen.kv_bits <= 7 and 4.5 < chosen.weight_bits <= 6.5
    assert 0 < chosen.kl < 1


def test_breakdowns_add_up_and_predictions_stay_out_of_measured_columns(tiny):
    results = mxlab.sweep(tiny, k="mxfp4", v="kivi2", weights="q4_0", activations="mxfp8", method="predict", **SMALL)
    baseline, row = (row for _, row in mxlab.table(results).iterrows())
    assert row[["kl", "kl_se", "ppl", "ppl_ratio", "top1"]].isna().all()
    assert row["ppl_predicted"] == pytest.approx(baseline["ppl"] * np.exp(row["kl_predicted"]))
    by_site = results["predicted_by_layer"][-1].sum("layer")
    assert by_site.sum() == pytest.approx(row["kl_predicted"])
    views = {
        "head": ["k", "v"],
        "channel": ["k", "v"],
        "position": ["k", "v", "activations"],
        "tensor": ["weights", "activations"],
    }
    for view, sites in views.items():
        own = results[f"predicted_by_{view}"].sel(site=sites)
        np.testing.assert_allclose(
            own.sum([name for name in own.dims if name != "site"]), by_site.sel(site=sites), rtol=1e-4
        )


def test_a_large_prediction_is_marked(tiny):
    results = mxlab.sweep(tiny, weights="q8_0,mx4:scale=floor,int4:element=int2", method="predict", **SMALL)
    assert list(results["prediction_in_range"].values) == [1, 1, 1, 0]


def test_frontier_measures_the_predicted_front(tiny):
    recipes = ["kivi2", "mx4", "mxfp4", "q4_0", "q4_1", "q5_0", "mxfp6", "mxfp8_e5m2", "q8_0"]
    rows = mxlab.table(mxlab.sweep(tiny, k=recipes, v=recipes, method="frontier", **SMALL)).iloc[1:]
    measured = rows[rows["kl"].notna()]
    assert len(measured) == 10
    assert rows["kl_predicted"].notna().all()
    for row in measured.itertuples():
        assert row.kl_predicted == rows["kl_predicted"][rows["kv_bits"] <= row.kv_bits].min()


def test_both_ranks_the_proxies(tiny):
    results = mxlab.sweep(tiny, k="mxfp4,q5_0,q8_0", weights="q4_0,q8_0", method="both", **SMALL)
    values, kl = results["proxy_value"][1:], mxlab.table(results)["kl"].iloc[1:]
    expected = [scipy.stats.spearmanr(values.sel(proxy=name), kl).statistic for name in results["proxy"].values]
    np.testing.assert_allclose(results["proxy_spearman"], expected)
    alone = mxlab.sweep(
        tiny, plan=mxlab.plan("first", {"site": "k", "recipe": "mxfp4", "layers": 0}), method="both", **SMALL
    ).isel(configuration=1)
    measured = [10 ** (-alone["sqnr"].sel(site="k")[0] / 10), alone["attention_error"][0], alone["attention_kl"][0]]
    np.testing.assert_allclose(
        alone["proxy_value"].sel(proxy=["tensor_error", "output_error", "attention_kl"]), measured, rtol=1e-4
    )


def test_a_study_needs_no_further_pass(tiny, monkeypatch):
    recipes = {"k": ["nvfp4", "q4_0:rotate=32:recent=4"], "weights": "mxfp4"}
    expected, study = (
        mxlab.sweep(tiny, method="predict", **recipes, **SMALL),
        mxlab.Study(tiny, sites=["k", "v", "weights"], **SMALL),
    )
    captured = mxlab.capture(tiny, context=64, chunks=2, quiet=True)
    monkeypatch.delattr(decoder.Block, "__call__")
    np.testing.assert_allclose(study.predict(**recipes)["kl_predicted"], expected["kl_predicted"], rtol=1e-6)
    np.testing.assert_allclose(study.tensor(1, "k"), captured["layers.1.k"], atol=1e-5)
    with pytest.raises(mxlab.InputError, match="doesn't hold activations"):
        study.predict(activations="mxfp8")
