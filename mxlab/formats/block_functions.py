"""A user's function of [blocks, values]: a scale rule, or a whole round trip."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import closures, traces
from mxlab.formats.format import CustomRule
from mxlab.formats.traces import Trace

Function = Callable[[Array], Array]
# A second block length for the hash, at which functions that agree on short blocks may part.
LONG_BLOCK = 4096


class BlockFunction(abc.ABC):
    """Runs the trace on each block alone. Another block length needs another trace, which must be of the same code."""

    role: ClassVar[str]

    def __init__(self, function: Function, size: int) -> None:
        if traces.reads_other_rows(self.trace(function, 6, size), traces.sample(6, size)):
            raise InputError(f"{self.role} must read its own block alone: other blocks may hold later tokens")
        self.function, self.size = closures.frozen(function), size
        self.traces: dict[int, Function] = {size: self.trace(self.function, 1, size)}
        self.fingerprint = self._hash(self.function)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"traces": {}}

    @abc.abstractmethod
    def trace(self, function: Function, count: int, size: int) -> Trace: ...

    def _hash(self, function: Function) -> str:
        return self.trace(function, 1, self.size).fingerprint

    def is_the_same(self, function: Function) -> bool:
        return self._hash(function) == self.fingerprint

    def source(self, name: str) -> str:
        """Python that gives the very same trace under this name, or nothing."""
        return closures.as_source(self.function, name, self.is_the_same)

    def _trace_at(self, size: int) -> Function:
        return self.trace(self.function, 1, size)

    def __call__(self, blocks: Array) -> Array:
        """[blocks, what the function gives for each]."""
        size = blocks.shape[-1]
        if size not in self.traces:
            if not self.is_the_same(self.function):
                raise InputError(f"{self.role} has changed since its format was defined; define the format again")
            self.traces[size] = self._trace_at(size)
        return jax.vmap(self.traces[size])(blocks[:, None]).reshape(len(blocks), -1).astype(jnp.float32)


class ScaleFunction(BlockFunction):
    role = "a scale rule"

    def trace(self, function: Function, count: int, size: int) -> Trace:
        # Without `jit`, no cached trace stands in for an inner function, and its constants come to the top.
        with jax.disable_jit():
            trace = Trace(self.role, function, traces.floats(count, size))
        if trace.shape not in ((count,), (count, 1)):
            raise InputError("a scale rule must return one scale per block: reduce over the last axis")
        return trace

    def _hash(self, function: Function) -> str:
        found = [self.trace(function, 1, self.size)]
        with contextlib.suppress(InputError):
            found.append(self.trace(function, 1, LONG_BLOCK))
        return traces.joint_fingerprint(*found)

    def _trace_at(self, size: int) -> Function:
        try:
            return self.trace(self.function, 1, size)
        except InputError:
            if size >= self.size:
                raise
        # The function takes only whole blocks, so a row's short last block repeats its values.
        whole = self.trace(self.function, 1, self.size)
        return lambda blocks: whole(blocks[:, np.arange(self.size) % size])


class RoundTripFunction(BlockFunction):
    role = "round_trip"

    def trace(self, function: Function, count: int, size: int) -> Trace:
        trace = Trace(self.role, function, traces.floats(count, size))
        trace.require_shape(self.role)
        return trace


def custom_rule(function: Function, size: int) -> CustomRule:
    rule = ScaleFunction(function, size)
    if (np.asarray(rule(jnp.array([[-1.0], [0.1], [-40.0]]) * jnp.linspace(1, -0.5, size))) < 0).any():
        raise InputError("a scale rule must not return a negative scale; take the absolute value")
    return CustomRule(rule, rule.fingerprint, rule.source("scale"))
