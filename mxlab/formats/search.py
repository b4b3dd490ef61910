"""Scale searches: each block keeps the candidate with the least, optionally weighted, squared error."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxlab.formats import exact
from mxlab.formats.format import Blocks, Fields, Format
from mxlab.formats.grids import Grid, Integers
from mxlab.formats.trials import Trials

# How many scales a least-squares search tries.
TRIALS = 14


def _relative(blocks: Blocks, difference: Array) -> Array:
    # An exact rescaling, so that squares neither overflow nor vanish.
    return difference * exact.power_of_two(jnp.maximum(127 - (exact.to_bits(blocks.peak) >> 23), -126))


def _weighted(blocks: Blocks, terms: Array) -> Array:
    return terms if blocks.weights is None else blocks.weights * terms


def _errors(fmt: Format, trials: Trials, candidates: Fields) -> Array:
    """Each stacked candidate's error in each block under nearest rounding, in units that differ between blocks."""

    def squares(blocks: Blocks, fields: Fields) -> list[Array]:
        difference = _relative(blocks, blocks.values - exact.settle(fmt.scheme.requantize(fmt, blocks, fields)))
        return [_weighted(blocks, difference) * difference]

    (errors,) = trials.sums(squares, candidates)
    return jnp.where(errors != errors, jnp.inf, errors)


def _first_least(losses: Array, candidates: Any) -> Any:
    """Per block, the first of the stacked candidates with the least loss."""

    def choose(losses: Array, candidates: Any) -> Any:
        least, best = losses[0], jax.tree.map(lambda x: x[0], candidates)
        for index in range(1, len(losses)):
            best = exact.choose(losses[index] < least, jax.tree.map(operator.itemgetter(index), candidates), best)
            least = jnp.minimum(losses[index], least)
        return best

    return exact.fenced(choose, losses, candidates)


def best_candidate(fmt: Format, blocks: Blocks, candidates: Fields) -> Fields:
    """Per block, the first of the candidates, which are stacked on axis 0, with the least error."""
    trials = Trials(blocks, len(candidates["scales"]), fmt.positional)
    return _first_least(_errors(fmt, trials, candidates), candidates)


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
    trials = Trials(blocks, octave + 2, fmt.group > 1)
    ceiling = jnp.minimum(jnp.maximum(first + octave + 1, 2 * octave - 1), highest)
    peak_weight = _weighted(blocks, (jnp.abs(blocks.values) == blocks.peak) * 1.0).max(-1, keepdims=True)

    def consider(walk: _Walk, code: Array, allowed: Array) -> _Walk:
        def compare() -> _Walk:
            fields = {**start, "scales": jnp.clip(code, lowest, highest)}
            (error,) = _errors(fmt, trials, jax.tree.map(lambda codes: codes[None], fields))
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


def moments(fmt: Format, blocks: Blocks, multipliers: Array) -> list[Array]:
    """Σ w·level·x and Σ w·level² under each of the stacked multipliers. Their ratio is the least-squares scale."""

    def terms(own: Blocks, multiplier: Array) -> list[Array]:
        levels = fmt.element.round(own.values * multiplier, fmt.ties)
        return [_weighted(own, levels) * factor for factor in (own.values, levels)]

    return Trials(blocks, len(multipliers), fmt.group > 1).sums(terms, multipliers)


def least_squares_scale(
    fmt: Format, blocks: Blocks, first_multiplier: Array, aims: Sequence[float], peak: Array
) -> Array:
    """The best unrounded scale. Each trial rounds, first as given and then with `peak` on each aim, and refits."""
    levels = np.array([0, *aims], np.float32)[:, None, None]
    products, squares = moments(fmt, blocks, jnp.where(levels == 0, first_multiplier, exact.reciprocal(peak, levels)))

    def choose(products: Array, squares: Array, scales: Array) -> Array:
        # Cross-multiplied, as ggml compares them.
        best, gain = exact.reciprocal(first_multiplier), jnp.full_like(peak, -1.0)
        for product, square, scale in zip(products, squares, scales, strict=True):
            wins = (square > 0) & (product * product > gain * square)
            best, gain = jnp.where(wins, scale, best), jnp.where(wins, scale * product, gain)
        return best

    return exact.fenced(choose, products, squares, exact.reciprocal(squares, products))


def trial_aims(grid: Grid, signed: bool) -> list[float]:
    """Levels on which to try a block's peak: from well inside the grid to a step or so past its end."""
    overshoot = 1 + min(2.4 / 2 ** (grid.bits / grid.group) * (1 if isinstance(grid, Integers) else 1.5), 0.7)
    low, high = grid.bounds
    ends = [low, high] if signed and low != -high else [grid.largest]
    # The levels of a float grid recur each octave, so the whole octave is worth trying.
    inside = max(0.8, 1 - 8 / 2**grid.bits) if isinstance(grid, Integers) else 0.6
    return [float(end * share) for end in ends for share in np.linspace(inside, overshoot, TRIALS // len(ends))]


def least_squares_range(fmt: Format, blocks: Blocks, low: Array, high: Array, top_offset: float) -> tuple[Array, Array]:
    """The best unrounded (scale, offset ≤ top_offset) for levels 0 … n, from trials around (high − low) / n."""
    aims = [(0.0, 0.0)] + [(by, by / 2 + lead) for by in np.linspace(-1, 1, 5) for lead in (-0.25, 0, 0.25)]
    trials, top = Trials(blocks, len(aims)), fmt.element.largest
    (weight_sum,), (total,) = trials.sums(
        lambda own, one: [_weighted(own, one + 0 * own.values), _weighted(own, own.values)], jnp.ones(1)
    )
    centre = exact.reciprocal(weight_sum, total)
    stretches, leads = np.array(aims, np.float32).T[..., None, None]
    multipliers = exact.reciprocal(high - low, top + stretches)

    def level(values: Array, multiplier: Array, lead: Array) -> Array:
        return fmt.element.round(exact.settle((values - low) * multiplier) - lead)

    def terms(own: Blocks, trial: tuple[Array, ...]) -> list[Array]:
        levels = level(own.values, *trial[:2]) - trial[2]
        return [_weighted(own, levels) * factor for factor in (1, levels, own.values - centre)]

    # Levels count from the centre's own, so that their variance doesn't drown in their mean.
    middles = level(centre, multipliers, leads)
    totals, squares, products = trials.sums(terms, (multipliers, leads, middles))
    drifts = exact.reciprocal(weight_sum, totals)
    squares -= exact.settle(drifts * totals)
    scales = exact.reciprocal(squares, products)
    wanted = centre - exact.settle(scales * (middles + drifts))
    offsets = jnp.minimum(wanted, top_offset)
    losses = exact.settle(weight_sum * (wanted - offsets) ** 2) - exact.settle(scales * products)
    usable = (squares > 0) & (losses == losses)
    candidates = exact.choose(usable, (scales, offsets), (exact.divide(high - low, top), low))
    return _first_least(jnp.where(usable, losses, jnp.inf), candidates)
