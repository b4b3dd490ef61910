"""The search, its restrictions, and its plan files."""

import itertools
import shlex
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import mxlab
from mxlab import cli
from mxlab.engine import terms
from mxlab.models import synthetic
from mxlab.plans import allocation
from tests.helpers import SMALL

pytestmark = pytest.mark.slow
RUN = SMALL | {"chunks": 8, "calibration_chunks": 6}


@pytest.fixture(scope="module")
def tiny(square):
    return square


def test_the_knapsack_against_every_combination():
    random = np.random.default_rng(0)
    sizes = random.integers(1, 9, 6)
    parts = [
        allocation.Part("kv", size, size * np.array([3, 4.5, 8]), random.random() * random.random(3) / [1, 8, 900])
        for size in sizes
    ]

    def totals(picks):
        return np.sum(
            [(part.bits[pick] / sizes.sum(), part.kl[pick]) for part, pick in zip(parts, picks, strict=True)], 0
        )

    bits, kl = np.transpose([totals(picks) for picks in itertools.product(range(3), repeat=6)])
    for budget in (3, 4.5, 5.2, 9):
        assert totals(allocation.within_bits(parts, {"kv": budget}))[1] == pytest.approx(
            kl[bits <= budget + 1e-9].min(), rel=3e-3
        )
    assert totals(allocation.within_kl(parts, 0.1))[0] == pytest.approx(bits[kl <= 0.1].min(), rel=3e-3)
    assert allocation.within_bits(parts, {"kv": 2.9}) is None


@pytest.fixture(scope="module")
def found(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("best")
    return mxlab.optimize(tiny, kv_bits=4.55, weight_bits=4.55, cache_tokens=8192, out=out, **RUN), out


def test_the_plan_fits_and_beats_the_baselines(found):
    results, out = found
    rows = mxlab.table(results)
    assert 4.2 < rows["kv_bits"].iloc[-1] <= 4.55 and 4.2 < rows["weight_bits"].iloc[-1] <= 4.55
    assert rows["kl"].iloc[-1] < 0.7 * rows["kl"].iloc[1:-1].min()
    assert {"iq4_nl:imatrix", "iq4_nl:scale=mse:guided"} < set(rows["weights"])
    assert "trellis4" in results.attrs["plan_rules"]
    assert "No stock engine runs this plan" in results.attrs["needs"]
    assert "calibrated matrix" in results.attrs["needs"]
    assert (out / "plots" / "bit_allocation.png").exists()


def test_the_plan_runs_again_to_the_same_numbers_without_its_calibration_text(tiny, found):
    results, out = found
    again = mxlab.sweep(tiny, plan=out / "plan.toml", **RUN | {"calibration_chunks": 1})
    np.testing.assert_array_equal(again["kl_by_chunk"][-1], results["kl_by_chunk"][-1])


def test_an_edited_plan(tiny, found, tmp_path):
    copy = shutil.copytree(found[1], tmp_path / "copy")
    with (copy / "plan.toml").open("a") as plan:
        plan.write('[[rule]]\nsite = "activations"\nlayers = [0]\ntensors = "down_proj"\nrecipe = "nvfp4"\n')
    assert mxlab.sweep(tiny, plan=copy, **RUN)["kl"][-1] > mxlab.table(found[0])["kl"].iloc[-1]


def test_a_plan_or_tables_for_another_model_or_the_scored_text(tiny, found, tmp_path):
    other, copy = synthetic.write_checkpoint(tmp_path / "other", seed=1), shutil.copytree(found[1], tmp_path / "copy")
    with pytest.raises(mxlab.InputError, match="made for another model"):
        mxlab.sweep(other, plan=copy, **RUN)
    with pytest.raises(mxlab.InputError, match="calibrated on part of the text"):
        mxlab.sweep(tiny, plan=copy, text=mxlab.bundled("data/calibration.txt"), **RUN)
    lines = (copy / "plan.toml").read_text().splitlines()
    (copy / "plan.toml").write_text("\n".join(line for line in lines if not line.startswith("model")))
    with pytest.raises(mxlab.InputError, match=r"tables in .* were made for another model"):
        mxlab.sweep(other, plan=copy, **RUN)


def test_max_kl(tiny):
    loose, tight = (
        mxlab.table(mxlab.optimize(tiny, max_kl=kl, candidates="kivi2,q4_0,q5_0,q8_0", **RUN)).iloc[-1]
        for kl in (0.03, 0.002)
    )
    assert loose["kl"] <= 0.03 and tight["kl"] <= 0.002
    assert loose["kv_bits"] < tight["kv_bits"] < 8.5


def test_max_kl_is_kept_on_text_that_is_harder_than_predicted(tiny, monkeypatch):
    effects = terms._effects
    monkeypatch.setattr(terms, "_effects", lambda *arguments: {name: x / 4 for name, x in effects(*arguments).items()})
    results = mxlab.optimize(tiny, max_kl=0.004, candidates="q4_0,q5_0,q8_0", **RUN)
    assert mxlab.table(results)["kl"].iloc[-1] <= 0.004 and "tightened" in results.attrs["needs"]


def test_restrictions(tiny, tmp_path):
    stock = mxlab.optimize(tiny, kv_bits=8.5, engine="llama.cpp", **RUN)
    assert "-ctk q8_0 -ctv q8_0" in stock.attrs["needs"]
    mixed = mxlab.optimize(tiny, kv_bits=8, weight_bits=5, engine="llama.cpp", out=tmp_path / "a b", **RUN).attrs[
        "needs"
    ]
    assert "runs in llama.cpp with -fa on -ctk q4_0 -ctv q4_0, on CUDA, Metal, Vulkan, CPU" in mixed
    assert str(tmp_path / "a b" / "plan.toml") in shlex.split(mixed.splitlines()[-1])
    uniform = mxlab.table(mxlab.optimize(tiny, weight_bits=5, candidates="mxfp4,q4_0,q8_0", uniform=True, **RUN))
    assert uniform["weights"].iloc[-1] == "q4_0"
    hardware = mxlab.optimize(tiny, kv_bits=5.5, engine="hardware", **RUN).attrs["plan_rules"]
    assert all(rule[2:].startswith(("mx", "nvfp4")) for rule in hardware.splitlines())


def test_a_plan_for_llama_cpp_exports(tiny, tmp_path):
    results = mxlab.optimize(tiny, weight_bits=5, engine="llama.cpp", candidates="q4_0:gptq,q5_0", out=tmp_path, **RUN)
    file = mxlab.export(tiny, plan=tmp_path / "plan.toml", out=tmp_path / "m.gguf", quiet=True)
    assert mxlab.sweep(tiny, against=file, **RUN)["kl"][-1].item() == pytest.approx(
        mxlab.table(results)["kl"].iloc[-1], rel=1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_bits": 4, "candidates": "mxfp4,q8_0"}, r"least possible .* is 4\.25$"),
        ({"weight_bits": 1}, r"least possible .* is 2\.\d+$"),
        ({"max_kl": 1e-9, "candidates": "q4_0"}, "the least that these candidates can promise"),
        ({}, "give kv_bits"),
        ({"kv_bits": 5, "max_kl": 1}, "or else max_kl"),
        ({"kv_bits": 5, "candidates": "q4_0,mxpf4"}, "did you mean 'mxfp4'"),
        ({"kv_bits": 5, "candidates": "nvfp4", "engine": "llama.cpp"}, "can't run 'nvfp4'"),
        ({"kv_bits": 5, "candidates": "iq4_nl", "engine": "llama.cpp"}, "can't run 'iq4_nl'"),
        ({"kv_bits": 5, "candidates": "q4_0", "engine": "hardware"}, "not a hardware"),
    ],
)
def test_refusals(tiny, options, message):
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.optimize(tiny, **options, **RUN)


@pytest.mark.parametrize("candidate", ["q4_0", "nvfp4:variant=compressed_tensors"])
def test_the_printed_export_command_runs(tiny, tmp_path, monkeypatch, candidate):
    monkeypatch.chdir(tmp_path)
    advice = mxlab.optimize(tiny, weight_bits=4.6, candidates=candidate, out="a $plan", **RUN).attrs["needs"]
    words = shlex.split(advice.rpartition(" with: mxlab ")[2])
    assert CliRunner().invoke(cli.app, words, catch_exceptions=False).exit_code == 0 and (tmp_path / words[-1]).exists()
