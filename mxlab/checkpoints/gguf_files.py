"""GGUF files, single or split. The header is parsed here because the gguf package refuses the forks' type ids."""

import math
import re
import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import gguf
import ml_dtypes
import numpy as np

from mxlab.checkpoints.tensor import Tensor, in_file
from mxlab.errors import InputError
from mxlab.formats import codec
from mxlab.formats.catalogue import CATALOGUE
from mxlab.formats.geometry import Geometry
from mxlab.formats.layouts import Layout

# The ROCmFPX fork's ids, and the catalogue's names for them.
ROCM_TYPES = {100: "rocmfp4", 101: "rocmfp4_fast", 102: "rocmfp6", 103: "rocmfp8", 104: "rocmfp3"}
AMBIGUOUS_TYPES = range(41, 45)
PLAIN_TYPES = {0: np.float32, 1: np.float16, 30: ml_dtypes.bfloat16}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


@dataclass
class Contents:
    """`spans` places each key's type and value in the first file. `raw` has a quantized tensor's id and bytes."""

    files: list[Path] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    spans: dict[str, slice] = field(default_factory=dict)
    raw: dict[str, tuple[int, Tensor]] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    header_bytes: int = 0


class _Header:
    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self.path, self.stream, self.left = path, stream, path.stat().st_size

    def room_for(self, size: int) -> None:
        if size > self.left:
            raise InputError(f"{self.path} is truncated or damaged: its header claims more than the file holds")

    def take(self, size: int) -> bytes:
        self.room_for(size)
        self.left -= size
        return self.stream.read(size)

    def numbers(self, code: str, count: int = 1) -> list[Any]:
        data = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind != _STRING and kind not in _NUMBERS:
            raise InputError(f"{self.path} is damaged: its header has a value of unknown type {kind}")
        self.room_for(count * 8 if kind == _STRING else count)
        return [self.text() for _ in range(count)] if kind == _STRING else self.numbers(_NUMBERS[kind], count)

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != _ARRAY:
            return self.values(kind, 1)[0]
        (item,), (count,) = self.numbers("I"), self.numbers("Q")
        return self.values(item, count)


def _block_layout(name: str, type_id: int) -> tuple[int, int]:
    """Values and bytes in a block."""
    if type_id in ROCM_TYPES:
        return 32, Layout(Geometry(CATALOGUE[ROCM_TYPES[type_id]].format, (32,))).byte_count
    if type_id in AMBIGUOUS_TYPES:
        raise InputError(
            f"tensor {name} has the type id {type_id}, which is ambiguous: llama.cpp and its forks disagree on it"
        )
    if type_id not in gguf.GGML_QUANT_SIZES:
        raise InputError(f"tensor {name} has the unknown type id {type_id}")
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(type_id)]


def _decoded(type_id: int, data: np.ndarray, width: int) -> np.ndarray:
    if type_id not in ROCM_TYPES:
        return gguf.dequantize(data, gguf.GGMLQuantizationType(type_id))
    fmt, shape = CATALOGUE[ROCM_TYPES[type_id]].format, (*data.shape[:-1], width)
    return np.asarray(codec.decode(fmt, Layout(Geometry(fmt, shape)).unpack(data.reshape(-1)), shape))


def _stored(path: Path, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> Tensor:
    values, size = _block_layout(name, type_id)
    if not shape or shape[-1] % values or offset + math.prod(shape) // values * size > path.stat().st_size:
        raise InputError(f"{path} is truncated or damaged: its header claims more for {name} than the file holds")
    if type_id in PLAIN_TYPES:
        return in_file(path, offset, shape, PLAIN_TYPES[type_id])
    return in_file(path, offset, (*(shape[:-1] or (1,)), shape[-1] // values * size), np.uint8)


def _decoding(name: str, shape: tuple[int, ...], type_id: int, stored: Tensor) -> Tensor:
    values, size = _block_layout(name, type_id)
    kind = ROCM_TYPES.get(type_id) or gguf.GGMLQuantizationType(type_id).name.lower()
    try:
        _decoded(type_id, np.zeros((1, size), np.uint8), values)
    except NotImplementedError:
        raise InputError(f"tensor {name} has the type {kind}, which mxlab doesn't read") from None
    matrix = Tensor(
        shape, lambda start, stop: _decoded(type_id, stored.rows(start, stop), shape[-1]), 8 * size / values, kind
    )
    return matrix if len(shape) > 1 else replace(matrix, rows=lambda start, stop: matrix.rows(0, 1)[0, start:stop])


def _read_file(path: Path) -> Contents:
    contents = Contents([path])
    with path.open("rb") as stream:
        header = _Header(path, stream)
        if header.left < 4 or header.take(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file; for safetensors, give the folder that holds config.json")
        if (version := header.numbers("I")[0]) not in (2, 3):
            raise InputError(f"{path} has GGUF version {version}; mxlab reads little-endian files of versions 2 and 3")
        tensor_count, key_count = header.numbers("Q", 2)
        header.room_for(24 * tensor_count + 13 * key_count)
        for _ in range(key_count):
            key, first = header.text(), stream.tell()
            contents.metadata[key] = header.value()
            contents.spans[key] = slice(first, stream.tell())
        entries: list[tuple[Any, ...]] = [
            (
                header.text(),
                tuple(header.numbers("Q", header.numbers("I")[0])[::-1]),
                *header.numbers("I"),
                *header.numbers("Q"),
            )
            for _ in range(tensor_count)
        ]
        alignment = contents.metadata.get("general.alignment") or gguf.GGUF_DEFAULT_ALIGNMENT
        contents.header_bytes = start = -(-stream.tell() // alignment) * alignment
    for name, shape, type_id, offset in entries:
        stored = _stored(path, name, shape, type_id, start + offset)
        contents.tensors[name] = stored if type_id in PLAIN_TYPES else _decoding(name, shape, type_id, stored)
        if type_id not in PLAIN_TYPES:
            contents.raw[name] = type_id, stored
    return contents


def open_gguf(path: Path) -> Contents:
    """The file and, if it is one part of a split model, its siblings."""
    contents = _read_file(path)
    count = contents.metadata.get("split.count", 1)
    if count <= 1:
        return contents
    match = re.fullmatch(r"(.*)-\d{5}-of-\d{5}\.gguf", path.name)
    if not match:
        raise InputError(f"{path} is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf")
    parts = [path.with_name(f"{match[1]}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
    if missing := [part for part in parts if not part.is_file()]:
        raise InputError(f"the shard {missing[0]} is missing")
    first, *others = map(_read_file, parts)
    for other in others:
        first.tensors |= other.tensors
        first.raw |= other.raw
        first.header_bytes += other.header_bytes
    return replace(first, files=parts)
