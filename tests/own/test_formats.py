"""Round trips, vector codebooks and asymmetric integers, on arrays; and GPTQ on values that are coded together."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxlab
from mxlab.formats import codec
from mxlab.recipes import feedback, roundings
from mxlab.recipes.parse import parse_recipe
from tests.helpers import gaussian, nmse
from tests.own import methods

X = gaussian(12, 64)


def e8_by_search(blocks):
    """The best of all lattice points near each block."""
    steps = np.abs(blocks).max(-1, keepdims=True) / 4
    corners = np.array(list(itertools.product((0, 1), repeat=8)))
    found = []
    for u in blocks / steps:
        points = np.concatenate([np.floor(u) + corners, np.floor(u - 0.5) + 0.5 + corners])
        points = points[points.sum(1) % 2 == 0]
        found.append(points[((points - u) ** 2).sum(1).argmin()])
    return found * steps


def test_a_round_trip_is_the_format():
    wanted = e8_by_search(X.reshape(-1, 8)).reshape(X.shape)
    # A block's peak lies on a whole number, where two points can tie.
    assert nmse(X, mxlab.fake_quantize(X, "e8")) == pytest.approx(nmse(X, wanted), rel=1e-5)
    packed = mxlab.quantize(X.T, "e8", axis=0)
    np.testing.assert_array_equal(mxlab.dequantize(packed).T, jax.jit(lambda x: mxlab.fake_quantize(x, "e8"))(X))
    compared = mxlab.compare(X, "e8")
    assert packed.bits == compared["bits"].item() == 4.5
    assert compared["nmse"].item() == pytest.approx(nmse(X, wanted), rel=1e-4)
    with pytest.raises(mxlab.InputError, match="has no bytes"):
        packed.to_bytes()


def test_zero_and_nonfinite_blocks_and_padding_of_a_round_trip():
    x = X[:1, :20].copy()
    x[0, :8], x[0, 8] = 0, np.inf
    y = np.asarray(mxlab.fake_quantize(x, "e8"))
    assert (y[0, :8] == 0).all() and np.isnan(y[0, 8:16]).all() and np.isfinite(y[0, 16:]).all()
    assert mxlab.quantize(x, "e8").bits == 4.5 * 24 / 20


def test_a_round_trip_is_held_as_it_was_defined():
    for step in (0.5, 0.25):
        mxlab.define_format("even", round_trip=lambda b: jnp.round(b / step) * step, block=4, bits=3)  # noqa: B023
        np.testing.assert_array_equal(mxlab.fake_quantize(X, "even"), np.round(X / step) * step)


@pytest.mark.parametrize("options", ["", ":block=row", ":block=16:scale=rms"])
def test_a_vector_codebook_takes_the_nearest_vector(options):
    size, vectors = 64 if "row" in options else 16 if options else 32, np.array(methods.PAIRS)
    blocks = X.reshape(-1, size)
    ideal = np.sqrt((blocks**2).mean(1)) if "rms" in options else np.abs(blocks).max(1) / np.abs(vectors).max()
    scales = ideal.astype(np.float16).astype(np.float64)[:, None]
    codes = (((blocks / scales).reshape(-1, 1, 2) - vectors) ** 2).sum(-1).argmin(1)
    packed = mxlab.quantize(X, f"pairs{options}")
    np.testing.assert_array_equal(packed.codes, codes.reshape(12, 32))
    wanted = (vectors[codes].reshape(blocks.shape) * scales).reshape(X.shape)
    np.testing.assert_allclose(mxlab.fake_quantize(X, f"pairs{options}"), wanted, rtol=1e-6)
    data = packed.to_bytes()
    assert 8 * len(data) == packed.bits * X.size == (2 + 16 / size) * X.size
    assert data[0] == codes[0] + 16 * codes[1]
    np.testing.assert_allclose(mxlab.dequantize(mxlab.from_bytes(data, f"pairs{options}", X.shape)), wanted, rtol=1e-6)


def test_a_scale_search_serves_a_large_tensor_of_vectors():
    x = gaussian(1024, 64)
    searched = mxlab.fake_quantize(x, "pairs:scale=mse")
    assert nmse(x, searched) < 0.9 * nmse(x, mxlab.fake_quantize(x, "pairs"))
    assert nmse(searched[:12], mxlab.fake_quantize(x[:12], "pairs:scale=mse")) < 1e-8


@pytest.mark.parametrize(("bits", "scale_type"), [(1, "f16"), (3, "f16"), (8, "bf16")])
def test_asymmetric_integers(bits, scale_type):
    mxlab.define_format("lopsided", element=f"uint{bits}", block=16, scale_type=scale_type)
    blocks, top, kind = X.reshape(-1, 16) + 3, 2**bits - 1, {"f16": np.float16, "bf16": jnp.bfloat16}[scale_type]
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    scale, offset = (own.astype(kind).astype(np.float32) for own in ((high - low) / top, low))
    wanted = np.clip(np.round((blocks - offset) * (1 / scale)), 0, top) * scale + offset
    packed = mxlab.quantize(X + 3, "lopsided")
    again = mxlab.from_bytes(packed.to_bytes(), "lopsided", X.shape)
    np.testing.assert_array_equal(mxlab.dequantize(again), wanted.reshape(X.shape))
    assert packed.bits == bits + 2


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ({"round_trip": jnp.round, "block": 8}, "needs bits"),
        ({"round_trip": jnp.round, "bits": 4, "element": "int4"}, "element has no place"),
        ({"round_trip": jnp.round, "bits": 4, "block": "row"}, "needs a block"),
        ({"round_trip": "mine.py:f", "bits": 4}, "only a call of mxlab.define_format"),
        ({"round_trip": lambda b: b[:, :4], "bits": 4}, r"must keep the shape, and for \[6, 32\] returns \[6, 4\]"),
        ({"round_trip": lambda b: np.round(np.asarray(b)), "bits": 4}, "must be written with jax.numpy"),
        ({"round_trip": lambda b: jnp.round(b / abs(b).max()) * abs(b).max(), "bits": 4}, "own block alone"),
        ({"element": "int4", "bits": 4}, "bits goes with round_trip"),
        ({"element": [[1, 2], [3]]}, "vectors of one length"),
        ({"element": [[1, 2, 3], [3, 4, 5]]}, "whole vectors, each of 3"),
        ({"element": [[1, 2], [3, np.nan]]}, "finite vectors"),
        ({"element": methods.PAIRS, "rounding": "stochastic"}, "no tie rule or stochastic"),
        ({"element": "uint4", "scale_type": "e8m0"}, "an offset has a sign"),
    ],
)
def test_refusals(definition, message):
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.define_format("refused", **definition)


def test_a_round_trips_size_cannot_be_carried_to_another_block():
    with pytest.raises(mxlab.InputError, match="bits hold for its own block"):
        mxlab.fake_quantize(X, "e8:block=16")


def by_brain_surgeon(weight, hessian, group, nearest):
    """After each group is rounded, the columns that remain are solved for anew."""
    weight, count = weight.astype(np.float64), weight.shape[1] // group
    turns = np.argsort(-np.diag(hessian).reshape(count, group).sum(1), kind="stable")
    done, result = [], np.zeros_like(weight)
    for turn in turns:
        own = list(range(turn * group, (turn + 1) * group))
        left = own + [i for i in range(count * group) if i not in own + done]
        shift = (weight - result)[:, done] @ hessian[np.ix_(done, left)] @ np.linalg.inv(hessian[np.ix_(left, left)])
        result[:, own] = nearest(weight[:, own] + shift[:, :group], own[0])
        done += own
    return result


@pytest.mark.parametrize(("name", "width"), [("fine", 72), ("pairs", 64), ("fine", 20)])
def test_gptq_moves_a_group_of_columns_at_a_time(name, width):
    mxlab.define_format("fine", round_trip=lambda b: methods.nearest_e8(2 * b) / 2, block=8, bits=4)
    recipe, weight = parse_recipe(f"{name}:gptq", "weights"), gaussian(16, width)
    inputs = gaussian(400, width, seed=1) @ (np.eye(width) + 0.3 * gaussian(width, width, seed=2))
    hessian, fmt, vectors = inputs.T @ inputs / 400 + 0.1 * np.eye(width), recipe.format, np.array(methods.PAIRS)
    encoded, _ = roundings.encode(fmt, recipe.rounding, weight, codec.Guide(), feedback.feedback(hessian, fmt.group))
    found = np.asarray(codec.decode(fmt, encoded, weight.shape))

    def nearest(values, first):
        if name == "fine":
            return methods.nearest_e8(2 * values) / 2
        block = weight[:, first // 32 * 32 :][:, :32]
        scales = (np.abs(block).max(1, keepdims=True) / np.abs(vectors).max()).astype(np.float16).astype(float)
        return vectors[(((values / scales)[:, None] - vectors) ** 2).sum(-1).argmin(1)] * scales

    if width % fmt.group == 0:
        np.testing.assert_allclose(found, by_brain_surgeon(weight, hessian, fmt.group, nearest), atol=1e-5)
    errors = [
        np.trace((own - weight) @ hessian @ (own - weight).T) for own in (found, mxlab.fake_quantize(weight, name))
    ]
    assert errors[0] < 0.9 * errors[1]
