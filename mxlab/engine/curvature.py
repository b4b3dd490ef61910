"""How KL curves around each weight: the Fisher matrix, as a product of one factor for inputs and one for outputs.

Layers are outermost in both passes, and the states between them wait on disk, so memory holds one layer's sums.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from mxlab.engine import factors, head, trace
from mxlab.engine.factors import Sums
from mxlab.engine.setup import Setup, paced, require_finite
from mxlab.engine.store import Store
from mxlab.models import decoder, stages
from mxlab.models.architecture import Architecture
from mxlab.models.attention import Cache
from mxlab.models.decoder import State
from mxlab.plans.slots import OUTSIDE, Slot
from mxlab.recipes.statistics import Curvature, Factor
from mxlab.text import token_hash

# A backward layer takes about this many times as long as a forward one.
BACKWARD_COST = 5


def _flow_piece(hidden: Array, lent: dict[int, Cache]) -> dict[str, Array]:
    caches = {f"{layer}/{site}": getattr(cache, site) for layer, cache in lent.items() for site in "kv"}
    return {"hidden": hidden, **caches}


def _flow(piece: Mapping[str, Any]) -> tuple[Array, dict[int, Cache]]:
    layers = [name.removesuffix("/k") for name in piece if name.endswith("/k")]
    return jax.device_put((piece["hidden"], {int(i): Cache(piece[f"{i}/k"], piece[f"{i}/v"]) for i in layers}))


def disk_bytes(architecture: Architecture, tokens: int) -> int:
    """The most that the pieces take at once, or a little more."""
    depth = len(architecture.layers)
    return sum(factors.layer_bytes(architecture, i) for i in range(depth)) + 4 * tokens * architecture.width * (
        depth + 3
    )


class Curvatures:
    def __init__(self, setup: Setup, chunks: np.ndarray) -> None:
        self.setup, self.model, self.chunks = setup, setup.model, chunks
        self.batches = [batch for _, batch in setup.batches(chunks)]
        self.depth, self._hash = len(self.model.architecture.layers), token_hash(chunks)

    @property
    def store(self) -> Store:
        return self.setup.store

    def _key(self, *parts: Any) -> str:
        return self.setup.key("curvatures", self._hash, self.chunks.shape, len(self.batches), *parts)

    def _has_flows(self, kind: str, layer: int) -> bool:
        """`kind` is "state", ahead of the layer, or "gradient" at that state."""
        return all(self.store.has(self._key(kind, layer, batch)) for batch in range(len(self.batches)))

    def _put_flows(self, kind: str, layer: int, flows: list[tuple[Array, dict[int, Cache]]]) -> None:
        for batch, flow in enumerate(flows):
            self.store.put(self._key(kind, layer, batch), _flow_piece(*flow))

    def _flows(self, kind: str, layer: int) -> Iterator[tuple[Array, dict[int, Cache]]]:
        return (_flow(self.store.finished(self._key(kind, layer, batch))) for batch in range(len(self.batches)))

    def _discard_flows(self, kind: str, layer: int) -> None:
        for batch in range(len(self.batches)):
            self.store.discard(self._key(kind, layer, batch))

    def _states(self, layer: int) -> Iterator[State]:
        for batch, (hidden, lent) in zip(self.batches, self._flows("state", layer), strict=True):
            has_inputs = self.model.architecture.layer_input_width
            yield State(hidden, decoder.embed(self.model, batch).layer_inputs if has_inputs else None, lent)

    def gather(self, again: bool = False) -> None:
        """A run that was killed goes on from its last finished layer."""
        # The head's sums stand in the place of a layer past the last, and the embedding's in one before the first.
        missing = [i for i in range(OUTSIDE, self.depth + 1) if again or not self.store.has(self._key("sums", i))]
        if not missing:
            return
        top = max(missing) if self._has_flows("gradient", max(missing) + 1) and not again else self.depth
        with self.setup.working("calibrating", (top + 1) * (1 + BACKWARD_COST) * len(self.batches)) as bar:
            self._forward(top, bar.update)
            for layer in range(top, OUTSIDE - 1, -1):
                step = {self.depth: self._head, OUTSIDE: self._embedding}.get(layer, self._layer)
                self.store.put(self._key("sums", layer), jax.device_get(step(layer, bar.update).arrays))
                self._discard_flows("gradient", layer + 1)
                self._discard_flows("state", layer)

    def _forward(self, top: int, advance: Callable[[int], Any]) -> None:
        for layer in range(top + 1):
            if not self._has_flows("state", layer):
                if layer:
                    self.model.read_ahead(layer)
                    states = list(map(decoder.Block(self.model, layer - 1, self.setup.dtype), self._states(layer - 1)))
                else:
                    states = [decoder.embed(self.model, batch) for batch in self.batches]
                where = f"layer {layer - 1}" if layer else "its embedding"
                require_finite([stages.is_finite(state.hidden) for state in states], where)
                self._put_flows("state", layer, [(state.hidden, state.lent) for state in states])
            advance(len(self.batches))

    def _head(self, layer: int, advance: Callable[[int], Any]) -> Sums:
        sums, gradients = Sums(), []
        for batch, (last, lent) in enumerate(self._flows("state", layer)):
            hidden, pull = jax.vjp(functools.partial(decoder.final_norm, self.model), last)
            output = head.Output(hidden.reshape(-1, hidden.shape[-1]), head.plain_rows(self.model, self.setup.dtype))
            slices = head.distribution(self.model, output)
            (probe,) = head.probes(self.model, output, slices, 1, jax.random.key(batch))
            gradients.append((pull(probe.reshape(hidden.shape))[0], jax.tree.map(jnp.zeros_like, lent)))
            # The logits' Fisher matrix has the trace 1 − Σp², most of which the likeliest token decides.
            doubt = -np.expm1(2 * (slices.top.max(0) - scipy.special.logsumexp(slices.log_total, 0)))
            sums.add("head", [hidden], np.maximum(doubt, 0).astype(np.float32))
            advance(BACKWARD_COST)
        self._put_flows("gradient", layer, gradients)
        return sums

    def _layer(self, layer: int, advance: Callable[[int], Any]) -> Sums:
        sums, gradients = Sums(), []
        for state, later in zip(self._states(layer), self._flows("gradient", layer + 1), strict=True):
            traced, (earlier,) = trace.pulled(self.setup, layer, state, [later], ["weights"])
            for group, names in traced.block.linears.items():
                for name in names if group in traced.values else ():
                    sums.add(name, [traced.values[group], traced.gradients.pop(name)[0]])
            del traced
            gradients.append(earlier)
            paced(sums.arrays)
            advance(BACKWARD_COST)
        self._put_flows("gradient", layer, gradients)
        return sums

    def _embedding(self, layer: int, advance: Callable[[int], Any]) -> Sums:
        sums = Sums()
        for gradient, _ in self._flows("gradient", 0):
            sums.add("embedding", [gradient], self.model.architecture.embedding_scale**2)
        return sums

    def _read(self, layer: int, name: str, *widths: int) -> tuple[float, list[Factor]]:
        """The nats, and a factor of each width."""
        key = self._key("sums", layer)
        if (piece := self.store.get(key, *factors.array_names(name, widths))) is None:
            self.gather(again=True)
            piece = self.store.finished(key)
        sides = [factors.factor(piece, *side) for side in zip(factors.factor_names(name), widths, strict=False)]
        return factors.cost(piece, name) / (2 * self.chunks.size), sides

    def at(self, slot: Slot) -> Curvature:
        """A tied table counts both of its uses."""
        architecture = self.model.architecture
        if slot.layer != OUTSIDE:
            nats, sides = self._read(slot.layer, slot.name, *architecture.linear_shape(slot.layer, slot.name)[::-1])
            return Curvature(nats, *sides)
        layers = {"embedding": OUTSIDE, "head": self.depth}
        uses = [
            self._read(layers[site], site, architecture.width)
            for site in (layers if architecture.tied else [slot.site])
        ]
        nats = sum(own for own, _ in uses)
        products = sum(own / (nats or 1) * side.products for own, (side,) in uses)
        return Curvature(nats, Factor(np.asarray(products), min(side.tokens for _, (side,) in uses)), None)
