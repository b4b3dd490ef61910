"""Encoding a weight matrix [outputs, inputs] under a recipe."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.formats import codec, exact
from mxlab.formats.format import Blocks, Fields, Format
from mxlab.formats.geometry import Geometry
from mxlab.recipes import gptq, tables
from mxlab.recipes.basis import Change
from mxlab.recipes.recipe import Recipe, Shaping

# MR-GPTQ's scale search: shrink factors, and the power of the error.
SHRINKS = np.linspace(1, 0.2, 100, endpoint=False, dtype=np.float32)
ERROR_POWER = 2.4


class InputModel(NamedTuple):
    """What an encoder knows of a weight's input, in the weight's basis."""

    importance: Array | None = None
    feedback: gptq.Feedback | None = None


def damped(products: np.ndarray, count: float) -> np.ndarray:
    """E[x xᵀ] with a heavier diagonal: more so with few tokens a channel, where correlations are mostly chance."""
    diagonal = np.diag(products)
    typical = np.median(diagonal) or diagonal.mean() or 1.0
    chance = 0.5 * len(diagonal) / max(count, 1)
    return products + np.diag(
        tables.DAMPING * typical + 1e-5 * diagonal.mean() + chance * np.minimum(diagonal, 4 * typical)
    )


def input_model(shaping: Shaping, with_feedback: bool, change: Change, statistics: tables.Statistics) -> InputModel:
    moments = statistics.moments()
    if shaping == Shaping() and not with_feedback:
        return InputModel(jnp.asarray(moments.square if moments.square.any() else moments.square + 1, jnp.float32))
    products = np.asarray(tables.in_basis(damped(statistics.products(), float(moments.tokens)), change))
    return InputModel(jnp.asarray(np.diag(products)), gptq.feedback(products) if with_feedback else None)


def _shrunk_fields(fmt: Format, blocks: Blocks) -> Fields:
    def consider(best: tuple[Array, Fields], shrink: Array) -> tuple[tuple[Array, Fields], None]:
        fields = fmt.scheme.fit(fmt, blocks._replace(values=blocks.values * shrink, peak=blocks.peak * shrink))
        misses = jnp.abs(fmt.scheme.requantize(fmt, blocks, fields) - blocks.values) / blocks.peak
        misses = misses if blocks.padding is None else jnp.where(blocks.padding.real, misses, 0)
        error = (misses**ERROR_POWER).sum(-1, keepdims=True)
        wins = error < best[0]
        return (jnp.where(wins, error, best[0]), exact.choose(wins, fields, best[1])), None

    start = jnp.full_like(blocks.peak, jnp.inf), fmt.scheme.fit(fmt, blocks)
    return fmt.spoil(blocks, jax.lax.scan(consider, start, jnp.asarray(SHRINKS))[0][1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _encode(
    fmt: Format, shrinks: bool, x: Array, guide: codec.Guide, feedback: gptq.Feedback | None
) -> tuple[codec.Encoded, Array]:
    blocks = codec.to_blocks(fmt, x, guide)
    if feedback is None:
        levels, fields = codec.fit(fmt, blocks)
    else:
        fields = _shrunk_fields(fmt, blocks) if shrinks else codec.fit(fmt, blocks)[1]
        moved = gptq.compensated(fmt, x, fields, blocks.tensor_scale, feedback)
        blocks = blocks._replace(values=Geometry(fmt, x.shape).to_blocks(moved))
        levels = fmt.scheme.round(fmt, blocks, fields)
    decoded = fmt.scheme.restore(fmt, levels, fields, blocks.tensor_scale)
    return codec.to_encoded(fmt, levels, fields, blocks.tensor_scale), codec.losses(
        fmt, x.shape, blocks, fields, decoded
    )


def encode(recipe: Recipe, entered: Array, guide: codec.Guide, inputs: InputModel) -> tuple[codec.Encoded, Array]:
    """The codes of a weight that is already in the recipe's basis, and the codec's losses."""
    weighted = recipe.imatrix or (recipe.gptq and recipe.format.searches)
    guide = guide._replace(importance=inputs.importance if weighted else None)
    shrinks = recipe.gptq == "mr" and not recipe.format.searches
    return _encode(recipe.format, shrinks, entered, guide, inputs.feedback if recipe.gptq else None)
