"""The invertible change of basis in which a tensor is quantized."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mxlab.errors import InputError
from mxlab.recipes import rotation

WHOLE = -1
Table = Any  # a JAX or NumPy array, or None


@dataclass(frozen=True)
class Basis:
    """The steps that need no calibration. `rotate` is a Hadamard size, 0 for none, or WHOLE."""

    rotate: int = 0
    signs: bool = False
    interleaved: bool = False

    def size(self, width: int) -> int:
        return max(width, 1) if self.rotate == WHOLE else self.rotate

    def check(self, width: int) -> None:
        if self.rotate:
            rotation.check_size(self.size(width), width)
        if self.interleaved and width % 2:
            raise InputError(f"order=interleaved needs an even width, not {width}")


class Tables(NamedTuple):
    """Calibrated steps, in the order applied, shaped [heads, width] for a cache and [width] otherwise.

    `matrix` is block-diagonal over all channels, [blocks, n, n], and multiplies rows from the right.
    `importance` and `tensor_peak` are in the new basis.
    """

    mean: Table = None
    gain: Table = None
    matrix: Table = None
    inverse: Table = None
    importance: Table = None
    tensor_peak: Table = None

    def dual(self) -> "Tables":
        """The change that keeps dot products: Q's for K's, or an input's for its weight's."""
        transposed = [None if part is None else part.swapaxes(1, 2) for part in (self.inverse, self.matrix)]
        return Tables(None, None if self.gain is None else 1 / self.gain, *transposed)

    def repeated(self, times: int) -> "Tables":
        """For `times` query heads per cache head."""
        return jax.tree.map(lambda table: jnp.repeat(table, times, 0), self)


def _mix(x: Array, matrix: Array) -> Array:
    rows = x.reshape(-1, *matrix.shape[:2])
    return jnp.einsum("tgi,gij->tgj", rows, matrix, precision="highest").reshape(x.shape)


def _transposed(x: Array, rows: int) -> Array:
    return x.reshape(*x.shape[:-1], rows, x.shape[-1] // rows).swapaxes(-1, -2).reshape(x.shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _enter(basis: Basis, seed: int, x: Array, tables: Tables) -> Array:
    if tables.mean is not None:
        x = x - tables.mean
    if tables.gain is not None:
        x = x * tables.gain
    if tables.matrix is not None:
        x = _mix(x, tables.matrix)
    if basis.interleaved:
        x = _transposed(x, 2)
    if basis.signs:
        x = x * rotation.random_signs(seed, x.shape[-1])
    return rotation.rotate(x, basis.size(x.shape[-1])) if basis.rotate else x


@functools.partial(jax.jit, static_argnums=(0, 1))
def _leave(basis: Basis, seed: int, x: Array, tables: Tables) -> Array:
    if basis.rotate:
        x = rotation.rotate(x, basis.size(x.shape[-1]), inverse=True)
    if basis.signs:
        x = x * rotation.random_signs(seed, x.shape[-1])
    if basis.interleaved:
        x = _transposed(x, max(x.shape[-1] // 2, 1))
    if tables.inverse is not None:
        x = _mix(x, tables.inverse)
    if tables.gain is not None:
        x = x / tables.gain
    return x if tables.mean is None else x + tables.mean


class Change(NamedTuple):
    """A basis with its seed and tables."""

    basis: Basis
    seed: int = 0
    tables: Tables = Tables()

    def _apply(self, step: jax.stages.Wrapped, x: Array) -> Array:
        tables = Tables(*self.tables[:4])
        if self.basis == Basis() and all(table is None for table in tables):
            return x
        return step(self.basis, self.seed, x, tables)

    def enter(self, x: Array) -> Array:
        return self._apply(_enter, x)

    def leave(self, x: Array) -> Array:
        return self._apply(_leave, x)

    def dual(self) -> "Change":
        return self._replace(tables=self.tables.dual())
