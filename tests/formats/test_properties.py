"""What holds for every catalogue entry."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mxlab
from mxlab.formats.catalogue import CATALOGUE
from mxlab.formats.layouts import LAYOUTS
from mxlab.recipes.parse import parse_recipe
from tests.helpers import assert_same_bits, cases, one_format_of_each_kind, weight_like

EXTRAS = [
    "mxfp4:block=5:element=int3:scale_type=ue3m2",
    "nvfp4:block=4x16",
    "mxfp6:scale=mse:rotate=32:signs",
    "q4_1:scale=mse",
    "nf4:scale=mse",
    "mxfp4_macro:scale=mse",
]
SHAPE = (16, 320)
pytestmark = pytest.mark.parametrize("recipe", cases([*CATALOGUE, *EXTRAS], [*one_format_of_each_kind(), *EXTRAS[:3]]))


@pytest.fixture(autouse=True, scope="class")
def release_compiled_code():
    yield
    if len(jax.devices()[0].client.live_executables()) > 300:
        jax.clear_caches()


@st.composite
def tensors(draw):
    x = weight_like(*SHAPE, seed=draw(st.integers(0, 2**31))) * np.float32(2.0 ** draw(st.integers(-14, 5)))
    x[draw(st.integers(0, 15))] = draw(st.sampled_from([0.0, -0.0, 1.0, -3.0]))
    x[:, draw(st.integers(0, 319))] *= draw(st.sampled_from([0, 1, 30]))
    return x


@given(x=tensors())
def test_bytes_decode_to_the_round_trip_and_count_the_stated_bits(recipe, x):
    expected, packed = mxlab.fake_quantize(x, recipe), mxlab.quantize(x, recipe)
    assert np.isfinite(expected).all()
    fmt = packed.recipe.format
    for layout in LAYOUTS if fmt.ggml and fmt.ggml.blocks < 4 else LAYOUTS[1:] if fmt.block != 5 else ["pairs"]:
        data = packed.to_bytes(layout)
        assert len(data) == round(packed.bits * x.size) / 8
        assert_same_bits(mxlab.dequantize(mxlab.from_bytes(data, recipe, x.shape, layout=layout)), expected)


def test_a_block_ignores_its_batch(recipe):
    x, fmt = weight_like(*SHAPE), parse_recipe(recipe).format
    if fmt.tile(320)[0] > 4:
        x = np.concatenate([weight_like(128, 320), x])
    x[0, 0] = np.abs(x).max()  # the part then shares the whole's tensor scale
    rows = fmt.tile(320)[0]
    assert_same_bits(mxlab.fake_quantize(x[:rows], recipe), mxlab.fake_quantize(x, recipe)[:rows])


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_spoils_its_own_block_only(recipe, poison):
    x, fmt = weight_like(*SHAPE), parse_recipe(recipe).format
    x[1, 2] = 0
    clean = np.asarray(mxlab.fake_quantize(x, recipe))
    x[1, 2] = poison
    rows, columns = fmt.tile(320)
    spoiled = np.zeros(SHAPE, bool)
    if fmt.fields:
        spoiled[slice(1, 2) if rows == 1 else slice(rows), :columns] = True
    spoiled[1, 2] = True
    packed = mxlab.from_bytes(mxlab.quantize(x, recipe).to_bytes(), recipe, SHAPE)
    for y in (np.asarray(mxlab.fake_quantize(x, recipe)), np.asarray(mxlab.dequantize(packed))):
        np.testing.assert_array_equal(~np.isfinite(y), spoiled)
        assert_same_bits(y[~spoiled], clean[~spoiled])


def test_zeros_and_empty_arrays(recipe):
    np.testing.assert_array_equal(mxlab.fake_quantize(np.zeros(SHAPE), recipe), 0)
    for shape in [(0, 32), (3, 0)]:
        packed = mxlab.from_bytes(mxlab.quantize(np.zeros(shape), recipe).to_bytes(), recipe, shape)
        assert mxlab.fake_quantize(np.zeros(shape), recipe).shape == mxlab.dequantize(packed).shape == shape
