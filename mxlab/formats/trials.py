"""Sums over each block, for each of a search's trials."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxlab.formats import exact
from mxlab.formats.format import Blocks

Terms = Callable[[Blocks, Any], Sequence[Array]]
# With fewer values or trials than these, columns cost more to make and compile than they save.
LEAST_VALUES, LEAST_TRIALS = 2**16, 3


def _paired(sums: list[Array]) -> list[Array]:
    """One of XLA's CPU loops has one output, so two sums share their rounding only as one complex number."""
    return [lax.complex(*sums[:2]), *sums[2:]] if len(sums) > 1 else sums


def _unpaired(sums: list[Array]) -> list[Array]:
    return [sums[0].real, sums[0].imag, *sums[1:]] if jnp.iscomplexobj(sums[0]) else sums


class Trials:
    """Blocks, ready for about `count` trials.

    On a CPU, a large tensor is transposed once, so that a vector holds one column of many blocks and each term is
    added as it is made. That needs terms that treat all of a block's values alike, and not `positional` ones.
    """

    def __init__(self, blocks: Blocks, count: int, positional: bool = False) -> None:
        self.blocks, size = blocks._replace(noise=None, padding=None), blocks.values.shape[-1]
        self.run, self.columns = min(size, exact.UNROLLED_SUM), None
        pays = jax.default_backend() == "cpu" and blocks.values.size >= LEAST_VALUES and count >= LEAST_TRIALS
        if pays and not positional and size % self.run == 0:
            self.columns = jax.tree.map(self._transposed, (blocks.values, blocks.weights))

    def _transposed(self, x: Array) -> Array:
        """[place in a run, run, block, 1], which broadcasts against a block's fields."""
        return x.reshape(len(x), -1, self.run).T[..., None]

    def sums(self, terms: Terms, trials: Any) -> list[Array]:
        """exact.ordered_sum of each of terms(blocks, trial), as [trials, blocks, 1], for trials stacked on axis 0."""
        if self.columns is None:
            return lax.map(lambda trial: list(map(exact.ordered_sum, terms(self.blocks, trial))), trials)

        @jax.jit
        def column(values: Array, weights: Array | None, trials: Any) -> list[Array]:
            own = self.blocks._replace(values=values, weights=weights)
            return jax.vmap(lambda trial: list(map(exact.settle, terms(own, trial))))(trials)

        def run_sums(columns: Any, trials: Any) -> list[Array]:
            parts = [column(*jax.tree.map(lambda x, i=i: x[i], columns), trials) for i in range(self.run)]
            return _paired([functools.reduce(lax.add, own) for own in zip(*parts, strict=True)])

        return [exact.ordered_sum(runs[..., 0].mT) for runs in _unpaired(exact.fenced(run_sums, self.columns, trials))]
