"""Predicting KL: each distinct step is scored once, and a configuration adds up its steps' terms."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mxlab import metrics
from mxlab.engine import trace
from mxlab.engine.quantizers import Quantizers
from mxlab.engine.store import Piece
from mxlab.engine.terms import Scorer
from mxlab.plans.steps import Step
from mxlab.text import scored_positions, token_hash

PREDICTED_SITES = ("k", "v", "q", "weights", "activations")
QUANTIZERS_IN_A_PASS = 100


class Captured(NamedTuple):
    """A batch's baseline scores and its layers' traces."""

    scores: metrics.TokenScores
    traces: Iterable[trace.Trace]


class Predictor:
    """`held` has the traces of a live study, by the batch's first chunk."""

    def __init__(self, quantizers: Quantizers, chunks: np.ndarray, seed: int) -> None:
        self.quantizers, self.setup, self.chunks, self.seed = quantizers, quantizers.setup, chunks, seed
        self.held: dict[int, Captured] = {}
        scored = scored_positions(chunks.shape[1])
        self.scored = scored.stop - scored.start

    def _capture(
        self, first: int, batch: np.ndarray, sites: Collection[str], advance: Callable[[int], object]
    ) -> Captured:
        key = jax.random.fold_in(jax.random.key(self.seed), first)
        return Captured(*trace.traces(self.setup, batch, key, sites, advance))

    def hold(self, sites: Collection[str]) -> None:
        batches = self.setup.batches(self.chunks)
        with self.setup.working("capturing", len(batches) * trace.passes(self.setup)) as bar:
            for first, batch in batches:
                scores, traces = self._capture(first, batch, sites, bar.update)
                self.held[first] = Captured(scores, list(traces))

    def _key(self, first: int, batch: np.ndarray, *parts: object) -> str:
        return self.setup.key("predicted", first, token_hash(batch), batch.shape, self.seed, *parts)

    def _batch_terms(
        self, first: int, batch: np.ndarray, steps: list[Step], proxies: bool, advance: Callable[[int], object]
    ) -> dict[Step, Piece]:
        captured = self.held.get(first) or self._capture(first, batch, {step.site for step in steps}, advance)
        self.setup.store.put(self._key(first, batch), {"loss": captured.scores.loss.reshape(len(batch), -1)})
        by_layer = defaultdict(list)
        for step in sorted(steps, key=lambda step: step[:3]):
            by_layer[step.layer].append(step)
        terms: dict[Step, Piece] = {}
        for layer in captured.traces if steps else ():
            scorer = Scorer(self.quantizers, layer, first)
            terms |= {step: scorer.term(step, proxies) for step in by_layer.pop(layer.block.index, ())}
            del scorer, layer
            if not by_layer:
                break
        return terms

    def _batches(self, steps: Iterable[Step], proxies: bool) -> Iterator[dict[Step, Piece]]:
        """Each batch's terms. The store has a piece per site and recipe."""
        families = defaultdict(list)
        for step in sorted(set(steps), key=lambda step: step.key):
            families[step.site, step.recipe].append(step)
        store, batches = self.setup.store, self.setup.batches(self.chunks)
        keys = [
            {self._key(*batch, proxies, [step.key for step in family]): family for family in families.values()}
            for batch in batches
        ]
        unfinished = [
            not all(map(store.has, [self._key(*batch), *own])) for batch, own in zip(batches, keys, strict=True)
        ]
        if any(unfinished):
            self.quantizers.calibrate(step for family in families.values() for step in family)
        with self.setup.working("predicting", 0 if self.held else sum(unfinished) * trace.passes(self.setup)) as bar:
            for (first, batch), own in zip(batches, keys, strict=True):
                found = {key: store.get(key) for key in own}
                missing = [step for key, family in own.items() if found[key] is None for step in family]
                if missing or store.get(self._key(first, batch)) is None:
                    done, fresh = bar.n, dict[Step, Piece]()
                    for steps in _in_passes(missing):
                        fresh |= self._batch_terms(first, batch, steps, proxies, bar.update)
                    bar.update(done + trace.passes(self.setup) - bar.n)
                    for key in (key for key in own if found[key] is None):
                        found[key] = _flattened([fresh[step] for step in own[key]])
                        store.put(key, found[key] or {})
                yield {step: term for key, family in own.items() for step, term in _terms_of(family, found[key] or {})}

    def terms(self, steps: Iterable[Step], proxies: bool = False) -> dict[Step, Piece]:
        """Each step's term over all batches, in nats per scored token."""
        whole: dict[Step, Piece] = {}
        for terms in self._batches(steps, proxies):
            for step, term in terms.items():
                sums = whole.setdefault(step, {})
                for name, values in term.items():
                    joined = name == "by_chunk" and name in sums
                    sums[name] = np.concatenate([sums[name], values], -1) if joined else sums.get(name, 0) + values
        each = 2.0 * self.scored
        divisors = {"by_chunk": each, "proxies": len(self.setup.batches(self.chunks))}
        return {
            step: {name: values / divisors.get(name, each * len(self.chunks)) for name, values in term.items()}
            for step, term in whole.items()
        }

    def baseline_loss(self) -> np.ndarray:
        """[chunks, scored positions], once `terms` has run."""
        pieces = (self.setup.store.finished(self._key(*batch)) for batch in self.setup.batches(self.chunks))
        return np.concatenate([piece["loss"] for piece in pieces])


def _in_passes(steps: list[Step]) -> list[list[Step]]:
    """Each layer meets all of a pass's quantizers, so they must be few enough to stay compiled."""
    kinds: dict[object, int] = {}
    passes: dict[int, list[Step]] = defaultdict(list)
    for step in steps:
        kind = step.recipe.format, step.recipe.shaping.basis
        passes[kinds.setdefault(kind, len(kinds)) // QUANTIZERS_IN_A_PASS].append(step)
    return list(passes.values()) or [[]]


def _flattened(terms: Sequence[Piece]) -> Piece:
    """Few long arrays, which store far faster than many short ones."""
    piece = {}
    for name in {name for term in terms for name in term}:
        parts = [np.atleast_2d(term.get(name, np.zeros(0))) for term in terms]
        piece[name] = np.concatenate([part.reshape(-1) for part in parts])
        piece[f"{name} shapes"] = np.array([part.shape for part in parts])
    return piece


def _terms_of(family: Sequence[Step], piece: Piece) -> Iterator[tuple[Step, Piece]]:
    terms: list[Piece] = [{} for _ in family]
    for name in (name for name in piece if f"{name} shapes" in piece):
        shapes = piece[f"{name} shapes"]
        for term, shape, values in zip(terms, shapes, np.split(piece[name], shapes.prod(1).cumsum()[:-1]), strict=True):
            if values.size:
                term[name] = values.reshape(shape) if name == "by_channel" else values
    return zip(family, terms, strict=True)
