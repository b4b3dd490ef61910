"""Sums that merge across chunks and vocabulary slices: tensor error, KL, loss and agreement."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

TALLY = ("count", "signal", "error", "nonfinite", "clipped", "zeroed")
SERIES_BELOW = 0.1
AnyArray = Array | np.ndarray


@jax.jit
def tally(x: Array, y: Array, losses: Array | None = None, count: int | None = None) -> Array:
    """The sums named in TALLY, for x read back as y. Summing rows first keeps float32 accurate."""
    sums = [term.sum(-1).sum() for term in (x * x, (y - x) ** 2, jnp.where(jnp.isfinite(y), 0.0, 1.0))]
    lost = jnp.full(2, jnp.nan) if losses is None else losses.reshape(2, -1).sum(1, dtype=jnp.float32)
    return jnp.stack([jnp.float32(x.size if count is None else count), *sums, *lost])


def decibels(signal: Any, error: Any) -> Any:
    with np.errstate(divide="ignore", invalid="ignore"):
        return 10 * np.log10(signal / error)


class Slice(NamedTuple):
    """Per token, over one slice of the vocabulary.

    `shift` is how much `log_total` exceeds the baseline's, and `kl` is between the two distributions within the
    slice. `target` is the next token's logit, or 0 in a slice without it.
    """

    log_total: AnyArray
    top: AnyArray
    choice: AnyArray
    target: AnyArray
    shift: AnyArray
    kl: AnyArray


def _summary(logits: Array, targets: Array) -> tuple[Slice, Array]:
    top, size = logits.max(-1), logits.shape[-1]
    weights = jnp.exp(logits - top[:, None])
    choice = -jnp.where(logits == top[:, None], -jnp.arange(size, dtype=jnp.float32), -size).max(-1)
    picked = jnp.take_along_axis(logits, jnp.clip(targets, 0, size - 1)[:, None], -1)[:, 0]
    target, zeros = jnp.where((targets >= 0) & (targets < size), picked, 0), jnp.zeros_like(top)
    return Slice(top + jnp.log(weights.sum(-1)), top, choice, target, zeros, zeros), weights


@jax.jit
def baseline_slice(logits: Array, targets: Array) -> tuple[Slice, Array]:
    """The summary, and the probabilities within the slice. `targets` count from the slice's start."""
    summary, weights = _summary(logits, targets)
    return summary, weights / weights.sum(-1, keepdims=True)


@jax.jit
def compared_slice(baseline: Array, log_total: Array, p: Array, logits: Array, targets: Array) -> Slice:
    """KL = log E[exp(c)] for the centred change c of the logits; summing exp(c) − 1 − c has no noise floor."""
    summary, weights = _summary(logits, targets)
    change = logits - baseline
    mean = (p * change).sum(-1)
    c = change - mean[:, None]
    series = p * c * c * (1 / 2 + c * (1 / 6 + c * (1 / 24 + c / 120)))
    direct = weights * jnp.exp(summary.top - log_total - mean)[:, None] - p * (1 + c)
    small = jnp.log1p(jnp.where(jnp.abs(c) < SERIES_BELOW, series, direct).sum(-1))
    large = summary.log_total - log_total - mean
    kl = jnp.where(large < 1, small, large)
    return summary._replace(shift=mean + kl, kl=kl)


class TokenScores(NamedTuple):
    """Per scored token: KL from the baseline, the loss, whether the top token agrees, and the change in p(next)."""

    kl: np.ndarray
    loss: np.ndarray
    same_top: np.ndarray
    delta_p: np.ndarray


def stacked(slices: Sequence[Slice]) -> Slice:
    return Slice(*(np.array(parts, np.float64) for parts in zip(*slices, strict=True)))


def top_token(slices: Slice) -> np.ndarray:
    """The slice of each position's likeliest token, and its place there, as [2, tokens]."""
    best = np.argmax(slices.top, 0)
    return np.stack([best, np.take_along_axis(np.asarray(slices.choice), best[None], 0)[0]])


def merged(baseline: Slice, other: Slice) -> TokenScores:
    """From the stacked slices, [slices, tokens], by the chain rule of KL."""

    def loss(part: Slice) -> np.ndarray:
        return scipy.special.logsumexp(part.log_total, 0) - part.target.sum(0)

    log_p, log_q = (scipy.special.log_softmax(baseline.log_total + shift, 0) for shift in (0, other.shift))
    kl = np.maximum((np.exp(log_p) * (other.kl + log_p - log_q)).sum(0), 0)
    same_top = (top_token(baseline) == top_token(other)).all(0) & np.isfinite(kl)
    return TokenScores(kl, loss(other), same_top, np.exp(-loss(other)) - np.exp(-loss(baseline)))
