"""Quantizing what flows through a model: K, V, Q and layer inputs, as [chunks, tokens, ...]."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from mxlab.formats import codec
from mxlab.formats.geometry import Geometry
from mxlab.recipes.basis import Change
from mxlab.recipes.recipe import KEPT_BITS, Recipe


def guide(recipe: Recipe, change: Change, key: Array | None) -> codec.Guide:
    importance = change.tables.importance
    if importance is not None and recipe.along_tokens:
        importance = importance[..., None]
    return codec.Guide(change.tables.tensor_peak, importance, key)


@functools.partial(jax.jit, static_argnums=0)
def _tokens_last(sink: int, x: Array) -> Array:
    # Groups start after the sink, whose tokens move to the end as zeros.
    return jnp.moveaxis(jnp.pad(x[:, sink:], [(0, 0), (0, min(sink, x.shape[1])), (0, 0), (0, 0)]), 1, -1)


@functools.partial(jax.jit, static_argnums=0)
def _tokens_back(sink: int, x: Array) -> Array:
    return jnp.roll(jnp.moveaxis(x, -1, 1), sink, 1)


@jax.jit
def _with_sink(sink: int, x: Array, y: Array) -> Array:
    return jnp.where((jnp.arange(x.shape[1]) < sink)[:, None, None], x, y)


def round_trip(
    recipe: Recipe, change: Change, key: Array | None, x: Array, counted: bool = False
) -> tuple[Array, Array | None]:
    """x as it is read back, with the sink's tokens untouched; and, if `counted`, the codec's losses."""
    entered, hints, losses = change.enter(x), guide(recipe, change, key), None
    if recipe.along_tokens:
        entered = _tokens_last(recipe.sink, entered)
    if counted:
        y, losses = codec.inspect(recipe.format, entered, hints)
        losses = losses if recipe.along_tokens or not recipe.sink else losses[:, :, recipe.sink :]
    else:
        y = codec.round_trip(recipe.format, entered, hints)
    y = change.leave(_tokens_back(recipe.sink, y) if recipe.along_tokens else y)
    return _with_sink(recipe.sink, x, y) if recipe.sink else y, losses


def geometry(recipe: Recipe, width: int) -> Geometry:
    """The blocks of one token, or of one group of tokens."""
    return Geometry(recipe.format, (width, recipe.token_group) if recipe.along_tokens else (1, width))


@functools.lru_cache(maxsize=4096)
def stored_bits(recipe: Recipe, context: int, window: int | None, width: int) -> float:
    """Bits that one head, or one input of `width` values, holds after `context` tokens."""
    held, group = min(context, window or context), recipe.token_group
    completed = max(context - recipe.sink - recipe.recent, 0) // group * group
    quantized = 0 if recipe.is_none else max(recipe.sink + completed - max(recipe.sink, context - held), 0)
    return quantized * geometry(recipe, width).block_bits / group + (held - quantized) * width * KEPT_BITS
