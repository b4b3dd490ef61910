"""Sites crossed on top of a base, rules that name heads, and a preset's rules."""

import numpy as np
import pytest
from typer.testing import CliRunner

import mxlab
from mxlab import cli
from mxlab.engine.quantized import QuantizedBlock
from mxlab.models import attention, decoder
from tests.helpers import SMALL, assert_close, experiment_of, gaussian

FIGURES = ["kl", "kl_predicted", "kv_bits", "weight_bits", "file_bytes"]


def rule(site, recipe, **where):
    return {"site": site, "recipe": recipe, **where}


def test_sites_replace_a_plans_own_and_none_turns_them_off(tiny):
    base = mxlab.plan("b", rule("kv", "q4_0"), rule("weights", "q8_0", layers=1))
    results = mxlab.sweep(tiny, base=base, k="base", v="none,mxfp4", method="both", **SMALL)
    by_hand = [
        mxlab.plan(str(v), rule("k", "q4_0"), rule("weights", "q8_0", layers=1), *([rule("v", v)] if v else []))
        for v in ("q4_0", None, "mxfp4")
    ]
    rows = mxlab.table(results)
    assert list(rows.index) == ["baseline", "base=b", "base=b v=none", "base=b v=mxfp4"]
    np.testing.assert_array_equal(
        rows[FIGURES], mxlab.table(mxlab.sweep(tiny, plan=by_hand, method="both", **SMALL))[FIGURES]
    )
    assert results["kl"].sel(plan="b", k="base", v="base") == rows["kl"]["base=b"]
    assert "--base plan-" in results.attrs["command"]


def test_caches_on_top_of_a_quantized_checkpoint(tiny, tmp_path):
    file = mxlab.export(tiny, weights="q4_0", out=tmp_path / "mine.gguf", quiet=True)
    rows = mxlab.table(mxlab.sweep(tiny, base=file, kv="none,q8_0", **SMALL))
    simulated = mxlab.table(mxlab.sweep(tiny, weights="q4_0", kv="none,q8_0", **SMALL))
    assert list(rows.index) == ["baseline", f"base={file}", f"base={file} kv=q8_0"]
    np.testing.assert_allclose(
        rows[["kl", "kv_bits", "weight_bits"]], simulated[["kl", "kv_bits", "weight_bits"]], rtol=2e-3
    )
    for options, message in [({"weights": "q8_0"}, "weights of its own"), ({"method": "predict"}, "measure those")]:
        with pytest.raises(mxlab.InputError, match=message):
            mxlab.sweep(tiny, base=file, **options, **SMALL)


def test_printed_rules_are_the_preset(tiny, tmp_path):
    done = CliRunner().invoke(cli.app, ["rules", "mxfp-kv", "--model", str(tiny)], catch_exceptions=False)
    (tmp_path / "plan.toml").write_text(done.stdout)
    rows = mxlab.table(mxlab.sweep(tiny, base="mxfp_kv", q="none", plan=tmp_path / "plan.toml", **SMALL))
    assert rows["kl"].iloc[1] == rows["kl"].iloc[2] > 0
    assert "kivi" in CliRunner().invoke(cli.app, ["rules"]).stdout.split()


def test_each_head_takes_its_own_recipe_and_queries_follow_theirs(tiny):
    experiment = experiment_of(tiny)
    rules = rule("k", "q8_0"), rule("k", "q4_0:rotate=32", heads=-1), rule("v", "mxfp4", heads=0), rule("q", "q5_0")
    configuration = experiment.planned(mxlab.plan("p", *rules))
    block, spec = QuantizedBlock(experiment.quantizers, configuration, 0, 0), experiment.architecture.attention(0)
    assert spec.kv_heads == 2
    times = spec.heads // 2
    wanted = {
        "k": ["q8_0", "q4_0:rotate=32"],
        "v": ["mxfp4", "none"],
        "q": ["q5_0"] * times + ["q5_0:rotate=32"] * times,
    }
    for site, recipes in wanted.items():
        x = gaussian(1, 4, len(recipes), spec.head_size)
        by_head = [mxlab.fake_quantize(x[:, :, head], recipe) for head, recipe in enumerate(recipes)]
        np.testing.assert_array_equal(block.tap(site, "", decoder.to_device(x)), np.stack(by_head, 2))
    sizes = experiment.sizes.of(configuration)
    assert (sizes["k_bits"], sizes["v_bits"]) == ((8.5 + 4.5) / 2, (4.25 + 16) / 2)
    assert configuration.columns == {"k": "mixed", "v": "mixed", "q": "q5_0"}


def test_heads_keep_their_own_recent_tokens():
    q, (k, v, exact_k, exact_v) = gaussian(1, 12, 4, 8), gaussian(4, 1, 12, 2, 8, seed=1)

    def attended(*selection):
        kept = (attention.Kept(x, *selection) for x in (exact_k, exact_v))
        return attention.attend(None, 0.3, None, q, attention.Cache(k, v, *kept))

    apart = np.concatenate([attended(1, 3, 1)[:, :, :2], attended(0, 0, 4)[:, :, 2:]], 2)
    assert_close(attended((1, 0), (3, 0), (1, 4)), apart, 1e-6)


def test_a_recipe_split_over_heads_is_the_recipe(tiny):
    # The tie rule keeps the heads apart, and changes next to nothing.
    recipe = "q4_0:center:balance:imatrix:rope=before:recent=2"
    split = mxlab.plan("split", rule("kv", recipe, heads=0), rule("kv", f"{recipe}:ties=away", heads="1-"))
    one = mxlab.plan("one", rule("k", recipe, heads=1))
    results = mxlab.sweep(tiny, kv=recipe, plan=[split, one], method="both", **SMALL)
    rows = mxlab.table(results)
    np.testing.assert_allclose(rows[FIGURES].iloc[2], rows[FIGURES].iloc[1], rtol=0.03)
    assert rows["table_bytes"].iloc[3] == rows["table_bytes"].iloc[1] / 4
    by_head = mxlab.sweep(tiny, plan=one, method="predict", **SMALL)["predicted_by_head"].sel(site="k")
    assert by_head.sel(attention_head=0).isnull().all() and (by_head.sel(attention_head=1) > 0).all()


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([rule("k", "q4_0", heads=2)], "heads 2 is out of range: the model has heads 0-1"),
        ([rule("weights", "q4_0", heads=0)], "heads goes with the sites k, v, q"),
        ([rule("k", "q4_0", heads=0), rule("k", "q8_0")], "later rules override all"),
    ],
)
def test_rules_for_heads_that_make_no_sense(rules, message, tiny):
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.sweep(tiny, plan=mxlab.plan("p", *rules), **SMALL)
