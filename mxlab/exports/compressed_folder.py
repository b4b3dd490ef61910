"""compressed-tensors folders, with NVFP4 or MXFP4 weights."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mxlab.checkpoints import safetensors_files
from mxlab.checkpoints.tensor import Tensor
from mxlab.engine.quantizers import Quantizers
from mxlab.errors import InputError
from mxlab.exports import side_files, tensors
from mxlab.formats import structs
from mxlab.formats.arithmetic import CompressedTensors
from mxlab.formats.format import Format
from mxlab.formats.geometry import Geometry
from mxlab.formats.layouts import Layout
from mxlab.models import naming
from mxlab.models.architecture import EMBEDDING, HEAD, LAYER_EMBEDDING
from mxlab.models.model import Model, stored_tensors
from mxlab.plans.placements import Placement
from mxlab.plans.slots import slots, tensor_name

TARGET = "compressed-tensors"
SHARD_BYTES = 2**30
LEAST_NORMAL_SCALE_CODE = 8
_TOO_SMALL = "block scales under 2^-6, which vLLM's Marlin kernel reads as zero; use nvfp4"
_NOT_PACKED = {
    "gpt2": "its layers are convolutions to transformers, and that library packs only linear ones",
    "gpt_oss": "vLLM reads its experts only in their published form",
}
_SCHEMES: dict[Any, tuple[str, dict[str, Any]]] = {
    structs.NVFP4: (
        "nvfp4-pack-quantized",
        {"group_size": 16, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    ),
    structs.MXFP4: ("mxfp4-pack-quantized", {"group_size": 32, "strategy": "group", "scale_dtype": "torch.uint8"}),
}


class _Stored(NamedTuple):
    """A tensor of the folder. `name` is the decoder's for it."""

    name: str
    tensor: Tensor
    placed: Placement | None


def _contents(model: Model, placements: Mapping[str, Placement | None]) -> dict[str, _Stored]:
    """Under the source's own names, and with all that it holds beside the text model."""
    found = {}
    for stored, tensor in stored_tensors(model.path).items():
        # vLLM takes packed experts one by one.
        parts = naming.unstacked(stored, tensor)
        is_packed = any(placements.get(naming.decoder_name(own)) for own in parts)
        for own, part in (parts if is_packed else {stored: tensor}).items():
            if (name := naming.decoder_name(own)) != HEAD or HEAD in placements:
                found[own] = _Stored(name, part, placements.get(name))
    for name in sorted({EMBEDDING, HEAD} & placements.keys() - {own.name for own in found.values()}):
        found[name if name == HEAD else f"model.{name}"] = _Stored(name, tensors.source(model, name), placements[name])
    return found


def _ignored(contents: Mapping[str, _Stored]) -> list[str]:
    """The linear layers that stay as they are. Loaders move a tower's prefix, so a pattern names it."""
    plain = {stored: own for stored, own in contents.items() if not own.placed and len(own.tensor.shape) == 2}
    towers = {found[1] for own in plain.values() if (found := naming.NOT_TEXT.match(own.name))}
    names = [
        stored.removesuffix(".weight")
        for stored, own in plain.items()
        if not (naming.NOT_TEXT.match(own.name) or own.name.startswith("embed_"))
    ]
    tied = [] if any(own.name == HEAD for own in contents.values()) else ["lm_head"]
    return [*names, *tied, *(rf"re:(.*\.)?{tower}\..*" for tower in sorted(towers))]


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
    if reason := _NOT_PACKED.get(architecture.family):
        raise InputError(f"a {TARGET} folder can't hold this model, since {reason}; write a .gguf file")
    needed = "gelu_tanh" if architecture.family.startswith("gemma") else "silu"
    if architecture.activation != needed:
        raise InputError(f"vLLM runs this family only with {needed}, and this model has {architecture.activation}")
    if architecture.family == "qwen2" and len({layer.mixer.kind for layer in architecture.layers}) > 1:
        raise InputError("vLLM runs qwen2 with a sliding window in all layers or in none")
    _check_fused(model, placements)
    experts = [slot for slot in slots(architecture, "weights") if ".experts." in slot.name]
    states = {(slot.layer, tensor_name(architecture, slot) in placements) for slot in experts}
    if len(states) > len({slot.layer for slot in experts}):
        raise InputError("vLLM needs all of a layer's experts packed, or none")
    for placed in placements.values():
        fmt = placed.recipe.format
        if fmt.ggml == structs.NVFP4 and fmt.layout == "ggml" and not fmt.tensor_scale:
            raise InputError(f"{placed.recipe.text!r} gives most weights {_TOO_SMALL}")


def checked_settings(model: Model, placements: Mapping[str, Placement]) -> dict[str, Any]:
    """The folder's quantization_config, if vLLM runs these placements as they are."""
    if model.path.is_file():
        raise InputError(f"a {TARGET} folder needs the model's config.json, which a GGUF file lacks")
    if {EMBEDDING, LAYER_EMBEDDING} & placements.keys():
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
    }


def _arrays(quantizers: Quantizers, stored: str, content: _Stored) -> dict[str, np.ndarray]:
    name, tensor, placed = content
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


def _byte_count(content: _Stored) -> int:
    _, tensor, placed = content
    bits = Geometry(placed.recipe.format, tensor.shape).stored_bits if placed else tensor.size * tensor.bits
    return round(bits) // 8


def prepare(quantizers: Quantizers, placements: Mapping[str, Placement | None]) -> tensors.Prepared:
    """Check everything, and say how to write the folder."""
    model, quantized = quantizers.model, {name: placed for name, placed in placements.items() if placed}
    settings, contents = checked_settings(model, quantized), _contents(model, placements)
    config = safetensors_files.read_json(model.path / "config.json")
    config["quantization_config"] = settings | {"ignore": _ignored(contents)}
    for own in (config, config.get("text_config") or {}):
        own["tie_word_embeddings"] = HEAD not in placements
    side_files.fetch(model)

    def write(folder: Path) -> Iterator[int]:
        folder.mkdir()
        names, shard, shards = list(contents), dict[str, np.ndarray](), list[list[str]]()
        for name in names:
            shard |= _arrays(quantizers, name, contents[name])
            if name == names[-1] or sum(array.nbytes for array in shard.values()) > SHARD_BYTES:
                safetensors_files.write_file(folder / str(len(shards)), shard, {"format": "pt"})
                shards, shard = [*shards, list(shard)], {}
            yield int(contents[name].name in placements)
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

    return tensors.Prepared(lambda: sum(map(_byte_count, contents.values())), write)
