"""Every family's export, in llama.cpp and in transformers."""

import json

import numpy as np
import pytest

import mxlab
from mxlab.checkpoints import safetensors_files
from mxlab.engine import table_order
from mxlab.engine.setup import Setup
from mxlab.models import channel_order, decoder
from mxlab.models.model import open_model
from mxlab.recipes.statistics import Factor
from tests.helpers import assert_close, cases, edited, gaussian, llama_perplexity
from tests.models import families

TEXT = mxlab.bundled("data/evaluation.txt")
TOKENS = np.random.default_rng(0).integers(3, 257, (2, 64))
SQUARE = {"linear_key_head_dim": 32}
# Settings that llama.cpp can run.
CHANGES = {"mistral": {"sliding_window": None}, "qwen3_5": SQUARE, "qwen3_5_moe": SQUARE}
CHANGES["gpt_oss"] = {"rope_parameters": families.YARN | {"truncate": True}}
OTHERS = [name for name in families.MODELS if name not in ("llama", "qwen2", "qwen3")]


def folder_of(family, name, tmp_path):
    if name == "gpt_oss":
        return edited(family(name)[1], tmp_path / name, **CHANGES[name])
    return family(name, **CHANGES.get(name, {}))[1]


@pytest.mark.parametrize("name", cases(OTHERS, set(OTHERS) - {"mistral", "qwen3_moe", "qwen3_5"}))
def test_llama_cpp_scores_an_export_as_mxlab_does(family, llama_cpp, tmp_path, name):
    folder, run = folder_of(family, name, tmp_path), {"text": TEXT, "context": 64, "chunks": 64, "quiet": True}
    whole = mxlab.export(folder, head="f16", out=tmp_path / "whole.gguf", quiet=True)
    assert_close(decoder.logits(open_model(whole), TOKENS), decoder.logits(open_model(folder), TOKENS), 2e-3)
    recipes = {"weights": "q4_0", "embedding": "q8_0"} | ({"layer_embedding": "q4_0"} if name == "gemma4" else {})
    file = mxlab.export(whole, **recipes, head="q8_0", out=tmp_path / "m.gguf", quiet=True)
    baseline, swept, exported = mxlab.table(
        mxlab.sweep(folder, **recipes, head="q8_0", against=file, **run)
    ).itertuples()
    assert exported.kl == pytest.approx(swept.kl, rel=2e-3)
    # llama.cpp also rounds the inputs of quantized weights, and a random model's choice of experts then moves.
    for own, row, tolerance in ((whole, baseline, 0.002), (file, exported, 0.01)):
        assert llama_perplexity(llama_cpp, own, TEXT, context=64, chunks=64)[0] == pytest.approx(row.ppl, rel=tolerance)


def test_blocks_that_span_a_delta_net_s_heads(family, tmp_path):
    folder, name = family("qwen3_5", **SQUARE, linear_num_value_heads=8)[1], "layers.0.linear_attn.out_proj.weight"
    plan = mxlab.plan("p", {"site": "weights", "tensors": "out_proj", "recipe": "q6_k"})
    file = mxlab.export(folder, plan=plan, out=tmp_path / "m.gguf", quiet=True)
    assert_close(open_model(file).load(name), open_model(folder).load(name), 0.02)


def test_a_layer_s_experts_need_one_type(family, tmp_path):
    plan = mxlab.plan("p", {"site": "weights", "tensors": "experts.1.*", "recipe": "mxfp4"})
    for out, message in {"m.gguf": "need one type", "folder": "all of a layer's experts"}.items():
        with pytest.raises(mxlab.InputError, match=message):
            mxlab.export(family("qwen3_moe")[1], plan=plan, out=tmp_path / out)


@pytest.mark.parametrize("name", [name for name in OTHERS if name not in ("gpt2", "gpt_oss", "gemma4_moe")])
def test_transformers_loads_a_folder(family, tmp_path, name):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    folder = folder_of(family, name, tmp_path)
    out = mxlab.export(folder, weights="mxfp4", out=tmp_path / "out", quiet=True)
    unpack = transformers.CompressedTensorsConfig(run_compressed=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=unpack, dtype=torch.float32)
    assert_close(decoder.logits(open_model(out), TOKENS), theirs.float()(torch.tensor(TOKENS)).logits.detach())
    weight = next(own for own in open_model(out).tensors if own.endswith("up_proj.weight"))
    np.testing.assert_array_equal(
        open_model(out).load(weight), mxlab.fake_quantize(open_model(folder).load(weight), "mxfp4")
    )


@pytest.mark.parametrize(("name", "recipe"), [("gemma4_moe", "mxfp4"), ("qwen3_moe", "nvfp4")])
def test_experts_that_only_vllm_reads(family, tmp_path, capsys, name, recipe):
    folder, weight = family(name)[1], "layers.1.mlp.experts.3.down_proj.weight"
    out = mxlab.export(folder, weights=recipe, out=tmp_path / "out")
    assert "transformers 5.27 misreads" in capsys.readouterr().out
    expected = mxlab.fake_quantize(open_model(folder).load(weight), recipe)
    np.testing.assert_allclose(open_model(out).load(weight), expected, rtol=3e-7)


def test_a_folder_keeps_a_vision_tower(tiny, tmp_path):
    folder, tower = edited(tiny, tmp_path / "m"), {"model.visual.proj.weight": np.ones((4, 32), np.float32)}
    safetensors_files.write_file(folder / "tower.safetensors", tower, {})
    index = json.loads((folder / safetensors_files.INDEX).read_text())
    index["weight_map"] |= dict.fromkeys(tower, "tower.safetensors")
    (folder / safetensors_files.INDEX).write_text(json.dumps(index))
    out = mxlab.export(folder, weights="mxfp4", out=tmp_path / "out", quiet=True)
    assert safetensors_files.open_folder(out)[0]["model.visual.proj.weight"].read().sum() == 128
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    assert ignored == ["lm_head", r"re:(.*\.)?visual\..*"]


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
def test_channels_in_another_order_give_the_same_logits(family, name, monkeypatch):
    monkeypatch.setattr(table_order, "WORTHWHILE", np.inf)
    torch = pytest.importorskip("torch")
    theirs, folder = family(name, **({"tie_word_embeddings": True} if name == "llama" else {}))
    original = open_model(folder)
    moved = table_order.reordered(Setup(original), TOKENS)
    assert not np.array_equal(moved.load("norm.weight"), original.load("norm.weight"))
    assert_close(decoder.logits(moved, TOKENS), theirs(torch.tensor(TOKENS)).logits.detach())
    for key, tensor in channel_order.in_order(moved, ()).tensors.items():
        np.testing.assert_array_equal(tensor.read(), original.tensors[key].read())


def test_a_model_that_may_have_towers_keeps_its_channels(family):
    model = open_model(family("gemma3")[1])
    assert model.architecture.tied and not table_order.may_pay(model)


def test_channels_that_move_together_share_a_block_and_others_stay():
    random, noise = np.random.default_rng(0), gaussian(table_order.SAMPLED_ROWS, 128)
    kinds, signs = random.permutation(128) % 4, random.choice([-1, 1], 128)
    rows = np.float32((gaussian(len(noise), 4, seed=1) * [1, 2, 3, 4])[:, kinds] * signs + noise / 10)
    white = Factor(np.eye(128, dtype=np.float32), 10**4)
    order = table_order.best_order(rows, white, flips=True)
    assert (rows[:, np.abs(order) - 1] * np.sign(order)).reshape(-1, 32).std(1).max() < 0.2
    assert not table_order.best_order(noise, white, flips=True).size
