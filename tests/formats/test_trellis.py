"""Trellis codes against the Gaussian limit, and against a plain reading of their bytes."""

import numpy as np
import pytest
import scipy.stats

import mxlab
from mxlab.formats import trellis
from tests.helpers import cases, gaussian, nmse

# Lloyd-Max's errors on N(0, 1), from Max (1960).
SCALAR = {2: 0.1175, 3: 0.03454, 4: 0.009497, 5: 0.002505, 6: 0.000644}
pytestmark = pytest.mark.parametrize("bits", cases(SCALAR, [4, 5]))


def test_gaussian_error_lies_between_shannon_s_limit_and_any_scalar_grid_s(bits):
    x = gaussian(64, 1024)
    error = nmse(x, mxlab.fake_quantize(x, f"trellis{bits}"))
    assert 4.0**-bits < error < (0.0058 if bits == 4 else 0.72 * SCALAR[bits])


def test_bytes_are_a_circular_string_of_bits_and_then_the_scale(bits):
    x, recipe = gaussian(1, 128), f"trellis{bits}:rotate=none"
    data = np.frombuffer(mxlab.quantize(x, recipe).to_bytes(), np.uint8)
    assert len(data) == 128 * bits // 8 + 2
    codes = np.unpackbits(data[:-2], bitorder="little").reshape(2, 64, bits) @ 2 ** np.arange(bits)
    strings = ["".join(f"{code:0{bits}b}" for code in run) * 2 for run in codes]
    states = np.array([int(own[: (65 + i) * bits][-12:], 2) for own in strings for i in range(64)])
    multiplier, spread = trellis.CODEBOOKS[bits]
    levels = spread * scipy.stats.norm.ppf((states * multiplier % 4096 + 0.5) / 4096)
    np.testing.assert_allclose(mxlab.fake_quantize(x, recipe)[0], levels * data[-2:].view(np.float16), rtol=1e-6)
