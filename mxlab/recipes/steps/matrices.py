"""Steps that balance a tensor against its partner in a product."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats.format import Format
from mxlab.recipes import values
from mxlab.recipes.statistics import Statistics, diagonal, floored
from mxlab.recipes.step import FITTED, TABLE_BITS, Basis, Step, Tables
from mxlab.recipes.steps.gains import Gain, products_as_seen, stored
from mxlab.sites import CACHE_SITES, LINEAR_SITES

DAMPING, HEDGE = 0.01, 0.2


def balancing_matrix(data: np.ndarray, partner: np.ndarray, damping: float = DAMPING) -> np.ndarray:
    """T for which x·T and its partner's y·T⁻ᵀ have the same, diagonal, second moment: WUSH before its rotation."""
    partner = partner + damping * floored(diagonal(partner))[..., None] * np.eye(partner.shape[-1])
    lower = np.linalg.cholesky(partner)
    squares, directions = np.linalg.eigh(lower.mT @ data @ lower)
    singular = np.sqrt(np.maximum(squares, 0))
    singular = floored(singular + damping * singular.mean(-1, keepdims=True))
    # An eigenvector's sign is arbitrary, and the rotation that follows isn't blind to it.
    directions = directions * np.where(directions.sum(-2, keepdims=True) < 0, -1, 1)
    return lower @ directions / np.sqrt(singular)[..., None, :]


def _hedged(products: np.ndarray) -> np.ndarray:
    """Second moments drawn towards their diagonal, since other text has other correlations."""
    return (1 - HEDGE) * products + HEDGE * diagonal(products)[..., None] * np.eye(products.shape[-1])


def _with_inverse(matrix: np.ndarray) -> Tables:
    matrix = stored(matrix)
    return {"matrix": matrix, "inverse": np.linalg.inv(matrix.astype(np.float64)).astype(np.float32)}


def _mix(x: Array, matrix: Array) -> Array:
    rows = x.reshape(-1, *matrix.shape[:2])
    return jnp.einsum("tgi,gij->tgj", rows, matrix, precision="highest").reshape(x.shape)


class _Matrix(Step):
    """y = x T, for a block-diagonal T over all channels, [blocks, n, n]. Its inverse is derived, and isn't counted."""

    rank = FITTED

    def blank(self, width: int) -> Tables:
        return {"matrix": 0, "inverse": 0}

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        return _mix(x, tables["matrix"])

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        return _mix(y, tables["inverse"])

    def dual(self, tables: Tables) -> Tables:
        return {"matrix": tables["inverse"].swapaxes(1, 2), "inverse": tables["matrix"].swapaxes(1, 2)}


class Balance(Gain):
    """g = √(the gradient's RMS / the channel's RMS), under which errors of equal size cost least. mxlab's own.

    >>> mxlab.sweep(model, k="q4_0:balance", **small)["table_bytes"].values
    array([  0., 512.])
    """

    name, sites = "balance", (*CACHE_SITES, "weights")

    @classmethod
    def parse(cls, value: str | None, site: str, fmt: Format) -> Step:  # type: ignore[override]
        kind = values.choice(cls.name, value or "channel", "channel", "matrix")
        if site == "weights":
            if kind == "matrix":
                raise InputError("balance=matrix is for a cache; for weights, use wush")
            return BalanceOfWeights()
        return BalanceByMatrix() if kind == "matrix" else cls()

    def needs(self, site: str) -> set[str]:
        return {"moments", "gradients"}

    def fit(self, statistics: Statistics, recipe_steps: tuple[Step, ...], earlier: Basis) -> Tables:
        variance = floored(diagonal(products_as_seen(statistics, recipe_steps)))
        gain = (floored(diagonal(statistics.gradient_products())) / variance) ** 0.25
        return {"gain": stored(gain / np.sqrt(floored((gain**2 * variance).mean(-1, keepdims=True))))}


class BalanceOfWeights(Gain):
    """g = (the input's RMS)^¼ / (the column's RMS)^¾, for use ahead of a rotation. mxlab's own.

    Plain rounding would want both powers at ½, and perfect error feedback would want the columns merely even.

    >>> mxlab.sweep(model, weights="q4_0:balance", **small)["weight_bits"].values
    array([16.    ,  4.5625])
    """

    name, spelling = "balance", "balance of weights"

    def needs(self, site: str) -> set[str]:
        return {"moments"}

    def fit(self, statistics: Statistics, recipe_steps: tuple[Step, ...], earlier: Basis) -> Tables:
        columns = np.asarray(sum((weight * weight).sum(0) for weight in statistics.weights()), np.float64)
        gain = floored(statistics.moments().square) ** (1 / 8) / floored(columns) ** (3 / 8)
        return {"gain": stored(gain / np.exp(np.log(gain).mean()))}


class BalanceByMatrix(_Matrix):
    """T gives a head and its gradient the same diagonal second moment: WUSH's transform, for a cache.

    >>> mxlab.sweep(model, k="q4_0:balance=matrix", **small)["table_bytes"].values
    array([    0., 32768.])
    """

    name, spelling = "balance", "balance=matrix"
    asks_of_engine = "multiply each head by a calibrated matrix, and undo it on reading"

    def implies(self, fmt: Format) -> Mapping[str, str]:
        return {"rotate": "head"}

    def needs(self, site: str) -> set[str]:
        return {"moments", "gradients"}

    def bits(self, width: int) -> int:
        return TABLE_BITS * width * width

    def fit(self, statistics: Statistics, recipe_steps: tuple[Step, ...], earlier: Basis) -> Tables:
        products = products_as_seen(statistics, recipe_steps)
        matrix = balancing_matrix(_hedged(products), _hedged(statistics.gradient_products()))
        power = floored(diagonal(matrix.mT @ products @ matrix).mean(-1, keepdims=True))
        return _with_inverse(matrix / np.sqrt(power)[..., None])


@dataclass(frozen=True)
class Wush(_Matrix):
    """T gives each block of weights and of inputs the same diagonal second moment, before a rotation: arXiv 2512.00956.

    >>> mxlab.sweep(model, weights="mxfp4:wush", **small)["weight_bits"].values
    array([16.  ,  6.25])
    """

    size: int
    name, sites, asks_of_engine = "wush", LINEAR_SITES, "multiply each layer's input by calibrated block matrices"

    @classmethod
    def parse(cls, value: str | None, site: str, fmt: Format) -> "Wush":
        return cls(values.count(cls.name, value or "0") or fmt.tile(32)[1])

    @property
    def spelling(self) -> str:
        return f"wush={self.size}"

    def implies(self, fmt: Format) -> Mapping[str, str]:
        return {"rotate": str(self.size)}

    def needs(self, site: str) -> set[str]:
        return {"moments", "products"}

    def bits(self, width: int) -> int:
        return TABLE_BITS * width * self.size

    def fit(self, statistics: Statistics, recipe_steps: tuple[Step, ...], earlier: Basis) -> Tables:
        weights = jnp.concatenate(statistics.weights())
        rows = weights.reshape(len(weights), -1, self.size)
        data = np.asarray(jnp.einsum("tgi,tgj->gij", rows, rows, precision="highest"), np.float64) / len(rows)
        partner = np.einsum("gigj->gij", statistics.products().reshape(len(data), self.size, -1, self.size))
        return _with_inverse(balancing_matrix(data, partner.astype(np.float64)))
