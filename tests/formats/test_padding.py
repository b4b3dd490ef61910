"""A block that a row's end cuts short is encoded from its real values alone."""

import jax.numpy as jnp
import numpy as np
import pytest

import mxlab
from tests.helpers import gaussian, nmse

pytestmark = pytest.mark.slow
mxlab.define_format("by_mean", element=[-1, 0, 1], scale_type="f16", scale=lambda b: jnp.abs(b).mean(-1))
mxlab.define_format("by_median", element="int4", scale_type="f16", scale=lambda b: jnp.median(jnp.abs(b), -1) / 2)
FORMATS = ["turboquant4:rotate=none", "turboquant3:rotate=none:scale=mse", "by_mean", "by_median", "kivi2", "q4_1"]


@pytest.mark.parametrize("name", [*FORMATS, "q5_1:scale=mse", "iq4_nl:scale=mse", "iq4_nl:imatrix"])
def test_the_last_block_is_as_a_shorter_block_would_be(name):
    x, weights = gaussian(32, 80) + 3, np.linspace(1, 2, 80) if "imatrix" in name else None
    padded = np.asarray(mxlab.fake_quantize(x, f"{name}:block=64", imatrix=weights))
    for part, block in ((slice(64), 64), (slice(64, None), 16)):
        alone = mxlab.fake_quantize(
            x[:, part], f"{name}:block={block}", imatrix=None if weights is None else weights[part]
        )
        np.testing.assert_array_equal(padded[:, part], alone)
    packed = mxlab.quantize(x, f"{name}:block=64", imatrix=weights)
    np.testing.assert_array_equal(mxlab.dequantize(packed), padded)


@pytest.mark.parametrize("name", ["turboquant4:rotate=none", "by_mean", "q4_1"])
def test_the_corner_of_a_tiled_matrix(name):
    x = gaussian(6, 12) + 3
    padded = np.asarray(mxlab.fake_quantize(x, f"{name}:block=4x8"))
    for part, tile in ((np.s_[4:, 8:], "2x4"), (np.s_[4:, :8], "2x8"), (np.s_[:4, 8:], "4x4")):
        np.testing.assert_array_equal(padded[part], mxlab.fake_quantize(x[part], f"{name}:block={tile}"))


def test_lloyd_max_levels_keep_their_published_error():
    x = gaussian(2000, 80)
    assert nmse(x, mxlab.fake_quantize(x, "turboquant4:rotate=none:block=64")) == pytest.approx(0.0095, rel=0.1)


def test_a_comparison_names_what_is_padded():
    assert list(mxlab.summary(mxlab.compare(gaussian(4, 576), "q4_0,q4_k"))["format"]) == ["q4_0", "q4_k (padded)"]


def test_padding_past_the_limit_is_refused():
    with pytest.raises(mxlab.InputError, match=r"would pad a tensor of shape \(32768, 8\) to 137\.4 GB"):
        mxlab.fake_quantize(np.ones((32768, 8)), "mxfp4:block=1048576")
