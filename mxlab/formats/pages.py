"""Huge pages for large arrays on a CPU, where faulting in fresh small pages takes longer than quantizing does."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

# From 32 MB up, glibc maps every allocation anew.
LARGE_VALUES = 2**23 - 2**10
XLA_ALIGNMENT = 64


def _helps(values: int) -> bool:
    return values >= LARGE_VALUES and hasattr(mmap, "MADV_HUGEPAGE") and jax.default_backend() == "cpu"


def _advise(_: Any, buffer: Any) -> None:
    array = np.asarray(buffer)
    skipped = -array.ctypes.data % mmap.PAGESIZE
    length = (array.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(array.ctypes.data + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@functools.partial(jax.jit, static_argnums=0)
def _untouched(shape: tuple[int, ...]) -> Array:
    # A callback's output is the one buffer that XLA allocates and doesn't write.
    return buffer_callback(_advise, jax.ShapeDtypeStruct(shape, jnp.float32))()


class Jitted:
    """jit(function), whose first `static` arguments are static, called with the shape of its float32 result."""

    def __init__(self, function: Callable[..., Array], static: int = 0) -> None:
        self._plain = jax.jit(function, static_argnums=range(static))
        self._into = jax.jit(
            lambda _, *arguments: function(*arguments),
            static_argnums=range(1, static + 1),
            donate_argnums=0,
            keep_unused=True,
        )

    def __call__(self, shape: tuple[int, ...], *arguments: Any) -> Array:
        if _helps(math.prod(shape)) and jax.local_device_count() == 1:
            # Inside a caller's own `jit` or gradient, the buffers are the caller's business.
            traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arguments, jnp.zeros(()))))
            if not traced:
                return self._into(_untouched(shape), *arguments)
        return self._plain(*arguments)


def to_device(x: np.ndarray) -> Array:
    """A float32 copy. NumPy asks for huge pages itself, and XLA takes over an aligned buffer as it is."""
    if not _helps(x.size):
        return jax.device_put(x.astype(np.float32))
    raw = np.empty(4 * x.size + XLA_ALIGNMENT, np.uint8)
    aligned = raw[-raw.ctypes.data % XLA_ALIGNMENT :][: 4 * x.size].view(np.float32).reshape(x.shape)
    aligned[...] = x
    return jax.device_put(aligned)
