"""What calibration saw at one place, for steps and roundings to read."""

import abc
from typing import NamedTuple

import numpy as np
from jax import Array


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
    """Channels are [heads, width] in attention, and [width] elsewhere. A weight's are those of its input.

    `site` is the one whose tensor the tables are for, and `place` names that tensor.
    """

    site: str
    place: str

    @abc.abstractmethod
    def moments(self) -> Moments: ...

    @abc.abstractmethod
    def products(self) -> np.ndarray:
        """E[x xᵀ]."""

    def gradient_products(self) -> np.ndarray:
        """E[g gᵀ], for the gradient g that predicts KL."""
        raise NotImplementedError

    def extremes(self) -> np.ndarray:
        """The tokens that hold the largest values."""
        raise NotImplementedError

    def weights(self) -> list[Array]:
        """The matrices that share this input."""
        raise NotImplementedError


def floored(sizes: np.ndarray, share: float = 1e-4) -> np.ndarray:
    """Sizes that are safe to divide by: a channel that calibration never saw may yet be used."""
    typical = np.median(sizes, -1, keepdims=True)
    typical = np.where(typical > 0, typical, sizes.mean(-1, keepdims=True))
    return np.where(typical > 0, np.maximum(sizes, share * typical), 1.0)


def diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.einsum("...ii->...i", matrices)
