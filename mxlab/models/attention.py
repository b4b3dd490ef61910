"""Causal attention in tiles of queries, over a cache in which each query may see some tokens unquantized."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TILE = 128
# Tiles in a span share one compiled shape; more spans skip more of the masked keys.
SPANS = 4
# Past this context, gradients recompute a tile's weights in place of storing them.
STORED_CONTEXT = 1024

_einsum = functools.partial(jnp.einsum, precision="highest")


class Kept(NamedTuple):
    """Unquantized values for a query's latest `recent` tokens and its unfinished `group`, counted after `sink`.

    Each of the three is a number, or a tuple with one for each head.
    """

    values: Array
    sink: Any
    recent: Any
    group: Any

    def seen_by(self, queries: Array, keys: Array) -> Array:
        numbers = self.sink, self.recent, self.group
        sink, recent, group = (jnp.array(n)[:, None, None, None] if isinstance(n, tuple) else n for n in numbers)
        return keys >= sink + jnp.maximum(queries[:, None] + 1 - recent - sink, 0) // group * group


class Cache(NamedTuple):
    """K and V as [chunks, tokens, heads, channels]."""

    k: Array
    v: Array
    kept_k: Kept | None = None
    kept_v: Kept | None = None

    def map(self, function: Callable[[Array], Array]) -> "Cache":
        kept = [None if part is None else part._replace(values=function(part.values)) for part in self[2:]]
        return Cache(function(self.k), function(self.v), *kept)


class _Tile(NamedTuple):
    """Some queries of one chunk, [K/V heads, queries per head, tokens, channels], and the keys in their reach."""

    q: Array
    cache: Cache
    queries: Array
    keys: Array
    visible: Array
    sinks: Array | None

    def scores(self) -> Array:
        scores = _einsum("grtd,gsd->grts", self.q, self.cache.k)
        if kept := self.cache.kept_k:
            scores = jnp.where(
                kept.seen_by(self.queries, self.keys), _einsum("grtd,gsd->grts", self.q, kept.values), scores
            )
        return jnp.where(self.visible, scores, -jnp.inf)

    def attend(self) -> tuple[Array, Array, Array]:
        """The output, the scores, and the log of the softmax's denominator."""
        scores = self.scores()
        top = lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        if self.sinks is not None:
            total += jnp.exp(jnp.minimum(self.sinks - top, 80))
        if kept := self.cache.kept_v:
            near = kept.seen_by(self.queries, self.keys)
            mixed = _einsum("grts,gsd->grtd", weights * near, kept.values)
            mixed += _einsum("grts,gsd->grtd", weights * ~near, self.cache.v)
        else:
            mixed = _einsum("grts,gsd->grtd", weights, self.cache.v)
        return mixed / total, scores, top + jnp.log(total)


def _visible(queries: Array, keys: Array, window: int | None) -> Array:
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _by_group(sinks: Array | None, groups: int) -> Array | None:
    return None if sinks is None else sinks.reshape(groups, -1, 1, 1)


@functools.partial(jax.jit, static_argnums=0)
def attend(window: int | None, scale: float, sinks: Array | None, q: Array, cache: Cache) -> Array:
    _, length, heads, _ = q.shape
    groups, size = cache.k.shape[2], min(TILE, length)
    count = -(-length // size)
    leaves, structure = jax.tree.flatten((q, cache))

    def arranged(x: Array) -> Array:
        return jnp.pad(x, [(0, count * size - length), (0, 0), (0, 0)]).swapaxes(0, 1)

    def one_chunk(tensors: dict[int, Array]) -> Array:
        q, cache = jax.tree.unflatten(structure, [tensors.get(index, leaf) for index, leaf in enumerate(leaves)])
        q, cache = arranged(q) * scale, cache.map(arranged)

        def one_tile(reach: int, index: Array) -> Array:
            first_key = jnp.maximum((index + 1) * size - reach, 0)
            queries, keys = index * size + jnp.arange(size), first_key + jnp.arange(reach)
            own = lax.dynamic_slice_in_dim(q, index * size, size, 1).reshape(groups, heads // groups, size, -1)
            near = cache.map(lambda x: lax.dynamic_slice_in_dim(x, first_key, reach, 1))
            tile = _Tile(own, near, queries, keys, _visible(queries, keys, window), _by_group(sinks, groups))
            return tile.attend()[0].reshape(heads, size, -1).swapaxes(0, 1)

        results = []
        for span in np.array_split(np.arange(count), min(SPANS, count)):
            end = int(span[-1] + 1) * size
            run: Callable[..., Array] = functools.partial(one_tile, min(end, (window or end) + size))
            run = jax.checkpoint(run) if length > STORED_CONTEXT else run
            results.append(run(span[0])[None] if len(span) == 1 else lax.map(run, span))
        return jnp.concatenate(results).reshape(count * size, heads, -1)[:length]

    # One CPU is quickest with a chunk at a time in its cache; other devices, and several, take them together.
    tensors = {index: leaf for index, leaf in enumerate(leaves) if jnp.ndim(leaf)}
    in_turn = jax.default_backend() == "cpu" and jax.local_device_count() == 1
    return lax.map(one_chunk, tensors) if in_turn else jax.vmap(one_chunk)(tensors)


@functools.partial(jax.jit, static_argnums=0)
def attend_at(window: int | None, scale: float, sinks: Array | None, q: Array, cache: Cache, position: Array) -> Array:
    """For one token of each chunk, over a cache that is [chunks, heads, tokens, channels] and filled that far."""
    _, groups, length, size = cache.k.shape
    keys, sinks = jnp.arange(length), _by_group(sinks, groups)
    visible = _visible(position[None], keys, window)

    def one_chunk(q: Array, own: Cache) -> Array:
        return _Tile(q.reshape(groups, -1, 1, size) * scale, own, position[None], keys, visible, sinks).attend()[0]

    return jax.vmap(one_chunk)(q, cache).reshape(q.shape)


def divergence(
    window: int | None,
    scale: float,
    sinks: Array | None,
    exact: tuple[Array, Cache],
    quantized: tuple[Array, Cache],
    positions: np.ndarray,
) -> Array:
    """For the first chunk's queries at these positions, as [positions, heads, 3]: the KL of the attention weights, the
    output's squared error, and its square.
    """
    _, length, groups, size = exact[1].k.shape
    keys = jnp.arange(length)
    views = [(q[0].swapaxes(0, 1) * scale, cache.map(lambda x: x[0].swapaxes(0, 1))) for q, cache in (exact, quantized)]

    def compare(queries: Array) -> Array:
        visible = _visible(queries, keys, window)
        (output, scores, log_total), (moved_output, moved_scores, moved_log_total) = (
            _Tile(
                q[:, queries].reshape(groups, -1, len(queries), size),
                cache,
                queries,
                keys,
                visible,
                _by_group(sinks, groups),
            ).attend()
            for q, cache in views
        )
        shifts = jnp.where(visible, scores - moved_scores, 0)
        kl = (jnp.exp(scores - log_total) * shifts).sum(-1) + (moved_log_total - log_total)[..., 0]
        terms = jnp.stack([jnp.maximum(kl, 0), ((moved_output - output) ** 2).sum(-1), (output**2).sum(-1)], -1)
        return terms.reshape(-1, len(queries), 3).swapaxes(0, 1)

    tiles = np.resize(positions, (-(-len(positions) // TILE), min(TILE, len(positions))))
    return jnp.concatenate(lax.map(compare, tiles))[: len(positions)]
