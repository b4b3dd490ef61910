"""Sweeps as users run them: options, sizes, plans, and the results folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mxlab
from mxlab.engine.measure import Measurer
from mxlab.models import synthetic
from mxlab.plans.slots import Slot
from tests.helpers import SMALL, experiment_of, run

TEXT = mxlab.bundled("data/evaluation.txt")


def test_the_dataset_and_its_files(tiny, tmp_path):
    results = mxlab.sweep(tiny, k=["mxfp8", "mxfp4"], v="mxfp4, nvfp4", out=tmp_path, **SMALL)
    assert results["kl"].dims == ("k", "v")
    assert results["kl"].sel(k="mxfp8", v="mxfp4") < results["kl"].sel(k="mxfp4", v="mxfp4")
    assert results["kl"].attrs["units"] == "nats"
    assert {"model_fingerprint", "token_hash", "jax_version", "device", "seed"} <= set(results.attrs)
    xr.testing.assert_identical(mxlab.open_results(tmp_path), results)
    rows = pd.read_csv(tmp_path / "results.csv")
    assert list(rows["k"]) == ["none", "mxfp8", "mxfp8", "mxfp4", "mxfp4"]
    tensor_scale = 32 / (2 * 64 * 128)
    assert list(rows["kv_bits"]) == [16, 6.25, 6.375 + tensor_scale, 4.25, 4.375 + tensor_scale]
    assert list(rows["cache_bytes"]) == [bits * 2 * 2 * 64 * 128 / 8 for bits in rows["kv_bits"]]
    assert (rows["kl"][0], rows["ppl_ratio"][0], rows["top1"][0]) == (0, 1, 1)
    assert rows["kl_predicted"].isna().all()
    assert {f"{name}.{kind}" for name in ("frontier", "heatmap") for kind in ("png", "svg", "pdf")} <= set(
        os.listdir(tmp_path / "plots")
    )


def test_sizes_count_padding_kept_tokens_tables_and_a_tied_tensor_once(tmp_path):
    folder = synthetic.write_checkpoint(tmp_path, head_dim=80)
    lists = {"k": "mxfp4", "v": "q8_0:block=16:sink=4:recent=12:center", "embedding": "q8_0", "head": "none,q8_0"}
    _, apart, tied = mxlab.table(mxlab.sweep(folder, **lists, **SMALL)).itertuples()
    assert (tied.k_bits, tied.v_bits) == (3 * 136 / 80, (48 * 9 + 16 * 16 + 16) / 64)
    assert tied.table_bytes == 2 * 2 * 80 * 2
    file = mxlab.export(folder, embedding="q8_0", out=tmp_path / "m.gguf", quiet=True)
    assert tied.file_bytes == pytest.approx(file.stat().st_size, abs=1000)
    assert apart.file_bytes - tied.file_bytes == 512 * 128 * 2


def test_shared_and_sliding_caches_count_what_they_hold(family):
    gemma, hybrid = (
        mxlab.table(mxlab.sweep(family(name)[1], kv="q8_0", **SMALL)).iloc[-1] for name in ("gemma4", "qwen3_5")
    )
    assert gemma["cache_bytes"] == 2 * 2 * (24 * 32 + 64 * 64) * 8.5 / 8
    assert hybrid["cache_bytes"] == 2 * 2 * 64 * 32 * 8.5 / 8


def test_rules_choose_by_layer_kind_and_name(family):
    experiment = experiment_of(family("gpt_oss")[1])
    plan = mxlab.plan(
        "mix",
        {"site": "kv", "recipe": "q8_0"},
        {"site": "k", "recipe": "q4_0", "attention": "sliding"},
        {"site": "weights", "recipe": "mxfp4", "layers": -1, "tensors": ["experts.2.*", "attn_output"]},
    )
    expected = {Slot(layer, site): "q8_0" for layer in (0, 1) for site in "kv"} | {Slot(0, "k"): "q4_0"}
    names = ["self_attn.o_proj", *(f"mlp.experts.2.{part}_proj" for part in ("gate", "up", "down"))]
    assert {slot: recipe.text for slot, recipe in plan.recipes(experiment.architecture).items()} == expected | {
        Slot(1, "weights", n): "mxfp4" for n in names
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama_cpp", {"k": "q4_0:rotate=64:order=interleaved", "v": "q4_0:rotate=64", "kv_bits": 4.5}),
        ("mxfp_kv_e4m3", {"k": "mxfp8_e4m3:scale=round:ties=even:rotate=32:order=interleaved", "kv_bits": 8.25}),
        ("KIVI", {"k": "kivi2:axis=tokens:recent=32", "v": "kivi2:recent=32", "kv_bits": (3 + 16) / 2}),
        ("STRIX", {"weights": "mixed", "embedding": "q8_0", "weight_bits": 4.25 + 0.25 * 2 / 12}),
        ("strix_lean", {"embedding": "q5_1", "head": "q5_1"}),
        ("coherent", {"weights": "rocmfp4", "weight_bits": 4.5}),
    ],
)
def test_presets(tiny, name, expected):
    assert mxlab.table(mxlab.sweep(tiny, plan=name, **SMALL)).iloc[-1][list(expected)].to_dict() == pytest.approx(
        expected
    )


def test_a_sweep_file_with_a_format_from_a_script(tiny, tmp_path):
    script = "import mxlab\ndef tight(blocks):\n    return abs(blocks).max(-1) / 4\n"
    (tmp_path / "rules.py").write_text(
        script + "mxlab.define_format('mine', element='e3m0', scale_type='f16', scale=tight)"
    )
    (tmp_path / "words.txt").write_text(TEXT.read_text()[2000:])
    options = f'model = "{tiny}"\ntext = "words.txt"\nkv = ["mine"]\n'
    (tmp_path / "s.toml").write_bytes(b"\xef\xbb\xbf" + options.replace("\n", "\r\n").encode())
    from_file = mxlab.sweep(tmp_path / "s.toml", define=tmp_path / "rules.py", **SMALL)
    mxlab.define_format("mine", element="e3m0", scale_type="f16", scale=lambda blocks: abs(blocks).max(-1) / 4)
    np.testing.assert_array_equal(
        from_file["kl"], mxlab.sweep(tiny, text=tmp_path / "words.txt", kv="mine", **SMALL)["kl"]
    )
    assert "def tight" in json.loads(from_file.attrs["definitions"])["recipes"]["k=mine"]["format"]["scale"]["source"]


def test_text_as_users_save_it_and_wikitext2_from_a_stand_in(tiny, tmp_path, monkeypatch):
    clean = TEXT.read_bytes()
    (tmp_path / "windows.txt").write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"))
    with zipfile.ZipFile(tmp_path / "wiki.zip", "w") as archive:
        archive.writestr("wikitext-2-raw/wiki.test.raw", clean)
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *names, **kind: asked.append((names, kind)) or tmp_path / "wiki.zip"
    )
    for text in (tmp_path / "windows.txt", "wikitext2"):
        np.testing.assert_array_equal(experiment_of(tiny, text=text).chunks, experiment_of(tiny).chunks)
    assert asked == [(("ggml-org/ci", "wikitext-2-raw-v1.zip"), {"repo_type": "dataset"})]


def test_bos_starts_each_chunk_only_if_the_tokenizer_adds_it(tiny, tmp_path):
    from tokenizers.processors import TemplateProcessing

    tokenizer, plain = synthetic.byte_tokenizer(), experiment_of(tiny).chunks.ravel()
    tokenizer.post_processor = TemplateProcessing("B $A", special_tokens=[("B", 400)])
    tokenizer.save(str(shutil.copytree(tiny, tmp_path / "m") / "tokenizer.json"))
    assert list(plain) == synthetic.byte_tokenizer().encode(TEXT.read_text()).ids[:128]
    assert experiment_of(tmp_path / "m").chunks.tolist() == [[400, *plain[:63]], [400, *plain[64:127]]]


@pytest.fixture
def measured(monkeypatch):
    """The labels of the configurations that really ran."""
    labels, original = [], Measurer.run
    monkeypatch.setattr(
        Measurer,
        "run",
        lambda self, job, *rest: labels.extend(c.label for c in job.configurations) or original(self, job, *rest),
    )
    monkeypatch.setattr("mxlab.plots.gallery.write_plots", lambda *_: {})
    return labels


def test_a_wider_grid_reuses_work_and_a_narrower_one_loses_none(tiny, tmp_path, measured):
    mxlab.sweep(tiny, k="mxfp4", out=tmp_path, **SMALL)
    wide = mxlab.sweep(tiny, k="mxfp4,q4_0", out=tmp_path, **SMALL)
    assert measured == ["baseline", "k=mxfp4", "k=q4_0"]
    assert not (tmp_path / "earlier").exists()
    mxlab.sweep(tiny, k="q4_0", out=tmp_path, **SMALL)
    xr.testing.assert_identical(mxlab.open_results(tmp_path / "earlier" / "1"), wide)


def test_a_redefined_format_and_a_damaged_piece_are_run_again(tiny, tmp_path, measured):
    first, second = (
        mxlab.sweep(tiny, k="f", formats={"f": {"element": e}}, out=tmp_path, **SMALL) for e in ("int3", "int6")
    )
    assert second["kl"][1] < first["kl"][1] / 10
    for piece in (tmp_path / "pieces").glob("*.npz"):
        piece.write_bytes(piece.read_bytes()[:200])
    xr.testing.assert_identical(
        mxlab.sweep(tiny, k="f", formats={"f": {"element": "int6"}}, out=tmp_path, **SMALL), second
    )


@pytest.mark.parametrize(
    "other", [{"chunks": 3}, {"seed": 1}, {"context": 32}, {"dtype": "bfloat16"}, {"calibration_chunks": 3}], ids=str
)
def test_other_settings_neither_mix_in_nor_destroy(tiny, tmp_path, measured, other):
    mxlab.sweep(tiny, k="q4_0:center", out=tmp_path, **SMALL)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(mxlab.InputError, match="other settings"):
        mxlab.sweep(tiny, k="q4_0:center", out=tmp_path, **SMALL | other)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_a_killed_run_resumes_to_the_same_numbers(tiny, tmp_path, measured):
    recipes = "mxfp4,q4_0,nvfp4,q5_1,mxfp4:rounding=stochastic"
    command = [
        sys.executable,
        "-m",
        "mxlab",
        "sweep",
        "--model",
        tiny,
        "--k",
        recipes,
        "--v",
        recipes,
        "--context",
        "64",
        "--chunks",
        "2",
    ]
    with subprocess.Popen(
        [*command, "--calibration-chunks", "2", "--out", tmp_path], stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and len(list(tmp_path.glob("pieces/[0-9a-f]*.npz"))) < 7:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    resumed = mxlab.sweep(tiny, k=recipes, v=recipes, out=tmp_path, **SMALL)
    assert len(measured) <= 21
    xr.testing.assert_equal(resumed, mxlab.sweep(tiny, k=recipes, v=recipes, **SMALL))


def test_chunks_are_sharded_over_four_devices(tiny, tmp_path):
    script = f"""
import jax, mxlab
from mxlab.models import attention
seen, attend = set(), attention.attend
def watched(*arguments):
    output = attend(*arguments)
    if not isinstance(output, jax.core.Tracer):
        seen.add((len(output.sharding.device_set), output.addressable_shards[0].data.shape[0]))
    return output
attention.attend = watched
results = mxlab.sweep({str(tiny)!r}, k="none,mxfp4:recent=2", weights="q4_0", method="both", context=64, chunks=8)
results.to_netcdf({str(tmp_path / "r.nc")!r})
assert seen == {{(4, 2)}}, seen
"""
    run(sys.executable, "-c", script, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"})
    sharded = mxlab.open_results(tmp_path / "r.nc")
    local = mxlab.sweep(tiny, k="none,mxfp4:recent=2", weights="q4_0", method="both", **SMALL | {"chunks": 8})
    for name in ("kl", "ppl", "kl_predicted"):
        np.testing.assert_allclose(sharded[name].sel(k="none"), local[name].sel(k="none"), rtol=1e-4)
        np.testing.assert_allclose(sharded[name], local[name], rtol=0.02)
