"""A recipe's error on one tensor, by cause, a slab at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab import metrics
from mxlab.checkpoints.array_files import Source
from mxlab.formats import codec, exact, executables
from mxlab.formats.geometry import Geometry
from mxlab.recipes import arrays, roundings
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.recipe import Recipe
from mxlab.recipes.statistics import RowStatistics
from mxlab.recipes.step import Basis

SLAB_VALUES, MOST_CHANNELS = 2**21, 2**16
_SUMS = (
    "signal",
    "error",
    "clipping",
    "flush",
    "rest",
    "ideal",
    "clipped",
    "zeroed",
    "nonfinite",
    "crest",
    "blocks",
    "outer signal",
    "outer error",
    "worst",
)


def reader(source: Source) -> Callable[[tuple[slice, ...]], Array]:
    """Reads slabs onto the device. It keeps the last, so a small tensor is read once for all recipes."""
    read = source.open()

    @functools.lru_cache(maxsize=1)
    def by_spans(spans: tuple[tuple[int, int], ...]) -> Array:
        return arrays.as_array(read(tuple(slice(*span) for span in spans)))

    return lambda index: by_spans(tuple((part.start, part.stop) for part in index))


def _slabs(shape: tuple[int, ...], axis: int, recipe: Recipe, weighted: bool = False) -> Iterator[tuple[slice, ...]]:
    """Indices of slabs that cut no block, tile or rotation."""
    order = [*(other for other in range(len(shape)) if other != axis), axis]
    geometry, width = Geometry(recipe.format, tuple(shape[i] for i in order)), shape[axis]
    run = math.lcm(Geometry(recipe.format, (1, 1)).padded[-1], *(step.span(width) for step in recipe.steps))
    whole_rows = weighted or recipe.rounding or (recipe.format.block is None and bool(recipe.format.fields))
    units = [*[1] * len(shape), geometry.tile[0], width if whole_rows else min(run, geometry.padded[-1])][-len(shape) :]
    lengths, room = {}, SLAB_VALUES
    for own, unit in zip(order[::-1], units[::-1], strict=True):
        lengths[own] = min(shape[own], max(room // unit, 1) * unit)
        room = max(room // max(lengths[own], unit), 1)
    return itertools.product(
        *([slice(i, i + lengths[own]) for i in range(0, length, lengths[own])] for own, length in enumerate(shape))
    )


def _last(x: Array, axis: int) -> Array:
    return jnp.moveaxis(x, axis, -1).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=0)
def _entered_peak(axis: int, basis: Basis, x: Array) -> Array:
    return exact.finite_peak(basis.enter(_last(x, axis)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _block_sums(
    recipe: Recipe, axis: int, basis: Basis, x: Array, guide: codec.Guide, model: Any, unit: Array
) -> Array:
    """_SUMS for each block. Squares are of values times `unit`, so that they stay within float32."""
    fmt, x = recipe.format, _last(x, axis)
    entered, geometry = basis.enter(x), Geometry(recipe.format, x.shape)
    blocks = codec.to_blocks(fmt, entered, guide)
    _, levels, fields = roundings.chosen(fmt, recipe.rounding, entered, blocks, model, guide.key)
    decoded = fmt.scheme.restore(fmt, levels, fields, blocks.tensor_scale)
    real, values = geometry.to_blocks(jnp.ones(x.shape, bool)), blocks.values
    ideal = (
        geometry.to_blocks(codec.round_trip(fmt.scheme.with_exact_scales(fmt), entered, guide)) if fields else decoded
    )
    flushed = (decoded == 0) & (values != 0)
    clipped, error = codec.clipped(fmt, blocks, fields, decoded) & ~flushed, ((decoded - values) * unit) ** 2
    rest = ~clipped & ~flushed
    terms = [(values * unit) ** 2, error, error * clipped, error * flushed, error * rest]
    terms += [
        jnp.where((ideal != 0) | (values == 0), ((ideal - values) * unit) ** 2, 0),
        clipped,
        flushed,
        ~jnp.isfinite(decoded),
    ]
    sums = [jnp.where(real, term, 0).astype(jnp.float32).sum(-1) for term in terms]
    used = sums[0] > 0
    crest = jnp.where(used, blocks.peak[:, 0] * unit * jax.lax.rsqrt(sums[0] / real.sum(-1)), 0)
    missed = geometry.to_blocks(basis.leave(geometry.from_blocks(decoded)) - x)
    # A user's step needn't keep lengths, so its signal and error are taken in the tensor's own basis.
    outer = [((own * unit) ** 2).sum(-1) for own in (geometry.to_blocks(x), missed)] if recipe.identities else sums[:2]
    return jnp.stack([*sums, crest, used, *outer, exact.peak(missed)[:, 0]])


def figures(
    source: Source, axis: int, recipe: Recipe, importance: Array | None, seed: int, read: Any, peak: float
) -> dict[str, float]:
    executables.release_if_many()
    slabs, width = list(_slabs(source.shape, axis, recipe, importance is not None)), source.shape[axis]
    rows = RowStatistics(lambda: (_last(read(index), axis).reshape(-1, width) for index in slabs), width, importance)
    basis = arrays.fitted_basis(recipe, seed, rows)
    quantizer = arrays.quantizer(recipe, basis, width, importance)
    guide = quantizer.guide
    if recipe.format.tensor_scale:
        guide = guide._replace(tensor_peak=max(_entered_peak(axis, basis, read(index)) for index in slabs))
    totals, worst = np.zeros(len(_SUMS) - 1), np.float32(0)
    unit = np.float32(2.0 ** np.clip(-math.frexp(peak)[1], -126, 126))
    for number, index in enumerate(slabs):
        own = guide._replace(key=jax.random.fold_in(guide.key, number)) if number and guide.key is not None else guide
        sums = np.asarray(_block_sums(recipe, axis, basis, read(index), own, quantizer.model, unit))
        totals, worst = totals + sums[:-1].sum(1, dtype=np.float64), np.maximum(worst, sums[-1].max())
    total, count = dict(zip(_SUMS, totals, strict=False)), math.prod(source.shape)
    moved = (*np.delete(source.shape, axis).tolist(), source.shape[axis])
    grid = np.minimum(total["rest"], total["ideal"])
    causes = {"clipping": total["clipping"], "flush": total["flush"], "scale": total["rest"] - grid, "grid": grid}
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "value_count": count,
            "bits": (Geometry(recipe.format, moved).stored_bits + recipe.table_bits(width)) / count,
            "padded": float(Geometry(recipe.format, moved).is_padded),
            "sqnr": float(metrics.decibels(total["outer signal"], total["outer error"])),
            "nmse": total["outer error"] / total["outer signal"],
            "max_error": float(worst),
            "crest": total["crest"] / total["blocks"],
            **{f"error_{cause}": part / (total["error"] or 1) for cause, part in causes.items()},
            "clipped": total["clipped"] / count,
            "zeroed": total["zeroed"] / count,
            "nonfinite": total["nonfinite"],
        }


def channels(source: Source, axis: int, read: Any) -> tuple[np.ndarray, float]:
    """Each channel's RMS, and the greatest finite magnitude. Each head has channels of its own."""
    has_heads = len(source.shape) == 4 and axis == 3 and math.prod(source.shape[2:]) <= MOST_CHANNELS
    kept = (2, 3) if has_heads else (axis,) if source.shape[axis] <= MOST_CHANNELS else ()
    squares, peak = np.zeros([source.shape[own] for own in kept]), 0.0
    for index in _slabs(source.shape, axis, parse_recipe("none")):
        x = np.asarray(read(index), np.float32)
        peak = max(peak, float(np.abs(x).max(initial=0, where=np.isfinite(x))))
        squares[tuple(index[own] for own in kept)] += np.square(x, dtype=np.float64).sum(
            tuple(set(range(x.ndim)) - set(kept))
        )
    return np.sqrt(squares.reshape(-1) * squares.size / math.prod(source.shape))[: None if kept else 0], peak
