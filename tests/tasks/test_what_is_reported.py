"""Sizes, seeds, baselines and names say what was really run."""

import html
import os
import re
import shlex
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import mxlab
from mxlab.models import synthetic
from mxlab.plans.needs import needs
from mxlab.plots import report
from mxlab.results import rows
from tests.helpers import SMALL, experiment_of, run

pytestmark = pytest.mark.slow


def test_a_cache_s_tables_count_over_the_cached_tokens(tiny):
    for tokens, given in ((64, {}), (32768, {"cache_tokens": 32768})):
        row = mxlab.table(mxlab.sweep(tiny, k="q4_0:center:balance=matrix", v="q4_0", **SMALL, **given)).iloc[-1]
        assert row["table_bytes"] == 2 * 2 * (64 + 64 * 64) * 2
        assert (row["k_bits"], row["v_bits"]) == (4.5 + 16 * 65 / tokens, 4.5)
        assert row["cache_bytes"] == pytest.approx(row["kv_bits"] * 2 * 2 * 2 * 64 * 64 / 8)


def test_a_budget_counts_tables(tiny):
    settings = {"kv_bits": 4.6, "candidates": "q4_0:center", **SMALL}
    with pytest.raises(mxlab.InputError, match=r"least possible here is 4\.75"):
        mxlab.optimize(tiny, **settings)
    assert mxlab.table(mxlab.optimize(tiny, cache_tokens=256, **settings))["kv_bits"].iloc[-1] == 4.5 + 16 / 256


def test_a_quantized_model_is_named_and_sized_as_it_is(tiny, tmp_path):
    file = mxlab.export(tiny, weights="q4_0", embedding="q8_0", out=tmp_path / "m.gguf", quiet=True)
    results = mxlab.sweep(file, kv="q8_0", weights="none,q4_0", **SMALL)
    assert list(mxlab.table(results)["weight_bits"]) == [4.5] * 3
    assert list(mxlab.table(results)["file_bytes"]) == [file.stat().st_size] * 3
    assert (results["bits_by_layer"].sel(configuration="baseline", site="weights") == 4.5).all()
    for shown in (
        str(mxlab.summary(results)),
        report.render(results, {}),
        mxlab.plots.frontier(results).axes[0].get_title("left"),
    ):
        assert "already q4_0, q8_0" in shown and "nquantized" not in shown


def test_a_padded_row_is_named_so_and_never_recommended(tmp_path):
    folder = synthetic.write_checkpoint(tmp_path, hidden_size=224, intermediate_size=224)
    results = mxlab.sweep(folder, weights="q4_k,q4_0", k="none,q8_0", method="both", **SMALL)
    table = mxlab.table(results)
    assert table["kl"]["weights=q4_k (padded)"] < table["kl"]["weights=q4_0"]
    assert list(table["padded"]) == ["", "weights", "", "weights", ""]
    assert [choice.label for choice in rows.choices(results, "weight_bits")] == ["weights=q4_0"]
    (heat, _), by_layer = mxlab.plots.heatmap(results, columns="weights").axes, mxlab.plots.sensitivity(results).axes[0]
    legends = [own.get_legend().texts for own in (by_layer, mxlab.plots.frontier(results, size="weight_bits").axes[0])]
    for texts in (heat.get_xticklabels(), *legends):
        assert [text.get_text().strip()[-13:] for text in texts if "q4_k" in text.get_text()] == ["q4_k (padded)"]
    with pytest.raises(mxlab.InputError, match="would be padded"):
        mxlab.optimize(folder, weight_bits=6, candidates="q4_k,q4_0", **SMALL)


def test_the_seed_that_is_recorded_is_the_one_that_ran(tiny, tmp_path):
    recipe, plans = "q4_0:rotate=32:signs", [tmp_path / f"{seed}.toml" for seed in (3, 4)]
    for plan in plans:
        plan.write_text(f'seed = {plan.stem}\n[[rule]]\nsite = "kv"\nrecipe = "{recipe}"\n')
    kl = {seed: mxlab.table(mxlab.sweep(tiny, kv=recipe, seed=seed, **SMALL))["kl"].iloc[-1] for seed in (0, 3, 4)}
    for given, seed in (({}, 3), ({"seed": 0}, 0), ({"seed": 4}, 4)):
        results = mxlab.sweep(tiny, plan=plans[0], **SMALL, **given)
        assert (results.attrs["seed"], results["kl"][-1]) == (seed, kl[seed])
    both = mxlab.sweep(tiny, plan=plans, **SMALL)
    assert list(both["kl"][1:]) == [kl[3], kl[4]] and re.findall(r"own seed, (\d)", both.attrs["notes"]) == ["3", "4"]


def test_what_an_engine_must_do_when_k_and_v_have_one_text(tiny):
    listed = needs(experiment_of(tiny).uniform(dict.fromkeys("kv", "q4_0:rope=before")).placements)
    assert listed[1:] == ["  - decode q4_0", "  - store K before RoPE, and apply RoPE on reading"]


def rms(blocks):
    return jnp.sqrt((blocks**2).mean(-1)) / 2


def test_the_report_s_reproduce_section_gives_the_same_numbers(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plans = []
    for d in (5, 7):
        mxlab.define_format("mine", element="int4", scale_type="f16", scale=lambda b: abs(b).max(-1) / d)  # noqa: B023
        plans.append(mxlab.plan(f"it's $(false) {d}", {"site": "v", "layers": 1, "recipe": "mine:rotate=32"}))
    formats = {
        "by_rms": {"element": "int4", "scale_type": "f16", "scale": rms},
        "levels": {"element": np.arange(-3, 4)},
    }
    out = Path("a 'folder'; false")
    results = mxlab.sweep(tiny, k="by_rms,levels,mine", plan=plans, formats=formats, out=out, **SMALL)
    commands = html.unescape(
        re.search(r'<pre id="reproduce">(.*?)</pre>', (out / "report.html").read_text("utf-8"), re.S)[1]
    )
    (elsewhere := tmp_path / "elsewhere").mkdir()
    run(
        "sh",
        "-ec",
        f'mxlab() {{ {shlex.quote(sys.executable)} -m mxlab "$@"; }}\n{commands}',
        cwd=elsewhere,
        env=os.environ,
    )
    again = mxlab.open_results(elsewhere / out)
    assert len(set(mxlab.table(results)["kl"])) == 6
    assert mxlab.table(again)["kl"].to_dict() == pytest.approx(mxlab.table(results)["kl"].to_dict(), rel=1e-6)
