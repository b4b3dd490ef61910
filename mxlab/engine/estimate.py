"""From a configuration's terms to a KL with an interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from mxlab import intervals
from mxlab.engine.store import Piece

# Past this KL, terms beyond the second order can outweigh the prediction.
RANGE_LIMIT = 0.25
# The interval's allowances, the same for every model: for dropped cross terms, and for the third order per √KL.
CROSS_TERMS, THIRD_ORDER = 0.15, 1.0
# A measurement meets the same chunks, so only part of their spread sets it apart: one standard error is allowed.
ONE_SIGMA, ONE_CHUNK_SPREAD = 0.84, 0.3
# A few chunks can agree by chance, but a short text is never surer than its tokens allow.
ONE_TOKEN_SPREAD = 4.0


class Prediction(NamedTuple):
    kl: float
    low: float
    high: float
    in_range: bool


def combined(terms: Sequence[Piece], tokens: int) -> Prediction:
    """The sum of the terms over this many scored tokens, with an interval meant to hold nine measurements in ten."""
    by_chunk = sum((term["by_chunk"] for term in terms), np.zeros(1))
    kl = float(by_chunk.mean())
    if not kl > 0:
        return Prediction(kl, kl, kl, kl == 0)
    sampling = scipy.special.stdtrit(len(by_chunk) - 1, ONE_SIGMA) * intervals.standard_error(by_chunk) / kl
    sampling = min(sampling, 1) if len(by_chunk) > 1 else ONE_CHUNK_SPREAD
    spread = math.hypot(max(sampling, ONE_TOKEN_SPREAD / tokens**0.5), CROSS_TERMS)
    return Prediction(kl, kl / (1 + spread), kl * (1 + spread + THIRD_ORDER * kl**0.5), kl <= RANGE_LIMIT)
