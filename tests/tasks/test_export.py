"""Exports, read back by mxlab, by llama.cpp and by compressed-tensors."""

import json

import gguf
import numpy as np
import pytest

import mxlab
from mxlab.exports import compressed_folder
from mxlab.models import synthetic
from mxlab.models.model import open_model
from tests.helpers import llama_perplexity

TEXT = mxlab.bundled("data/evaluation.txt")
RUN = {"text": TEXT, "context": 128, "chunks": 16, "calibration_chunks": 4, "quiet": True}


@pytest.mark.parametrize(
    "recipe", ["q4_0:imatrix:gptq", "q5_1", "mxfp4:scale=mse", "nvfp4", "rocmfp4", "rocmfp4_fast", "rocmfp6", "f16"]
)
def test_a_gguf_file_holds_what_the_sweep_measures(tiny, tmp_path, recipe):
    file = mxlab.export(tiny, weights=recipe, embedding="q8_0", out=tmp_path / "m.gguf", **RUN)
    swept, exported = (
        mxlab.table(mxlab.sweep(tiny, weights=recipe, embedding="q8_0", head="q8_0", against=file, **RUN))
        .iloc[1:]
        .itertuples()
    )
    assert exported.kl == pytest.approx(swept.kl, rel=1e-3)
    assert exported.weight_bits == pytest.approx(swept.weight_bits)


def test_the_gguf_package_reads_ggml_s_own_bytes(tiny, tmp_path):
    tensors = {
        t.name: t
        for t in gguf.GGUFReader(mxlab.export(tiny, weights="q4_0", out=tmp_path / "m.gguf", quiet=True)).tensors
    }
    weight = np.asarray(open_model(tiny).load("layers.1.mlp.down_proj.weight"))
    np.testing.assert_array_equal(
        tensors["blk.1.ffn_down.weight"].data, gguf.quantize(weight, gguf.GGMLQuantizationType.Q4_0)
    )


@pytest.mark.parametrize(
    ("name", "changes", "recipe"),
    [
        ("llama", {}, "q4_0"),
        ("llama", {}, "mxfp4"),
        ("llama", {"mlp_bias": False}, "nvfp4"),
        ("qwen2", {"use_sliding_window": False, "head_dim": 16}, "nvfp4"),
        ("qwen2", {"use_sliding_window": False, "head_dim": 16}, "iq4_nl"),
        ("qwen3", {"attention_bias": False}, "nvfp4:scale=mse"),
    ],
)
def test_llama_cpp_scores_an_export_as_mxlab_did(family, llama_cpp, tmp_path, name, changes, recipe):
    folder = family(name, intermediate_size=128, **changes)[1]
    base, file = (
        mxlab.export(folder, weights=own, out=tmp_path / f"{i}.gguf", quiet=True)
        for i, own in enumerate(("f16", recipe))
    )
    ours = mxlab.table(mxlab.sweep(folder, weights=recipe, **RUN)).iloc[-1]
    saved, sizes = ("--kl-divergence-base", tmp_path / "logits"), {"context": 128, "chunks": 16}
    llama_perplexity(llama_cpp, base, TEXT, *saved, **sizes)
    ppl, kl = llama_perplexity(llama_cpp, file, TEXT, *saved, "--kl-divergence", **sizes)
    assert kl == pytest.approx(ours["kl"], rel=0.03)
    assert ppl == pytest.approx(ours["ppl"], rel=0.005)


def test_from_gguf_to_gguf_with_k_quants(tmp_path):
    folder = synthetic.write_checkpoint(tmp_path / "wide", hidden_size=256)
    plan = mxlab.plan(
        "mix", {"site": "weights", "recipe": "q4_k"}, {"site": "weights", "tensors": "ffn_down", "recipe": "q6_k"}
    )
    source = mxlab.export(folder, weights="bf16", out=tmp_path / "source.gguf", quiet=True)
    files = [
        mxlab.export(model, plan=plan, out=tmp_path / f"{i}.gguf", quiet=True)
        for i, model in enumerate((folder, source))
    ]
    first, second = (
        {t.name: (t.tensor_type.name, t.data.tobytes()) for t in gguf.GGUFReader(file).tensors} for file in files
    )
    assert first == second
    assert [first[f"blk.0.ffn_{part}.weight"][0] for part in ("up", "down")] == ["Q4_K", "Q6_K"]


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4:variant=compressed_tensors", "nvfp4:tensor_scale=none", "mxfp4"])
def test_compressed_tensors_decodes_the_same_values(family, tmp_path, recipe):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    original, folder = family("qwen3", attention_bias=False)
    out = mxlab.export(folder, weights=recipe, out=tmp_path / "out", quiet=True)
    unpack = transformers.CompressedTensorsConfig(run_compressed=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=unpack, dtype=torch.bfloat16)
    theirs(input_ids=torch.ones((1, 2), dtype=torch.long))
    for names in ([f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"], ["layers.1.mlp.down_proj.weight"]):
        fused = np.concatenate([original.state_dict()[f"model.{name}"].numpy() for name in names])
        expected = np.asarray(mxlab.fake_quantize(fused, recipe))
        # That library decodes into bfloat16.
        np.testing.assert_allclose(
            np.concatenate([theirs.state_dict()[f"model.{name}"].float() for name in names]), expected, rtol=2**-7
        )
        np.testing.assert_allclose(np.concatenate([open_model(out).load(name) for name in names]), expected, rtol=3e-7)


def test_a_large_folder_is_sharded(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(compressed_folder, "SHARD_BYTES", 50_000)
    out = mxlab.export(tiny, weights="mxfp4", out=tmp_path / "out", quiet=True)
    assert len(set(json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].values())) > 2
    name = "layers.1.mlp.up_proj.weight"
    np.testing.assert_array_equal(open_model(out).load(name), mxlab.fake_quantize(open_model(tiny).load(name), "mxfp4"))


@pytest.mark.parametrize(
    ("out", "options", "named"),
    [
        ("m.gguf", {"weights": "q4_0:rotate=32"}, "rotate"),
        ("m.gguf", {"weights": "q4_0:awq"}, "awq"),
        ("m.gguf", {"weights": "nf4"}, "no type for 'nf4'"),
        ("m.gguf", {"weights": "mxfp4:block=16"}, "no type"),
        ("m.gguf", {"weights": "q4_k"}, "multiple of 256"),
        ("m.gguf", {"plan": "kivi"}, "k=kivi2"),
        ("m.gguf", {"weights": "q4_0,q8_0"}, "one recipe"),
        ("folder", {"weights": "q4_0"}, "no type for 'q4_0'"),
        ("folder", {"weights": "nvfp4:wush"}, "wush"),
    ],
)
def test_what_the_target_cannot_run_is_refused(tiny, tmp_path, out, options, named):
    with pytest.raises(mxlab.InputError, match=named):
        mxlab.export(tiny, out=tmp_path / out, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("out", ["m.gguf", "folder"])
def test_a_failed_write_leaves_nothing_and_a_finished_one_is_kept(tiny, tmp_path, monkeypatch, out):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("mxlab.exports.tensors.codes", interrupted)
        mxlab.export(tiny, weights="mxfp4", out=tmp_path / out, quiet=True)
    assert not list(tmp_path.iterdir())
    mxlab.export(tiny, weights="mxfp4", out=tmp_path / out, quiet=True)
    with pytest.raises(mxlab.InputError, match="exists already"):
        mxlab.export(tiny, weights="nvfp4", out=tmp_path / out)
