"""A layer with a configuration's steps in place, keeping count of their errors."""

from collections import defaultdict
from typing import Any

import numpy as np
from jax import Array

from mxlab import metrics
from mxlab.engine.quantizers import Quantizers
from mxlab.models import attention
from mxlab.models.attention import Cache, Kept
from mxlab.models.decoder import Block
from mxlab.plans.steps import Configuration
from mxlab.recipes.recipe import Recipe
from mxlab.text import scored_positions


def kept(recipe: Recipe, values: Array) -> Kept | None:
    """The selector for a cache that some queries see unquantized."""
    return (
        Kept(values, recipe.sink, recipe.recent, recipe.token_group) if recipe.recent or recipe.along_tokens else None
    )


def attention_errors(
    settings: tuple[Any, ...], exact: tuple[Array, Cache], quantized: tuple[Array, Cache]
) -> np.ndarray:
    """Over the first chunk's scored queries: their count, attention KL, and the output's squared error and square."""
    first = [(q[:1], cache.map(lambda x: x[:1])) for q, cache in (exact, quantized)]
    terms = np.asarray(attention.divergence(*settings, *first), np.float64)[0]
    terms = terms[scored_positions(len(terms))].reshape(-1, 3)
    return np.array([len(terms), *terms.sum(0)])


class QuantizedBlock(Block):
    """`tallies` has metrics.TALLY's sums by site, and `attention_errors` what the function of that name gives."""

    def __init__(self, quantizers: Quantizers, configuration: Configuration, index: int, first_chunk: int) -> None:
        setup = quantizers.setup
        super().__init__(
            configuration.checkpoint or setup.model, index, "float32" if configuration.float32 else setup.dtype
        )
        self.quantizers, self.first_chunk, self.steps = quantizers, first_chunk, configuration.by_layer.get(index, {})
        self.tallies: dict[str, Any] = defaultdict(float)
        self.attention_errors = np.zeros(4)
        self._exact: Cache | None = None

    def _flowing(self, site: str, name: str, x: Array, count: int | None = None) -> Array:
        if (site, name) not in self.steps:
            return x
        y, losses = self.quantizers.flowing(self.steps[site, name], self.first_chunk, x, counted=True)
        self.tallies[site] += metrics.tally(x, y, losses, count)
        return y

    def weight(self, group: str, name: str) -> Array:
        if ("weights", name) not in self.steps:
            return super().weight(group, name)
        values, tally = self.quantizers.weight(self.steps["weights", name])
        self.tallies["weights"] += tally
        return values

    def project(self, group: str, x: Array, tokens: np.ndarray | None = None) -> list[Array]:
        count = None if tokens is None else len(tokens) * x.shape[-1]
        return super().project(group, self._flowing("activations", group, x, count), tokens)

    def store(self, k: Array, v: Array) -> Cache:
        exact = self._exact = super().store(k, v)
        steps = [self.steps.get((site, "")) for site in ("k", "v")]
        before_rope = steps[0] and steps[0].recipe.shaping.before_rope
        keys = self.rope(self._flowing("k", "", k)) if before_rope else self._flowing("k", "", exact.k)
        selectors = [step and kept(step.recipe, values) for step, values in zip(steps, (exact.k, exact.v), strict=True)]
        return Cache(keys, self._flowing("v", "", v), *selectors)

    def attend(self, q: Array, cache: Cache) -> Array:
        rounded = self._flowing("q", "", q)
        if any((site, "") in self.steps for site in ("k", "v", "q")):
            self.attention_errors = attention_errors(
                self.attention_settings, (q, self._exact or cache), (rounded, cache)
            )
        return super().attend(rounded, cache)
