"""Predicting KL: each distinct placement is scored once, and a configuration adds up their terms."""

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
from mxlab.plans.placements import Placement
from mxlab.text import scored_positions, token_hash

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
        self,
        first: int,
        batch: np.ndarray,
        placements: list[Placement],
        proxies: bool,
        advance: Callable[[int], object],
    ) -> dict[Placement, Piece]:
        captured = self.held.get(first) or self._capture(first, batch, {placed.site for placed in placements}, advance)
        self.setup.store.put(self._key(first, batch), {"loss": captured.scores.loss.reshape(len(batch), -1)})
        by_layer = defaultdict(list)
        for placed in sorted(placements, key=lambda placed: placed.slot):
            by_layer[placed.layer].append(placed)
        terms: dict[Placement, Piece] = {}
        for layer in captured.traces if placements else ():
            terms |= Scorer(self.quantizers, layer, first).terms(by_layer.pop(layer.block.index, ()), proxies)
            del layer
            if not by_layer:
                break
        return terms

    def _batches(self, placements: Iterable[Placement], proxies: bool) -> Iterator[dict[Placement, Piece]]:
        """Each batch's terms. The store has a piece per site and recipe."""
        families = defaultdict(list)
        for placed in sorted(set(placements), key=lambda placed: (placed.key, placed.saved)):
            families[placed.site, placed.recipe].append(placed)
        store, batches = self.setup.store, self.setup.batches(self.chunks)
        fitter = self.quantizers.fitter
        fitter.calibrate_for_keys(placed for family in families.values() for placed in family)
        named = [([placed.key for placed in own] + fitter.table_hashes(own), own) for own in families.values()]
        keys = [{self._key(*batch, proxies, names): family for names, family in named} for batch in batches]
        unfinished = [
            not all(map(store.has, [self._key(*batch), *own])) for batch, own in zip(batches, keys, strict=True)
        ]
        if any(unfinished):
            fitter.calibrate(placed for family in families.values() for placed in family)
        with self.setup.working("predicting", 0 if self.held else sum(unfinished) * trace.passes(self.setup)) as bar:
            for (first, batch), own in zip(batches, keys, strict=True):
                found = {key: store.get(key) for key in own}
                missing = [placed for key, family in own.items() if found[key] is None for placed in family]
                if missing or store.get(self._key(first, batch)) is None:
                    done, fresh = bar.n, dict[Placement, Piece]()
                    for placements in _in_passes(missing):
                        fresh |= self._batch_terms(first, batch, placements, proxies, bar.update)
                    bar.update(done + trace.passes(self.setup) - bar.n)
                    for key in (key for key in own if found[key] is None):
                        found[key] = _flattened([fresh[placed] for placed in own[key]])
                        store.put(key, found[key] or {})
                yield {
                    placed: term for key, family in own.items() for placed, term in _terms_of(family, found[key] or {})
                }

    def terms(self, placements: Iterable[Placement], proxies: bool = False) -> dict[Placement, Piece]:
        """Each placement's term over all batches, in nats per scored token."""
        whole: dict[Placement, Piece] = {}
        for terms in self._batches(placements, proxies):
            for placed, term in terms.items():
                sums = whole.setdefault(placed, {})
                for name, values in term.items():
                    joined = name == "by_chunk" and name in sums
                    sums[name] = np.concatenate([sums[name], values], -1) if joined else sums.get(name, 0) + values
        each = 2.0 * self.scored
        divisors = {"by_chunk": each, "proxies": len(self.setup.batches(self.chunks))}
        return {
            placed: {name: values / divisors.get(name, each * len(self.chunks)) for name, values in term.items()}
            for placed, term in whole.items()
        }

    def baseline_loss(self) -> np.ndarray:
        """[chunks, scored positions], once `terms` has run."""
        pieces = (self.setup.store.finished(self._key(*batch)) for batch in self.setup.batches(self.chunks))
        return np.concatenate([piece["loss"] for piece in pieces])


def _in_passes(placements: list[Placement]) -> list[list[Placement]]:
    """Each layer meets all of a pass's quantizers, so they must be few enough to stay compiled."""
    kinds: dict[object, int] = {}
    passes: dict[int, list[Placement]] = defaultdict(list)
    for placed in placements:
        kind = placed.recipe.format, placed.recipe.steps
        passes[kinds.setdefault(kind, len(kinds)) // QUANTIZERS_IN_A_PASS].append(placed)
    return list(passes.values()) or [[]]


def _flattened(terms: Sequence[Piece]) -> Piece:
    """Few long arrays, which store far faster than many short ones."""
    piece = {}
    for name in {name for term in terms for name in term}:
        parts = [np.atleast_2d(term.get(name, np.zeros(0))) for term in terms]
        piece[name] = np.concatenate([part.reshape(-1) for part in parts])
        piece[f"{name} shapes"] = np.array([part.shape for part in parts])
    return piece


def _terms_of(family: Sequence[Placement], piece: Piece) -> Iterator[tuple[Placement, Piece]]:
    terms: list[Piece] = [{} for _ in family]
    for name in (name for name in piece if f"{name} shapes" in piece):
        shapes = piece[f"{name} shapes"]
        for term, shape, values in zip(terms, shapes, np.split(piece[name], shapes.prod(1).cumsum()[:-1]), strict=True):
            if values.size:
                term[name] = values.reshape(shape) if name == "by_channel" else values
    return zip(family, terms, strict=True)
