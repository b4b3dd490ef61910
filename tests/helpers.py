import ml_dtypes
import numpy as np


def assert_same_bits(actual, expected):
    """Equal float32 arrays, signs of zero included; any NaN equals any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected, np.float32)
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual) & (actual == 0), np.signbit(expected) & (expected == 0))


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def weight_like(*shape, seed=0):
    """Heavy tails, uneven rows, and bfloat16 values, among which exact ties are common."""
    rng = np.random.default_rng(seed)
    x = rng.standard_t(5, shape) * np.exp(rng.standard_normal((*shape[:-1], 1)))
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def nmse(x, y):
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    return np.sum((x - y) ** 2) / np.sum(x**2)
