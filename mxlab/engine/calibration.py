"""Statistics of the unquantized model on calibration text: gathered once, stored by layer, shared by recipes."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.engine import trace
from mxlab.engine.curvature import Curvatures
from mxlab.engine.setup import Setup, require_finite
from mxlab.models import decoder
from mxlab.plans.slots import OUTSIDE, Slot, heads_at, place_name, tensor_at, tensor_name, width_at
from mxlab.recipes.statistics import MASSIVE, Curvature, Moments, RowStatistics, Statistics
from mxlab.sites import HEAD_SITES, TOKEN_SITES
from mxlab.text import token_hash

# A chunk's first tokens are attention sinks, unlike the rest of a cache.
SKIPPED_TOKENS = 4
EXTREME_CHUNKS, EXTREME_TOKENS = 2, 64
GRADIENT_CHUNKS = 8


@jax.jit
def _channel_sums(x: Array) -> Array:
    return jnp.stack([x.sum(0), jnp.abs(x).sum(0), (x * x).sum(0), jnp.abs(x).max(0)])


@jax.jit
def _outer(x: Array) -> Array:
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


def _cache_rows(x: Array) -> Array:
    return x[:, min(SKIPPED_TOKENS, x.shape[1] // 4) :].reshape(-1, *x.shape[2:])


class _Gathering(decoder.Block):
    """A layer that adds up the statistics of all the batches that it runs."""

    def __init__(self, setup: Setup, index: int, kinds: Collection[str], context: int) -> None:
        super().__init__(setup.model, index, setup.dtype)
        self.kinds, self.context = kinds, context
        self.sums: dict[str, dict[str, Any]] = {kind: defaultdict(float) for kind in kinds}

    def _keep_extremes(self, name: str, rows: np.ndarray) -> None:
        kept = self.sums["extremes"].get(name)
        values = rows if kept is None else np.concatenate([kept, rows])
        flat = values.reshape(len(values), -1)
        sizes = np.abs(flat).max(1), np.linalg.norm(flat, axis=1)
        self.sums["extremes"][name] = values[np.concatenate([np.argsort(size)[-EXTREME_TOKENS:] for size in sizes])]

    def _add_moments(self, name: str, rows: Array, count: int, usual_peak: Any = 0) -> None:
        sums, (*totals, peak) = self.sums["moments"], np.asarray(_channel_sums(rows), np.float64)
        sums[f"{name}/count"] += count
        sums[f"{name}/totals"] += np.array(totals)
        sums[f"{name}/peak"] = np.maximum(sums[f"{name}/peak"], peak)
        sums[f"{name}/usual peak"] = np.maximum(sums[f"{name}/usual peak"], np.asarray(usual_peak, np.float64))

    def tap(self, site: str, name: str, x: Array, tokens: np.ndarray | None = None) -> Array:
        name, rows = decoder.tensor_name(site, name), x.reshape(-1, *x.shape[-2 if site in HEAD_SITES else -1 :])
        if "extremes" in self.kinds:
            self._keep_extremes(name, np.asarray(rows))
        elif site not in HEAD_SITES:
            places = np.arange(len(rows)) if tokens is None else tokens
            rows, usual_peak = _tempered(rows, len(places), np.resize(places, len(rows)) % self.context == 0)
            if "moments" in self.kinds:
                self._add_moments(name, rows, len(places), usual_peak)
            if "products" in self.kinds:
                self.sums["products"][name] += np.asarray(_outer(rows))
        elif "moments" in self.kinds:
            self._add_moments(name, rows := _cache_rows(x), len(rows))
            self.sums["moments"][name] += np.asarray(_outer(rows), np.float64)
        return x


class Calibration:
    def __init__(self, setup: Setup, chunks: np.ndarray) -> None:
        self.setup, self.chunks, self.hash = setup, chunks, token_hash(chunks)
        self.layers, self.curvatures = range(len(setup.model.architecture.layers)), Curvatures(setup, chunks)

    def _chunks(self, kind: str) -> np.ndarray:
        return self.chunks[: {"extremes": EXTREME_CHUNKS, "gradients": GRADIENT_CHUNKS}.get(kind)]

    def _key(self, kind: str, layer: int) -> str:
        return self.setup.key("calibration", token_hash(self._chunks(kind)), kind, layer)

    def gather(self, kinds: Collection[str]) -> None:
        missing = {kind for kind in kinds if not all(self.setup.store.has(self._key(kind, i)) for i in self.layers)}
        for together in (missing & {"extremes"}, missing & {"moments", "products"}):
            if together:
                self._forward(together)
        if "gradients" in missing:
            self._backward()
        if "curvature" in kinds:
            self.curvatures.gather()

    def _forward(self, kinds: set[str]) -> None:
        setup = self.setup
        batches = [chunks for _, chunks in setup.batches(self._chunks(min(kinds)))]
        with setup.working("calibrating", len(batches) * len(self.layers)) as bar:
            states = [setup.spread(decoder.embed(setup.model, chunks)) for chunks in batches]
            for layer in self.layers:
                block = _Gathering(setup, layer, kinds, self.chunks.shape[1])
                for index, state in enumerate(states):
                    states[index] = block(state)
                    bar.update()
                require_finite((state.hidden for state in states), f"layer {layer}")
                for kind, sums in block.sums.items():
                    setup.store.put(self._key(kind, layer), sums)

    def _backward(self) -> None:
        setup, chunks = self.setup, self._chunks("gradients")
        sums: dict[int, dict[str, Any]] = {layer: defaultdict(float) for layer in self.layers}
        with setup.working("calibrating gradients", len(setup.batches(chunks)) * trace.passes(setup)) as bar:
            for first, batch in setup.batches(chunks):
                for layer in trace.traces(setup, batch, jax.random.key(first), HEAD_SITES, bar.update)[1]:
                    gradients = {site: layer.gradients.get(site, []) for site in HEAD_SITES}
                    gradients["k_before_rope"] = [layer.block.rope(k, inverse=True) for k in gradients["k"]]
                    for name, gradient in ((name, own) for name, draws in gradients.items() for own in draws):
                        products = np.asarray(_outer(_cache_rows(gradient)), np.float64)
                        sums[layer.block.index][name] += products / chunks.size
        for index, piece in sums.items():
            setup.store.put(self._key("gradients", index), piece)

    def read(self, kind: str, layer: int, *names: str) -> list[np.ndarray]:
        """The named arrays; none for an expert that calibration never used."""
        key = self._key(kind, layer)
        if (piece := self.setup.store.get(key, *names)) is None:
            self._backward() if kind == "gradients" else self._forward({kind})
            whole = self.setup.store.finished(key)
            piece = {name: whole[name] for name in names if name in whole}
        return list(piece.values())


class SiteStatistics(Statistics):
    """For the tables of one slot. An expert that saw no calibration token counts as having white input."""

    def __init__(self, calibration: Calibration, slot: Slot, before_rope: bool = False) -> None:
        self.calibration, self.model, self.site = calibration, calibration.setup.model, slot.site
        self.slot, self.index, self.layer = slot, slot.layer, None if slot.layer == OUTSIDE else slot.layer
        architecture = self.model.architecture
        self.name, self.place = tensor_at(architecture, slot, before_rope), place_name(architecture, slot, before_rope)
        self.width, self.heads = width_at(architecture, slot), heads_at(architecture, slot.whole)

    def weights(self) -> list[Array]:
        names = self.model.architecture.linears(self.index)[self.name]
        return [self.model.load(f"layers.{self.index}.{name}.weight") for name in names]

    def _vocabulary(self) -> Iterator[Array]:
        name = tensor_name(self.model.architecture, self.slot)
        return (self.model.load_rows(name, *span) for span in decoder.vocabulary_slices(self.model))

    def of_the_tensor(self) -> Statistics:
        if self.site in TOKEN_SITES:
            return self
        return RowStatistics(self.weights if self.site == "weights" else self._vocabulary, self.width)

    def hessian(self) -> np.ndarray:
        if self.site in HEAD_SITES:
            return self.gradient_products()
        return self.products() if self.site == "weights" else RowStatistics(self.weights, self.width).products()

    def moments(self) -> Moments:
        names = (f"{self.name}/{name}" for name in ("count", "totals", "peak", "usual peak"))
        white = [np.array(1.0), np.ones((3, self.width)), np.ones(self.width), np.ones(self.width)]
        count, totals, peak, usual_peak = self.calibration.read("moments", self.index, *names) or white
        return Moments(count, totals[0] / count, totals[1] / count, totals[2] / count, peak, usual_peak)

    def products(self) -> np.ndarray:
        found = self.calibration.read("moments" if self.site in HEAD_SITES else "products", self.index, self.name)
        return found[0] / found[0].dtype.type(self.moments().tokens) if found else np.eye(self.width, dtype=np.float32)

    def gradient_products(self) -> np.ndarray:
        return self.calibration.read("gradients", self.index, self.name)[0]

    def curvature(self) -> Curvature:
        return self.calibration.curvatures.at(self.slot)

    def extremes(self) -> np.ndarray:
        if ".experts." not in self.name:
            return self.calibration.read("extremes", self.index, self.name)[0]
        # Few tokens reach any one expert, so a layer's experts share a range.
        groups = self.model.architecture.linears(self.index)
        peers = [name for name in groups if ".experts." in name and name.endswith(self.name.rpartition(".")[2])]
        return np.concatenate([rows[0] for n in peers if (rows := self.calibration.read("extremes", self.index, n))])
