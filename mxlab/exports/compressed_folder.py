"""compressed-tensors folders, with NVFP4 or MXFP4 weights."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from mxlab.checkpoints import safetensors_files, source
from mxlab.engine.quantizers import Quantizers
from mxlab.errors import InputError
from mxlab.exports import tensors
from mxlab.formats import structs
from mxlab.formats.arithmetic import CompressedTensors
from mxlab.formats.geometry import Geometry
from mxlab.formats.layouts import Layout
from mxlab.models.architecture import EMBEDDING, HEAD
from mxlab.plans.rules import slots
from mxlab.plans.steps import Step

TARGET = "compressed-tensors"
SHARD_BYTES = 2**30
_SCHEMES: dict[Any, tuple[str, dict[str, Any]]] = {
    structs.NVFP4: (
        "nvfp4-pack-quantized",
        {"group_size": 16, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    ),
    structs.MXFP4: ("mxfp4-pack-quantized", {"group_size": 32, "strategy": "group", "scale_dtype": "torch.uint8"}),
}


def _stored_name(name: str) -> str:
    return name if name == HEAD else f"model.{name}"


def _settings(quantizers: Quantizers, steps: Mapping[str, Step]) -> dict[str, Any]:
    model = quantizers.model
    if EMBEDDING in steps:
        raise InputError(f"{TARGET} quantizes linear layers, and not the embedding")
    for name, step in steps.items():
        fmt = step.recipe.format
        if fmt.ggml not in _SCHEMES:
            raise InputError(
                f"{TARGET} has no type for {step.recipe.text!r}; it takes NVFP4 and MXFP4, and .gguf takes more"
            )
        if (width := model.tensors[name].shape[1]) % fmt.tile(0)[1] or Geometry(fmt, (width,)).padded != (width,):
            raise InputError(f"the rows of {name}, of {width} values, don't hold whole blocks of {step.recipe.text!r}")
    kinds = {step.recipe.format.ggml for step in steps.values()}
    if len(kinds) > 1:
        raise InputError(f"a {TARGET} folder holds NVFP4 or MXFP4, and this plan has both")
    name, scheme = _SCHEMES[kinds.pop()]
    linears = [*(f"layers.{slot.layer}.{slot.name}.weight" for slot in slots(model.architecture, "weights")), HEAD]
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False, **scheme}
    return {
        "quant_method": TARGET,
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "format": name, "weights": weights, "input_activations": None}
        },
        "ignore": [_stored_name(linear).removesuffix(".weight") for linear in linears if linear not in steps],
    }


def _arrays(quantizers: Quantizers, name: str, step: Step | None) -> dict[str, np.ndarray]:
    tensor, stored = quantizers.model.tensors[name], _stored_name(name)
    if step is None:
        return {stored: tensor.read()}
    fmt, (rows, width), encoded = step.recipe.format, tensor.shape, tensors.codes(quantizers, name, step)
    packed = np.frombuffer(Layout(Geometry(fmt, tensor.shape), "pairs").pack(encoded), np.uint8)
    scales = np.asarray(encoded.fields["scales"]).reshape(rows, -1)
    arrays = {f"{stored}_packed": packed[: rows * width // 2].reshape(rows, -1), f"{stored}_scale": scales}
    if fmt.ggml == structs.NVFP4:
        # The stored tensor scale divides.
        scale = np.float32(1 if encoded.tensor_scale is None else encoded.tensor_scale)
        divides = isinstance(getattr(fmt.scheme, "arithmetic", None), CompressedTensors)
        arrays[f"{stored}_global_scale"] = np.array([scale if divides else 1 / scale], np.float32)
        arrays[f"{stored}_scale"] = scales.view(ml_dtypes.float8_e4m3fn)
    return arrays


def prepare(quantizers: Quantizers, steps: Mapping[str, Step]) -> Callable[[Path], Iterator[None]]:
    """Check everything, and return the function that writes, yielding after each tensor."""
    model = quantizers.model
    if model.path.is_file():
        raise InputError(f"a {TARGET} folder needs the model's config.json, which a GGUF file lacks")
    config = safetensors_files.read_json(model.path / "config.json") | {"tie_word_embeddings": model.architecture.tied}
    config["quantization_config"] = _settings(quantizers, steps)

    def write(folder: Path) -> Iterator[None]:
        folder.mkdir()
        names, shard, shards = tensors.in_layer_order(model), dict[str, np.ndarray](), list[list[str]]()
        for name in names:
            shard |= _arrays(quantizers, name, steps.get(name))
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
        for file in (*source.TOKENIZER_FILES, "generation_config.json"):
            if (model.path / file).is_file():
                shutil.copyfile(model.path / file, folder / file)

    return write
