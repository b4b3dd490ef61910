"""Sums over tokens for the two factors of a weight's curvature.

A token costs w = ‖x‖²‖g‖², for a linear layer's input x and its output's gradient g. It adds the outer product of x's
direction to one factor, and that of g's to the other, each times a weight u. With u = w this is the first round of
YAQA's sketch A (arXiv 2505.22988), in which a few tokens stand for all. So u is √w, cut at a percentile, which does
better on unseen text.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.engine.store import Piece
from mxlab.models.architecture import Architecture, for_any_expert
from mxlab.recipes.statistics import MASSIVE, Factor

HEAVIEST_PERCENTILE = 99
# A symmetric sum is formed and stored in bands of rows, each from its diagonal on, which saves nearly half.
BANDS, LEAST_BAND = 8, 768


def factor_names(linear: str) -> tuple[str, str]:
    """Of its inputs and its outputs. Few tokens reach any one expert, so all share the side that faces the layer."""
    pooled = for_any_expert(linear)
    inputs, outputs = (linear, pooled) if linear.endswith("down_proj") else (pooled, linear)
    return f"{inputs}/inputs", f"{outputs}/outputs"


def _band_starts(width: int) -> range:
    return range(0, width, max(-(-width // BANDS), LEAST_BAND))


def layer_bytes(architecture: Architecture, index: int) -> int:
    """Of one layer's sums."""
    shapes = (pair for group in architecture.linears(index).values() for pair in group.items())
    widths = {own: n for name, shape in shapes for own, n in zip(factor_names(name), shape[::-1], strict=True)}
    return sum(4 * min(_band_starts(n).step, n - i) * (n - i) for n in widths.values() for i in _band_starts(n))


@jax.jit
def _squares(rows: Array) -> Array:
    return (rows * rows).sum(-1)


@jax.jit
def _bands(rows: Array, gains: Array) -> list[Array]:
    rows, starts = rows * gains[:, None], _band_starts(rows.shape[-1])
    return [jnp.matmul(rows[:, i : i + starts.step].T, rows[:, i:], precision="highest") for i in starts]


@jax.jit
def _weighed(squares: list[Array], stakes: Any) -> tuple[list[Array], Array, Array]:
    """What turns each factor's rows into √u times their directions; Σu and Σu²; and Σw.

    A massive token is often the first, which every later one attends to, so its u isn't cut and its direction is
    kept clear of error. Little of its w is then paid, so that is cut in turn.
    """
    whole = jnp.sqrt(functools.reduce(jnp.multiply, squares, stakes))
    limit = jnp.nanpercentile(jnp.where(whole > 0, whole, jnp.nan), HEAVIEST_PERCENTILE)
    cut = jnp.where(whole > limit, limit, whole)
    is_massive = squares[0] > MASSIVE**2 * jnp.nanmedian(jnp.where(whole > 0, squares[0], jnp.nan))
    gains = [jnp.sqrt(jnp.where(own > 0, jnp.where(is_massive, whole, cut) / own, 0)) for own in squares]
    return gains, jnp.stack([cut.sum(), (cut * cut).sum()]), (jnp.where(is_massive, cut, whole) ** 2).sum()


class Sums:
    """`arrays` is a piece in the making."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def _add(self, name: str, value: Array) -> None:
        self.arrays[name] = self.arrays[name] + value if name in self.arrays else value

    def add(self, linear: str, sides: list[Array], stakes: Any = 1.0) -> None:
        """One batch's inputs and, if there are any, gradients. `stakes` multiplies each token's cost."""
        rows = [side.reshape(-1, side.shape[-1]) for side in sides]
        gains, totals, cost = _weighed(list(map(_squares, rows)), stakes)
        self._add(f"{linear}/cost", cost)
        for name, own, gain in zip(factor_names(linear), rows, gains, strict=False):
            self._add(f"{name}/totals", totals)
            for index, band in enumerate(_bands(own, gain)):
                self._add(f"{name}/{index}", band)


def array_names(linear: str, widths: tuple[int, ...]) -> Iterator[str]:
    """All that `cost` and `factor` read of a piece, for these widths of the inputs and outputs."""
    yield f"{linear}/cost"
    for name, width in zip(factor_names(linear), widths, strict=False):
        yield from (f"{name}/{part}" for part in ("totals", *range(len(_band_starts(width)))))


def cost(piece: Piece, linear: str) -> float:
    return float(piece.get(f"{linear}/cost", 0))


def factor(piece: Piece, name: str, width: int) -> Factor:
    """White, if no token reached it."""
    total, squares = map(float, piece.get(f"{name}/totals", (0, 0)))
    if not squares > 0:
        return Factor(np.eye(width, dtype=np.float32) / width, 1)
    whole = np.empty((width, width), np.float32)
    for index, start in enumerate(_band_starts(width)):
        band = piece[f"{name}/{index}"] / np.float32(total)
        whole[start:, start : start + len(band)], whole[start : start + len(band), start:] = band.T, band
    return Factor(whole, total**2 / squares)
