"""A grid whose every code stands for several values."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxlab.errors import InputError
from mxlab.formats.grids import Grid

MOST_VECTORS, LONGEST_VECTOR = 2**16, 64
# A search holds this many distances at a time.
DISTANCES = 2**21


@dataclass(frozen=True)
class Vectors(Grid):
    """A codebook [codes, values]. Each run of values takes the nearest vector, and the first among equals."""

    levels: np.ndarray = field(compare=False, repr=False)
    digest: str
    has_ends = False

    @classmethod
    def of(cls, vectors: Any) -> "Vectors":
        with np.errstate(over="ignore"):
            levels = np.array(vectors, np.float32) + np.float32(0)
        count, length = levels.shape
        if not (2 <= count <= MOST_VECTORS and 2 <= length <= LONGEST_VECTOR and np.isfinite(levels).all()):
            raise InputError(
                f"a vector codebook needs 2 to {MOST_VECTORS} finite vectors of 2 to {LONGEST_VECTOR} values, "
                f"and this one has the shape {levels.shape}"
            )
        return cls(levels, hashlib.sha256(levels.tobytes()).hexdigest()[:16])

    def __str__(self) -> str:
        return f"{len(self.levels)} vectors of {self.group}"

    @property
    def spelling(self) -> str:
        return f"{self} {self.digest}"

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def group(self) -> int:
        return int(self.levels.shape[1])

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.levels.min()), float(self.levels.max())

    def round(self, u: Array, ties: str = "even", noise: Array | None = None) -> Array:
        return self.decode(self.encode(u))

    def encode(self, levels: Array) -> Array:
        halves = (self.levels.astype(np.float64) ** 2).sum(-1).astype(np.float32) / 2

        def nearest(vector: Array) -> Array:
            return jnp.argmax(jnp.matmul(vector, self.levels.T, precision="highest") - halves).astype(jnp.int32)

        codes = lax.map(nearest, levels.reshape(-1, self.group), batch_size=DISTANCES // len(self.levels))
        return codes.reshape(*levels.shape[:-1], self.code_count(levels.shape[-1]))

    def decode(self, codes: Array) -> Array:
        vectors = jnp.asarray(self.levels).at[codes].get(mode="fill", fill_value=np.nan)
        return vectors.reshape(*codes.shape[:-1], codes.shape[-1] * self.group)
