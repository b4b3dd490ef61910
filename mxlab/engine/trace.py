"""The backward pass: each layer's tensors, with the gradients that turn an error in them into KL."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab import metrics
from mxlab.engine import head
from mxlab.engine.setup import Setup, paced
from mxlab.models import attention, decoder, stages
from mxlab.models.attention import Cache
from mxlab.models.decoder import Block, State
from mxlab.sites import HEAD_SITES

DRAWS = 2


class Read(NamedTuple):
    """One attention's use of a cache: its settings, its Q, and the gradients at its output."""

    settings: tuple[Any, ...]
    q: Array
    gradients: list[Array]


@dataclass
class Trace:
    """One layer on one batch. Gradients come one per draw.

    `values` has "k_before_rope", "k", "v", "q" and each group's input. `gradients` has "k", "v", "q", each group's
    input and each linear layer's output. An expert's rows belong to the `tokens` listed for it.
    """

    block: Block
    shape: tuple[int, ...]
    values: dict[str, Array] = field(default_factory=dict)
    gradients: dict[str, list[Array]] = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)
    tokens: dict[str, np.ndarray] = field(default_factory=dict)
    _selected: dict[tuple[Any, ...], list[Array]] = field(default_factory=dict)

    @property
    def cache(self) -> Cache:
        return Cache(self.values["k"], self.values["v"])

    def cache_gradients(self, site: str, sink: int, recent: int, group: int) -> list[Array]:
        """The gradients at K or V, through only those queries that see a token quantized."""
        if not recent and group == 1:
            return self.gradients[site]
        key = sink if group > 1 else 0, recent, group
        if key not in self._selected:
            parts = [
                _selected_gradients(*read.settings, key, read.q, self.cache, read.gradients) for read in self.reads
            ]
            self._selected[key] = functools.reduce(lambda a, b: jax.tree.map(jnp.add, a, b), parts)
        return [draw[site == "v"] for draw in self._selected[key]]


@functools.partial(jax.jit, static_argnums=0)
def _selected_gradients(
    window: int | None,
    scale: float,
    sinks: Array | None,
    kept: tuple[int, ...],
    q: Array,
    cache: Cache,
    draws: list[Array],
) -> list[tuple[Array, Array]]:
    def output(k: Array, v: Array) -> Array:
        return attention.attend(
            window, scale, sinks, q, Cache(k, v, attention.Kept(cache.k, *kept), attention.Kept(cache.v, *kept))
        )

    pull = jax.vjp(output, cache.k, cache.v)[1]
    return [pull(draw) for draw in draws]


def _with_rules(forward: Callable[[Array], Any], backward: Callable[[Any], Array], x: Array) -> Any:
    """forward(x), differentiated by `backward`. Outside `jit`, both see real arrays and may keep them."""
    function = jax.custom_vjp(forward)
    function.defvjp(lambda value: (forward(value), None), lambda _, gradient: (backward(gradient),))
    return function(x)


class _Tracing(Block):
    def __init__(self, setup: Setup, index: int, shape: tuple[int, ...], sites: Collection[str]) -> None:
        super().__init__(setup.model, index, setup.dtype)
        self.trace, self.sites = Trace(Block(setup.model, index, setup.dtype), shape), sites

    def _watch(self, name: str, x: Array) -> Array:
        def keep(value: Array) -> Array:
            return self.trace.values.setdefault(name, value)

        return _with_rules(keep, functools.partial(self._note, name), x)

    def _note(self, name: str, gradient: Array) -> Array:
        self.trace.gradients.setdefault(name, []).append(gradient)
        return gradient

    def project(self, group: str, x: Array, tokens: np.ndarray | None = None) -> list[Array]:
        def forward(value: Array) -> list[Array]:
            if "weights" in self.sites or "activations" in self.sites:
                self.trace.values[group] = value
                if tokens is not None:
                    self.trace.tokens[group] = tokens
            return Block.project(self, group, value, tokens)

        def backward(gradients: list[Array]) -> Array:
            # Weights are fetched again here, so that the pass holds no more than one expert's.
            names = list(self.linears[group])
            if "weights" in self.sites:
                list(map(self._note, names, gradients))
            total = stages.linear_transposed(gradients, [self.operand(group, name) for name in names])
            return self._note(group, total) if "activations" in self.sites else total

        return _with_rules(forward, backward, x)

    def tap(self, site: str, name: str, x: Array, tokens: np.ndarray | None = None) -> Array:
        return self._watch(decoder.tensor_name(site, name), x) if site in HEAD_SITES else x

    def attend(self, q: Array, cache: Cache) -> Array:
        return self._watch("attended", super().attend(q, cache))


def passes(setup: Setup) -> int:
    """The progress that one batch makes, in forward layers."""
    return (2 + DRAWS) * len(setup.model.architecture.layers)


def traces(
    setup: Setup, chunks: np.ndarray, key: Array, sites: Collection[str], advance: Callable[[int], Any]
) -> tuple[metrics.TokenScores, Iterator[Trace]]:
    """The baseline's scores, and the layers' traces from the last to the first."""
    model = setup.model
    states = [setup.spread(decoder.embed(model, chunks))]
    for index in range(len(model.architecture.layers)):
        model.read_ahead(index + 1)
        states.append(paced(Block(model, index, setup.dtype)(states[-1])))
        advance(1)
    last = states.pop()
    hidden, pull = jax.vjp(functools.partial(head.scored_hidden, model), last.hidden)
    output = head.Output(hidden, head.plain_rows(model, setup.dtype))
    (baseline,) = head.summaries(model, chunks, [output])
    unused = jax.tree.map(jnp.zeros_like, last.lent)
    draws = [(pull(probe)[0], unused) for probe in head.probes(model, output, baseline, DRAWS, key)]
    return metrics.merged(baseline, baseline), _backwards(setup, states, draws, sites, advance)


def _backwards(
    setup: Setup, states: list[State], draws: list[Any], sites: Collection[str], advance: Callable[[int], Any]
) -> Iterator[Trace]:
    reads: dict[int, list[Read]] = {}
    while states:
        state = states.pop()
        trace, draws[:] = pulled(setup, len(states), state, draws, sites)
        block = trace.block
        if block.layer.attention:
            read = Read(block.attention_settings, trace.values["q"], trace.gradients.pop("attended"))
            reads.setdefault(block.architecture.cache_layer(block.index), []).append(read)
            del trace.values["attended"]
        trace.reads = reads.pop(block.index, [])
        trace.gradients.pop("k_before_rope", None)
        if "q" not in sites:
            trace.gradients.pop("q", None)
        if block.layer.attention and not block.layer.cache:
            borrowed = state.lent[block.architecture.cache_layer(block.index)]
            trace.values |= {"k": borrowed.k, "v": borrowed.v}
        yield trace
        del trace
        advance(1 + DRAWS)


def pulled(setup: Setup, index: int, state: State, draws: list[Any], sites: Collection[str]) -> tuple[Trace, list[Any]]:
    """A layer's trace, and the draws before it from those after it. A draw is the gradients of `hidden` and `lent`."""
    block = _Tracing(setup, index, state.hidden.shape[:2], sites)

    def layer(hidden: Array, lent: dict[int, Cache]) -> tuple[Array, dict[int, Cache]]:
        after = block(State(hidden, state.layer_inputs, lent))
        return after.hidden, after.lent

    pull = jax.vjp(layer, state.hidden, state.lent)[1]
    earlier = paced([pull(draw) for draw in draws])
    # JAX may hold on to the block for a while, and the trace is large.
    return block.__dict__.pop("trace"), earlier
