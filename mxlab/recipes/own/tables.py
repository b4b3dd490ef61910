"""A user's tables: any pytree of arrays, held as a flat dict with heads on the first axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxlab.errors import InputError


def _as_array(leaf: Any) -> Any:
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise InputError(f"tables are arrays of real numbers, alone or in a dict or tuple, and not {leaf!r:.40}")
    return array.astype({"float64": "float32", "int64": "int32"}.get(array.dtype.name, array.dtype))


def _widened(dtype: Any) -> Any:
    return np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype


class TableLayout(NamedTuple):
    """One head's tables as `fit` returns them. Narrow floats count as they are, and reach the step as float32."""

    name: str
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, name: str, tables: Any) -> "TableLayout":
        leaves, structure = jax.tree.flatten(tables)
        arrays = list(map(_as_array, leaves))
        return cls(name, structure, tuple(x.shape for x in arrays), tuple(x.dtype for x in arrays))

    def __str__(self) -> str:
        return ", ".join(f"{kind}{list(shape)}" for kind, shape in zip(self.dtypes, self.shapes, strict=True)) or "none"

    @property
    def bits(self) -> int:
        return sum(8 * kind.itemsize * math.prod(shape) for kind, shape in zip(self.dtypes, self.shapes, strict=True))

    @property
    def keys(self) -> list[str]:
        return [f"{self.name}/{index}" for index in range(len(self.shapes))]

    @property
    def traced_shapes(self) -> Any:
        pairs = zip(self.shapes, map(_widened, self.dtypes), strict=True)
        return jax.tree.unflatten(self.structure, [jax.ShapeDtypeStruct(*pair) for pair in pairs])

    def stacked(self, heads: Sequence[Any]) -> dict[str, Any] | None:
        by_leaf = zip(self.keys, self.dtypes, zip(*map(jax.tree.leaves, heads), strict=True), strict=True)
        return {key: jnp.stack([jnp.asarray(x, _widened(kind)) for x in own]) for key, kind, own in by_leaf} or None

    def as_given(self, tables: dict[str, Any] | None) -> Any:
        """In the user's own structure."""
        return jax.tree.unflatten(self.structure, [tables[key] for key in self.keys] if tables else [])

    def to_bytes(self, tables: dict[str, Any]) -> bytes:
        pairs = zip(self.keys, self.dtypes, strict=True)
        return b"".join(np.asarray(tables[key]).astype(kind).tobytes() for key, kind in pairs)

    def from_bytes(self, data: np.ndarray) -> dict[str, Any] | None:
        ends = np.cumsum(
            [kind.itemsize * math.prod(shape) for kind, shape in zip(self.dtypes, self.shapes, strict=True)]
        )
        parts = zip(np.split(data, ends[:-1]), self.dtypes, self.shapes, strict=True)
        return self.stacked([[np.frombuffer(raw.tobytes(), kind).reshape(shape) for raw, kind, shape in parts]])
