"""Steps with a calibrated number for each channel."""

import re
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import codec, exact
from mxlab.formats.format import Format
from mxlab.recipes.statistics import Statistics, diagonal, floored
from mxlab.recipes.step import CENTRE, FITTED, OWN, TABLE_BITS, Basis, Step, Tables
from mxlab.sites import CACHE_SITES, LINEAR_SITES

AWQ_STRENGTHS = np.linspace(0, 1, 20)
# A channel whose peak is this many times its usual one owes that to a few massive tokens.
SPIKE = 4


def stored(table: np.ndarray) -> np.ndarray:
    return np.asarray(table).astype(ml_dtypes.bfloat16).astype(np.float32)


class Center(Step):
    """y = x − μ, for each channel's calibrated mean μ. As thu-ml/SageAttention does with K.

    A shift of K moves all of a query's scores alike, so the mirror leaves Q as it is.

    >>> mxlab.sweep(model, k="q4_0:center", **small)["table_bytes"].values
    array([  0., 512.])
    """

    name, rank, sites = "center", CENTRE, CACHE_SITES
    asks_of_engine = "subtract a calibrated mean before writing, and add it back on reading"

    def needs(self, site: str) -> set[str]:
        return set() if self.mirrored else {"moments"}

    def blank(self, width: int) -> Tables:
        return None if self.mirrored else {"mean": 0}

    def bits(self, width: int) -> int:
        return TABLE_BITS * width

    def fit(self, statistics: Statistics, recipe_steps: tuple[Step, ...], earlier: Basis) -> Tables:
        return {"mean": stored(statistics.moments().mean)}

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        return x if self.mirrored else x - tables["mean"]

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        return y if self.mirrored else y + tables["mean"]


def products_as_seen(statistics: Statistics, recipe_steps: tuple[Step, ...]) -> np.ndarray:
    """E[x xᵀ] for the step that follows any centring."""
    mean, products = statistics.moments().mean, statistics.products()
    return products - mean[..., None] * mean[..., None, :] if Center() in recipe_steps else products


class Gain(Step):
    """y = x ⊙ g. The partner is divided by g."""

    rank, asks_of_engine = FITTED, "scale each channel by a calibrated gain"

    def blank(self, width: int) -> Tables:
        return {"gain": 0}

    def bits(self, width: int) -> int:
        return TABLE_BITS * width

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        return x * tables["gain"]

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        return y / tables["gain"]

    def dual(self, tables: Tables) -> Tables:
        return {"gain": 1 / tables["gain"]}


@dataclass(frozen=True)
class Smooth(Gain):
    """In a cache, g = RMS^−α. On weights, g = (the input's peak)^α / (the column's peak)^(1−α): SmoothQuant.

    >>> mxlab.table(mxlab.sweep(model, weights="int8:smooth=0.6", activations="int8", **small))["kl"].max() < 0.01
    np.True_
    """

    strength: float
    serves_activations: bool = False
    name, sites = "smooth", (*CACHE_SITES, *LINEAR_SITES)

    @classmethod
    def parse(cls, value: str | None, site: str, fmt: Format) -> Self:
        if value and not re.fullmatch(r"[01]|0?\.[0-9]+|1\.0+", value):
            raise InputError(f"smooth={value} is not a strength from 0 to 1")
        return cls(float(value or (1 if site in CACHE_SITES else 0.5)))

    @property
    def spelling(self) -> str:
        return f"smooth={self.strength}" + (" for activations" if self.serves_activations else "")

    def beside(self, weights: Format | None, has_activations: bool) -> Self:
        return replace(self, serves_activations=has_activations)

    def needs(self, site: str) -> set[str]:
        return {"moments"}

    def fit(self, statistics: Statistics, recipe_steps: tuple[Step, ...], earlier: Basis) -> Tables:
        if statistics.site in CACHE_SITES:
            variance = floored(diagonal(products_as_seen(statistics, recipe_steps)))
            return {"gain": stored(variance ** (-self.strength / 2))}
        # SmoothQuant takes a channel's peak for its usual size, so a spike would ruin the weights for other tokens.
        moments = statistics.moments()
        spiked = moments.peak > SPIKE * floored(moments.usual_peak)
        if spiked.any() and not self.serves_activations:
            return {"gain": np.ones(len(spiked), np.float32)}
        inputs = floored(np.where(spiked, moments.usual_peak.max(), moments.peak))
        peaks = floored(np.max([exact.peak(weight.T)[:, 0] for weight in statistics.weights()], 0))
        return {"gain": stored(inputs**self.strength / peaks ** (1 - self.strength))}


@jax.jit
def _output_error(error: Array, products: Array) -> Array:
    return (jnp.matmul(error, products, precision="highest") * error).sum()


@dataclass(frozen=True)
class Awq(Gain):
    """g = (the input's mean magnitude)^α, at the α of 20 that leaves the least output error: AWQ.

    >>> mxlab.sweep(model, weights="q4_0:awq", **small)["weight_bits"].values
    array([16.    ,  4.5625])
    """

    format: Format | None = None
    name, sites, looks_ahead = "awq", LINEAR_SITES, True

    @property
    def spelling(self) -> str:
        return f"awq for {self.format.spelling}" if self.format else "awq"

    def beside(self, weights: Format | None, has_activations: bool) -> Self:
        if weights is None:
            raise InputError("awq chooses its strength by the weights' error, so it needs quantized weights")
        return replace(self, format=weights)

    def needs(self, site: str) -> set[str]:
        return {"moments", "products"}

    def fit(self, statistics: Statistics, recipe_steps: tuple[Step, ...], earlier: Basis) -> Tables:
        products, weights = jnp.asarray(statistics.products(), jnp.float32), statistics.weights()
        # A user's steps come later, and may be fitted to the result of this one.
        steps = tuple(step for step in recipe_steps if step.rank != OWN)

        def output_error(tables: Tables) -> float:
            basis = Basis(steps, tuple(tables if step == self else None for step in steps), earlier.seed)
            rounded = (codec.round_trip(self.format, basis.enter(weight), codec.Guide()) for weight in weights)
            return sum(
                float(_output_error(basis.leave(y) - x, products)) for x, y in zip(weights, rounded, strict=True)
            )

        gains = (floored(statistics.moments().magnitude) ** strength for strength in AWQ_STRENGTHS)
        return min(({"gain": stored(gain / np.exp(np.log(gain).mean()))} for gain in gains), key=output_error)
