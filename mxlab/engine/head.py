"""The output layer, in slices of the vocabulary and of the tokens, so that logits never exist whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from mxlab import metrics
from mxlab.engine.setup import Setup, paced
from mxlab.models import decoder, stages
from mxlab.models.model import Model
from mxlab.text import scored_positions

# With the vocabulary slice, this keeps a few arrays of logits within a CPU's cache.
TOKEN_SLICE = 512


class Output(NamedTuple):
    """The normed last hidden states [scored tokens, width], and the head's rows by (start, stop)."""

    hidden: Array
    rows: Callable[[int, int], Array]


def scored_hidden(model: Model, hidden: Array) -> Array:
    return decoder.final_norm(model, hidden[:, scored_positions(hidden.shape[1])]).reshape(-1, hidden.shape[-1])


def unquantized_outputs(setup: Setup, chunks: np.ndarray) -> list[Array]:
    """The scored tokens' normed hidden state, for each batch."""
    outputs = []
    for _, batch in setup.batches(chunks):
        state = setup.spread(decoder.embed(setup.model, batch))
        for index in range(len(setup.model.architecture.layers)):
            state = paced(decoder.Block(setup.model, index, setup.dtype)(state))
        outputs.append(scored_hidden(setup.model, state.hidden))
    return outputs


def plain_rows(model: Model, dtype: str) -> Callable[[int, int], Array]:
    return lambda start, stop: model.load_rows(model.head_name, start, stop).astype(dtype)


def _pieces(x: Any) -> list[Any]:
    return [x] if len(x) <= TOKEN_SLICE else [x[start : start + TOKEN_SLICE] for start in range(0, len(x), TOKEN_SLICE)]


def _joined(parts: list[metrics.Slice]) -> metrics.Slice:
    return metrics.Slice(*map(np.concatenate, zip(*parts, strict=True)))


def summaries(model: Model, chunks: np.ndarray, outputs: Sequence[Output]) -> list[metrics.Slice]:
    """Each output's stacked slices, against the first output as the baseline."""
    return _summaries(model, chunks[:, 1:][:, scored_positions(chunks.shape[1])].reshape(-1), outputs)


def distribution(model: Model, output: Output) -> metrics.Slice:
    """The stacked slices of any positions, with no next token to score."""
    return _summaries(model, np.full(len(output.hidden), -1, np.int32), [output])[0]


def _summaries(model: Model, next_tokens: np.ndarray, outputs: Sequence[Output]) -> list[metrics.Slice]:
    softcap, targets = model.architecture.softcap, _pieces(next_tokens)
    hiddens = [_pieces(output.hidden) for output in outputs]
    found: list[list[list[metrics.Slice]]] = [[] for _ in outputs]
    for start, stop in decoder.vocabulary_slices(model):
        heads = {rows: rows(start, stop) for rows in {output.rows for output in outputs}}
        parts: list[list[metrics.Slice]] = [[] for _ in outputs]
        for piece, wanted in enumerate(targets):
            baseline = stages.logits(hiddens[0][piece], heads[outputs[0].rows], softcap)
            summary, p = metrics.baseline_slice(baseline, wanted - start)
            parts[0].append(summary)
            for index, output in enumerate(outputs[1:], 1):
                logits = stages.logits(hiddens[index][piece], heads[output.rows], softcap)
                parts[index].append(metrics.compared_slice(baseline, summary.log_total, p, logits, wanted - start))
            paced(parts)
        for slices, own in zip(found, parts, strict=True):
            slices.append(own)
    return [metrics.stacked(list(map(_joined, slices))) for slices in jax.device_get(found)]


class _ProbeSums(NamedTuple):
    """Over the vocabulary but for each position's top token: Σ √p·r and Σ p, alone and times the logits' gradients."""

    noise: Array
    noise_rows: Array
    mass: Array
    mass_rows: Array
    top_row: Array


@functools.partial(jax.jit, static_argnums=(0, 1))
def _probe_sums(
    draws: int, softcap: float | None, key: Array, hidden: Array, head: Array, log_total: Array, top: Array
) -> _ProbeSums:
    logits, is_top = stages.logits(hidden, head, softcap), jnp.arange(len(head)) == top[:, None]
    root = jnp.where(is_top, 0, jnp.exp((logits - log_total[:, None]) / 2))
    slope = jnp.ones_like(logits) if softcap is None else 1 - (logits / softcap) ** 2
    words = jax.random.bits(key, (draws, len(root), -(-len(head) // 32), 1))
    signs = ((words >> jnp.arange(32, dtype=jnp.uint32)) & 1).reshape(draws, len(root), -1)[..., : len(head)]
    noise = jnp.where(signs == 1, root, -root)
    back = functools.partial(jnp.matmul, precision="highest", preferred_element_type=jnp.float32)
    return _ProbeSums(
        noise.sum(-1, keepdims=True),
        back((noise * slope).astype(head.dtype), head),
        (root * root).sum(-1, keepdims=True),
        back((root * root * slope).astype(head.dtype), head),
        head[jnp.clip(top, 0, len(head) - 1)] * jnp.where(is_top, slope, 0).sum(-1, keepdims=True),
    )


@jax.jit
def _probe(key: Array, sums: _ProbeSums) -> Array:
    mean_row = sums.mass_rows / jnp.maximum(sums.mass, jnp.finfo(jnp.float32).tiny)
    top_noise = jax.random.rademacher(key, sums.noise.shape) * jnp.sqrt(sums.mass * jnp.maximum(1 - sums.mass, 0))
    return sums.noise_rows - sums.noise * mean_row + top_noise * (sums.top_row - mean_row)


def probes(model: Model, output: Output, baseline: metrics.Slice, draws: int, key: Array) -> Array:
    """Gradients [draws, tokens, width] whose covariance is the Fisher matrix of each token's prediction.

    For random signs r, √p ⊙ r − p·(√p · r) has the covariance of a sampled label's score, with far less spread.
    That is applied to all but the top token. The choice between it and the rest takes one more sign, and so adds
    no spread at all.
    """
    spans = list(decoder.vocabulary_slices(model))
    log_total = scipy.special.logsumexp(baseline.log_total, 0).astype(np.float32)
    best, within = metrics.top_token(baseline).astype(np.int32)
    tops = np.array([start for start, _ in spans], np.int32)[best] + within
    gradients, softcap = [], model.architecture.softcap
    for piece, (hidden, totals, top) in enumerate(zip(*map(_pieces, (output.hidden, log_total, tops)), strict=True)):
        top_key, *keys = jax.random.split(jax.random.fold_in(key, piece), 1 + len(spans))
        sums = None
        for own, (start, stop) in zip(keys, spans, strict=True):
            terms = _probe_sums(draws, softcap, own, hidden, output.rows(start, stop), totals, top - start)
            sums = paced(jax.tree.map(jnp.add, sums, terms) if sums else terms)
        gradients.append(_probe(top_key, sums))
    return jnp.concatenate(gradients, 1)
