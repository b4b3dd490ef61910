"""A tensor that stays in its file until some of its rows are asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mxlab import files
from mxlab.errors import InputError


@dataclass(frozen=True)
class Tensor:
    """`rows(start, stop)` reads a range of the first axis. `bits` is what one value takes in the file.

    A plain array's `place` is its file, offset and type.
    """

    shape: tuple[int, ...]
    rows: Callable[[int, int], np.ndarray]
    bits: float
    kind: str = "float"
    place: tuple[Path, int, np.dtype] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return "float" not in self.kind

    def read(self) -> np.ndarray:
        return self.rows(0, self.shape[0] if self.shape else 1).reshape(self.shape)

    def _reading(self, **changes: Any) -> "Tensor":
        return replace(self, place=None, **changes)

    def derived(self, shape: tuple[int, ...], function: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        """function(the whole tensor), which has `shape`."""
        return self._reading(shape=shape, rows=lambda start, stop: function(self.read())[start:stop])

    def by_row(self, function: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        """function(some rows), which keeps their shape."""
        return self._reading(rows=lambda start, stop: function(self.rows(start, stop)))

    def reshaped(self, shape: tuple[int, ...]) -> "Tensor":
        if shape[:1] != self.shape[:1]:
            return self.derived(shape, lambda values: values.reshape(shape))
        return self._reading(shape=shape, rows=lambda start, stop: self.rows(start, stop).reshape(-1, *shape[1:]))

    def times(self, scales: "Tensor") -> "Tensor":
        """Under one scale, or one for each entry of the first axis."""
        if scales.size not in (1, self.shape[0]):
            raise InputError(f"{scales.size} scales don't fit a tensor of shape {self.shape}")

        def rows(start: int, stop: int) -> np.ndarray:
            own = np.broadcast_to(scales.read().astype(np.float32).reshape(-1), self.shape[:1])[start:stop]
            return self.rows(start, stop) * own.reshape(-1, *[1] * (len(self.shape) - 1))

        return self._reading(rows=rows, bits=self.bits + scales.size * scales.bits / self.size)

    def transposed(self) -> "Tensor":
        return self.derived(self.shape[::-1], np.transpose)

    def plus(self, constant: float) -> "Tensor":
        return self.derived(self.shape, lambda values: values.astype(np.float32) + constant)

    def part(self, index: int) -> "Tensor":
        """self[index], such as one expert of a stack."""
        return self._reading(shape=self.shape[1:], rows=lambda start, stop: self.rows(index, index + 1)[0, start:stop])

    def take(self, rows: slice | np.ndarray) -> "Tensor":
        return self.derived((len(np.arange(self.shape[0])[rows]), *self.shape[1:]), lambda values: values[rows])


def in_file(path: Path, offset: int, shape: tuple[int, ...], dtype: Any) -> Tensor:
    """A C-ordered array at `offset`. It is read, not mapped, so that memory holds only what is in use."""
    item, opened = np.dtype(dtype), files.stamp(path)
    row_bytes = math.prod(shape[1:]) * item.itemsize

    def rows(start: int, stop: int) -> np.ndarray:
        count = max(min(stop, shape[0] if shape else 1) - start, 0)
        try:
            raw = np.fromfile(path, np.uint8, count * row_bytes, offset=offset + start * row_bytes)
        finally:
            files.check_unchanged(path, opened)
        if raw.size != count * row_bytes:
            raise InputError(f"{path} is cut short")
        return raw.view(item).reshape(count, *shape[1:])

    return Tensor(shape, rows, 8 * item.itemsize, item.name, (path, offset, item))
