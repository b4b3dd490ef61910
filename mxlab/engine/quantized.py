"""A layer under a configuration's recipes, keeping count of their errors."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab import metrics
from mxlab.engine.quantizers import Quantizers
from mxlab.models import attention
from mxlab.models.attention import Cache, Kept
from mxlab.models.decoder import BEFORE_ROPE, Block
from mxlab.plans.placements import Configuration, Placement
from mxlab.recipes.recipe import UNQUANTIZED
from mxlab.sites import HEAD_SITES
from mxlab.text import scored_positions

# Comparing attention at every query would take twice as long as a long chunk's own attention does.
SAMPLED_QUERIES = 256


def kept(placements: Sequence[Placement], values: Array) -> Kept | None:
    """The selector for a cache that some queries see unquantized."""
    if not any(placed.recipe.layout.recent or placed.recipe.layout.along_tokens for placed in placements):
        return None
    if not placements[0].slot.heads:
        return Kept(values, *placements[0].recipe.selection)
    by_head = {head: placed.recipe.selection for placed in placements for head in placed.slot.heads}
    return Kept(
        values, *zip(*(by_head.get(head, UNQUANTIZED.selection) for head in range(values.shape[2])), strict=True)
    )


@partial(jax.jit, static_argnums=0)
def attention_errors(
    window: int | None, scale: float, sinks: Array | None, exact: tuple[Array, Cache], quantized: tuple[Array, Cache]
) -> Array:
    """Over the first chunk's scored queries: their count, attention KL, and the output's squared error and square."""
    scored = np.arange(context := exact[0].shape[1])[scored_positions(context)]
    sample = np.linspace(scored[0], scored[-1], min(len(scored), SAMPLED_QUERIES)).round().astype(np.int32)
    terms = attention.divergence(window, scale, sinks, exact, quantized, sample).reshape(-1, 3)
    return jnp.append(len(terms), terms.sum(0))


class QuantizedBlock(Block):
    """`tallies` has metrics.TALLY's sums by site, and `attention_errors` what the function of that name gives.

    Both stay on the device.
    """

    def __init__(self, quantizers: Quantizers, configuration: Configuration, index: int, first_chunk: int) -> None:
        dtype = "float32" if configuration.float32 else quantizers.setup.dtype
        super().__init__(configuration.checkpoint or quantizers.model, index, dtype)
        self.quantizers, self.first_chunk, self.placements = quantizers, first_chunk, partial(configuration.at, index)
        self.tallies: list[tuple[str, Array]] = []
        self.attention_errors: Array | None = None
        self._exact: dict[str, Array] = {}

    def tap(self, site: str, name: str, x: Array, tokens: np.ndarray | None = None) -> Array:
        is_before_rope = name == BEFORE_ROPE
        placements = self.placements(site, "" if is_before_rope else name)
        placements = [placed for placed in placements if placed.recipe.layout.before_rope == is_before_rope]
        if site in HEAD_SITES and (placements or not is_before_rope):
            self._exact.setdefault(site, self.rope(x) if is_before_rope else x)
        for placed in placements:
            own = placed.slot.take(x)
            y, losses = self.quantizers.flowing(placed, self.first_chunk, own, counted=True)
            count = None if tokens is None else len(tokens) * x.shape[-1]
            self.tallies.append((site, metrics.tally(own, y, losses, count)))
            x = placed.slot.put(x, y)
        return x

    def weight(self, group: str, name: str) -> Array:
        if not (placements := self.placements("weights", name)):
            return super().weight(group, name)
        values, tally = self.quantizers.tallied_weight(placements[0])
        self.tallies.append(("weights", tally))
        return values

    def select(self, cache: Cache) -> Cache:
        return Cache(cache.k, cache.v, *(kept(self.placements(site), self._exact[site]) for site in "kv"))

    def attend(self, q: Array, cache: Cache) -> Array:
        if any(map(self.placements, HEAD_SITES)):
            exact = Cache(self._exact["k"], self._exact["v"]) if "k" in self._exact else cache
            self.attention_errors = attention_errors(*self.attention_settings, (self._exact["q"], exact), (q, cache))
        return super().attend(q, cache)
