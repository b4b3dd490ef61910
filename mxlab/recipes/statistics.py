"""What calibration saw at one place, for steps and roundings to read."""

import abc
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.sites import ARRAY

# A token is massive if its norm is this many times the median.
MASSIVE = 16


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


class Factor(NamedTuple):
    """Second moments with a trace of about 1, and how many equal samples they are worth."""

    products: np.ndarray
    tokens: float


class Curvature(NamedTuple):
    """An error E in a weight costs about `nats` · tr(outputs · E · inputs · Eᵀ) a token.

    The embedding and the head have no `outputs`: their rows count apart, by their tokens' shares of the text.
    """

    nats: float
    inputs: Factor
    outputs: Factor | None


class Statistics(abc.ABC):
    """Channels are [heads, width] in attention, and [width] elsewhere. A weight's are those of its input.

    `site` is the one whose tensor the tables are for, and `place` names that tensor.
    """

    site: str
    place: str
    layer: int | None
    width: int
    heads = 1

    @abc.abstractmethod
    def moments(self) -> Moments: ...

    @abc.abstractmethod
    def products(self) -> np.ndarray:
        """E[x xᵀ]."""

    def of_the_tensor(self) -> "Statistics":
        """For a weight, those of its own rows."""
        return self

    def hessian(self) -> np.ndarray:
        """H, for which an error δ in one row costs about δᵀ H δ, up to a factor."""
        raise NotImplementedError

    def gradient_products(self) -> np.ndarray:
        """E[g gᵀ], for the gradient g that predicts KL."""
        raise NotImplementedError

    def curvature(self) -> Curvature:
        raise NotImplementedError

    def extremes(self) -> np.ndarray:
        """The tokens that hold the largest values."""
        raise NotImplementedError

    def weights(self) -> list[Array]:
        """The matrices that share this input."""
        raise NotImplementedError


class RowStatistics(Statistics):
    """Of a matrix that `slabs` gives some rows at a time. `importance` weighs its columns; by default alike."""

    def __init__(self, slabs: Callable[[], Iterable[Any]], width: int, importance: Array | None = None) -> None:
        self.slabs, self.width, self.importance = slabs, width, importance
        self.site, self.place, self.layer = ARRAY, ARRAY, None

    def moments(self) -> Moments:
        sums = [(len(x), x.sum(0), abs(x).sum(0), (x * x).sum(0), abs(x).max(0)) for x in self.slabs()]
        counts, *totals, peaks = zip(*sums, strict=True)
        count, peak = sum(counts), functools.reduce(jnp.maximum, peaks)
        means: list[Any] = [sum(parts) / count for parts in totals]
        return Moments._make([count, *means, peak, peak])

    def products(self) -> Any:
        return sum(jnp.matmul(x.T, x, precision="highest") for x in self.slabs()) / self.moments().tokens

    def hessian(self) -> Any:
        return jnp.diag(jnp.ones(self.width) if self.importance is None else self.importance)


def floored(sizes: np.ndarray, share: float = 1e-4) -> np.ndarray:
    """Sizes that are safe to divide by: a channel that calibration never saw may yet be used."""
    typical = np.median(sizes, -1, keepdims=True)
    typical = np.where(typical > 0, typical, sizes.mean(-1, keepdims=True))
    return np.where(typical > 0, np.maximum(sizes, share * typical), 1.0)


def with_damping(products: np.ndarray, least: float, chance: float) -> np.ndarray:
    """A heavier diagonal: by `least` of its median, and by `chance` of each entry that isn't far above that."""
    entries = np.diag(products)
    typical = np.median(entries) or entries.mean() or 1.0
    return products + np.diag(least * typical + 1e-5 * entries.mean() + chance * np.minimum(entries, 4 * typical))


def diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.einsum("...ii->...i", matrices)
