"""One placement's term of the predicted KL, from a trace."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.engine import quantized
from mxlab.engine.quantizers import Quantizers
from mxlab.engine.setup import paced
from mxlab.engine.store import Piece
from mxlab.engine.trace import Trace
from mxlab.formats import executables
from mxlab.models import stages
from mxlab.models.resident import Resident
from mxlab.plans.placements import Placement
from mxlab.recipes.recipe import Recipe

PROXIES = ("tensor_error", "weighted_error", "output_error", "attention_kl")
# Up to this size, a weight's gradients for each chunk are formed once and serve all of its recipes.
CHUNK_GRADIENT_VALUES = 2**26
# For one layer's rounded K and V, which recipes that differ only in `recent` share.
ROUNDED_BYTES = 2**27


@jax.jit
def _coherence(x: Array, y: Array, gradients: list[Array]) -> Array:
    """How much more the tokens' effects weigh together than apart, as when a repeated token repeats its error.

    It is judged channel by channel, which gives far more samples than whole dot products would. Cancellation
    isn't credited: it is fragile, and terms of higher order undo it.
    """
    products = [gradient * (y - x) for gradient in gradients]
    together, apart = sum((p.sum(1) ** 2).sum() for p in products), sum((p * p).sum(1).sum() for p in products)
    return jnp.where(together > apart, together / apart, 1)


@jax.jit
def _effects(x: Array, y: Array, gradients: list[Array]) -> dict[str, Array]:
    """For [chunks, tokens, heads, channels]. A channel's share is its part of g·δ, times g·δ."""
    products = [gradient * (y - x) for gradient in gradients]
    dots = jnp.stack([product.sum(-1) for product in products])
    shares = functools.reduce(
        jnp.add, (product * dot[..., None] for product, dot in zip(products, dots, strict=True))
    ) / len(dots)
    squares = (dots * dots).mean(0)
    sums = {"by_chunk": squares.sum((1, 2)), "by_position": squares.sum((0, 2)), "by_channel": shares.sum((0, 1))}
    return jax.tree.map(_coherence(x, y, gradients).__mul__, sums)


@jax.jit
def _row_effects(x: Array, y: Array, gradients: list[Array]) -> Array:
    return jnp.stack([(gradient * (y - x)).sum(-1) for gradient in gradients])


@functools.partial(jax.jit, static_argnums=0)
def _scattered(count: int, dots: Array, tokens: Array) -> Array:
    return jnp.zeros((len(dots), count)).at[:, tokens].set(dots, mode="drop")


@jax.jit
def _mean_square(draws: Array) -> Array:
    return (draws * draws).mean(0)


@jax.jit
def _chunk_gradients(x: Array, gradient: Array) -> Array:
    return jnp.einsum("bto,bti->boi", gradient, x, precision="highest")


@jax.jit
def _dots(gradients: list[Array], exact: Array, rounded: Array) -> Array:
    change = (rounded - exact).reshape(-1)
    return jnp.stack([jnp.matmul(draw.reshape(len(draw), -1), change, precision="highest") for draw in gradients])


@jax.jit
def _relative(x: Array, y: Array, importance: Array) -> Array:
    error, signal = (y - x) ** 2, x**2
    return jnp.stack([error.sum() / signal.sum(), (importance * error).sum() / (importance * signal).sum()])


@jax.jit
def _relative_output(exact: list[Array], rounded: list[Array]) -> Array:
    return _relative(jnp.concatenate(exact, -1), jnp.concatenate(rounded, -1), jnp.ones(1))[0]


@jax.jit
def _attention_ratios(sums: Array) -> Array:
    count, kl, error, signal = sums
    return jnp.stack([error / signal, kl / count])


def _on_host(term: dict[str, Any]) -> Piece:
    """Proxies come as a list of parts."""
    return {name: np.asarray(np.hstack(own) if name == "proxies" else own, np.float64) for name, own in term.items()}


@functools.lru_cache(maxsize=4096)
def _without_recent(recipe: Recipe) -> Recipe:
    return replace(recipe, layout=replace(recipe.layout, recent=0))


class Scorer:
    """Terms for one trace. Each has the mean over draws of Σ (g·δ)², "by_chunk" and broken down further."""

    def __init__(self, quantizers: Quantizers, trace: Trace, first_chunk: int) -> None:
        self.quantizers, self.trace, self.first_chunk, self.block = quantizers, trace, first_chunk, trace.block
        self._latest, self._rounded = Resident(lambda: 0), Resident(lambda: ROUNDED_BYTES)

    def terms(self, placements: Sequence[Placement], with_proxies: bool) -> dict[Placement, Piece]:
        found = jax.device_get([paced(self.on_device(placed, with_proxies)) for placed in placements])
        return dict(zip(placements, map(_on_host, found), strict=True))

    def on_device(self, placed: Placement, with_proxies: bool = False) -> dict[str, Any]:
        """Without proxies, it is differentiable in whatever the quantizers are."""
        executables.release_if_many()
        scorers = {"weights": self._weight, "activations": self._activation}
        return scorers.get(placed.site, self._attention)(placed, with_proxies)

    def _attention(self, placed: Placement, with_proxies: bool) -> dict[str, Any]:
        trace, recipe, site = self.trace, placed.recipe, placed.site
        before_rope, take = recipe.layout.before_rope, placed.slot.take
        x = trace.values[site]

        def rounded() -> Array:
            stored = take(trace.values["k_before_rope"] if before_rope else x)
            y = self.quantizers.flowing(placed, self.first_chunk, stored)[0]
            return self.block.rope(y) if before_rope else y

        # How many recent tokens are kept doesn't change how the others round.
        y = self._rounded.get(placed._replace(recipe=_without_recent(recipe)), rounded)
        gradients = trace.gradients["q"] if site == "q" else trace.cache_gradients(site, *recipe.selection)
        term = _effects(take(x), y, list(map(take, gradients)))
        return term | {"proxies": self._attention_proxies(placed, placed.slot.put(x, y))} if with_proxies else term

    def _attention_proxies(self, placed: Placement, y: Array) -> list[Array]:
        q, cache, site = self.trace.values["q"], self.trace.cache, placed.site
        groups = cache.k.shape[2]
        if site == "q":
            importance, rounded = (cache.k**2).mean((0, 1)).repeat(q.shape[2] // groups, 0), (y, cache)
        else:
            partner = q if site == "k" else self.block.tensor("self_attn.o_proj.weight")
            importance = (partner**2).reshape(-1, groups, q.shape[2] // groups, q.shape[3]).mean((0, 2))
            changes: dict[str, Any] = {site: y, f"kept_{site}": quantized.kept([placed], self.trace.values[site])}
            rounded = (q, cache._replace(**changes))
        sums = quantized.attention_errors(*self.block.attention_settings, (q, cache), rounded)
        return [_relative(self.trace.values[site], y, importance), _attention_ratios(sums)]

    def _by_token(self, group: str, dots: Array) -> Array:
        """[draws, chunks, tokens], from g·δ for each draw and each row of a group's input."""
        if (tokens := self.trace.tokens.get(group)) is not None:
            count = math.prod(self.trace.shape)
            dots = _scattered(count, dots, np.pad(tokens, (0, dots.shape[1] - len(tokens)), constant_values=count))
        return dots.reshape(-1, *self.trace.shape)

    def _unused(self, with_proxies: bool) -> dict[str, Any]:
        """The term of an expert that no token of this batch chose."""
        term = dict(zip(("by_chunk", "by_position"), map(np.zeros, self.trace.shape), strict=True))
        return term | {"proxies": np.zeros(len(PROXIES))} if with_proxies else term

    def _activation(self, placed: Placement, with_proxies: bool) -> dict[str, Any]:
        if placed.name not in self.trace.values:
            return self._unused(with_proxies)
        x = self.trace.values[placed.name]
        y = self.quantizers.flowing(placed, self.first_chunk, x)[0]
        gradients = self.trace.gradients[placed.name]
        chunked = jax.tree.map(lambda rows: rows if rows.ndim == 3 else rows[None], (x, y, gradients))
        squares = _mean_square(self._by_token(placed.name, _row_effects(x, y, gradients))) * _coherence(*chunked)
        term: dict[str, Any] = {"by_chunk": squares.sum(1), "by_position": squares.sum(0)}
        if with_proxies:
            weights = [self.block.weight(placed.name, name) for name in self.block.linears[placed.name]]
            outputs = ([stages.linear(_sample(rows), weight) for weight in weights] for rows in (x, y))
            importance = sum((weight**2).sum(0) for weight in weights)
            term["proxies"] = [_relative(x, y, importance), _relative_output(*outputs), 0]
        return term

    def _weight(self, placed: Placement, with_proxies: bool) -> dict[str, Any]:
        group = self.block.architecture.group_of(placed.layer, placed.name)
        if group not in self.trace.values:
            return self._unused(with_proxies)
        x, gradients = self.trace.values[group], self.trace.gradients[placed.name]
        exact, rounded = self.block.weight(group, placed.name), self.quantizers.weight(placed)
        if group in self.trace.tokens or exact.size * len(x) > CHUNK_GRADIENT_VALUES:
            moved = stages.linear(x, rounded - exact)
            signed = self._by_token(group, _row_effects(jnp.float32(0), moved, gradients)).sum(-1)
        else:
            by_chunk = self._latest.get(placed.name, functools.partial(_all_chunk_gradients, x, gradients))
            signed = _dots(by_chunk, exact, rounded)
        # All tokens meet the same error, so their effects add before they are squared.
        term: dict[str, Any] = {"by_chunk": _mean_square(signed)}
        if with_proxies:
            importance = (x**2).reshape(-1, x.shape[-1]).sum(0)
            outputs = ([stages.linear(_sample(x), weight)] for weight in (exact, rounded))
            term["proxies"] = [_relative(exact, rounded, importance), _relative_output(*outputs), 0]
        return term


def _all_chunk_gradients(x: Array, gradients: list[Array]) -> list[Array]:
    return [_chunk_gradients(x, gradient) for gradient in gradients]


def _sample(x: Array) -> Array:
    """The first chunk; an expert's rows have no chunks."""
    return x[:1] if x.ndim == 3 else x
