"""compressed-tensors folders, with NVFP4 or MXFP4 weights."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from mxlab.checkpoints import safetensors_files
from mxlab.engine.quantizers import Quantizers
from mxlab.errors import InputError
from mxlab.exports import side_files, tensors
from mxlab.formats import structs
from mxlab.formats.arithmetic import CompressedTensors
from mxlab.formats.format import Format
from mxlab.formats.geometry import Geometry
from mxlab.formats.layouts import Layout
from mxlab.models.architecture import EMBEDDING, HEAD
from mxlab.models.model import Model
from mxlab.plans.placements import Placement
from mxlab.plans.slots import slots

TARGET = "compressed-tensors"
SHARD_BYTES = 2**30
LEAST_NORMAL_SCALE_CODE = 8
_TOO_SMALL = "block scales under 2^-6, which vLLM's Marlin kernel reads as zero; use nvfp4"
_SCHEMES: dict[Any, tuple[str, dict[str, Any]]] = {
    structs.NVFP4: (
        "nvfp4-pack-quantized",
        {"group_size": 16, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    ),
    structs.MXFP4: ("mxfp4-pack-quantized", {"group_size": 32, "strategy": "group", "scale_dtype": "torch.uint8"}),
}


def _stored_name(name: str) -> str:
    return name if name == HEAD else f"model.{name}"


def _stored_scale(fmt: Format, tensor_scale: Any) -> np.ndarray:
    """The stored tensor scale divides."""
    scale = np.float32(1 if tensor_scale is None else tensor_scale)
    divides = isinstance(getattr(fmt.scheme, "arithmetic", None), CompressedTensors)
    return np.array([scale if divides else 1 / scale], np.float32)


def _scale_rule(placed: Placement | None) -> object:
    """Equal for fused weights that are stored alike, under the very same tensor scale."""
    if placed is None or not placed.recipe.format.tensor_scale:
        return placed is not None
    fmt = placed.recipe.format
    return placed.name if placed.recipe.separate_scales else (fmt.scheme, fmt.scheme.tensor_span(fmt))


def _check_fused(model: Model, placements: Mapping[str, Placement]) -> None:
    for slot in slots(model.architecture, "weights"):
        names = model.architecture.fused_with(slot.layer, slot.name)
        members = [placements.get(f"layers.{slot.layer}.{name}.weight") for name in names]
        if len(set(map(_scale_rule, members))) > 1:
            listed = ", ".join(
                f"{name}={placed.recipe if placed else 'none'}" for name, placed in zip(names, members, strict=True)
            )
            raise InputError(
                "vLLM fuses weights under one type and one tensor scale, "
                f"and layer {slot.layer} splits such a group: {listed}"
            )


def _check_runs_in_vllm(model: Model, placements: Mapping[str, Placement]) -> None:
    architecture = model.architecture
    tensors.check_biases(model, "vLLM")
    if architecture.activation != "silu":
        raise InputError(f"vLLM runs this family only with SiLU, and this model has {architecture.activation}")
    if architecture.family == "qwen2" and len({layer.mixer.kind for layer in architecture.layers}) > 1:
        raise InputError("vLLM runs qwen2 with a sliding window in all layers or in none")
    _check_fused(model, placements)
    for placed in placements.values():
        fmt = placed.recipe.format
        if fmt.ggml == structs.NVFP4 and fmt.layout == "ggml" and not fmt.tensor_scale:
            raise InputError(f"{placed.recipe.text!r} gives most weights {_TOO_SMALL}")


def checked_settings(model: Model, placements: Mapping[str, Placement]) -> dict[str, Any]:
    """The folder's quantization_config, if vLLM runs these placements as they are."""
    if model.path.is_file():
        raise InputError(f"a {TARGET} folder needs the model's config.json, which a GGUF file lacks")
    if EMBEDDING in placements:
        raise InputError(f"{TARGET} quantizes linear layers, and not the embedding")
    for name, placed in placements.items():
        fmt = placed.recipe.format
        if fmt.ggml not in _SCHEMES:
            raise InputError(
                f"{TARGET} has no type for {placed.recipe.text!r}; it takes NVFP4 and MXFP4, and .gguf takes more"
            )
        if Geometry(fmt, (width := tensors.source(model, name).shape[1],)).is_padded:
            raise InputError(
                f"the rows of {name}, of {width} values, don't hold whole blocks of {placed.recipe.text!r}"
            )
    kinds = {placed.recipe.format.ggml for placed in placements.values()}
    if len(kinds) > 1:
        raise InputError(f"a {TARGET} folder holds NVFP4 or MXFP4, and this plan has both")
    _check_runs_in_vllm(model, placements)
    name, scheme = _SCHEMES[kinds.pop()]
    linears = [*(f"layers.{slot.layer}.{slot.name}.weight" for slot in slots(model.architecture, "weights")), HEAD]
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False, **scheme}
    # vLLM's head is no Linear, so a packed one has to be named.
    targets = ["Linear", "lm_head"] if HEAD in placements else ["Linear"]
    return {
        "quant_method": TARGET,
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": targets, "format": name, "weights": weights, "input_activations": None}
        },
        "ignore": [_stored_name(linear).removesuffix(".weight") for linear in linears if linear not in placements],
    }


def _arrays(quantizers: Quantizers, name: str, placed: Placement | None) -> dict[str, np.ndarray]:
    tensor, stored = tensors.source(quantizers.model, name), _stored_name(name)
    if placed is None:
        return {stored: tensor.read()}
    fmt, (rows, width), encoded = placed.recipe.format, tensor.shape, tensors.codes(quantizers, name, placed)
    packed = np.frombuffer(Layout(Geometry(fmt, tensor.shape), "pairs").pack(encoded), np.uint8)
    scales = np.asarray(encoded.fields["scales"]).reshape(rows, -1)
    arrays = {f"{stored}_packed": packed[: rows * width // 2].reshape(rows, -1), f"{stored}_scale": scales}
    if fmt.ggml == structs.NVFP4:
        if ((scales > 0) & (scales < LEAST_NORMAL_SCALE_CODE)).any():
            raise InputError(f"{placed.recipe.text!r} gives {name} {_TOO_SMALL}")
        arrays[f"{stored}_global_scale"] = _stored_scale(fmt, encoded.tensor_scale)
        arrays[f"{stored}_scale"] = scales.view(ml_dtypes.float8_e4m3fn)
    return arrays


def prepare(quantizers: Quantizers, placements: Mapping[str, Placement | None]) -> Callable[[Path], Iterator[None]]:
    """Check everything, and return the function that writes, yielding after each tensor."""
    model, quantized = quantizers.model, {name: placed for name, placed in placements.items() if placed}
    config = {"quantization_config": checked_settings(model, quantized), "tie_word_embeddings": HEAD not in placements}
    config = safetensors_files.read_json(model.path / "config.json") | config
    side_files.fetch(model)

    def write(folder: Path) -> Iterator[None]:
        folder.mkdir()
        names, shard, shards = list(placements), dict[str, np.ndarray](), list[list[str]]()
        for name in names:
            shard |= _arrays(quantizers, name, placements[name])
            if name == names[-1] or sum(array.nbytes for array in shard.values()) > SHARD_BYTES:
                safetensors_files.write_file(folder / str(len(shards)), shard, {"format": "pt"})
                shards, shard = [*shards, list(shard)], {}
            yield
        files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
        for number, file in enumerate(files if len(files) > 1 else [safetensors_files.SINGLE]):
            (folder / str(number)).rename(folder / file)
        if len(files) > 1:
            index = {
                "metadata": {},
                "weight_map": {name: file for file, own in zip(files, shards, strict=True) for name in own},
            }
            (folder / safetensors_files.INDEX).write_text(json.dumps(index, indent=1), "utf-8")
        (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
        side_files.copy(model, folder)

    return write
