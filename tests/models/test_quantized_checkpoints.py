"""Quantized safetensors, written here from their layouts' definitions or by their own libraries."""

import json
import shutil

import numpy as np
import pytest

import mxlab
from mxlab.models import decoder
from mxlab.models.model import open_model
from tests.helpers import assert_close, convert

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")
TOKENS = np.random.default_rng(0).integers(3, 257, (2, 60))
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rewritten(folder, target, rewrite, settings, settings_file="config.json"):
    """Returns the values that each rewritten weight stands for."""
    shutil.copytree(folder, target)
    torch.manual_seed(0)
    tensors, expected = safetensors_torch.load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj"))]:
        if done := rewrite(tensors[name]):
            del tensors[name]
            expected[name], parts = done
            tensors |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
    safetensors_torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    held = json.loads((folder / "config.json").read_text()) if settings_file == "config.json" else {}
    (target / settings_file).write_text(json.dumps(held | settings))
    return expected


def random_fp4(weight):
    packed = torch.randint(0, 256, (len(weight), weight.shape[1] // 2), dtype=torch.uint8)
    scales = (200 * torch.rand(len(weight), weight.shape[1] // 16)).to(torch.float8_e4m3fn)
    levels = torch.stack([E2M1[packed.long() % 16], E2M1[packed.long() // 16]], -1).flatten(1)
    return levels * scales.float().repeat_interleave(16, 1), packed, scales


def modelopt_nvfp4(weight):
    values, packed, scales = random_fp4(weight)
    return values * 3e-4, {
        "weight": packed,
        "weight_scale": scales,
        "weight_scale_2": torch.tensor(3e-4),
        "input_scale": torch.tensor(1.0),
    }


def compressed_nvfp4(weight):
    values, packed, scales = random_fp4(weight)
    return values / 3584, {
        "weight_packed": packed,
        "weight_scale": scales,
        "weight_global_scale": torch.tensor([3584.0]),
    }


def fp8(name, tile):
    def rewrite(weight):
        codes, spans = (
            (100 * weight).to(torch.float8_e4m3fn),
            [span or length for span, length in zip(tile, weight.shape, strict=True)],
        )
        scales = torch.rand([-(-length // span) for length, span in zip(weight.shape, spans, strict=True)]) / 50
        spread = torch.kron(scales, torch.ones(spans))[: len(weight), : weight.shape[1]]
        return codes.float() * spread, {"weight": codes, name: scales if any(tile) else scales[0, 0]}

    return rewrite


def declared(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


CASES = {
    "ModelOpt NVFP4": (modelopt_nvfp4, {"quantization": {"quant_algo": "NVFP4"}}, "hf_quant_config.json"),
    "ModelOpt FP8": (fp8("weight_scale", (0, 0)), declared("modelopt", quant_algo="FP8")),
    "compressed NVFP4": (compressed_nvfp4, declared("compressed-tensors", format="nvfp4-pack-quantized")),
    "compressed FP8 by row": (fp8("weight_scale", (1, 0)), declared("compressed-tensors", format="float-quantized")),
    "FP8 in ragged tiles": (fp8("weight_scale_inv", (48, 48)), declared("fp8", weight_block_size=[48, 48])),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_errors_by_tensor(family, tmp_path, case):
    original, folder = family("llama")
    expected = rewritten(folder, tmp_path / "q", *CASES[case])
    model = open_model(tmp_path / "q")
    results = mxlab.sweep(folder, against=tmp_path / "q", context=64, chunks=2, quiet=True).isel(configuration=-1)
    assert len(expected) == 14
    for name, values in expected.items():
        np.testing.assert_allclose(model.load(name.removeprefix("model.")), values, rtol=3e-7)
        exact = original.state_dict()[name]
        sqnr = 10 * torch.log10(exact.square().sum() / (exact - values).square().sum())
        assert results["checkpoint_sqnr"].sel(checkpoint_tensor=name.removeprefix("model.")) == pytest.approx(
            float(sqnr), abs=1e-3
        )
    assert ("weights only" in results["configuration"].item()) == (case == "ModelOpt NVFP4")


def test_gpt_oss_mxfp4_in_safetensors_and_gguf(family, llama_cpp_source, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def experts(stack):
        if stack.ndim != 3:
            return None
        count, inputs, outputs = stack.shape
        blocks = torch.randint(0, 256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32), {"_blocks": blocks, "_scales": scales}

    folder = family("gpt_oss")[1]
    values = rewritten(folder, tmp_path / "q", experts, declared("mxfp4"))
    (converted,) = convert(llama_cpp_source, "f32", tmp_path / "q")
    # llama.cpp rounds the ends of YaRN's ramp whatever the checkpoint said.
    for path, truncate in ((tmp_path / "q", False), (converted, True)):
        config = AutoConfig.from_pretrained(folder)
        config.rope_parameters["truncate"] = truncate
        model = AutoModelForCausalLM.from_pretrained(folder, config=config, attn_implementation="eager")
        assert not model.load_state_dict(values, strict=False).unexpected_keys
        with torch.no_grad():
            expected = model(input_ids=torch.tensor(TOKENS)).logits
        assert_close(decoder.logits(open_model(path), TOKENS), expected)


def test_nvfp4_tensor_scales_in_gguf(family, llama_cpp_source, tmp_path):
    rewritten(family("llama", intermediate_size=128)[1], tmp_path / "q", *CASES["ModelOpt NVFP4"])
    converted = open_model(*convert(llama_cpp_source, "f32", tmp_path / "q"))
    assert converted.tensors["layers.0.mlp.up_proj.weight"].kind == "nvfp4"
    assert_close(decoder.logits(converted, TOKENS), decoder.logits(open_model(tmp_path / "q"), TOKENS))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (declared("awq"), "awq"),
        (declared("compressed-tensors", format="pack-quantized"), "pack-quantized"),
        (declared("compressed-tensors", transform_config={"config_groups": {}}), "transform_config"),
        ({}, "weight"),
    ],
)
def test_other_quantizations_are_refused(family, tmp_path, settings, named):
    rewritten(family("llama")[1], tmp_path / "q", fp8("weight_scale", (0, 0)), settings)
    with pytest.raises(mxlab.InputError, match=named):
        open_model(tmp_path / "q")
