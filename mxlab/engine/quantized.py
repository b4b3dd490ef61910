"""A layer under a configuration's recipes, keeping count of their errors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab import metrics
from mxlab.engine.quantizers import Quantizers
from mxlab.models import attention
from mxlab.models.attention import Cache, Kept
from mxlab.models.decoder import BEFORE_ROPE, Block
from mxlab.plans.placements import Configuration
from mxlab.recipes.recipe import Recipe
from mxlab.sites import HEAD_SITES
from mxlab.text import scored_positions


def kept(recipe: Recipe, values: Array) -> Kept | None:
    """The selector for a cache that some queries see unquantized."""
    layout = recipe.layout
    return (
        Kept(values, layout.sink, layout.recent, recipe.token_group) if layout.recent or layout.along_tokens else None
    )


def attention_errors(settings: tuple[Any, ...], exact: tuple[Array, Cache], quantized: tuple[Array, Cache]) -> Array:
    """Over the first chunk's scored queries: their count, attention KL, and the output's squared error and square."""
    first = [(q[:1], cache.map(lambda x: x[:1])) for q, cache in (exact, quantized)]
    return _scored_sums(attention.divergence(*settings, *first))


@jax.jit
def _scored_sums(terms: Array) -> Array:
    scored = terms[0, scored_positions(terms.shape[1])].reshape(-1, 3)
    return jnp.append(len(scored), scored.sum(0))


class QuantizedBlock(Block):
    """`tallies` has metrics.TALLY's sums by site, and `attention_errors` what the function of that name gives.

    Both stay on the device.
    """

    def __init__(self, quantizers: Quantizers, configuration: Configuration, index: int, first_chunk: int) -> None:
        dtype = "float32" if configuration.float32 else quantizers.setup.dtype
        super().__init__(configuration.checkpoint or quantizers.model, index, dtype)
        self.quantizers, self.first_chunk = quantizers, first_chunk
        self.placements = configuration.by_layer.get(index, {})
        self.tallies: list[tuple[str, Array]] = []
        self.attention_errors: Array | None = None
        self._exact: dict[str, Array] = {}

    def tap(self, site: str, name: str, x: Array, tokens: np.ndarray | None = None) -> Array:
        placed = self.placements.get((site, "" if name == BEFORE_ROPE else name))
        if site in HEAD_SITES and (name != BEFORE_ROPE or (placed and placed.recipe.layout.before_rope)):
            self._exact.setdefault(site, self.rope(x) if name == BEFORE_ROPE else x)
        if placed is None or placed.recipe.layout.before_rope != (name == BEFORE_ROPE):
            return x
        y, losses = self.quantizers.flowing(placed, self.first_chunk, x, counted=True)
        self.tallies.append((site, metrics.tally(x, y, losses, None if tokens is None else len(tokens) * x.shape[-1])))
        return y

    def weight(self, group: str, name: str) -> Array:
        if ("weights", name) not in self.placements:
            return super().weight(group, name)
        values, tally = self.quantizers.linear(self.placements["weights", name])
        self.tallies.append(("weights", tally))
        return values

    def select(self, cache: Cache) -> Cache:
        placements = {site: self.placements.get((site, "")) for site in "kv"}
        return Cache(cache.k, cache.v, *(p and kept(p.recipe, self._exact[site]) for site, p in placements.items()))

    def attend(self, q: Array, cache: Cache) -> Array:
        if any((site, "") in self.placements for site in HEAD_SITES):
            exact = Cache(self._exact["k"], self._exact["v"]) if "k" in self._exact else cache
            self.attention_errors = attention_errors(self.attention_settings, (self._exact["q"], exact), (q, cache))
        return super().attend(q, cache)
