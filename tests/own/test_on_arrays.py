"""Users' steps and roundings on arrays, and what is checked when they are first used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft

import mxlab
from tests.helpers import SMALL, assert_close, gaussian, nmse

X = gaussian(200, 64) @ np.diag(np.geomspace(1, 9, 64)).astype(np.float32) @ gaussian(64, 64, seed=1) + 5


def same(x, tables):
    return x


def test_a_step_is_entered_and_left_around_the_format():
    x = X[:8]
    wanted = scipy.fft.idct(np.asarray(mxlab.fake_quantize(scipy.fft.dct(x, norm="ortho"), "q4_0")), norm="ortho")
    assert_close(mxlab.fake_quantize(x, "q4_0:dct"), wanted, 1e-5)
    assert_close(mxlab.fake_quantize(x.T, "q4_0:DCT", axis=0).T, wanted, 1e-5)
    assert_close(
        mxlab.dequantize(mxlab.from_bytes(mxlab.quantize(x, "q4_0:dct").to_bytes(), "q4_0:dct", x.shape)), wanted
    )


def test_first_use_may_be_inside_jit_and_a_new_definition_replaces_the_old():
    for gain in (3.0, 5.0):
        mxlab.define_step("lift", enter=lambda x, _: x * gain, leave=lambda y, _: y / gain)  # noqa: B023
        found = jax.jit(jax.vmap(lambda x: mxlab.fake_quantize(x, "mxfp4:lift")))(X)
        assert_close(found, mxlab.fake_quantize(X * gain, "mxfp4") / gain, 1e-6)
    assert (jax.grad(lambda x: mxlab.fake_quantize(x, "mxfp4:lift").sum())(X) == 1).all()


def test_tables_are_fitted_to_the_array_and_count_in_its_bits_and_bytes():
    mxlab.define_step(
        "level",
        enter=lambda x, t: (x - t[0]) / t[1],
        leave=lambda y, t: y * t[1] + t[0],
        fit=lambda statistics: (statistics.mean, statistics.peak.astype(jnp.bfloat16)),
    )
    mean, peak = X.mean(0), np.abs(X).max(0).astype(jnp.bfloat16).astype(np.float32)
    wanted = np.asarray(mxlab.fake_quantize((X - mean) / peak, "q4_0")) * peak + mean
    packed, compared = mxlab.quantize(X, "q4_0:level"), mxlab.compare(X, "q4_0:level")
    data = packed.to_bytes()
    assert packed.bits == compared["bits"].item() == 8 * len(data) / X.size == 4.5 + (32 + 16) / 200
    assert nmse(wanted, mxlab.dequantize(mxlab.from_bytes(data, "q4_0:level", X.shape))) < 1e-6
    assert nmse(wanted, jax.jit(lambda x: mxlab.fake_quantize(x, "q4_0:level"))(X)) < 1e-6
    # The step changes lengths, and the error is that of the array itself.
    assert compared["nmse"].item() == pytest.approx(nmse(X, wanted), rel=1e-3)
    with pytest.raises(mxlab.InputError, match=f"takes {len(data)} bytes"):
        mxlab.from_bytes(data[:-1], "q4_0:level", X.shape)


def test_statistics_follow_the_earlier_steps(monkeypatch):
    monkeypatch.setattr(jnp, "seen", [], raising=False)
    mxlab.define_step("spy", same, same, lambda s: jnp.seen.append((s.mean, s.products, s.hessian)) or np.ones(1))
    importance = np.linspace(1, 3, 64)
    mxlab.fake_quantize(X, "q4_0:dct:spy", imatrix=importance)
    (mean, products, hessian), entered = jnp.seen[-1], scipy.fft.dct(X, norm="ortho")
    assert_close(mean, entered.mean(0))
    assert_close(products, entered.T @ entered / 200)
    assert_close(hessian, scipy.fft.dctn(np.diag(importance), norm="ortho"))


def test_a_rounding_moves_values_under_the_formats_own_scales():
    def downwards(x, context):
        return x - abs(x).reshape(len(x), -1, 32).max(-1).repeat(32, 1) / 7 * 0.4999

    mxlab.define_format("sevenths", element="int4", scale_type="f32")
    mxlab.define_rounding("down", downwards)
    scales = np.abs(X).reshape(-1, 32).max(1, keepdims=True) / 7
    wanted = (np.floor(X.reshape(-1, 32) / scales + 1e-4) * scales).reshape(X.shape)
    assert_close(mxlab.fake_quantize(X, "sevenths:down"), wanted, 1e-6)
    assert_close(mxlab.dequantize(mxlab.quantize(X, "sevenths:down")), wanted, 1e-6)
    assert mxlab.compare(X, "sevenths:down")["nmse"].item() == pytest.approx(nmse(X, wanted), rel=1e-4)


def test_what_a_rounding_is_given():
    mxlab.define_rounding("plain", lambda x, context: context.nearest(x))
    mxlab.define_rounding("dither", lambda x, context: x + jax.random.normal(context.key, x.shape))
    mxlab.define_rounding("broken", lambda x, context: x.at[0, 0].set(jnp.nan))
    x = X[:, :40]
    np.testing.assert_array_equal(mxlab.fake_quantize(x, "nvfp4:plain"), mxlab.fake_quantize(x, "nvfp4"))
    first, again, other = (mxlab.fake_quantize(x, "mxfp4:dither", seed=seed) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    assert np.isnan(mxlab.fake_quantize(x, "q4_0:broken")).sum() == 32


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (
            (lambda x, _: 2 * x, lambda y, _: y / 2.02),
            r"leave doesn't undo enter in the step bad: .* off by 0.99% of x",
        ),
        ((lambda x, _: jnp.log(x), lambda y, _: jnp.exp(y)), "gives NaN or Inf"),
        (
            (lambda x, _: x[..., :8], same),
            r"enter of the step bad must keep the shape, and for \[6, 64\] returns \[6, 8\]",
        ),
        ((same, lambda y, _: (y, y)), "leave of the step bad must keep the shape.* no single array"),
        ((lambda x, _: x[::-1], lambda y, _: y[::-1]), "could read a later token"),
        ((lambda x, _: x + 1e-3 * x.mean(0), lambda y, _: y - 1e-3 * y.mean(0)), "could read a later token"),
        ((lambda x: x, same), r"enter of the step bad must be written with jax.numpy.*TypeError"),
        ((lambda x, _: np.asarray(x), same), "must be written with jax.numpy"),
        ((same, same, lambda s: s.variance), r"fit of the step bad failed at layers.0.k.0 \(AttributeError"),
        ((same, same, lambda s: "text"), "tables are arrays of real numbers"),
        ((same, same, lambda s: np.ones(1 + s.layer)), r"gave float32\[1\] at first, and float32\[2\] at layers.1.k.0"),
        ((lambda x, t: x * t, lambda y, t: y / t, lambda s: 1.0 - s.layer), "bad at layers.1.k: .* gives NaN or Inf"),
    ],
)
def test_a_faulty_step_is_refused_in_one_line(functions, message, tiny):
    mxlab.define_step("bad", *functions)
    with pytest.raises(mxlab.InputError, match=message) as refusal:
        mxlab.sweep(tiny, k="q4_0:bad", **SMALL)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("recipes", "message"),
    [
        ({"weights": "q4_0:compand:gptq"}, "gptq reads second moments, which can't follow compand"),
        ({"k": "q4_0:compand:pca"}, "the step pca reads second moments"),
        ({"k": "q4_0:center:peaked"}, "reads peak.* can't follow center"),
        ({"k": "q4_0:across"}, "the rounding across mixes rows, so a token could read a later token"),
        ({"k": "q4_0:forward:axis=tokens"}, "could read later tokens"),
        ({"weights": "q4_0:forward:gptq"}, "each choose the codes"),
        ({"weights": "q4_0:block=4x8:forward"}, "not tiles"),
        ({"embedding": "q4_0:forward"}, "no hessian at the site embedding"),
        ({"k": "q4_0:dct=2"}, "dct is a flag"),
        ({"k": "q4_0:dtc"}, "did you mean 'dct'"),
        ({"k": "dct"}, "joins its format with a colon"),
    ],
)
def test_recipes_that_make_no_sense(recipes, message, tiny):
    mxlab.define_step("peaked", same, same, lambda statistics: statistics.peak)
    mxlab.define_rounding("across", lambda x, context: x + jnp.roll(x - context.nearest(x), -1, 0))
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.sweep(tiny, **recipes, **SMALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Rotate", same, same), "built-in option"),
        (("a:b", same, same), "one word"),
        (("s", same, 1), "leave of s must"),
    ],
)
def test_definitions_that_make_no_sense(arguments, message):
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.define_step(*arguments)
