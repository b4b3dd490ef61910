"""Every `ok` row of the reference implementations' vectors: values, bytes and scales."""

import jax
import numpy as np
import pytest

import mxlab
from tests.helpers import assert_same_bits

MX = ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2"]
GGML = {name: name for name in ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl"]} | {
    "mxfp4": "ggml_mxfp4",
    "nvfp4": "ggml_nvfp4",
    "q8_0_x86": "q8_0:variant=x86",
    "iq4_nl_search": "iq4_nl:variant=search",
    "iq4_nl_imatrix": "iq4_nl:imatrix",
}
ROCM = ["rocmfp4", "rocmfp4_fast", "rocmfp3", "rocmfp6", "rocmfp8"]


@pytest.fixture(scope="module")
def load(shared):
    def read(file, entry=None):
        with np.load(shared / "reference/vectors" / f"{file}.npz", allow_pickle=False) as arrays:
            prefix = f"{entry}." if entry else ""
            return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}

    return read


@pytest.fixture(scope="module")
def x(load):
    return load("inputs")["x"]


def exact_rows(vectors):
    """mxlab follows the exact logarithm where a reference rounds it."""
    rows = vectors["ok"] & ~vectors.get("log2_rows", np.False_)
    assert rows.sum() > 90
    return rows


def row_bytes(packed, layout=None):
    return np.frombuffer(packed.to_bytes(layout=layout), np.uint8).reshape(packed.shape[0], -1)


def assert_values_and_bytes(x, recipe, vectors, imatrix=None):
    rows = exact_rows(vectors)
    assert_same_bits(mxlab.fake_quantize(x, recipe, imatrix=imatrix)[rows], vectors["y"][rows])
    np.testing.assert_array_equal(row_bytes(mxlab.quantize(x, recipe, imatrix=imatrix))[rows], vectors["bytes"][rows])
    assert_same_bits(mxlab.dequantize(mxlab.from_bytes(vectors["bytes"], recipe, x.shape))[rows], vectors["y"][rows])


@pytest.mark.parametrize("entry", GGML)
def test_ggml(load, x, entry):
    imatrix = load("inputs")["imatrix"] if "imatrix" in entry else None
    assert_values_and_bytes(x, GGML[entry], load("ggml", entry), imatrix)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ROCM)
def test_rocmfpx(load, x, name, weighted):
    imatrix = load("inputs")["imatrix"] if weighted else None
    assert_values_and_bytes(x, name, load("rocmfpx", name + "_imatrix" * weighted), imatrix)


@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("name", MX)
def test_torchao_mx(load, x, name, rule):
    vectors, recipe = load("torchao", f"{name}_{rule}"), f"{name}:scale={rule}"
    rows, packed = exact_rows(vectors), mxlab.quantize(x, recipe)
    assert_same_bits(mxlab.fake_quantize(x, recipe)[rows], vectors["y"][rows])
    np.testing.assert_array_equal(packed.scales[rows], vectors["scales"][rows])
    codes = np.frombuffer(packed.to_bytes("pairs"), np.uint8)[: x.size // 2] if name == "mxfp4" else packed.codes
    np.testing.assert_array_equal(codes.reshape(len(x), -1)[rows], vectors["bytes"][rows])


@pytest.mark.parametrize(
    ("file", "entry", "recipe"),
    [
        ("torchao", "nvfp4", "nvfp4:tensor_scale=none"),
        ("torchao", "nvfp4_two_level", "nvfp4"),
        ("compressed_tensors", "nvfp4_two_level", "nvfp4:variant=compressed_tensors"),
    ],
)
def test_nvfp4(load, x, file, entry, recipe):
    vectors = load(file, entry)
    rows = exact_rows(vectors)
    y = jax.vmap(lambda row: mxlab.fake_quantize(row, recipe))(x)
    (assert_same_bits if file == "torchao" else np.testing.assert_array_equal)(y[rows], vectors["y"][rows])
    for row in np.flatnonzero(rows):
        packed = mxlab.quantize(x[row], recipe)
        np.testing.assert_array_equal(packed.scales, vectors["scales"][row])
        if "global" in vectors:
            assert packed.tensor_scale == vectors["global"][row]
        if file == "torchao":
            assert packed.to_bytes()[:128] == vectors["bytes"][row].tobytes()


def just_below_a_half(x, name):
    """Values one float under half the least step, which references that add 0.5 send up."""
    least = {"mxfp4": -1, "mxfp6_e2m3": -3, "mxfp6_e3m2": -4, "mxfp8_e4m3": -9, "mxfp8_e5m2": -16, "mxint8": -6}
    scales = np.repeat(np.asarray(mxlab.quantize(x, name).scales, np.int32) - 127, 32, -1)
    return np.abs(x) == np.ldexp(
        float(np.nextafter(np.float32(0.5), np.float32(0))), scales + least[name.split(":")[0]]
    )


@pytest.mark.parametrize(("suffix", "ties"), [("even", "even"), ("nearest", "away")])
@pytest.mark.parametrize("name", [*MX, "mxint8"])
def test_microxcaling(load, x, name, suffix, ties):
    vectors = load("microxcaling", f"{name}_{suffix}")
    rows, expected = exact_rows(vectors), np.where(just_below_a_half(x, name), 0, vectors["y"])
    np.testing.assert_array_equal(mxlab.fake_quantize(x, f"{name}:ties={ties}")[rows], expected[rows])


@pytest.mark.parametrize(
    ("entry", "rule", "layout"), [("aos", "floor", "aos"), ("soa", "round", "soa"), ("soa_hadamard", "round", "soa")]
)
@pytest.mark.parametrize("name", MX)
def test_mxfp_kv_fork(load, x, name, entry, rule, layout):
    vectors = load("mxfp_kv", f"{name}_{entry}")
    recipe = f"{name}:scale={rule}:ties={'away' if name in MX[:2] else 'even'}"
    rotation = ":rotate=32" if "hadamard" in entry else ""
    seen = np.asarray(mxlab.hadamard(x, 32)) if rotation else x
    slips = just_below_a_half(seen, recipe) & (name == "mxfp6_e2m3")
    rows = exact_rows(vectors)
    np.testing.assert_array_equal(mxlab.fake_quantize(seen, recipe)[rows], np.where(slips, 0, vectors["y"])[rows])
    decoded = mxlab.dequantize(mxlab.from_bytes(vectors["bytes"], recipe, x.shape, layout=layout))
    assert_same_bits(decoded[rows], vectors["y"][rows])
    # The fork's 4- and 6-bit types drop the sign of an input of -0, which torchao and mxlab keep.
    unsigned_zeros = (np.signbit(seen) & (seen == 0)).any(-1) & (name in MX[:3])
    rows &= ~slips.any(-1) & ~unsigned_zeros
    assert rows.sum() > 90
    np.testing.assert_array_equal(row_bytes(mxlab.quantize(x, recipe + rotation), layout)[rows], vectors["bytes"][rows])


@pytest.mark.parametrize(("file", "size"), [("mxfp_kv", 32), ("ggml", 64), ("ggml", 128), ("ggml", 256)])
def test_hadamard(load, x, file, size):
    vectors = load(file, f"hadamard{size}")
    assert_same_bits(mxlab.hadamard(x, size)[vectors["ok"]], vectors["y"][vectors["ok"]])
