"""A user's scale function, traced once: the computation that is hashed is the one that runs."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import closures
from mxlab.formats.format import CustomRule

Function = Callable[[Array], Array]
# A second block length for the hash, at which functions that agree on short blocks may part.
LONG_BLOCK = 4096


def _trace(function: Function, count: int, size: int) -> Function:
    """The function as it computes now on [count, size], with its own copy of every constant."""
    try:
        # Without `jit`, no cached trace stands in for an inner function, and its constants come to the top.
        with jax.disable_jit():
            traced = jax.make_jaxpr(lambda blocks: function(blocks))(np.ones((count, size), np.float32))
    except Exception as error:  # the function is the user's, and may raise anything
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(
            f"a scale rule must be written with jax.numpy and take [blocks, values], here {size} values ({cause})"
        ) from error
    if [output.shape for output in traced.out_avals] not in ([(count,)], [(count, 1)]):
        raise InputError("a scale rule must return one scale per block: reduce over the last axis")
    if "_callback" in str(traced):
        raise InputError("a scale rule must be written with jax.numpy alone, and not call back into Python")
    constants = [np.array(own) if isinstance(own, np.ndarray) else own for own in traced.consts]
    run = jax.extend.core.jaxpr_as_fun(jax.extend.core.ClosedJaxpr(traced.jaxpr, constants))
    return lambda blocks: run(blocks)[0].reshape(count).astype(jnp.float32)


def _hash(function: Function, first: Function, size: int) -> str:
    traces = {size: first}
    with contextlib.suppress(InputError):
        traces.setdefault(LONG_BLOCK, _trace(function, 1, LONG_BLOCK))
    programs = [jax.jit(run).lower(np.ones((1, length), np.float32)).as_text() for length, run in traces.items()]
    return hashlib.sha256("".join(programs).encode()).hexdigest()[:16]


class TracedRule:
    """Runs the trace on each block alone. Another block length needs another trace, which must be of the same code."""

    def __init__(self, function: Function, size: int) -> None:
        self.function, self.size = closures.frozen(function), size
        self.traces = {size: _trace(self.function, 1, size)}
        self.fingerprint = _hash(self.function, self.traces[size], size)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"traces": {}}

    def is_the_same(self, function: Function) -> bool:
        return _hash(function, _trace(function, 1, self.size), self.size) == self.fingerprint

    def _trace_at(self, size: int) -> Function:
        try:
            return _trace(self.function, 1, size)
        except InputError:
            if size >= self.size:
                raise
        # The function takes only whole blocks, so a row's short last block repeats its values.
        whole = _trace(self.function, 1, self.size)
        return lambda blocks: whole(blocks[:, np.arange(self.size) % size])

    def __call__(self, blocks: Array) -> Array:
        size = blocks.shape[-1]
        if size not in self.traces:
            if not self.is_the_same(self.function):
                raise InputError("a scale function has changed since its format was defined; define the format again")
            self.traces[size] = self._trace_at(size)
        return jax.vmap(self.traces[size])(blocks[:, None])[:, 0]


def custom_rule(function: Function, size: int) -> CustomRule:
    together = _trace(function, 3, size)
    rule = TracedRule(function, size)
    sample = jnp.array([[-1.0], [0.1], [-40.0]]) * jnp.linspace(1, -0.5, size)
    scales = np.asarray(rule(sample))
    if (scales < 0).any():
        raise InputError("a scale rule must not return a negative scale; take the absolute value")
    if not np.allclose(together(sample), scales, rtol=1e-4, atol=0, equal_nan=True):
        raise InputError("a scale rule must read its own block alone: other blocks may hold later tokens")
    return CustomRule(rule, rule.fingerprint, closures.as_source(rule.function, "scale"))


def checked_source(rule: CustomRule) -> str:
    """The rule's source, if running that gives the very same trace; otherwise nothing."""
    assert isinstance(rule.function, TracedRule)
    scope: dict[str, Any] = {}
    try:
        exec(rule.source, scope)
        return rule.source if rule.function.is_the_same(scope["scale"]) else ""
    except Exception:  # as the user's function may raise
        return ""
