"""One layer's statistics over calibration text. They stay on the device until the layer is done."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.engine.setup import Setup
from mxlab.engine.store import Piece
from mxlab.models import decoder
from mxlab.recipes.statistics import MASSIVE
from mxlab.sites import CACHE_SITES, HEAD_SITES

# A chunk's first tokens are attention sinks, unlike the rest of a cache.
SKIPPED_TOKENS = 4
EXTREME_TOKENS = 64


class Wanted(NamedTuple):
    """A kind of statistics, of the "cache", the "queries" or the linear layers' "inputs". Each has its own pieces."""

    kind: str
    tensors: str

    @classmethod
    def at(cls, kind: str, site: str) -> "Wanted":
        return cls(kind, "cache" if site in CACHE_SITES else "queries" if site == "q" else "inputs")


@jax.jit
def _channel_sums(x: Array) -> Array:
    return jnp.stack([x.sum(0), jnp.abs(x).sum(0), (x * x).sum(0), jnp.abs(x).max(0)])


@jax.jit
def outer(x: Array) -> Array:
    return jnp.einsum("t...i,t...j->...ij", x, x, precision="highest")


@jax.jit
def _tempered(rows: Array, count: int, is_first: Array) -> tuple[Array, Array]:
    """A layer's inputs with massive tokens scaled down, and each channel's peak without those or a chunk's first.

    Such a token, often BOS, can outweigh all others together a million times, though the norm that follows makes
    only its relative error matter. Rows past `count` are padding.
    """
    norms = jnp.linalg.norm(rows, axis=-1, keepdims=True)
    limit = MASSIVE * jnp.nanmedian(jnp.where((jnp.arange(len(rows))[:, None] < count) & (norms > 0), norms, jnp.nan))
    ordinary = jnp.where((norms > limit) | is_first[:, None], 0, rows)
    return rows * jnp.where(norms > limit, limit / norms, 1), jnp.abs(ordinary).max(0)


def cache_rows(x: Array) -> Array:
    return x[:, min(SKIPPED_TOKENS, x.shape[1] // 4) :].reshape(-1, *x.shape[2:])


def _extremes(name: str, batches: list[np.ndarray]) -> Piece:
    rows = np.concatenate(batches)
    flat = rows.reshape(len(rows), -1)
    sizes = np.abs(flat).max(1), np.linalg.norm(flat, axis=1)
    return {name: rows[np.unique([np.argsort(size)[-EXTREME_TOKENS:] for size in sizes])]}


class _BatchMoments(NamedTuple):
    tokens: int
    sums: Any
    usual_peak: Any = 0
    products: Any = None


def _moments(name: str, batches: list[_BatchMoments]) -> Piece:
    """Batches add up in float64."""
    sums = np.array([own.sums for own in batches], np.float64)
    piece: dict[str, Any] = {
        f"{name}/count": np.sum([own.tokens for own in batches], dtype=np.float64),
        f"{name}/totals": sums[:, :-1].sum(0),
        f"{name}/peak": sums[:, -1].max(0),
        f"{name}/usual peak": np.array([own.usual_peak for own in batches], np.float64).max(0),
    }
    products = [own.products for own in batches if own.products is not None]
    if products:
        piece[name] = np.sum(products, 0, np.float64)
    return piece


_JOINERS: dict[str, Any] = {"extremes": _extremes, "moments": _moments, "products": lambda name, own: {name: own[0]}}
# For each kind and tensor, what the batches gave.
Found = dict[Wanted, dict[str, list[Any]]]


def pieces(found: Found) -> dict[Wanted, Piece]:
    """From a copy on the host."""
    return {
        wanted: {key: x for name, own in tensors.items() for key, x in _JOINERS[wanted.kind](name, own).items()}
        for wanted, tensors in found.items()
    }


class Gathering(decoder.Block):
    """A layer that notes the statistics of all the batches that it runs."""

    def __init__(self, setup: Setup, index: int, wanted: Collection[Wanted], context: int) -> None:
        super().__init__(setup.model, index, setup.dtype)
        self.context = context
        self.found: Found = {own: defaultdict(list) for own in wanted}

    def tap(self, site: str, name: str, x: Array, tokens: np.ndarray | None = None) -> Array:
        name = decoder.tensor_name(site, name)
        notes = {own.kind: found[name] for own, found in self.found.items() if own == Wanted.at(own.kind, site)}
        if "extremes" in notes:
            notes["extremes"].append(x.reshape(-1, *x.shape[-2 if site in HEAD_SITES else -1 :]))
        elif notes and site in HEAD_SITES:
            rows = cache_rows(x)
            notes["moments"].append(_BatchMoments(len(rows), _channel_sums(rows), products=outer(rows)))
        elif notes:
            self._note_input(notes, x.reshape(-1, x.shape[-1]), tokens)
        return x

    def _note_input(self, notes: dict[str, list[Any]], rows: Array, tokens: np.ndarray | None) -> None:
        places = np.arange(len(rows)) if tokens is None else tokens
        rows, usual_peak = _tempered(rows, len(places), np.resize(places, len(rows)) % self.context == 0)
        if "moments" in notes:
            notes["moments"].append(_BatchMoments(len(places), _channel_sums(rows), usual_peak))
        if "products" in notes:
            # These are large, so only their sum is kept.
            total = notes["products"]
            total[:] = [total[0] + outer(rows) if total else outer(rows)]
