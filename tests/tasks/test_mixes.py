"""The presets of llama-quantize's mixes, against that program."""

import ctypes

import gguf
import numpy as np
import pytest

import mxlab
from mxlab.checkpoints import gguf_files
from mxlab.exports import gguf_tensors
from mxlab.models import synthetic
from mxlab.plans import mixes
from mxlab.plans.slots import tensor_name
from tests.helpers import cases, experiment_of, gaussian, run, weight_like

WIDE = {"hidden_size": 256, "num_attention_heads": 8}
MODELS = {
    "qwen3_moe": WIDE | {"num_experts": 8, "moe_intermediate_size": 32},
    "gemma4": {"hidden_size": 256, "hidden_size_per_layer_input": 64},
    "qwen3_5_moe": WIDE | {"linear_key_head_dim": 32},
    "gpt2": {"n_embd": 256},
    "gpt_oss": {},
}


@pytest.mark.parametrize("name", cases(["deep", *MODELS], ["deep", "gemma4", "qwen3_5_moe"]))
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


@pytest.mark.parametrize(("name", "has_imatrix"), [("q6_k", False), ("q4_k", False), ("q4_k", True), ("q4_0", True)])
def test_a_preset_keeps_large_and_small_values_as_well_as_ggml_does(llama_cpp, name, has_imatrix):
    x, kind = weight_like(256, 512), gguf.GGMLQuantizationType[name.upper()]
    x /= x.std(1, keepdims=True)
    imatrix = np.exp(gaussian(512) / 2) if has_imatrix else None
    data = np.zeros((len(x), 512 // gguf.GGML_QUANT_SIZES[kind][0] * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    encoder = ctypes.CDLL(str(llama_cpp / "lib/libggml-base.so")).ggml_quantize_chunk
    encoder.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    encoder(kind, x.ctypes.data, data.ctypes.data, 0, *x.shape, imatrix.ctypes.data if has_imatrix else None)
    ours, theirs = mxlab.fake_quantize(x, mixes.as_ggml_weighs(name), imatrix=imatrix), gguf.dequantize(data, kind)
    for part in (np.abs(x) > 3, np.abs(x) <= 3):
        assert np.square(ours - x)[part].mean() < 1.15 * np.square(theirs - x)[part].mean()
