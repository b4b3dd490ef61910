"""The presets of llama-quantize's mixes, against that program."""

import pytest

import mxlab
from mxlab.checkpoints import gguf_files
from mxlab.exports import gguf_tensors
from mxlab.models import synthetic
from mxlab.plans import mixes
from mxlab.plans.slots import tensor_name
from tests.helpers import experiment_of, run

WIDE = {"hidden_size": 256, "num_attention_heads": 8}
MODELS = {
    "qwen3_moe": WIDE | {"num_experts": 8, "moe_intermediate_size": 32},
    "gemma4": {"hidden_size": 256, "hidden_size_per_layer_input": 64},
    "qwen3_5_moe": WIDE | {"linear_key_head_dim": 32},
    "gpt2": {"n_embd": 256},
    "gpt_oss": {},
}


@pytest.mark.parametrize("name", ["deep", *MODELS])
def test_types_and_sizes_are_llama_quantize_s(name, family, llama_cpp, tmp_path):
    if name == "deep":
        folder = synthetic.write_checkpoint(tmp_path / name, **WIDE, head_dim=32, num_hidden_layers=17)
    else:
        folder = family(name, **MODELS[name])[1]
    source, imatrix = mxlab.export(folder, weights="f16", out=tmp_path / "f16.gguf", quiet=True), tmp_path / "i.gguf"
    text = mxlab.bundled("data/calibration.txt")
    run(llama_cpp / "bin/llama-imatrix", "-m", source, "-f", text, "--chunks", 1, "-c", 64, "-o", imatrix)
    experiment = experiment_of(folder)
    architecture = experiment.architecture
    for mix in mixes.USUAL:
        run(llama_cpp / "bin/llama-quantize", "--imatrix", imatrix, source, file := tmp_path / "q.gguf", mix, 1)
        theirs = {stored: own.kind for stored, own in gguf_files.open_gguf(file).tensors.items() if own.is_quantized}
        configuration = experiment.planned(experiment.plan(mix))
        ours = {
            gguf_tensors.stored_name(architecture, tensor_name(architecture, placed.slot)): placed.recipe.name
            for placed in configuration.placements
        }
        assert {stored: own.removeprefix("ggml_") for stored, own in ours.items() if own != "f16"} == theirs, mix
        # The sizes count this one at 16 bits, and transformers saved it at 32.
        extra = sum(2 * own.size for stored, own in experiment.model.tensors.items() if "model_projection" in stored)
        assert experiment.sizes.of(configuration)["file_bytes"] + extra == pytest.approx(file.stat().st_size, abs=1500)
