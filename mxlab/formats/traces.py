"""A user's function, traced: the computation that is hashed is the one that runs."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend
import numpy as np

from mxlab.errors import InputError


@contextlib.contextmanager
def blamed_on(lead: str) -> Iterator[None]:
    """Whatever a user's function raises, as one line."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{lead} ({type(error).__name__}: {str(error).partition(chr(10))[0]})") from error


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


class Trace:
    """What a function computes now on arguments of these shapes, with its own copy of every constant.

    `role` names the function in a message, and `result` has the shapes that it returns.
    """

    def __init__(self, role: str, function: Callable[..., Any], *shapes: Any) -> None:
        takes = list(shapes[0].shape)
        # A GPU would otherwise round the operands of the user's matrix products.
        with (
            blamed_on(f"{role} must be written with jax.numpy, and take an array of shape {takes}"),
            jax.default_matmul_precision("highest"),
        ):
            # The lambda keeps JAX from reusing an earlier trace.
            traced, self.result = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*shapes)
        if "_callback" in str(traced):
            raise InputError(f"{role} must be written with jax.numpy alone, and not call back into Python")
        constants = [np.array(own) if isinstance(own, np.ndarray) else own for own in traced.consts]
        self._run = jax.extend.core.jaxpr_as_fun(jax.extend.core.ClosedJaxpr(traced.jaxpr, constants))
        self._shapes = shapes

    def __call__(self, *arguments: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.result), self._run(*jax.tree.leaves(arguments)))

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The result's, if that is one array."""
        return getattr(self.result, "shape", None)

    def require_shape(self, role: str) -> None:
        """The result must be like the first argument."""
        if self.shape != self._shapes[0].shape:
            found = "no single array" if self.shape is None else list(self.shape)
            raise InputError(f"{role} must keep the shape, and for {list(self._shapes[0].shape)} returns {found}")

    @functools.cached_property
    def fingerprint(self) -> str:
        program = jax.jit(lambda *given: self(*given)).lower(*self._shapes).as_text()
        return hashlib.sha256(program.encode()).hexdigest()[:16]


def joint_fingerprint(*traces: Trace) -> str:
    return hashlib.sha256(" ".join(trace.fingerprint for trace in traces).encode()).hexdigest()[:16]


def sample(rows: int, width: int) -> np.ndarray:
    """Values to try a function on, of both signs and of uneven sizes by row and by channel."""
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(-1, 1, (rows, 1)) + rng.uniform(-1, 1, width))
    return (sizes * (rng.standard_normal((rows, width)) + rng.uniform(-1, 1, width))).astype(np.float32)


def reads_other_rows(function: Callable[[Any], Any], rows: np.ndarray) -> bool:
    """Whether a row's result changes with the other rows. All runs have one shape, and so round alike."""
    first = np.asarray(function(rows))

    def moves(index: int, gain: float) -> bool:
        changed = np.where(np.arange(len(rows))[:, None] == index, rows, gain * rows[::-1])
        return not np.allclose(first[index], np.asarray(function(changed))[index], rtol=1e-5, atol=0, equal_nan=True)

    return any(moves(index, gain) for index in (0, len(rows) // 2, len(rows) - 1) for gain in (-9, 0.1))
