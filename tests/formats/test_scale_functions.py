"""A scale function computes what it did when its format was defined."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxlab
from mxlab.formats import block_functions
from mxlab.recipes.parse import parse_recipe
from tests.helpers import gaussian

X = gaussian(6, 96)
SETTINGS = types.SimpleNamespace(divisor=3)
INT4 = {"element": "int4", "scale_type": "f32"}


def expected(divisor, block=32):
    blocks = X.reshape(-1, block)
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(divisor)
    return (np.clip(np.round(blocks / scales), -7, 7) * scales).reshape(X.shape)


@pytest.mark.parametrize(("options", "block"), [("", 32), (":block=16", 16), (":block=row", 96)])
def test_formats_defined_in_a_loop(options, block):
    for d in (2, 4, 8):
        mxlab.define_format(f"over{d}", **INT4, scale=lambda b: abs(b).max(-1) / d)  # noqa: B023
        mxlab.define_format(f"mapped{d}", **INT4, scale=jax.vmap(lambda b: abs(b).max() / (d + 1)))  # noqa: B023
    for own in (2, 4, 8):
        np.testing.assert_allclose(mxlab.fake_quantize(X, f"over{own}{options}"), expected(own, block), rtol=1e-6)
        np.testing.assert_allclose(mxlab.fake_quantize(X, f"mapped{own}{options}"), expected(own + 1, block), rtol=1e-6)


def test_a_function_that_takes_only_whole_blocks_sees_no_padding():
    mxlab.define_format("whole", **INT4, scale=lambda b: abs(b * np.ones(32)).mean(-1) / 2)
    twice = np.tile(X[:, 32:48], 2)
    # The two means are summed in different orders.
    np.testing.assert_allclose(
        mxlab.fake_quantize(X[:, :48], "whole")[:, 32:], mxlab.fake_quantize(twice, "whole")[:, :16], rtol=1e-6
    )


def test_constants_in_a_jitted_function_count_and_are_copied():
    for divisor in (2, 4):
        table = np.full(32, divisor, np.float32)
        mxlab.define_format(f"table{divisor}", **INT4, scale=jax.jit(lambda b, table=table: (abs(b) / table).max(-1)))
        table[:] = 1
    assert len({parse_recipe(name).format.scale.fingerprint for name in ("table2", "table4")}) == 2
    for divisor in (2, 4):
        np.testing.assert_allclose(mxlab.fake_quantize(X, f"table{divisor}"), expected(divisor), rtol=1e-6)


def test_an_object_that_changes_later_is_harmless_or_refused():
    settings = type("Settings", (), {"divisor": 11})
    mxlab.define_format("held", **INT4, scale=lambda b: abs(b).max(-1) / settings.divisor)
    settings.divisor = 2
    np.testing.assert_allclose(jax.vmap(lambda x: mxlab.fake_quantize(x, "held"))(X), expected(11), rtol=1e-6)
    with pytest.raises(mxlab.InputError, match="has changed since"):
        mxlab.fake_quantize(X, "held:block=16")


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (lambda b: abs(b).max(-1) * 0 + abs(b).max(), "own block alone"),
        (lambda b: jax.pure_callback(lambda x: abs(x).max(-1), jnp.zeros(len(b)), b), "call back"),
    ],
)
def test_what_a_trace_cannot_hold_is_refused(scale, message):
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.define_format("refused", **INT4, scale=scale)


def helper(blocks, power=2, *, floor=1e-9):
    return jnp.maximum((blocks**power).mean(-1) ** (1 / power), floor)


@jax.jit
def decorated(blocks: jax.Array) -> jax.Array:
    return sum(helper(part) for part in jnp.split(blocks * X[0, :32], 2, -1))


@pytest.mark.parametrize(
    "function",
    [
        decorated,
        jax.vmap(lambda b: abs(b).max() / SETTINGS.divisor),
        functools.partial(helper, power=4),
        *(lambda b: helper(b) / 3, lambda b, top=np.inf: helper(b).clip(0, top)),
    ],
)
def test_source_that_stands_alone(function):
    scope = {}
    exec(block_functions.custom_rule(function, 32).function.source("scale"), scope)
    np.testing.assert_allclose(scope["scale"](X[:, :32]), function(X[:, :32]), rtol=1e-6)


def test_a_function_without_source_runs_and_claims_none():
    rule = block_functions.custom_rule(eval("lambda b: abs(b).max(-1)"), 32)
    np.testing.assert_array_equal(rule.function(X[:, :32])[:, 0], np.abs(X[:, :32]).max(-1))
    assert rule.function.source("scale") == ""
