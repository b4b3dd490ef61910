"""K-quants: gguf decodes our bytes, we decode ggml's, and our error is no worse than ggml's encoder's."""

import ctypes

import gguf
import numpy as np
import pytest

import mxlab
from tests.helpers import gaussian, nmse, weight_like

pytestmark = pytest.mark.parametrize("name", ["q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k"])


def test_gguf_decodes_our_bytes(name):
    x = weight_like(32, 512)
    data = np.frombuffer(mxlab.quantize(x, name).to_bytes(), np.uint8).reshape(32, -1)
    np.testing.assert_array_equal(
        gguf.dequantize(data, gguf.GGMLQuantizationType[name.upper()]), mxlab.fake_quantize(x, name)
    )


@pytest.mark.parametrize(
    "x",
    [gaussian(64, 1024), weight_like(64, 1024) / 50, np.abs(gaussian(64, 1024)) + 1, gaussian(64, 1024) ** 5],
    ids=["gaussian", "weights", "positive", "outliers"],
)
def test_error_is_within_two_percent_of_ggml(llama_cpp, name, x):
    kind = gguf.GGMLQuantizationType[name.upper()]
    data = np.zeros((len(x), x.shape[1] // 256 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    encoder = ctypes.CDLL(str(llama_cpp / "lib/libggml-base.so")).ggml_quantize_chunk
    encoder.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    encoder(kind, x.ctypes.data, data.ctypes.data, 0, *x.shape, None)
    theirs = gguf.dequantize(data, kind)
    np.testing.assert_array_equal(mxlab.dequantize(mxlab.from_bytes(data, name, x.shape)), theirs)
    assert nmse(x, mxlab.fake_quantize(x, name)) <= 1.02 * nmse(x, theirs)
