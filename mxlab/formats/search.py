"""Scale searches: each block keeps the candidate with the least, optionally weighted, squared error."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxlab.formats import exact
from mxlab.formats.format import Blocks, Fields, Format
from mxlab.formats.grids import Grid, Integers

# How many scales a least-squares search tries.
TRIALS = 14


def _relative(blocks: Blocks, difference: Array) -> Array:
    # An exact rescaling, so that squares neither overflow nor vanish.
    return difference * exact.power_of_two(jnp.maximum(127 - (exact.to_bits(blocks.peak) >> 23), -126))


def _weighted(blocks: Blocks, terms: Array) -> Array:
    return terms if blocks.weights is None else blocks.weights * terms


def block_error(fmt: Format, blocks: Blocks, fields: Fields) -> Array:
    """Each block's error under nearest rounding, in units that differ between blocks."""
    decoded = exact.settle(fmt.scheme.requantize(fmt, blocks._replace(noise=None), fields))
    difference = _relative(blocks, blocks.values - decoded)
    error = exact.ordered_sum(_weighted(blocks, difference) * difference)
    return jnp.where(error != error, jnp.inf, error)


def best_candidate(fmt: Format, blocks: Blocks, candidates: Sequence[Fields]) -> Fields:
    """The first of the candidates with the least error, per block."""
    if len(candidates) == 1:
        return candidates[0]

    def consider(best: tuple[Array, Fields], fields: Fields) -> tuple[tuple[Array, Fields], None]:
        error = block_error(fmt, blocks, fields)
        return (jnp.minimum(error, best[0]), exact.choose(error < best[0], fields, best[1])), None

    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *candidates)
    return lax.scan(consider, (jnp.full_like(blocks.peak, jnp.inf), candidates[0]), stacked)[0][1]


class _Walk(NamedTuple):
    distance: Array
    error: Array
    code: Array
    descending: Array


def best_scale_code(
    fmt: Format, blocks: Blocks, start: Fields, codes: tuple[int, int], reach: Callable[[Array], Array]
) -> Array:
    """The code within `codes` that has the least error; the lowest among equals.

    The walk goes outwards from `start`. Above, it ends after an octave, since halving such a scale
    loses no level in use. Below, it ends when clipping the peak to `reach(code)` alone costs too much.
    """
    lowest, highest = codes
    first, octave = start["scales"], 2**fmt.scale_type.precision
    ceiling = jnp.minimum(jnp.maximum(first + octave + 1, 2 * octave - 1), highest)
    peak_weight = _weighted(blocks, (jnp.abs(blocks.values) == blocks.peak) * 1.0).max(-1, keepdims=True)

    def consider(walk: _Walk, code: Array, allowed: Array) -> _Walk:
        def compare() -> _Walk:
            error = block_error(fmt, blocks, {**start, "scales": jnp.clip(code, lowest, highest)})
            wins = allowed & ((error < walk.error) | ((error == walk.error) & (code < walk.code)))
            return walk._replace(error=jnp.where(wins, error, walk.error), code=jnp.where(wins, code, walk.code))

        return lax.cond(allowed.any(), compare, lambda: walk)

    def step(walk: _Walk) -> _Walk:
        # Distances run 0, -1, 1, -2, 2, ...: the ROCmFPX order, on which its 6-bit type's result depends.
        code, below = first + walk.distance, walk.distance < 0
        clipped = _relative(blocks, blocks.peak - reach(jnp.clip(code, lowest, highest)))
        hopeless = (code < lowest) | ((clipped > 0) & (peak_weight * clipped * clipped > walk.error))
        descending = walk.descending & ~(below & hopeless)
        walk = consider(walk._replace(descending=descending), code, jnp.where(below, descending, code <= ceiling))
        return walk._replace(distance=jnp.where(below, -walk.distance, -walk.distance - 1))

    def unfinished(walk: _Walk) -> Array:
        return (walk.descending | (first + jnp.abs(walk.distance) <= ceiling)).any()

    searchable = jnp.isfinite(blocks.peak) & (blocks.peak > 0)
    walk = _Walk(jnp.int32(0), jnp.full_like(blocks.peak, jnp.inf), first, searchable)
    return lax.while_loop(unfinished, step, walk).code


def moments(blocks: Blocks, levels: Array) -> tuple[Array, Array]:
    """Σ w·level·x and Σ w·level², whose ratio is the least-squares scale."""
    weighted = _weighted(blocks, levels)
    return exact.ordered_sum(weighted * blocks.values), exact.ordered_sum(weighted * levels)


def least_squares_scale(
    fmt: Format, blocks: Blocks, first_multiplier: Array, aims: Sequence[float], peak: Array
) -> Array:
    """The best unrounded scale. Each trial rounds, first as given and then with `peak` on each aim, and refits."""

    def consider(best: tuple[Array, Array], aim: Array) -> tuple[tuple[Array, Array], None]:
        multiplier = jnp.where(aim == 0, first_multiplier, exact.reciprocal(peak, aim))
        products, squares = moments(blocks, fmt.element.round(blocks.values * multiplier, fmt.ties))
        scale = exact.reciprocal(squares, products)
        wins = (squares > 0) & (products * products > best[1] * squares)
        return (jnp.where(wins, scale, best[0]), jnp.where(wins, scale * products, best[1])), None

    nothing = (exact.reciprocal(first_multiplier), jnp.full_like(peak, -1.0))
    return lax.scan(consider, nothing, jnp.asarray([0, *aims], jnp.float32))[0][0]


def trial_aims(grid: Grid, signed: bool) -> list[float]:
    """Levels on which to try a block's peak: from well inside the grid to a step or so past its end."""
    overshoot = 1 + min(2.4 / 2**grid.bits * (1 if isinstance(grid, Integers) else 1.5), 0.7)
    low, high = grid.bounds
    ends = [low, high] if signed and low != -high else [grid.largest]
    # The levels of a float grid recur each octave, so the whole octave is worth trying.
    inside = max(0.8, 1 - 8 / 2**grid.bits) if isinstance(grid, Integers) else 0.6
    return [float(end * share) for end in ends for share in np.linspace(inside, overshoot, TRIALS // len(ends))]


def least_squares_range(fmt: Format, blocks: Blocks, low: Array, high: Array, top_offset: float) -> tuple[Array, Array]:
    """The best unrounded (scale, offset ≤ top_offset) for levels 0 … n, from trials around (high − low) / n."""
    x, top = blocks.values, fmt.element.largest
    weight_sum = exact.ordered_sum(_weighted(blocks, jnp.ones_like(x)))
    centre = exact.reciprocal(weight_sum, exact.ordered_sum(_weighted(blocks, x)))
    centred = blocks._replace(values=x - centre)

    def consider(best: tuple[Array, Fields], aim: Array) -> tuple[tuple[Array, Fields], None]:
        stretch, lead = aim
        levels = fmt.element.round(exact.settle((x - low) * exact.reciprocal(high - low, top + stretch)) - lead)
        mean_level = exact.reciprocal(weight_sum, exact.ordered_sum(_weighted(blocks, levels)))
        products, squares = moments(centred, levels - mean_level)
        scale = exact.reciprocal(squares, products)
        gain = scale * products
        offset = jnp.minimum(centre - exact.settle(scale * mean_level), top_offset)
        missed = centre - exact.settle(scale * mean_level) - offset
        gain = exact.settle(gain) - exact.settle(weight_sum * missed * missed)
        wins = (squares > 0) & (gain > best[0])
        return (jnp.where(wins, gain, best[0]), exact.choose(wins, {"scale": scale, "offset": offset}, best[1])), None

    aims = [(0.0, 0.0)] + [
        (stretch, stretch / 2 + lead) for stretch in np.linspace(-1, 1, 5) for lead in (-0.25, 0, 0.25)
    ]
    plain = {"scale": exact.divide(high - low, top), "offset": low}
    best = lax.scan(consider, (jnp.full_like(low, -jnp.inf), plain), jnp.asarray(aims, jnp.float32))[0][1]
    return best["scale"], best["offset"]
