"""Byte layouts. Each is a list of planes of bit fields, so one table drives both packing and unpacking."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mxlab.errors import InputError, unknown
from mxlab.formats import structs
from mxlab.formats.codec import Encoded, unsigned
from mxlab.formats.format import Item
from mxlab.formats.geometry import Geometry
from mxlab.formats.schemes.round_trip import RoundTrip

LAYOUTS = ("ggml", "aos", "soa", "pairs")


class _Plane(NamedTuple):
    """A record that repeats until the fields in it are used up."""

    items: tuple[Item, ...]

    @property
    def columns(self) -> dict[str, int]:
        counts: dict[str, int] = defaultdict(int)
        for item in self.items:
            counts[item.field] = max(counts[item.field], item.column + 1)
        return counts

    @property
    def record_bytes(self) -> int:
        return sum(item.width for item in self.items) // 8


class _Move(NamedTuple):
    """Bits that travel alike between a field's columns and a record's bytes."""

    field: str
    field_shift: int
    byte_shift: int
    mask: int
    columns: slice
    places: slice


def _even_runs(pairs: list[tuple[int, int]]) -> Iterator[tuple[slice, slice]]:
    """(column, place) pairs as slices, which NumPy moves far faster than lists."""
    points, start = np.array(sorted(pairs)), 0
    while start < len(points):
        steps = np.diff(points[start:], axis=0)
        length = int(np.argmin([*((steps == steps[:1]) & (steps > 0)).all(1), False]))
        ends = zip(points[start], points[start + length] + 1, steps[0] if length else (1, 1), strict=True)
        columns, places = (slice(*map(int, own)) for own in ends)
        yield columns, places
        start += length + 1


@functools.lru_cache(maxsize=256)
def _moves(plane: _Plane) -> list[_Move]:
    groups: dict[tuple[str, int, int, int], list[tuple[int, int]]] = defaultdict(list)
    position = 0
    for name, column, shift, width in plane.items:
        while width:
            place, offset = divmod(position, 8)
            taken = min(width, 8 - offset)
            groups[name, shift, offset, (1 << taken) - 1].append((column, place))
            position, shift, width = position + taken, shift + taken, width - taken
    return [_Move(*key, *run) for key, pairs in groups.items() for run in _even_runs(pairs)]


def _field_items(geometry: Geometry, blocks: int) -> tuple[Item, ...]:
    return tuple(
        item
        for block in range(blocks)
        for name, (length, bits) in geometry.format.fields.items()
        for item in structs.stream(name, range(block * length, (block + 1) * length), bits)
    )


def _planes(geometry: Geometry, layout: str) -> list[_Plane]:
    fmt, size = geometry.format, geometry.codes_in_a_block
    width = fmt.element.bits
    if layout == "pairs":
        # Eight codes, or eight blocks' fields, always fill whole bytes.
        planes = [structs.stream("codes", range(8), width), _field_items(geometry, 1 if fmt.field_bits % 8 == 0 else 8)]
    elif layout == "ggml":
        if fmt.ggml is None:
            raise InputError("ggml has no block for this format; use layout='pairs'")
        if geometry.block_counts[-1] % fmt.ggml.blocks:
            raise InputError(f"ggml's block needs rows of a multiple of {size * fmt.ggml.blocks} values")
        planes = [fmt.ggml.items]
    else:
        if size * width % 8 or fmt.field_bits % 8:
            raise InputError(f"layout {layout!r} needs a block's codes and scales to fill whole bytes; use 'pairs'")
        codes = structs.interleaved(0, size, 4) if width == 4 else structs.stream("codes", range(size), width)
        fields = _field_items(geometry, 1)
        planes = [fields + codes] if layout == "aos" else [codes, fields]
    return [_Plane(items) for items in planes if items]


class Layout:
    """The bytes of one tensor: planes, end to end or row by row, then the tensor scale as a float32."""

    def __init__(self, geometry: Geometry, name: str | None = None) -> None:
        name = geometry.format.layout if name is None else name
        if name not in LAYOUTS:
            raise unknown("layout", name, LAYOUTS)
        if isinstance(geometry.format.scheme, RoundTrip):
            raise InputError("a round_trip format has no bytes: its function gives decoded values, and no codes")
        self.geometry, self.name, self.planes = geometry, name, _planes(geometry, name)
        fmt = geometry.format
        self.shapes = {"codes": (geometry.codes_in_a_block, fmt.element.bits), **fmt.fields}
        self.runs = max(geometry.block_count // max(geometry.block_counts[-1], 1), 1) if name == "soa" else 1

    def _plane_bytes(self, plane: _Plane) -> int:
        block_bits = sum(self.shapes[name][0] * self.shapes[name][1] for name in plane.columns)
        return -(-self.geometry.block_count * block_bits // 8)

    @property
    def byte_count(self) -> int:
        return sum(map(self._plane_bytes, self.planes)) + (4 if self.geometry.format.tensor_scale else 0)

    def pack(self, encoded: Encoded) -> bytes:
        sources = {
            name: np.asarray(codes).reshape(-1) for name, codes in {"codes": encoded.codes, **encoded.fields}.items()
        }
        packed = []
        for plane in self.planes:
            size = self._plane_bytes(plane)
            count = -(-size // plane.record_bytes)
            tables = {name: _padded(sources[name], count, columns) for name, columns in plane.columns.items()}
            records = np.zeros((count, plane.record_bytes), np.uint8)
            for move in _moves(plane):
                bits = (tables[move.field][:, move.columns] >> move.field_shift) & move.mask
                records[:, move.places] |= bits.astype(np.uint8, copy=False) << move.byte_shift
            packed.append(records.reshape(-1)[:size].reshape(self.runs, size // self.runs))
        tail = b"" if encoded.tensor_scale is None else np.asarray(encoded.tensor_scale, "<f4").tobytes()
        return np.concatenate(packed, 1).tobytes() + tail

    def unpack(self, data: np.ndarray) -> Encoded:
        """From `byte_count` bytes."""
        has_tail = self.geometry.format.tensor_scale
        body = data[: data.size - 4 * has_tail].reshape(self.runs, -1)
        blocks, fields, start = self.geometry.block_count, dict[str, Any](), 0
        for plane in self.planes:
            size = self._plane_bytes(plane)
            count, run = -(-size // plane.record_bytes), size // self.runs
            records = _padded(body[:, start : start + run].reshape(-1), count, plane.record_bytes)
            tables = {name: np.zeros((count, n), unsigned(self.shapes[name][1])) for name, n in plane.columns.items()}
            for move in _moves(plane):
                table = tables[move.field]
                bits = (records[:, move.places] >> move.byte_shift) & move.mask
                table[:, move.columns] |= bits.astype(table.dtype, copy=False) << move.field_shift
            for name, table in tables.items():
                length = self.shapes[name][0]
                fields[name] = table.reshape(-1)[: blocks * length].reshape(blocks, length)
            start += run
        tensor_scale = np.frombuffer(data[-4:].tobytes(), "<f4")[0] if has_tail else None
        return Encoded(fields.pop("codes"), fields, tensor_scale)


def _padded(flat: np.ndarray, rows: int, columns: int) -> np.ndarray:
    missing = rows * columns - flat.size
    return (np.pad(flat, (0, missing)) if missing else flat).reshape(rows, columns)
