"""Measuring: layers outermost, with configurations that agree so far sharing one state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from mxlab import metrics
from mxlab.engine import head
from mxlab.engine.quantized import QuantizedBlock
from mxlab.engine.quantizers import Quantizers
from mxlab.engine.setup import paced
from mxlab.engine.store import Piece
from mxlab.models import decoder
from mxlab.models.decoder import State
from mxlab.models.resident import Resident
from mxlab.plans.placements import BASELINE, Configuration, Placement
from mxlab.plans.slots import OUTSIDE, tensor_name
from mxlab.sites import SITES, WEIGHT_SITES
from mxlab.text import token_hash

# A model that stays in memory gains little from large groups, and a killed run loses at most one group.
GROUP_SIZES = {"resident": 4, "streamed": 8}
# Sums that stay on the device until a job ends: the configurations, array and place that each belongs to.
Sums = list[tuple[list[Configuration], str, tuple[int, ...], Array]]


class Job(NamedTuple):
    """Some configurations on one batch."""

    first_chunk: int
    chunks: np.ndarray
    configurations: list[Configuration]


def _embeddings(configuration: Configuration) -> frozenset[Placement]:
    return frozenset(placed for placed in configuration.by_layer.get(OUTSIDE, ()) if placed.site != "head")


def _stage(configuration: Configuration, layer: int) -> tuple[Any, ...]:
    """All that a configuration does in a layer, or before the first one."""
    if layer == OUTSIDE:
        return configuration.checkpoint, configuration.float32, _embeddings(configuration)
    return (frozenset(configuration.by_layer.get(layer, ())),)


def _departure(configuration: Configuration, layers: int) -> int:
    """The first stage in which a configuration isn't the baseline."""
    return next((i for i in range(OUTSIDE, layers) if _stage(configuration, i) != _stage(BASELINE, i)), layers)


def _split(configurations: list[Configuration], layer: int) -> list[list[Configuration]]:
    groups: dict[tuple[Any, ...], list[Configuration]] = {}
    for configuration in configurations:
        groups.setdefault(_stage(configuration, layer), []).append(configuration)
    return list(groups.values())


@dataclass
class _Baseline:
    """The unquantized pass over a batch: its output, and its state ahead of the layers at which others depart."""

    chunks_hash: str
    hidden: Array
    states: Resident


class Measurer:
    def __init__(self, quantizers: Quantizers) -> None:
        self.quantizers, self.setup, self.model = quantizers, quantizers.setup, quantizers.model
        self.layers = len(self.model.architecture.layers)
        self.device_kind = self.setup.devices[0].device_kind
        self._baseline: _Baseline | None = None
        self._departures: set[int] = set()

    def key(self, configuration: Configuration, first_chunk: int, chunks: np.ndarray) -> str:
        own = self.quantizers.fitter.key_of(configuration)
        return self.setup.key("measured", self.device_kind, own, first_chunk, token_hash(chunks), chunks.shape)

    def jobs(self, configurations: Sequence[Configuration], chunks: np.ndarray) -> list[Job]:
        """The work that the store doesn't hold yet."""
        resident = 4 * self.model.parameters < self.setup.room.budget("weights")
        size = GROUP_SIZES["resident" if resident else "streamed"]

        def likeness(configuration: Configuration) -> tuple[Any, ...]:
            weights = [placed.key for placed in configuration.placements if placed.site == "weights"]
            return _departure(configuration, self.layers), weights

        jobs = []
        ordered = sorted(configurations, key=likeness)
        for first, batch in self.setup.batches(chunks):
            distinct = {self.key(configuration, first, batch): configuration for configuration in ordered}
            missing = [configuration for key, configuration in distinct.items() if self.setup.store.get(key) is None]
            riders = [configuration for configuration in missing if configuration.key == BASELINE.key]
            others = [configuration for configuration in missing if configuration not in riders]
            groups = [others[start : start + size] for start in range(0, len(others), size)] or [[]]
            groups[0] = riders + groups[0]
            jobs += [Job(first, batch, group) for group in groups if group]
        self._departures = {_departure(configuration, self.layers) for configuration in ordered}
        return jobs

    def cost(self, jobs: Sequence[Job], with_baseline: bool = True) -> int:
        """The progress that the jobs make."""
        own = sum(self.layers + 1 - max(_departure(c, self.layers), 0) for job in jobs for c in job.configurations)
        return own + self.layers * len({job.first_chunk for job in jobs}) if with_baseline else own

    def _run_baseline(self, job: Job, advance: Callable[[int], Any]) -> _Baseline:
        if self._baseline is None or self._baseline.chunks_hash != token_hash(job.chunks):
            self._baseline, states = None, self.setup.room.cache("states", evicts=False)
            state = self.setup.spread(decoder.embed(self.model, job.chunks))
            for layer in range(self.layers + 1):
                if layer == 0 or layer in self._departures:
                    states.get(layer, lambda: state)  # noqa: B023
                if layer < self.layers:
                    self.model.read_ahead(layer + 1)
                    state = paced(decoder.Block(self.model, layer, self.setup.dtype)(state))
                    advance(1)
            self._baseline = _Baseline(token_hash(job.chunks), head.scored_hidden(self.model, state.hidden), states)
        return self._baseline

    def _embedded(self, members: list[Configuration], chunks: np.ndarray, sums: Sums) -> State:
        def quantized_rows(placed: Placement, used: np.ndarray) -> np.ndarray:
            rows = []
            for start, stop in decoder.vocabulary_slices(self.model):
                values, tally = self.quantizers.vocabulary(placed, start, stop)
                sums.append((members, "tallies", (0, SITES.index(placed.site)), tally))
                rows.append(np.asarray(values)[used[(used >= start) & (used < stop)] - start])
            return np.concatenate(rows)

        tables = {
            tensor_name(self.model.architecture, own.slot): partial(quantized_rows, own)
            for own in _embeddings(members[0])
        }
        return self.setup.spread(decoder.embed(members[0].checkpoint or self.model, chunks, tables))

    def _head_rows(self, configuration: Configuration, sums: Sums) -> Callable[[int, int], Array] | None:
        placed, dtype = configuration.outside("head"), "float32" if configuration.float32 else self.setup.dtype
        if placed is None:
            is_plain = configuration.checkpoint is None and not configuration.float32
            return None if is_plain else head.plain_rows(configuration.checkpoint or self.model, dtype)

        def rows(start: int, stop: int) -> Array:
            values, tally = self.quantizers.vocabulary(placed, start, stop)
            sums.append(([configuration], "tallies", (-1, SITES.index("head")), tally))
            return values.astype(dtype)

        return rows

    def _last_states(
        self, job: Job, baseline: _Baseline, sums: Sums, advance: Callable[[int], Any]
    ) -> list[tuple[State, list[Configuration]]]:
        tracks: list[tuple[State, list[Configuration]]] = []
        joining: dict[int, list[Configuration]] = {}
        for configuration in job.configurations:
            departure = _departure(configuration, self.layers)
            start = max((layer for layer in baseline.states.entries if layer <= departure), default=OUTSIDE)
            if departure < self.layers:
                joining.setdefault(start, []).append(configuration)
        for members in _split(joining.get(OUTSIDE, []), OUTSIDE):
            tracks.append((self._embedded(members, job.chunks, sums), members))
        for layer in range(self.layers):
            if tracks or layer in joining:
                self.model.read_ahead(layer + 1)
            if layer in joining:
                tracks.append((baseline.states.entries[layer][0], joining[layer]))
            pending, tracks = [(state, part) for state, members in tracks for part in _split(members, layer)], []
            while pending:
                state, members = pending.pop(0)
                block = QuantizedBlock(self.quantizers, members[0], layer, job.first_chunk)
                tracks.append((paced(block(state)), members))
                sums += [(members, "tallies", (layer, SITES.index(site)), tally) for site, tally in block.tallies]
                if block.attention_errors is not None:
                    sums.append((members, "attention", (layer,), block.attention_errors))
                advance(sum(_departure(member, self.layers) <= layer for member in members))
        return tracks

    def run(self, job: Job, advance: Callable[[int], Any] = lambda _: None) -> list[Piece]:
        """Each configuration's piece."""
        baseline = self._run_baseline(job, advance)
        pieces: dict[Configuration, Piece] = {
            c: {
                "tallies": np.zeros((self.layers, len(SITES), len(metrics.TALLY))),
                "attention": np.zeros((self.layers, 4)),
            }
            for c in job.configurations
        }
        hiddens: dict[Configuration, Array] = {}
        sums: Sums = []
        for state, members in self._last_states(job, baseline, sums, advance):
            hiddens |= dict.fromkeys(members, head.scored_hidden(members[0].checkpoint or self.model, state.hidden))
        plain = head.Output(baseline.hidden, head.plain_rows(self.model, self.setup.dtype))
        changed = [configuration for configuration in job.configurations if configuration.key != BASELINE.key]
        outputs = [head.Output(hiddens.get(c, plain.hidden), self._head_rows(c, sums) or plain.rows) for c in changed]
        reference, *others = head.summaries(self.model, job.chunks, [plain, *outputs])
        for (members, name, place, _), values in zip(sums, jax.device_get([own[-1] for own in sums]), strict=True):
            for member in members:
                pieces[member][name][place] += values
        summaries = dict(zip(changed, others, strict=True))
        for configuration, piece in pieces.items():
            scores = metrics.merged(reference, summaries.get(configuration, reference))
            piece |= {name: values.reshape(len(job.chunks), -1) for name, values in scores._asdict().items()}
        advance(len(pieces))
        return list(pieces.values())

    def _run_here(self, jobs: Sequence[Job], advance: Callable[[int], Any]) -> Iterator[tuple[Job, list[Piece]]]:
        return ((job, self.run(job, advance)) for job in jobs)

    def measure(
        self, configurations: Sequence[Configuration], chunks: np.ndarray, runner: Callable[..., Any] | None = None
    ) -> Iterator[Piece]:
        """Each configuration's per-token scores [chunks, scored positions] and per-layer sums.

        `runner(self, jobs, advance)` may do the jobs elsewhere, and gives their results in any order.
        """
        self.quantizers.fitter.calibrate_for_keys(placed for c in configurations for placed in c.placements)
        jobs = self.jobs(configurations, chunks)
        if runner is None:
            self.quantizers.fitter.calibrate(
                placed for job in jobs for c in job.configurations for placed in c.placements
            )
        with self.setup.working("measuring", self.cost(jobs, runner is None)) as bar:
            for job, pieces in (runner or Measurer._run_here)(self, jobs, bar.update):
                for configuration, piece in zip(job.configurations, pieces, strict=True):
                    self.setup.store.put(self.key(configuration, job.first_chunk, job.chunks), piece)
        return (self._whole(configuration, chunks) for configuration in configurations)

    def _whole(self, configuration: Configuration, chunks: np.ndarray) -> Piece:
        parts = [self.setup.store.finished(self.key(configuration, *batch)) for batch in self.setup.batches(chunks)]
        whole = {name: np.concatenate([part[name] for part in parts]) for name in metrics.TokenScores._fields}
        tallies = np.array([part["tallies"] for part in parts])
        # Each batch meets the same weights, so they count once.
        for site in WEIGHT_SITES:
            own = tallies[:, :, SITES.index(site)]
            own[:] = np.where((np.arange(len(own))[:, None] == own[..., 0].argmax(0))[..., None], own, 0)
        return whole | {"tallies": tallies.sum(0), "attention": sum(part["attention"] for part in parts)}
