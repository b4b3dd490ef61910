"""Calibrated steps: from a site's statistics to its tables."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array

from mxlab.formats import codec, exact
from mxlab.recipes.basis import Change, Tables
from mxlab.recipes.recipe import CACHE_SITES, TOKEN_SITES, Recipe, Shaping

# A tensor scale leaves room for values this much larger than calibration saw.
HEADROOM = 2.0
DAMPING, HEDGE = 0.01, 0.2
AWQ_STRENGTHS = np.linspace(0, 1, 20)
TABLE_BITS = 16
# A channel whose peak is this many times its usual one owes that to a few massive tokens.
SPIKE = 4


class Moments(NamedTuple):
    """Per channel over a number of `tokens`: the means of x, |x| and x², and the greatest |x|.

    At a linear layer's input, `usual_peak` leaves out massive tokens and each chunk's first.
    """

    tokens: np.ndarray
    mean: np.ndarray
    magnitude: np.ndarray
    square: np.ndarray
    peak: np.ndarray
    usual_peak: np.ndarray


class Statistics(abc.ABC):
    """What calibration saw at one site. Channels are [heads, width] in a cache, and [width] at an input."""

    @abc.abstractmethod
    def moments(self) -> Moments: ...

    @abc.abstractmethod
    def products(self) -> np.ndarray:
        """E[x xᵀ]."""

    @abc.abstractmethod
    def gradient_products(self) -> np.ndarray:
        """E[g gᵀ], for the gradient g that predicts KL."""

    @abc.abstractmethod
    def extremes(self) -> np.ndarray:
        """The tokens that hold the largest values."""


def needs(recipe: Recipe, site: str) -> set[str]:
    """The kinds of statistics that a recipe reads at a site."""
    shaping, in_cache = recipe.shaping, site in CACHE_SITES
    wanted = {
        "extremes": site in TOKEN_SITES and recipe.format.tensor_scale,
        "moments": shaping.calibrated or recipe.imatrix or recipe.gptq,
        "products": shaping.awq
        or shaping.wush
        or recipe.gptq
        or (recipe.imatrix and not in_cache and shaping != Shaping()),
        "gradients": shaping.balance or (in_cache and recipe.imatrix),
    }
    return {kind for kind, is_wanted in wanted.items() if is_wanted}


def table_bits(shaping: Shaping, heads: int, width: int) -> int:
    """The size of a shaping's tables. A matrix's inverse is derived, so it isn't counted."""
    matrix = width if shaping.balance == "matrix" else shaping.wush
    has_gain = shaping.calibrated and not matrix and bool(shaping.smooth is not None or shaping.balance or shaping.awq)
    return TABLE_BITS * heads * width * (shaping.center + has_gain + matrix)


def _stored(table: np.ndarray) -> np.ndarray:
    return np.asarray(table).astype(ml_dtypes.bfloat16).astype(np.float32)


def with_matrix(tables: Tables, matrix: np.ndarray) -> Tables:
    matrix = _stored(matrix)
    return tables._replace(matrix=matrix, inverse=np.linalg.inv(matrix.astype(np.float64)).astype(np.float32))


def _floored(sizes: np.ndarray, share: float = 1e-4) -> np.ndarray:
    """Sizes that are safe to divide by: a channel that calibration never saw may yet be used."""
    typical = np.median(sizes, -1, keepdims=True)
    typical = np.where(typical > 0, typical, sizes.mean(-1, keepdims=True))
    return np.where(typical > 0, np.maximum(sizes, share * typical), 1.0)


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.einsum("...ii->...i", matrices)


def balancing_matrix(data: np.ndarray, partner: np.ndarray, damping: float = DAMPING) -> np.ndarray:
    """T for which x·T and its partner's y·T⁻ᵀ have the same, diagonal, second moment: WUSH before its rotation."""
    partner = partner + damping * _floored(_diagonal(partner))[..., None] * np.eye(partner.shape[-1])
    lower = np.linalg.cholesky(partner)
    squares, directions = np.linalg.eigh(lower.mT @ data @ lower)
    singular = np.sqrt(np.maximum(squares, 0))
    singular = _floored(singular + damping * singular.mean(-1, keepdims=True))
    # An eigenvector's sign is arbitrary, and the rotation that follows isn't blind to it.
    directions = directions * np.where(directions.sum(-2, keepdims=True) < 0, -1, 1)
    return lower @ directions / np.sqrt(singular)[..., None, :]


def _hedged(products: np.ndarray) -> np.ndarray:
    """Second moments drawn towards their diagonal, since other text has other correlations."""
    return (1 - HEDGE) * products + HEDGE * _diagonal(products)[..., None] * np.eye(products.shape[-1])


def cache_shaping(shaping: Shaping, statistics: Statistics) -> Tables:
    if not shaping.calibrated:
        return Tables()
    mean, products = statistics.moments().mean, statistics.products()
    tables = Tables(mean=_stored(mean)) if shaping.center else Tables()
    if shaping.center:
        products = products - mean[..., None] * mean[..., None, :]
    variance = _floored(_diagonal(products))
    if shaping.smooth is not None:
        return tables._replace(gain=_stored(variance ** (-shaping.smooth / 2)))
    if shaping.balance == "channel":
        gain = (_floored(_diagonal(statistics.gradient_products())) / variance) ** 0.25
        return tables._replace(gain=_stored(gain / np.sqrt(_floored((gain**2 * variance).mean(-1, keepdims=True)))))
    if shaping.balance == "matrix":
        matrix = balancing_matrix(_hedged(products), _hedged(statistics.gradient_products()))
        power = _floored(_diagonal(matrix.mT @ products @ matrix).mean(-1, keepdims=True))
        return with_matrix(tables, matrix / np.sqrt(power)[..., None])
    return tables


@jax.jit
def _output_error(error: Array, products: Array) -> Array:
    return (jnp.matmul(error, products, precision="highest") * error).sum()


def _centred_gain(gain: np.ndarray) -> np.ndarray:
    return _stored(gain / np.exp(np.log(gain).mean()))


def weight_shaping(shaping: Shaping, statistics: Statistics, weights: Sequence[Array], seed: int) -> Tables:
    """Tables for the weights that share an input. The input's are their dual."""
    moments = statistics.moments()
    if shaping.wush:
        size = shaping.wush
        rows = jnp.concatenate(weights).reshape(-1, weights[0].shape[1] // size, size)
        data = np.asarray(jnp.einsum("tgi,tgj->gij", rows, rows, precision="highest"), np.float64) / len(rows)
        partner = np.einsum("gigj->gij", statistics.products().reshape(len(data), size, -1, size))
        return with_matrix(Tables(), balancing_matrix(data, partner.astype(np.float64)))
    if shaping.smooth is not None:
        # SmoothQuant takes a channel's peak for its usual size, so a spike would ruin the weights for other tokens.
        spiked = moments.peak > SPIKE * _floored(moments.usual_peak)
        if spiked.any() and not shaping.serves_activations:
            return Tables(gain=np.ones(weights[0].shape[1], np.float32))
        inputs = _floored(np.where(spiked, moments.usual_peak.max(), moments.peak))
        peaks = _floored(np.max([exact.peak(weight.T)[:, 0] for weight in weights], 0))
        return Tables(gain=_stored(inputs**shaping.smooth / peaks ** (1 - shaping.smooth)))
    products = jnp.asarray(statistics.products(), jnp.float32)

    def output_error(tables: Tables) -> float:
        change = Change(shaping.basis, seed, tables)
        rounded = (codec.round_trip(shaping.awq_format, change.enter(weight), codec.Guide()) for weight in weights)
        return sum(float(_output_error(change.leave(y) - x, products)) for x, y in zip(weights, rounded, strict=True))

    trials = [Tables(gain=_centred_gain(_floored(moments.magnitude) ** strength)) for strength in AWQ_STRENGTHS]
    return min(trials, key=output_error)


def in_basis(products: np.ndarray, change: Change) -> Array:
    """Second moments [..., n, n] of the partner of a tensor that undergoes `change`."""
    dual, rows = change.dual(), jnp.moveaxis(jnp.asarray(products, jnp.float32), -2, 0)
    return jnp.moveaxis(dual.enter(dual.enter(rows).swapaxes(0, -1)), 0, -2)


def token_tables(recipe: Recipe, change: Change, statistics: Statistics) -> Tables:
    """`change`'s tables, with the importance and tensor scale that `recipe` needs in that basis."""
    tables = change.tables
    if recipe.imatrix:
        importance = _floored(_diagonal(np.asarray(in_basis(statistics.gradient_products(), change))))
        tables = tables._replace(importance=_stored(importance / importance.mean(-1, keepdims=True)))
    if recipe.format.tensor_scale:
        peak = np.abs(change.enter(jnp.asarray(statistics.extremes()))).max(initial=0)
        tables = tables._replace(tensor_peak=np.float32(HEADROOM * peak))
    return tables
