"""GGUF files for llama.cpp and its ROCmFPX fork."""

import contextlib
import tempfile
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
from mxlab.exports import gguf_architecture, gguf_keys, gguf_tensors, tensors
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
_FILE_TYPES = {f"Q{bits}_K": f"MOSTLY_Q{bits}_K_S" for bits in (3, 4, 5)} | {
    "MXFP4": "MOSTLY_MXFP4_MOE",
    "F32": "ALL_F32",
}
_ROCM_FILE_TYPES = {100: 100, 101: 103}
_KINDS = {family: kind for kind, family in gguf_settings.FAMILIES.items()} | {"mistral": "llama"}
_WITH_TENSOR_SCALES = ("llama", "mistral", "qwen2", "qwen3")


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


def aligned(size: float) -> int:
    return gguf.GGUFWriter.ggml_pad(round(size), gguf.GGUF_DEFAULT_ALIGNMENT)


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
    family, scaled = model.architecture.family, [placed for placed in placements if placed.recipe.format.tensor_scale]
    if scaled and family not in _WITH_TENSOR_SCALES:
        raise InputError(f"mxlab writes no tensor scales into a {family} file; add tensor_scale=none")
    scaled = [placed for placed in scaled if placed.name.startswith("mlp.")]
    if any(f"layers.{placed.layer}.{placed.name}.bias" in model.tensors for placed in scaled):
        raise InputError(f"{TARGET} misapplies a tensor scale beside an MLP's bias; add tensor_scale=none")
    return "llama" if scaled and family == "qwen2" else _KINDS[family]


class _Entry(NamedTuple):
    """A tensor of the file, or one expert of it. `read` gives its data, then its tensor scale's if it has one."""

    type_id: int
    byte_count: int
    is_scaled: bool
    read: Callable[[], list[np.ndarray]]


class _Entries:
    def __init__(self, quantizers: Quantizers, placements: Mapping[str, Placement | None]) -> None:
        self.quantizers, self.model, self.placements = quantizers, quantizers.model, placements
        self.architecture, self.source = self.model.architecture, _source(self.model)
        self.kind = architecture_name(self.model, filter(None, placements.values()))

    def _in_row_order(self, name: str, rows: np.ndarray) -> np.ndarray:
        return gguf_tensors.in_row_order(self.architecture, self.kind, name, rows)

    def _quantized(self, name: str, placed: Placement) -> _Entry:
        fmt, shape = placed.recipe.format, tensors.source(self.model, name).shape
        kind, geometry = type_id(placed.recipe, shape[1]), Geometry(fmt, shape)
        if fmt.tensor_scale and placed.site != "weights":
            raise InputError(f"{TARGET} has no tensor scale for the {placed.site}; add tensor_scale=none")

        def read() -> list[np.ndarray]:
            packed = Layout(geometry, "ggml" if fmt.ggml else None).pack(tensors.codes(self.quantizers, name, placed))
            data, scale = np.split(np.frombuffer(packed, np.uint8), [round(geometry.block_bits) // 8])
            rows = self._in_row_order(name, data.reshape(shape[0], -1))
            return [rows, scale] if fmt.tensor_scale else [rows]

        return _Entry(kind, round(geometry.block_bits) // 8, fmt.tensor_scale, read)

    def _kept(self, name: str) -> _Entry:
        """A tensor without a recipe, in the type that it has."""
        tensor = tensors.source(self.model, name)
        tensors.check_unpacked(name, tensor)
        kind = 0 if gguf_layout.is_float32(name, tensor.shape) else _PLAIN_IDS.get(tensor.kind, 0)
        dtype = np.dtype(gguf_files.PLAIN_TYPES[kind])

        def read() -> list[np.ndarray]:
            values = gguf_tensors.stored_values(self.architecture, name, tensor.read().astype(dtype, copy=False))
            return [self._in_row_order(name, values)]

        return _Entry(kind, tensor.size * dtype.itemsize, False, read)

    def _carried_over(self, stored: str, name: str) -> _Entry:
        """A GGUF source's quantized bytes."""
        (kind, raw), scale = self.source.raw[stored], None
        if self.architecture.family != "gemma4":  # where such a name is its router's
            scale = self.source.tensors.get(stored.removesuffix("weight") + "scale")

        def read() -> list[np.ndarray]:
            is_renamed = self.source.metadata["general.architecture"] != self.kind
            rows = self._in_row_order(name, raw.read()) if is_renamed else raw.read()
            return [rows, scale.read().astype(np.float32)] if scale else [rows]

        return _Entry(kind, raw.size, scale is not None, read)

    def of(self, stored: str, names: list[str]) -> _Entry:
        in_source = gguf_tensors.stored_name(self.architecture, self.model.head_name) if names == [HEAD] else stored
        if in_source in self.source.raw and not any(self.placements[name] for name in names):
            return self._carried_over(in_source, names[0])
        parts = [self._quantized(name, own) if (own := self.placements[name]) else self._kept(name) for name in names]
        if len({part.type_id for part in parts}) > 1:
            raise InputError(f"{TARGET} holds a layer's experts in one tensor, {stored}, so they need one type")
        if len(parts) == 1:
            return parts[0]
        size = sum(part.byte_count for part in parts)
        return _Entry(parts[0].type_id, size, False, lambda: [np.concatenate([part.read()[0] for part in parts])])


def _source(model: Model) -> Contents:
    """A GGUF source's contents; empty for a folder."""
    if not model.path.is_file():
        return Contents()
    contents = gguf_files.open_gguf(model.path)
    for name in contents.tensors:
        if not gguf_layout.is_read(model.architecture, name):
            raise InputError(f"export would lose the tensor {name} of {model.name}")
    return contents


def _write_header(writer: gguf_keys.Writer, path: Path) -> None:
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def prepare(
    quantizers: Quantizers, placements: Mapping[str, Placement | None], overrides: gguf_keys.Keys
) -> tensors.Prepared:
    """Check everything, and say how to write the file."""
    model, found = quantizers.model, _Entries(quantizers, placements)
    tensors.check_biases(model, TARGET)
    stacks = gguf_tensors.stacks(model.architecture, placements)
    entries = {stored: found.of(stored, names) for stored, names in stacks.items()}
    if found.source.files:
        keys, stored_divisors = (
            gguf_keys.copied(found.source, found.kind),
            found.source.tensors.get(gguf_settings.DIVISORS),
        )
        divisors = stored_divisors.read() if stored_divisors else None
    else:
        keys, divisors = gguf_architecture.settings(model, found.kind, stacks)
        keys |= gguf_keys.side_data(model)
    keys |= {gguf_settings.CHANNEL_ORDER: list(model.channel_order)} if model.channel_order else {}
    declared: list[tuple[str, tuple[int, ...], int, Any]] = []
    for stored, entry in entries.items():
        shape = gguf_tensors.stored_shape(stacks[stored], tensors.source(model, stacks[stored][0]).shape)
        declared.append((stored, shape, entry.byte_count, entry.type_id))
        if entry.is_scaled:
            scales = shape[:-2] or (1,)
            declared.append((stored.removesuffix("weight") + "scale", scales, 4 * scales[0], 0))
    declared += [] if divisors is None else [(gguf_settings.DIVISORS, divisors.shape, divisors.nbytes, 0)]

    def new_writer() -> gguf_keys.Writer:
        writer = gguf_keys.Writer(None, found.kind)
        writer.add_keys(keys | overrides)
        writer.add_file_type(_file_type([entries[name].type_id for name in stacks if placements[stacks[name][0]]]))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for name, shape, size, kind in declared:
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
        return writer

    def byte_count() -> int:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.closing(new_writer()) as writer:
                _write_header(writer, header := Path(folder) / "header.gguf")
            return aligned(header.stat().st_size) + sum(aligned(size) for _, _, size, _ in declared)

    def write(path: Path) -> Iterator[int]:
        with contextlib.closing(new_writer()) as writer:
            _write_header(writer, path)
            for stored, entry in entries.items():
                for data in entry.read():
                    writer.write_tensor_data(np.ascontiguousarray(data).view(np.uint8))
                yield len(stacks[stored])
            if divisors is not None:
                writer.write_tensor_data(divisors)

    return tensors.Prepared(byte_count, write)
