"""Orthonormal Hadamard rotations: Sylvester butterflies, times a Paley matrix for other widths."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxlab.errors import InputError
from mxlab.formats import exact

MAX_PALEY_ORDER = 6144
# The MXFP K/V fork (size 32) normalises after the butterfly and ggml (64 and up) before it.
NORMALISED_LAST = 32
RADIX, UNROLLED_TERMS = 8, 20


def _is_prime(n: int) -> bool:
    return n > 2 and all(n % factor for factor in range(2, math.isqrt(n) + 1))


def _paley_prime(order: int) -> int | None:
    if order % 4 == 0 and _is_prime(order - 1):
        return order - 1
    return order // 2 - 1 if order % 8 == 4 and _is_prime(order // 2 - 1) else None


def paley_order(size: int) -> int:
    """The least Paley order, or 1, that gives `size` when multiplied by a power of two."""
    order = size // (size & -size)
    while order > 1 and not _paley_prime(order):
        order *= 2
        if size % order or order > MAX_PALEY_ORDER:
            raise InputError(f"no Hadamard matrix of size {size} is known here; use a power of two that divides it")
    return order


@functools.cache
def _paley(order: int) -> np.ndarray:
    prime = _paley_prime(order) or 0
    character = np.full(prime, -1, np.float32)
    character[np.arange(prime) ** 2 % prime] = 1
    character[0] = 0
    core = np.zeros((prime + 1, prime + 1), np.float32)
    core[1:, 1:] = character[np.subtract.outer(np.arange(prime), np.arange(prime))]
    core[0, 1:], core[1:, 0] = 1, character[-1]
    identity = np.eye(prime + 1, dtype=np.float32)
    if order == prime + 1:
        return core + identity
    return (np.kron(core, [[1, 1], [1, -1]]) + np.kron(identity, [[1, -1], [-1, -1]])).astype(np.float32)


def _stages(radix: int, stride: int, x: Array) -> Array:
    """The butterfly's stages from `stride` up to `radix` times that, in one pass and with the very same sums."""
    groups = x.reshape(-1, radix, stride)
    terms, bit = [groups[:, index : index + 1] for index in range(radix)], 1
    while len(terms) > 1:
        signs = np.where(np.arange(radix) & bit, -1, 1).astype(np.float32)[:, None]
        terms, bit = [lower + signs * upper for lower, upper in zip(terms[::2], terms[1::2], strict=True)], 2 * bit
    return terms[0]


def _butterfly(x: Array, size: int) -> Array:
    y, stride = x, 1
    while stride < size:
        radix = min(size // stride, RADIX)
        y, stride = exact.fenced(functools.partial(_stages, radix, stride), y), stride * radix
    return y.reshape(x.shape)


def _signed_sums(signs: np.ndarray, x: Array) -> Array:
    """Σ_j signs[j, i] · x[n, j, k], in index order: a matrix product's order depends on the batch."""

    run = max(length for length in range(1, UNROLLED_TERMS + 1) if len(signs) % length == 0)

    def add_run(index: Array | int, total: Array) -> Array:
        factors, terms = (
            lax.dynamic_slice_in_dim(signs, index * run, run),
            lax.dynamic_slice_in_dim(x, index * run, run, 1),
        )
        return functools.reduce(lax.add, (factors[j][:, None] * terms[:, j : j + 1] for j in range(run)), total)

    return (
        add_run(0, jnp.zeros_like(x))
        if run == len(signs)
        else lax.fori_loop(0, len(signs) // run, add_run, jnp.zeros_like(x))
    )


def has_size(size: int) -> bool:
    try:
        return bool(paley_order(size))
    except InputError:
        return False


def widest(width: int) -> int:
    """The whole width if that is a known size, or else the greatest power of two in it."""
    return width if has_size(width) else width & -width


def check_size(size: int, width: int) -> None:
    if size < 1 or width % size:
        raise InputError(f"a rotation of size {size} doesn't divide the width {width}")
    paley_order(size)


def rotate(x: Array, size: int, inverse: bool = False) -> Array:
    """Rotate each run of `size` values on the last axis."""
    check_size(size, x.shape[-1])
    if x.size == 0:
        return x
    order, norm = paley_order(size), np.float32(1 / math.sqrt(size))
    y = _butterfly(x if size <= NORMALISED_LAST else exact.settle(x * norm), size // order)
    if order > 1:
        sums = functools.partial(_signed_sums, _paley(order) if inverse else _paley(order).T)
        y = exact.fenced(sums, y.reshape(-1, order, size // order)).reshape(x.shape)
    return exact.settle(y * norm) if size <= NORMALISED_LAST else y


def random_signs(seed: int, width: int) -> np.ndarray:
    # Raw PCG64 output, which NumPy keeps the same across its releases.
    return np.where(np.random.PCG64(seed).random_raw(width) >> np.uint64(63), -1, 1).astype(np.float32)
