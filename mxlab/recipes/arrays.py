"""Quantizing arrays: the public functions that take a recipe's text."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mxlab.errors import InputError
from mxlab.formats import codec, exact, executables, pages
from mxlab.formats.geometry import Geometry
from mxlab.formats.layouts import Layout
from mxlab.options import MAX_SEED
from mxlab.recipes.hadamard import check_size
from mxlab.recipes.own.steps import OwnStep
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.quantizer import Quantizer
from mxlab.recipes.recipe import Recipe
from mxlab.recipes.roundings import damped
from mxlab.recipes.statistics import RowStatistics, Statistics
from mxlab.recipes.step import Basis, Place, Tables
from mxlab.recipes.steps.orthogonal import Rotate, Signs
from mxlab.sites import ARRAY


def as_array(x: Any) -> Array:
    """A JAX array of real numbers. Wider types are rounded to float32."""
    executables.release_if_many()
    if isinstance(x, jax.Array):
        dtype = x.dtype
    else:
        x = np.asarray(x)
        dtype = x.dtype.newbyteorder("=")
    if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)):
        raise InputError(f"expected an array of real numbers, got {'text' if dtype.kind in 'US' else dtype}")
    if isinstance(x, jax.Array):
        return x
    with np.errstate(over="ignore"):
        return pages.to_device(x)


def check_seed(seed: int) -> int:
    if not 0 <= operator.index(seed) <= MAX_SEED:
        raise InputError(f"seed must be from 0 to {MAX_SEED}, not {seed}")
    return int(seed)


def _checked_axis(axis: int, shape: Sequence[int]) -> int:
    rank = max(len(shape), 1)
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for shape {tuple(shape)}")
    return axis % rank


def _moved_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], *shape[axis + 1 :], shape[axis]) if shape else (1,)


def _to_last(x: Array, axis: int) -> Array:
    # The barrier keeps the caller's own arithmetic from fusing with the codec's.
    return jnp.moveaxis(jnp.atleast_1d(lax.optimization_barrier(x).astype(jnp.float32)), axis, -1)


def _from_last(y: Array, axis: int, shape: tuple[int, ...]) -> Array:
    if axis == y.ndim - 1:
        return y.reshape(shape)
    return exact.fenced(lambda y: jnp.moveaxis(y, -1, axis), y)


def placed(
    recipe: Recipe, shape: tuple[int, ...], axis: int, imatrix: ArrayLike | None
) -> tuple[Recipe, int, Array | None]:
    """The recipe, axis and importance, checked against a shape."""
    axis = _checked_axis(axis, shape)
    *rows, width = Geometry(recipe.format, _moved_shape(shape, axis)).shape
    importance = None if imatrix is None else as_array(imatrix).astype(jnp.float32)
    if importance is None and recipe.imatrix:
        raise InputError(f"recipe {recipe.text!r} needs a weight per column: pass imatrix=")
    if importance is not None:
        if importance.shape != (width,):
            raise InputError(f"imatrix needs one weight per column, shape ({width},), not {importance.shape}")
        recipe = replace(recipe, format=recipe.format.searching(), imatrix=True)
    if recipe.parts:
        if recipe.identities and not all(shape):
            raise InputError(f"the steps and roundings of {recipe.text!r} need an array that isn't empty")
        recipe = recipe.at(Place(ARRAY, (math.prod(rows), width), ARRAY))
        recipe.check_chain()
    return recipe, axis, importance


def fitted_basis(recipe: Recipe, seed: int, statistics: Statistics) -> Basis:
    """A user's step is fitted to the array itself."""
    basis = Basis(seed=seed)
    for step in recipe.steps:
        tables = step.fit(statistics, recipe.steps, basis) if step.needs(ARRAY) else None
        basis = Basis((*basis.steps, step), (*basis.tables, tables), seed)
    return basis


def _tables_for(recipe: Recipe, axis: int, seed: int, x: Array, importance: Array | None) -> tuple[Tables, ...]:
    if not recipe.identities:
        return (None,) * len(recipe.steps)
    width = _moved_shape(x.shape, axis)[-1]
    statistics = RowStatistics(lambda: [_to_last(lax.stop_gradient(x), axis).reshape(-1, width)], width, importance)
    return fitted_basis(recipe, seed, statistics).tables


def quantizer(recipe: Recipe, basis: Basis, width: int, importance: Array | None = None) -> Quantizer:
    model = None
    if recipe.rounding and recipe.rounding.needs(ARRAY):
        hessian = jnp.diag(jnp.ones(width) if importance is None else importance)
        model = recipe.rounding.prepare(recipe.format, basis.partner_products(damped(hessian)))
    if importance is not None and importance.size:
        for step, tables in zip(basis.steps, basis.tables, strict=True):
            importance = step.importance(importance, tables)
    key = jax.random.key(basis.seed) if recipe.is_random else None
    return Quantizer(recipe, basis, codec.Guide(None, importance, key), model)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _straight_through(recipe: Recipe, axis: int, seed: int, x: Array, importance: Array | None, tables: Any) -> Array:
    last = _to_last(x, axis)
    own = quantizer(recipe, Basis(recipe.steps, tables, seed), last.shape[-1], importance)
    return _from_last(own.round_trip(last)[0], axis, x.shape)


@_straight_through.defjvp
def _pass_tangent(recipe: Recipe, axis: int, seed: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _straight_through(recipe, axis, seed, *primals), tangents[0].astype(jnp.float32)


_fake_quantize = pages.Jitted(_straight_through, static=3)


def fake_quantize(
    x: ArrayLike, recipe: str, axis: int = -1, *, imatrix: ArrayLike | None = None, seed: int = 0
) -> Array:
    """x after a round trip through `recipe`, as float32, with blocks along `axis`.

    Works under `jit` and `vmap`, and its gradient is the identity. `imatrix`, a weight per column, guides
    a scale search. `seed` sets random signs and stochastic rounding. A block with a NaN or Inf becomes NaN.
    """
    array, seed = as_array(x), check_seed(seed)
    parsed, axis, importance = placed(parse_recipe(recipe), array.shape, axis, imatrix)
    tables = _tables_for(parsed, axis, seed, array, importance)
    return _fake_quantize(array.shape, parsed, axis, seed, array, importance, tables)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A quantized array, as a pytree, with the `tables` of each step.

    The quantized axis is last in `fields`, and in `codes`, which has one for each padded value or vector.
    """

    codes: Array
    fields: dict[str, Array]
    tensor_scale: Array | None
    recipe: Recipe = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    axis: int = field(metadata={"static": True})
    seed: int = field(metadata={"static": True})
    tables: tuple[Tables, ...] = ()

    def __repr__(self) -> str:
        return f"Packed({self.recipe.text!r}, shape={self.shape}, bits={self.bits:.6g})"

    @property
    def scales(self) -> Array | None:
        """The block scales' codes."""
        return self.fields.get("scales")

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.recipe.format, _moved_shape(self.shape, self.axis))

    @property
    def bits(self) -> float:
        """Stored bits per value, with scales, flags, padding, the tensor scale and tables."""
        stored = self.geometry.stored_bits + self.recipe.table_bits(self.geometry.shape[-1])
        return stored / math.prod(self.shape) if all(self.shape) else math.nan

    def to_bytes(self, layout: str | None = None) -> bytes:
        """The bytes in layout "ggml", "aos", "soa" or "pairs"; by default the format's own."""
        pairs = zip(self.recipe.steps, self.tables, strict=True)
        tables = (step.form.layout.to_bytes(own) for step, own in pairs if own and isinstance(step, OwnStep))
        return b"".join([Layout(self.geometry, layout).pack(_encoded(self)), *tables])


def _packed(encoded: codec.Encoded, recipe: Recipe, shape: tuple[int, ...], axis: int, basis: Basis) -> Packed:
    geometry = Geometry(recipe.format, _moved_shape(shape, axis))
    *rows, across = geometry.block_counts

    def by_row(codes: Array) -> Array:
        return codes.reshape(*rows, across * codes.shape[1])

    codes = geometry.to_padded(encoded.codes) if geometry.tile[0] > 1 else by_row(encoded.codes)
    fields = {name: by_row(own) for name, own in encoded.fields.items()}
    return Packed(codes, fields, encoded.tensor_scale, recipe, shape, axis, basis.seed, basis.tables)


def _encoded(packed: Packed) -> codec.Encoded:
    geometry, shapes = packed.geometry, packed.recipe.format.fields
    fields = {name: packed.fields[name].reshape(geometry.block_count, shape.length) for name, shape in shapes.items()}
    if geometry.tile[0] > 1:
        return codec.Encoded(geometry.to_blocks(packed.codes), fields, packed.tensor_scale)
    codes = packed.codes.reshape(geometry.block_count, geometry.codes_in_a_block)
    return codec.Encoded(codes, fields, packed.tensor_scale)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _quantize(recipe: Recipe, axis: int, basis: Basis, x: Array, importance: Array | None) -> Packed:
    entered = basis.enter(_to_last(x, axis))
    own = quantizer(recipe, basis, entered.shape[-1], importance)
    encoded = own.encode_entered(entered)[0] if recipe.rounding else codec.encode(recipe.format, entered, own.guide)
    return _packed(encoded, recipe, x.shape, axis, basis)


def quantize(x: ArrayLike, recipe: str, axis: int = -1, *, imatrix: ArrayLike | None = None, seed: int = 0) -> Packed:
    """x as codes and scales. The arguments are fake_quantize's."""
    array, seed = as_array(x), check_seed(seed)
    parsed, axis, importance = placed(parse_recipe(recipe), array.shape, axis, imatrix)
    basis = Basis(parsed.steps, _tables_for(parsed, axis, seed, array, importance), seed)
    return replace(_quantize(parsed, axis, basis, array, importance), recipe=parsed)


@pages.Jitted
def _dequantize(packed: Packed) -> Array:
    y = Quantizer(packed.recipe, Basis(packed.recipe.steps, packed.tables, packed.seed)).decode(
        _encoded(packed), packed.geometry.shape
    )
    return _from_last(y, packed.axis, packed.shape)


def dequantize(packed: Packed) -> Array:
    """The float32 values of `packed`, with any rotation undone: what fake_quantize gives."""
    executables.release_if_many()
    return _dequantize(packed.shape, packed)


def from_bytes(
    data: Any, recipe: str, shape: int | Sequence[int], axis: int = -1, *, layout: str | None = None, seed: int = 0
) -> Packed:
    """The inverse of Packed.to_bytes, from bytes or a uint8 array."""
    executables.release_if_many()
    raw = np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray | memoryview) else np.asarray(data)
    if raw.dtype != np.uint8:
        raise InputError(f"expected bytes or a uint8 array, got {raw.dtype}")
    lengths = tuple(map(operator.index, np.atleast_1d(shape).tolist()))
    if min(lengths, default=0) < 0:
        raise InputError(f"shape {lengths} has a negative length")
    parsed, axis, _ = placed(replace(parse_recipe(recipe), imatrix=False), lengths, axis, None)
    own = Layout(Geometry(parsed.format, _moved_shape(lengths, axis)), layout)
    ends = np.cumsum([own.byte_count, *(step.bits(own.geometry.shape[-1]) // 8 for step in parsed.steps)])
    if raw.size != ends[-1]:
        raise InputError(
            f"shape {own.geometry.shape} takes {ends[-1]} bytes in layout {own.name!r}, but got {raw.size}"
        )
    body, *tails = np.split(raw.reshape(-1), ends[:-1])
    pairs = zip(parsed.steps, tails, strict=True)
    tables = tuple(
        s.form.layout.from_bytes(tail) if isinstance(s, OwnStep) and tail.size else None for s, tail in pairs
    )
    basis = Basis(parsed.steps, tables, check_seed(seed))
    return jax.device_put(_packed(own.unpack(body), parsed, lengths, axis, basis))


@functools.partial(pages.Jitted, static=3)
def _hadamard(basis: Basis, axis: int, inverse: bool, x: Array) -> Array:
    last = _to_last(x, axis)
    return _from_last(basis.leave(last) if inverse else basis.enter(last), axis, x.shape)


def hadamard(
    x: ArrayLike, size: int | None = None, axis: int = -1, *, signs: bool = False, seed: int = 0, inverse: bool = False
) -> Array:
    """Rotate each run of `size` values along `axis`, by default the whole axis.

    A power of two without signs is its own inverse; undo any other with `inverse=True`.
    """
    array = as_array(x)
    axis = _checked_axis(axis, array.shape)
    if size is not None and operator.index(size) < 1:
        raise InputError(f"a rotation's size must be positive, not {size}")
    rotation, width = Rotate(None if size is None else int(size)), _moved_shape(array.shape, axis)[-1]
    check_size(rotation.span(width), width)
    basis = Basis.without_tables((Signs(), rotation) if signs else (rotation,), check_seed(seed))
    return _hadamard(array.shape, basis, axis, inverse, array)
