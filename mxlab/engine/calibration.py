"""Statistics of the unquantized model on calibration text: gathered once, stored by layer, shared by recipes."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from mxlab.engine import gathering, trace
from mxlab.engine.curvature import Curvatures
from mxlab.engine.gathering import Gathering, Wanted
from mxlab.engine.setup import Setup, paced, require_finite
from mxlab.models import decoder, stages
from mxlab.plans.slots import OUTSIDE, Slot, heads_at, place_name, tensor_at, tensor_name, width_at
from mxlab.recipes.statistics import Curvature, Moments, RowStatistics, Statistics
from mxlab.sites import HEAD_SITES, TOKEN_SITES
from mxlab.text import token_hash

EXTREME_CHUNKS, GRADIENT_CHUNKS = 2, 8
# The kinds that one forward pass gathers together.
_PASSES = ("extremes",), ("moments", "products")


class Calibration:
    def __init__(self, setup: Setup, chunks: np.ndarray) -> None:
        self.setup, self.chunks, self.hash = setup, chunks, token_hash(chunks)
        self.layers, self.curvatures = range(len(setup.model.architecture.layers)), Curvatures(setup, chunks)

    def _chunks(self, kind: str) -> np.ndarray:
        return self.chunks[: {"extremes": EXTREME_CHUNKS, "gradients": GRADIENT_CHUNKS}.get(kind)]

    def _key(self, wanted: Wanted, layer: int) -> str:
        return self.setup.key("calibration", token_hash(self._chunks(wanted.kind)), wanted, layer)

    def gather(self, needs: Collection[tuple[str, str]]) -> None:
        """`needs` pairs a kind of statistics with a site."""
        wanted = {Wanted.at(*need) for need in needs}
        missing = {own for own in wanted if not all(self.setup.store.has(self._key(own, i)) for i in self.layers)}
        for kinds in _PASSES:
            if together := {own for own in missing if own.kind in kinds}:
                self._forward(together)
        if together := {own for own in missing if own.kind == "gradients"}:
            self._backward(together)
        if any(own.kind == "curvature" for own in wanted):
            self.curvatures.gather()

    def _forward(self, wanted: set[Wanted]) -> None:
        setup = self.setup
        batches = [chunks for _, chunks in setup.batches(self._chunks(min(wanted).kind))]
        with setup.working("calibrating", len(batches) * len(self.layers)) as bar:
            states = [setup.spread(decoder.embed(setup.model, chunks)) for chunks in batches]
            for layer in self.layers:
                setup.model.read_ahead(layer + 1)
                block = Gathering(setup, layer, wanted, self.chunks.shape[1])
                for index, state in enumerate(states):
                    states[index] = paced(block(state))
                    bar.update()
                found, marks = jax.device_get((block.found, [stages.is_finite(state.hidden) for state in states]))
                require_finite(marks, f"layer {layer}")
                for own, piece in gathering.pieces(found).items():
                    setup.store.put(self._key(own, layer), piece)

    def _backward(self, wanted: set[Wanted]) -> None:
        setup, chunks = self.setup, self._chunks("gradients")
        sites = [site for site in HEAD_SITES if Wanted.at("gradients", site) in wanted]
        sums: dict[tuple[Wanted, int], dict[str, Any]] = {
            (own, layer): defaultdict(float) for own in wanted for layer in self.layers
        }
        with setup.working("calibrating gradients", len(setup.batches(chunks)) * trace.passes(setup)) as bar:
            for first, batch in setup.batches(chunks):
                for layer in trace.traces(setup, batch, jax.random.key(first), sites, bar.update)[1]:
                    for (site, name), draws in jax.device_get(_gradient_products(layer, sites)).items():
                        own = sums[Wanted.at("gradients", site), layer.block.index]
                        own[name] += np.sum(draws, 0, np.float64) / chunks.size
        for place, piece in sums.items():
            setup.store.put(self._key(*place), piece)

    def read(self, wanted: Wanted, layer: int, *names: str) -> list[np.ndarray]:
        """The named arrays; none for an expert that calibration never used."""
        key = self._key(wanted, layer)
        if (piece := self.setup.store.get(key, *names)) is None:
            (self._backward if wanted.kind == "gradients" else self._forward)({wanted})
            whole = self.setup.store.finished(key)
            piece = {name: whole[name] for name in names if name in whole}
        return list(piece.values())


def _gradient_products(layer: trace.Trace, sites: Collection[str]) -> dict[tuple[str, str], list[Array]]:
    """By site and tensor, for each draw."""
    gradients = {(site, site): layer.gradients[site] for site in sites if site in layer.gradients}
    if ("k", "k") in gradients:
        gradients["k", "k_before_rope"] = [layer.block.rope(k, inverse=True) for k in gradients["k", "k"]]
    return jax.tree.map(lambda gradient: gathering.outer(gathering.cache_rows(gradient)), gradients)


class SiteStatistics(Statistics):
    """For the tables of one slot. An expert that saw no calibration token counts as having white input."""

    def __init__(self, calibration: Calibration, slot: Slot, before_rope: bool = False) -> None:
        self.calibration, self.model, self.site = calibration, calibration.setup.model, slot.site
        self.slot, self.index, self.layer = slot, slot.layer, None if slot.layer == OUTSIDE else slot.layer
        architecture = self.model.architecture
        self.name, self.place = tensor_at(architecture, slot, before_rope), place_name(architecture, slot, before_rope)
        self.width, self.heads = width_at(architecture, slot), heads_at(architecture, slot.whole)

    def _read(self, kind: str, *names: str) -> list[np.ndarray]:
        return self.calibration.read(Wanted.at(kind, self.site), self.index, *names)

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
        count, totals, peak, usual_peak = self._read("moments", *names) or white
        return Moments(count, totals[0] / count, totals[1] / count, totals[2] / count, peak, usual_peak)

    def products(self) -> np.ndarray:
        found = self._read("moments" if self.site in HEAD_SITES else "products", self.name)
        return found[0] / found[0].dtype.type(self.moments().tokens) if found else np.eye(self.width, dtype=np.float32)

    def gradient_products(self) -> np.ndarray:
        return self._read("gradients", self.name)[0]

    def curvature(self) -> Curvature:
        return self.calibration.curvatures.at(self.slot)

    def extremes(self) -> np.ndarray:
        if ".experts." not in self.name:
            return self._read("extremes", self.name)[0]
        # Few tokens reach any one expert, so a layer's experts share a range.
        groups = self.model.architecture.linears(self.index)
        peers = [name for name in groups if ".experts." in name and name.endswith(self.name.rpartition(".")[2])]
        return np.concatenate([rows[0] for n in peers if (rows := self._read("extremes", n))])
