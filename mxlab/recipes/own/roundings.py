"""A user's rounding. It moves values, and those then take their nearest level, so its codes are always valid."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import codec, exact, traces
from mxlab.formats.format import Blocks, Fields, Format
from mxlab.formats.geometry import Geometry
from mxlab.formats.traces import Trace
from mxlab.recipes.columns import Columns
from mxlab.recipes.own import observed, step_checks
from mxlab.recipes.own.definition import Defined, Definition
from mxlab.recipes.roundings import Rounding
from mxlab.recipes.step import Place, Step, require_linear
from mxlab.sites import ARRAY, HEAD_SITES, SITES

# Where rows are no tokens, and a rounding may see all of them.
WHOLE_SITES = ("weights", ARRAY)
_NEEDS = dict.fromkeys(HEAD_SITES, ("gradients",)) | {"weights": ("moments", "products")}


class Context:
    """What a rounding is given beside x, which is [rows, channels] after all steps.

    `group` is how many neighbouring columns the format codes together, and `key` is a JAX random key.
    """

    def __init__(self, fmt: Format, x: Array, fields: Fields, tensor_scale: Any, hessian: Array, key: Array) -> None:
        self._geometry, self._fields, self._tensor_scale = Geometry(fmt, x.shape), fields, tensor_scale
        self._hessian, self.reads_hessian, self.group, self.key = hessian, False, fmt.group, key

    @property
    def hessian(self) -> Array:
        """H, [channels, channels] and positive definite, for which an error δ in one row costs about δᵀ H δ."""
        self.reads_hessian = True
        return self._hessian

    def nearest(self, values: Array, column: Any = None) -> Array:
        """What values decode as, under x's own scales.

        They have x's shape or, with `column`, stand in that column alone: [rows], or [rows, group] from it on.
        """
        fmt, shape = self._geometry.format, self._geometry.shape
        wanted = [shape] if column is None else [(shape[0], self.group)] + [shape[:1]] * (self.group == 1)
        if values.shape not in wanted:
            raise InputError(f"nearest takes values of shape {list(wanted[-1])} here, not {list(values.shape)}")
        if column is not None:
            columns = Columns.of(fmt, shape, self._fields, self._tensor_scale)
            return columns.nearest(values.reshape(len(values), -1), column).reshape(values.shape)
        blocks = self._geometry.to_blocks(values)
        blocks = fmt.scheme.requantize(fmt, Blocks(blocks, exact.peak(blocks), self._tensor_scale), self._fields)
        return self._geometry.from_blocks(blocks)


@dataclass(frozen=True)
class RoundingDefinition(Definition):
    choose: Callable[..., Any] = field(compare=False, repr=False)


@functools.lru_cache(maxsize=1024)
def _trace(definition: RoundingDefinition, fmt: Format, shape: tuple[int, int]) -> tuple[Trace, bool]:
    """A function of (x, fields, tensor scale, hessian, key), and whether it reads the hessian."""
    role, contexts, blocks = f"the rounding {definition.name}", [], Geometry(fmt, shape).block_count

    def choose(x: Array, *others: Any) -> Array:
        contexts.append(Context(fmt, x, *others))
        return definition.choose(x, contexts[0])

    fields = {name: jax.ShapeDtypeStruct((blocks, own.length), np.int32) for name, own in fmt.fields.items()}
    others = traces.floats() if fmt.tensor_scale else None, traces.floats(shape[1], shape[1])
    trace = Trace(role, choose, traces.floats(*shape), fields, *others, jax.eval_shape(jax.random.key, 0))
    trace.require_shape(role)
    return trace, contexts[0].reads_hessian


@functools.lru_cache(maxsize=1024)
def _check_rows_alone(definition: RoundingDefinition, fmt: Format, width: int) -> None:
    trace, _ = _trace(definition, fmt, (step_checks.ROWS, width))
    rows = traces.sample(4 * width, width)

    @jax.jit
    def moved(x: Array, hessian: Array) -> Array:
        blocks = codec.to_blocks(fmt, x, codec.Guide(jnp.float32(100)))
        return trace(x, codec.fit(fmt, blocks)[1], blocks.tensor_scale, hessian, jax.random.key(0))

    step_checks.check_rows_alone(f"the rounding {definition.name}", moved, rows.T @ rows / len(rows), width)


@dataclass(frozen=True)
class OwnRounding(Defined, Rounding):  # type: ignore[misc, override]
    """The fields after `definition` are set once it has a place."""

    definition: RoundingDefinition
    fingerprint: str = ""
    reads_hessian: bool = False
    sees_all_rows: bool = False
    sites, is_random = (*SITES, ARRAY), True

    @property
    def spelling(self) -> str:
        return f"{self.name} {self.fingerprint}"

    def at(self, place: Place, fmt: Format) -> Self:
        if isinstance(fmt.block, tuple):
            raise InputError(f"the rounding {self.name} needs blocks that lie along a row, and not tiles")
        sees_all_rows = place.site in WHOLE_SITES
        with jax.core.eval_context():
            trace, reads_hessian = _trace(self.definition, fmt, place.shape if sees_all_rows else (1, place.shape[1]))
            if reads_hessian:
                observed.require_hessian(place.site)
            if not sees_all_rows:
                _check_rows_alone(self.definition, fmt, place.shape[1])
            return replace(
                self, fingerprint=trace.fingerprint, reads_hessian=reads_hessian, sees_all_rows=sees_all_rows
            )

    def check_chain(self, earlier: tuple[Step, ...]) -> None:
        if self.reads_hessian:
            require_linear(earlier, f"the rounding {self.name}")

    def needs(self, site: str) -> set[str]:
        return set(_NEEDS.get(site, [observed.TABLES])) if self.reads_hessian else set()

    def prepare(self, fmt: Format, products: Any) -> Array:
        return jnp.asarray(products, jnp.float32)

    def choose(self, fmt: Format, x: Array, blocks: Blocks, model: Any, key: Array | None) -> tuple[Array, Fields]:
        fields, width = codec.fit(fmt, blocks)[1], x.shape[-1]
        hessian = jnp.eye(width) if model is None else model
        if self.sees_all_rows:
            rows = x.reshape(-1, width)
            moved = _trace(self.definition, fmt, rows.shape)[0](rows, fields, blocks.tensor_scale, hessian, key)
        else:
            moved = self._each_row(fmt, x, fields, blocks.tensor_scale, hessian.reshape(-1, width, width), key)
        moved = moved.reshape(x.shape).astype(jnp.float32)
        # A NaN that the function made must not pass for some code.
        peak = jnp.maximum(blocks.peak, exact.peak(Geometry(fmt, x.shape).to_blocks(moved)))
        return moved, fmt.spoil(blocks._replace(peak=jnp.abs(peak)), fields)

    def _each_row(self, fmt: Format, x: Array, fields: Fields, tensor_scale: Any, hessians: Array, key: Any) -> Array:
        rows = x.reshape(-1, len(hessians), 1, x.shape[-1])
        by_row = {name: codes.reshape(*rows.shape[:2], -1, codes.shape[-1]) for name, codes in fields.items()}
        over_tokens = jax.vmap(_trace(self.definition, fmt, rows.shape[2:])[0], (0, 0, None, None, 0))
        keys = jax.random.split(key, rows.shape[:2])
        return jax.vmap(over_tokens, (1, 1, None, 0, 1), 1)(rows, by_row, tensor_scale, hessians, keys)
