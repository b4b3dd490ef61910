"""GGUF files for llama.cpp and its ROCmFPX fork."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from mxlab.checkpoints import gguf_files
from mxlab.checkpoints.gguf_files import Contents
from mxlab.engine.quantizers import Quantizers
from mxlab.errors import InputError
from mxlab.exports import gguf_keys, tensors
from mxlab.formats.arithmetic import CompressedTensors
from mxlab.formats.catalogue import CATALOGUE
from mxlab.formats.geometry import Geometry
from mxlab.formats.layouts import Layout
from mxlab.models import gguf_layout, gguf_settings
from mxlab.models.architecture import HEAD
from mxlab.models.model import Model
from mxlab.plans.placements import Placement
from mxlab.recipes.recipe import Recipe

TARGET = "llama.cpp"
_ROCM_IDS = {CATALOGUE[name].format.ggml: type_id for type_id, name in gguf_files.ROCM_TYPES.items()}
_PLAIN_IDS = {np.dtype(dtype).name: type_id for type_id, dtype in gguf_files.PLAIN_TYPES.items()}
_CASTS = {"f16": "float16", "bf16": "bfloat16"}
_FILE_TYPES = {"Q4_K": "MOSTLY_Q4_K_S", "Q5_K": "MOSTLY_Q5_K_S", "MXFP4": "MOSTLY_MXFP4_MOE", "F32": "ALL_F32"}
_ROCM_FILE_TYPES = {100: 100, 101: 103}
_MODULES = {module: name for name, module in (gguf_layout.OUTER_NAMES | gguf_layout.LAYER_NAMES).items()}


def type_id(recipe: Recipe, width: int) -> int:
    """The ggml type that stores rows of `width` values under the recipe."""
    fmt = recipe.format
    tensors.check_stock(recipe, TARGET)
    if not (fmt.fields or fmt.tensor_scale) and str(fmt.element) in _CASTS:
        return _PLAIN_IDS[_CASTS[str(fmt.element)]]
    if fmt.ggml is None or isinstance(getattr(fmt.scheme, "arithmetic", None), CompressedTensors):
        raise InputError(f"GGUF has no type for {recipe.text!r}")
    if width % (block := fmt.tile(0)[1] * fmt.ggml.blocks):
        raise InputError(
            f"GGUF's {fmt.ggml.name} needs rows of a multiple of {block} values, and this model has rows of {width}"
        )
    return _ROCM_IDS.get(fmt.ggml) or gguf.GGMLQuantizationType[fmt.ggml.name]


def _stored_name(name: str) -> str:
    module, _, kind = name.rpartition(".")
    if not module.startswith("layers."):
        return f"{_MODULES[module]}.{kind}"
    _, index, module = module.split(".", 2)
    return f"blk.{index}.{_MODULES[module]}.{kind}"


def _in_file_order(model: Model, name: str, rows: np.ndarray) -> np.ndarray:
    """For a file of the architecture "llama"."""
    size, is_paired = model.architecture.attention(0).head_size, ".q_proj." in name or ".k_proj." in name
    return rows[gguf_layout.paired_rows(len(rows) // size, size)] if is_paired else rows


def _file_type(ids: list[int]) -> int:
    common = Counter(ids).most_common(1)[0][0]
    if common in gguf_files.ROCM_TYPES:
        return _ROCM_FILE_TYPES.get(common, gguf.LlamaFileType.GUESSED)
    name = gguf.GGMLQuantizationType(common).name
    return getattr(gguf.LlamaFileType, _FILE_TYPES.get(name, f"MOSTLY_{name}"), gguf.LlamaFileType.GUESSED)


def architecture_name(model: Model, placements: Iterable[Placement]) -> str:
    """llama.cpp (build 9222) ignores an MLP's tensor scales under "qwen2", and applies them after a bias.

    Qwen2 is Llama with biases in attention, so it can go by that name.
    """
    scaled = [placed for placed in placements if placed.recipe.format.tensor_scale and placed.name.startswith("mlp.")]
    if any(f"layers.{placed.layer}.{placed.name}.bias" in model.tensors for placed in scaled):
        raise InputError(f"{TARGET} misapplies a tensor scale beside an MLP's bias; add tensor_scale=none")
    return "llama" if scaled and model.architecture.family == "qwen2" else model.architecture.family


class _Entry(NamedTuple):
    """A tensor of the file. `read` gives its data, then that of its tensor scale if it has one."""

    type_id: int
    byte_count: int
    is_scaled: bool
    read: Callable[[], list[np.ndarray]]


def _quantized(quantizers: Quantizers, name: str, placed: Placement) -> _Entry:
    fmt, shape = placed.recipe.format, tensors.source(quantizers.model, name).shape
    kind, geometry = type_id(placed.recipe, shape[1]), Geometry(fmt, shape)
    if fmt.tensor_scale and placed.site != "weights":
        raise InputError(f"{TARGET} has no tensor scale for the {placed.site}; add tensor_scale=none")

    def read() -> list[np.ndarray]:
        packed = Layout(geometry, "ggml" if fmt.ggml else None).pack(tensors.codes(quantizers, name, placed))
        rows, scale = np.split(np.frombuffer(packed, np.uint8), [round(geometry.block_bits) // 8])
        return [rows.reshape(shape[0], -1), scale] if fmt.tensor_scale else [rows.reshape(shape[0], -1)]

    return _Entry(kind, round(geometry.block_bits) // 8, fmt.tensor_scale, read)


def _kept(model: Model, contents: Contents, name: str) -> _Entry:
    """A tensor without a recipe, in the type that it has. Only a GGUF source's quantized bytes can be carried over."""
    tensor, stored = tensors.source(model, name), _stored_name(model.head_name if name == HEAD else name)
    if stored not in contents.raw:
        kind = _PLAIN_IDS.get(tensor.kind, 0) if len(tensor.shape) > 1 else 0
        dtype = np.dtype(gguf_files.PLAIN_TYPES[kind])
        return _Entry(kind, tensor.size * dtype.itemsize, False, lambda: [tensor.read().astype(dtype, copy=False)])
    (kind, raw), scale = contents.raw[stored], contents.tensors.get(stored.removesuffix("weight") + "scale")

    def read() -> list[np.ndarray]:
        rows = raw.read()
        if contents.metadata["general.architecture"] == "llama":
            rows = rows[np.argsort(_in_file_order(model, name, np.arange(len(rows))))]
        return [rows, scale.read().astype(np.float32)] if scale else [rows]

    return _Entry(kind, raw.size, scale is not None, read)


def _source(model: Model) -> Contents:
    """A GGUF source's contents; empty for a folder."""
    if not model.path.is_file():
        return Contents()
    contents = gguf_files.open_gguf(model.path)
    written = {gguf_settings.DIVISORS, *map(_stored_name, [HEAD, *model.tensors])}
    for name in contents.tensors:
        if name not in written and not name.endswith("scale"):
            raise InputError(f"export would lose the tensor {name} of {model.name}")
    return contents


def prepare(
    quantizers: Quantizers, placements: Mapping[str, Placement | None], overrides: gguf_keys.Keys
) -> Callable[[Path], Iterator[None]]:
    """Check everything, and return the function that writes, yielding after each tensor."""
    model, contents = quantizers.model, _source(quantizers.model)
    tensors.check_biases(model, TARGET)
    writer = gguf_keys.Writer(None, architecture_name(model, filter(None, placements.values())))
    entries = {
        name: _quantized(quantizers, name, placed) if placed else _kept(model, contents, name)
        for name, placed in placements.items()
    }
    if contents.files:
        keys, stored_divisors = gguf_keys.copied(contents, writer.arch), contents.tensors.get(gguf_settings.DIVISORS)
        divisors = stored_divisors.read() if stored_divisors else None
    else:
        keys, divisors = gguf_keys.settings(model, writer.arch)
        keys |= gguf_keys.side_data(model)
    writer.add_keys(keys | overrides)
    writer.add_file_type(_file_type([entries[name].type_id for name, placed in placements.items() if placed]))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    def declare(name: str, shape: tuple[int, ...], size: int, kind: Any = 0) -> None:
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)

    for name, entry in entries.items():
        declare(_stored_name(name), tensors.source(model, name).shape, entry.byte_count, entry.type_id)
        if entry.is_scaled:
            declare(_stored_name(name).removesuffix("weight") + "scale", (1,), 4)
    if divisors is not None:
        declare(gguf_settings.DIVISORS, divisors.shape, divisors.nbytes)

    def write(path: Path) -> Iterator[None]:
        writer.write_header_to_file(path)
        try:
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, entry in entries.items():
                rows, *scale = entry.read()
                for data in (_in_file_order(model, name, rows) if writer.arch == "llama" else rows, *scale):
                    writer.write_tensor_data(np.ascontiguousarray(data).view(np.uint8))
                yield
            if divisors is not None:
                writer.write_tensor_data(divisors)
        finally:
            writer.close()

    return write
