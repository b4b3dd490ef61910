"""How far a mean over scored tokens may lie from what much more such text would give."""

import numpy as np
import scipy.special

# The share of a normal distribution below one standard deviation.
ONE_SIGMA = 0.8413
# Fewer chunks than this say too little of how chunks differ.
LEAST_CHUNKS = 4


def standard_error(samples: np.ndarray) -> float:
    """Of the mean of independent samples; unknown with one."""
    return float(samples.std(ddof=1) / np.sqrt(len(samples))) if len(samples) > 1 else np.nan


def _widened(samples: np.ndarray) -> float:
    return float(scipy.special.stdtrit(len(samples) - 1, ONE_SIGMA)) * standard_error(samples)


def error_of_mean(scores: np.ndarray) -> float:
    """For [chunks, positions]: a ± that holds the truth about two times in three, or NaN with too few chunks.

    A few chunks can agree by chance, and neighbours often share an article. So this is the largest of the errors
    over tokens, over chunks and over quarters of the text, the last two widened by Student's t.
    """
    if len(scores) < LEAST_CHUNKS:
        return np.nan
    quarters = np.array([part.mean() for part in np.array_split(scores, 4)])
    return float(np.max([standard_error(scores.reshape(-1)), _widened(scores.mean(1)), _widened(quarters)]))
