"""An engine runs the model that a sweep measured, or the export is refused; and nothing beside the weights is lost."""

import json
import shutil
import struct

import gguf
import huggingface_hub
import ml_dtypes
import numpy as np
import pytest

import mxlab
from mxlab.checkpoints import gguf_files, safetensors_files
from mxlab.exports import gguf_keys
from mxlab.models import synthetic
from mxlab.models.model import open_model
from tests.helpers import SMALL, edited, experiment_of, in_layer, llama_perplexity, rewritten

TEXT = mxlab.bundled("data/evaluation.txt")
FUSED = [[f"self_attn.{part}_proj" for part in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]]
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def as_vllm_loads(folder, layer, names):
    """One matrix under the largest global scale, with Marlin's floor on block scales."""
    stored = safetensors_files.open_folder(folder)[0]
    packed, scales, divisors = (
        np.concatenate([stored[f"model.layers.{layer}.{name}.weight_{part}"].read() for name in names])
        for part in ("packed", "scale", "global_scale")
    )
    levels, scales = E2M1[np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)], np.float32(scales)
    return levels * np.where(scales < 2**-6, 0, scales).repeat(16, 1) / divisors.max()


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4:variant=compressed_tensors", "four_over_six", "nvfp4:gptq"])
def test_vllm_s_fused_weights_are_those_of_the_sweep(tiny, tmp_path, recipe):
    folder, experiment = (
        mxlab.export(tiny, weights=recipe, text=TEXT, out=tmp_path / "out", **SMALL),
        experiment_of(tiny),
    )
    placements = in_layer(experiment.uniform({"weights": recipe}), 1)
    for names in FUSED:
        swept = np.concatenate([experiment.quantizers.linear(placements["weights", name]).values for name in names])
        np.testing.assert_allclose(as_vllm_loads(folder, 1, names), swept, rtol=3e-7)
        if "gptq" not in recipe:
            joined = np.concatenate([experiment.model.load(f"layers.1.{name}.weight") for name in names])
            np.testing.assert_array_equal(swept, mxlab.fake_quantize(joined, recipe))


def test_separate_tensor_scales_on_request(tiny):
    experiment = experiment_of(tiny)
    for placed in experiment.uniform({"weights": "nvfp4:tensor_scale=separate"}).placements:
        alone = mxlab.fake_quantize(experiment.model.load(f"layers.{placed.layer}.{placed.name}.weight"), "nvfp4")
        np.testing.assert_array_equal(experiment.quantizers.linear(placed).values, alone)


@pytest.mark.parametrize(
    ("tensors", "recipe", "message"),
    [
        ("v_proj", "none", "splits such a group"),
        ("up_proj", "four_over_six", "splits such a group"),
        ("k_proj", "nvfp4:tensor_scale=none", "splits such a group"),
        ("gate_proj, up_proj", "nvfp4:tensor_scale=separate", "splits such a group"),
        ("down_proj", "ggml_nvfp4", "Marlin"),
        ("down_proj", "nvfp4:variant=compressed_tensors:tensor_scale=none", "Marlin"),
    ],
)
def test_plans_that_vllm_would_change(tiny, tmp_path, tensors, recipe, message):
    rules = {"site": "weights", "recipe": "nvfp4"}, {"site": "weights", "tensors": tensors, "recipe": recipe}
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.export(tiny, plan=mxlab.plan("split", *rules), out=tmp_path / "out", quiet=True)
    assert not list(tmp_path.iterdir())


def test_a_packed_head_is_a_target(tiny, tmp_path):
    folder = mxlab.export(tiny, weights="nvfp4", head="nvfp4", out=tmp_path / "out", quiet=True)
    config = json.loads((folder / "config.json").read_text())
    assert config["quantization_config"]["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]
    assert config["quantization_config"]["ignore"] == [] and config["tie_word_embeddings"] is False
    _, swept, exported = mxlab.table(mxlab.sweep(tiny, weights="nvfp4", head="nvfp4", against=folder, **SMALL))["kl"]
    assert exported == pytest.approx(swept, rel=1e-3)


@pytest.mark.parametrize("head", [{}, {"head": "none"}, {"head": "q8_0"}, {"head": "q4_0"}], ids=str)
def test_a_tied_table_in_a_sweep_and_in_llama_cpp(tiny, llama_cpp, tmp_path, head):
    file = mxlab.export(tiny, embedding="q4_0", out=tmp_path / "m.gguf", quiet=True, **head)
    results = mxlab.sweep(tiny, embedding="q4_0", against=file, context=128, quiet=True, **head)
    _, swept, exported = mxlab.table(results).itertuples()
    assert (exported.kl, exported.file_bytes) == pytest.approx((swept.kl, swept.file_bytes), rel=2e-3)
    assert swept.ppl == pytest.approx(llama_perplexity(llama_cpp, file, TEXT, context=128)[0], rel=2e-3)
    assert swept.Index == " ".join(["embedding=q4_0", *map("=".join, head.items())])
    assert swept.head == head.get("head", "q4_0")
    assert ("output.weight" in gguf_files.open_gguf(file).tensors) == (swept.head != "q4_0")


def test_a_plan_s_embedding_is_its_tied_head_too(tiny):
    results = mxlab.sweep(
        tiny, embedding="q4_0", head="q4_0", plan=mxlab.plan("p", {"site": "embedding", "recipe": "q4_0"}), **SMALL
    )
    np.testing.assert_array_equal(*results["kl_by_chunk"][1:])


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 2}}, "RoPE scaling"),
        ({"rope_scaling": YARN | {"truncate": False}}, "RoPE scaling"),
        ({"rope_scaling": YARN | {"attention_factor": 1.0}}, "RoPE scaling"),
        ({"hidden_act": "gelu"}, "activation gelu"),
    ],
)
def test_settings_that_llama_cpp_would_ignore(tiny, tmp_path, changes, message):
    with pytest.raises(mxlab.InputError, match=f"would ignore this model's {message}"):
        mxlab.export(edited(tiny, tmp_path / "m", **changes), weights="q8_0", out=tmp_path / "m.gguf")


def test_settings_that_llama_cpp_keeps(tiny, llama_cpp, tmp_path):
    scaling = YARN | {"beta_fast": 32, "truncate": True}
    folder = edited(tiny, tmp_path / "m", rope_scaling=scaling, original_max_position_embeddings=64)
    file = mxlab.export(folder, weights="bf16", out=tmp_path / "m.gguf", quiet=True)
    ours = mxlab.sweep(folder, k="none", context=128, quiet=True)["ppl"].item()
    assert ours == pytest.approx(llama_perplexity(llama_cpp, file, TEXT, context=128)[0], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "out", "message"),
    [("qwen3", "m.gguf", "o_proj.bias"), ("qwen3", "out", "o_proj.bias"), ("qwen2", "out", "sliding window")],
)
def test_models_that_an_engine_builds_otherwise(family, tmp_path, name, out, message):
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.export(family(name)[1], weights="mxfp4", out=tmp_path / out)


SIDE_FILES = {
    "tokenizer.model": "pieces",
    "chat_template.jinja": "{{ plain }}",
    "additional_chat_templates/tool-use.jinja": "{{ tools }}",
    "merges.txt": "a b",
    "LICENSE": "terms",
    "README.md": "---\nlicense: mit\ntags: [a, 2]\n---\n",
    "generation_config.json": '{"eos_token_id": [7, 8], "temperature": 1, "top_k": 20, "top_p": null}',
}


def with_files(tiny, folder, files):
    edited(tiny, folder, pad_token_id=-1)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_side_data_is_kept(tiny, llama_cpp, tmp_path):
    folder = with_files(tiny, tmp_path / "m", SIDE_FILES | {"pytorch_model.bin": "", "hf_quant_config.json": "{}"})
    out = mxlab.export(folder, weights="mxfp4", out=tmp_path / "out", quiet=True)
    written = {str(path.relative_to(out)): path for path in out.rglob("*") if path.is_file()}
    assert written.keys() == {*SIDE_FILES, "config.json", "tokenizer.json", "model.safetensors"}
    assert {name: written[name].read_text() for name in SIDE_FILES} == SIDE_FILES
    file = mxlab.export(folder, weights="q8_0", out=tmp_path / "m.gguf", quiet=True)
    keys = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    expected = {
        "tokenizer.chat_template": "{{ plain }}",
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "tokenizer.ggml.eos_token_id": 7,
        "tokenizer.ggml.eot_token_id": 8,
        "general.license": "mit",
        "general.tags": ["a", "2"],
        "general.sampling.top_k": 20,
    }
    assert expected.items() <= keys.items() and "tokenizer.ggml.padding_token_id" not in keys
    assert llama_perplexity(llama_cpp, file, TEXT, context=64, chunks=1)[0] > 1


@pytest.mark.parametrize(
    "templates", [[{"name": "default", "template": "T"}, None, {"name": 3}], {"default": "T"}, "T"]
)
def test_metadata_in_odd_forms(tiny, tmp_path, templates):
    settings = {"chat_template": templates, "eos_token": {"content": "a"}, "bos_token": 5, "add_eos_token": "no"}
    files = {"tokenizer_config.json": "\ufeff" + json.dumps(settings), "README.md": "---\n: [\n---\n"}
    file = mxlab.export(with_files(tiny, tmp_path / "m", files), weights="q8_0", out=tmp_path / "m.gguf", quiet=True)
    keys = gguf_files.open_gguf(file).metadata
    assert keys["tokenizer.chat_template"] == "T"
    assert keys["tokenizer.ggml.eos_token_id"] == synthetic.byte_tokenizer().token_to_id("a")


def test_a_hub_model_s_side_files_are_fetched(tiny, tmp_path, monkeypatch):
    remote, cached = with_files(tiny, tmp_path / "remote", SIDE_FILES), tmp_path / "snapshots" / "abc"

    def download(name, allow_patterns=None, ignore_patterns=None, **_):
        names = [str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file()]
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for own in huggingface_hub.utils.filter_repo_objects(names, **patterns):
            (cached / own).parent.mkdir(exist_ok=True, parents=True)
            if not (cached / own).exists():
                shutil.copyfile(remote / own, cached / own)
        return cached

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    out = mxlab.export("some/model", weights="mxfp4", out=tmp_path / "out", quiet=True)
    assert {name: (out / name).read_text() for name in SIDE_FILES} == SIDE_FILES


def test_a_gguf_source_keeps_its_keys_and_its_other_tensors_to_the_byte(tiny, tmp_path):
    first = mxlab.export(tiny, weights="nvfp4", embedding="q8_0", out=tmp_path / "first.gguf", quiet=True)
    odd = {"tokenizer.empty": struct.pack("<IIQ", 9, 8, 0), "tokenizer.latin": struct.pack("<IQ", 8, 1) + b"\xe9"}
    odd["general.author"] = struct.pack("<IQ", 8, 1) + b"A"
    source = rewritten(first, tmp_path / "source.gguf", **{key: gguf_keys.Verbatim(x) for key, x in odd.items()})
    plan = mxlab.plan("one", {"site": "weights", "tensors": "down_proj", "recipe": "q4_0"})
    out = mxlab.export(source, plan=plan, out=tmp_path / "out.gguf", quiet=True)
    assert all(key.encode() + value in out.read_bytes() for key, value in odd.items())
    before, after = (
        {t.name: t.data.tobytes() for t in gguf.GGUFReader(file).tensors if "ffn_down" not in t.name}
        for file in (source, out)
    )
    assert before == after and set(open_model(out).quantized_as) == {"nvfp4", "q4_0", "q8_0"}


def test_a_choice_of_bos_reaches_llama_cpp(tiny, llama_cpp, tmp_path):
    folder = edited(tiny, tmp_path / "m", bos_token_id=9)
    file = mxlab.export(folder, weights="bf16", bos=True, out=tmp_path / "m.gguf", quiet=True)
    ours = mxlab.sweep(folder, k="none", bos=True, context=128, quiet=True)["ppl"].item()
    assert ours == pytest.approx(llama_perplexity(llama_cpp, file, TEXT, context=128)[0], rel=1e-3)
    with pytest.raises(mxlab.InputError, match="would ignore this choice of bos"):
        mxlab.export(folder, weights="mxfp4", bos=True, out=tmp_path / "out")


def test_what_a_file_cannot_keep_is_refused(tiny, tmp_path):
    packed = mxlab.export(tiny, weights="mxfp4", out=tmp_path / "packed", quiet=True)
    with pytest.raises(mxlab.InputError, match="can't carry over"):
        mxlab.export(packed, embedding="q8_0", out=tmp_path / "m.gguf")
    by_layer = [{"site": "v", "layers": i, "recipe": f"{name}:rotate=64"} for i, name in enumerate(("q4_0", "q8_0"))]
    with pytest.raises(mxlab.InputError, match="can't store v="):
        mxlab.export(tiny, plan=mxlab.plan("p", *by_layer), embedding="q8_0", out=tmp_path / "m.gguf")
