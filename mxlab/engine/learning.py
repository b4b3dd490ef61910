"""KL and its prediction, with their gradients in users' tables and levels. One layer is differentiated at a time."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from mxlab import metrics
from mxlab.engine import head
from mxlab.engine.fitting import Fitter, fitted_by_a_user
from mxlab.engine.predict import Predictor
from mxlab.engine.quantized import QuantizedBlock
from mxlab.engine.quantizers import Quantizers
from mxlab.engine.setup import paced
from mxlab.engine.terms import Scorer
from mxlab.engine.trace import Trace
from mxlab.engine.weights import Quantized
from mxlab.formats.grids import Codebook
from mxlab.formats.vectors import Vectors
from mxlab.models import decoder, stages
from mxlab.models.attention import Cache
from mxlab.models.decoder import Block, State
from mxlab.models.model import Model
from mxlab.plans.placements import Configuration, Placement
from mxlab.recipes.quantizer import Quantizer
from mxlab.recipes.step import Step, Tables
from mxlab.text import scored_positions

# A step's tables by (its name, their place), and a format's {"levels": …} by (its name, "").
Key = tuple[str, str]
Variables = dict[Key, dict[str, Any]]


def key_of(fitter: Fitter, placed: Placement, step: Step) -> Key:
    return step.name, fitter.statistics(fitter.owner(placed, step)).place


class GivenFitter(Fitter):
    """Takes users' tables from `given`. All that is derived from them, such as a tensor scale, follows."""

    def __init__(self, fitter: Fitter, given: Variables) -> None:
        super().__init__(fitter.setup)
        self.given = given
        for calibrated in fitter.calibrated:
            self.add(calibrated)

    def owners_tables(self, owner: Placement, step: Step) -> Tables:
        return self.given[key_of(self, owner, step)] if step.identity else super().owners_tables(owner, step)


class _Differentiable(Quantizers):
    """The same numbers as `plain` gives, as functions of `variables`."""

    def __init__(self, plain: Quantizers, variables: Variables) -> None:
        vars(self).update(vars(plain))
        self.variables = variables

    def _attached(self, placed: Placement, quantizer: Quantizer) -> Quantizer:
        basis, tables = quantizer.basis, list(quantizer.basis.tables)
        for step in fitted_by_a_user(placed):
            own, index = self.variables[key_of(self.fitter, placed, step)], basis.steps.index(step)
            tables[index] = tables[index] | self.fitter.as_placed(placed, step, own)
        is_listed = isinstance(placed.recipe.format.element, Codebook | Vectors)
        levels = self.variables.get((placed.recipe.name, ""), {}).get("levels") if is_listed else None
        return quantizer._replace(basis=replace(basis, tables=tuple(tables)), levels=levels)

    def flowing(self, placed: Placement, first_chunk: int, x: Array, counted: bool = False) -> tuple[Array, None]:
        return self._attached(placed, self.fitter.quantizer(placed, first_chunk)).round_trip(x)[0], None

    def weight(self, placed: Placement) -> Array:
        return self._attached(placed, self.linear.quantizer(placed)).round_trip(self.linear.exact(placed))[0]

    def tallied_weight(self, placed: Placement) -> Quantized:
        return Quantized(self.weight(placed), jnp.zeros(len(metrics.TALLY)))


class _WithoutDiagnostics(QuantizedBlock):
    def attend(self, q: Array, cache: Cache) -> Array:
        return Block.attend(self, q, cache)


@functools.partial(jax.jit, static_argnums=0)
def _kl_gradient(softcap: float | None, baseline: Array, hidden: Array, rows: Array, log_totals: Array) -> Array:
    """One vocabulary slice's share of the gradient of Σ KL in the hidden state: that of the logits is q − p."""
    logits, pull = jax.vjp(lambda own: stages.logits(own, rows, softcap), hidden)
    p = jnp.exp(stages.logits(baseline, rows, softcap) - log_totals[0, :, None])
    return pull(jnp.exp(logits - log_totals[1, :, None]) - p)[0]


def _head(
    model: Model, dtype: str, chunks: np.ndarray, baseline: Array, hidden: Array
) -> tuple[float, Callable[[], Any]]:
    """Σ KL over the scored tokens, and a function that gives its gradient in their normed hidden state."""
    rows = head.plain_rows(model, dtype)
    slices = head.summaries(model, chunks, [head.Output(baseline, rows), head.Output(hidden, rows)])

    def gradient() -> Array:
        totals = np.array([scipy.special.logsumexp(own.log_total, 0) for own in slices], np.float32)
        spans, softcap = decoder.vocabulary_slices(model), model.architecture.softcap
        parts = (_kl_gradient(softcap, baseline, hidden, rows(*span), totals) for span in spans)
        return functools.reduce(lambda total, part: paced(total + part), parts)

    return float(metrics.merged(*slices).kl.sum()), gradient


class Evaluation:
    """One configuration at one value of its variables. `wanted` are those to differentiate in, if any."""

    def __init__(self, fitter: Fitter, configuration: Configuration, given: Variables, wanted: Variables) -> None:
        self.quantizers, self.configuration, self.wanted = Quantizers(GivenFitter(fitter, given)), configuration, wanted
        self.setup, self.model = fitter.setup, fitter.setup.model
        self.gradient: Variables = jax.tree.map(lambda x: np.zeros(x.shape, np.float32), wanted)

    def _in_layer(self, layer: int) -> Variables:
        placements, fitter = self.configuration.by_layer.get(layer, ()), self.quantizers.fitter
        keys = {key_of(fitter, placed, step) for placed in placements for step in fitted_by_a_user(placed)}
        return {key: self.wanted.get(key, {}) for key in keys | {(placed.recipe.name, "") for placed in placements}}

    def _add(self, gradient: Variables, weight: float) -> None:
        for key, parts in gradient.items():
            for name, part in parts.items():
                self.gradient[key][name] += weight * np.asarray(part)

    def _terms(self, trace: Trace, first: int, variables: Variables) -> Array:
        scorer = Scorer(_Differentiable(self.quantizers, variables), trace, first)
        placements = self.configuration.by_layer[trace.block.index]
        return jnp.sum(jnp.stack([scorer.on_device(placed)["by_chunk"] for placed in placements]))

    def predicted(self, predictor: Predictor) -> float:
        total, weight = 0.0, 1 / (2 * predictor.scored * len(predictor.chunks))
        for first, captured in predictor.held.items():
            for trace in (own for own in captured.traces if own.block.index in self.configuration.by_layer):
                terms = functools.partial(self._terms, trace, first)
                value, gradient = jax.value_and_grad(terms)(self._in_layer(trace.block.index))
                self._add(gradient, weight)
                total += weight * float(value)
        return total

    def _layer(self, index: int, first: int, state: State, variables: Variables) -> State:
        quantizers = _Differentiable(self.quantizers, variables)
        return _WithoutDiagnostics(quantizers, self.configuration, index, first)(state)

    def measured(self, chunks: np.ndarray, baselines: Sequence[Array]) -> float:
        """`baselines` are `head.unquantized_outputs`."""
        total, weight = 0.0, 1 / chunks[:, scored_positions(chunks.shape[1])].size
        layers = range(len(self.model.architecture.layers))
        for (first, batch), baseline in zip(self.setup.batches(chunks), baselines, strict=True):
            states = [self.setup.spread(decoder.embed(self.model, batch))]
            for index in layers:
                states.append(paced(self._layer(index, first, states[-1], self._in_layer(index))))
            hidden, pull = jax.vjp(functools.partial(head.scored_hidden, self.model), states[-1].hidden)
            kl, gradient = _head(self.model, self.setup.dtype, batch, baseline, hidden)
            total += weight * kl
            if self.wanted:
                self._backwards(first, states, pull(gradient())[0], weight)
        return total

    def _backwards(self, first: int, states: list[State], at_output: Array, weight: float) -> None:
        last = states.pop()
        flowing: Any = at_output, [jnp.zeros_like(x) for x in _arrays(last.lent)]
        while len(states) > min(self.configuration.by_layer):
            state, index = states.pop(), len(states)

            def layer(hidden: Array, lent: list[Array], variables: Variables) -> tuple[Array, list[Array]]:
                before = State(hidden, state.layer_inputs, _with_arrays(state.lent, lent))  # noqa: B023
                after = self._layer(index, first, before, variables)  # noqa: B023
                return after.hidden, _arrays(after.lent)

            *flowing, gradient = jax.vjp(layer, state.hidden, _arrays(state.lent), self._in_layer(index))[1](
                tuple(flowing)
            )
            self._add(gradient, weight)


def _arrays(lent: dict[int, Cache]) -> list[Array]:
    """Without the whole numbers that say which tokens are kept."""
    return [leaf for leaf in jax.tree.leaves(lent) if jnp.ndim(leaf)]


def _with_arrays(lent: dict[int, Cache], arrays: Iterable[Array]) -> dict[int, Cache]:
    remaining = iter(arrays)
    return jax.tree.map(lambda leaf: next(remaining) if jnp.ndim(leaf) else leaf, lent)
