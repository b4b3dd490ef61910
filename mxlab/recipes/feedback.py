"""GPTQ for any format: columns are rounded one by one, under fixed scales, and later ones absorb the error."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax

from mxlab.errors import InputError
from mxlab.formats.format import Blocks, Fields, Format
from mxlab.formats.geometry import Geometry

BATCH = 32


class Feedback(NamedTuple):
    """Columns by falling importance, and how much of each one's error goes to each later one: [later, earlier]."""

    order: Array
    shares: Array


def _factored(products: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Cholesky's factor. Beside huge channels, float32 sums can leave a matrix indefinite; more damping mends that."""
    for damping in (0, *np.logspace(-6, 0, 7) * np.diag(products).max()):
        ordered = np.asarray(products[np.ix_(order, order)], np.float64)
        ordered[np.diag_indices(len(order))] += damping
        with contextlib.suppress(np.linalg.LinAlgError):
            return scipy.linalg.cholesky(ordered, overwrite_a=True, check_finite=False)
    raise InputError("a layer's inputs overflow float32 when squared, so gptq can't be calibrated")


def feedback(products: np.ndarray) -> Feedback:
    """From H = E[x xᵀ], already damped.

    With H = (I + A) D (I + A)ᵀ and A strictly upper, adding A[k, j] times column k's total error to column j is
    GPTQ's update, and needs no inverse.
    """
    order = np.argsort(-np.diag(products), kind="stable")
    upper = _factored(products, order[::-1])[::-1, ::-1]
    shares = np.tril(upper / np.diag(upper)[:, None], -1).astype(np.float32)
    padding = -len(order) % BATCH
    return Feedback(jnp.asarray(np.pad(order, (0, padding)), jnp.int32), jnp.asarray(np.pad(shares, (0, padding))))


@functools.partial(jax.jit, static_argnums=0)
def compensated(fmt: Format, weight: Array, fields: Fields, tensor_scale: Array | None, plan: Feedback) -> Array:
    """The values whose plain rounding under `fields` is GPTQ's result."""
    geometry, (rows, width) = Geometry(fmt, weight.shape), weight.shape
    tall, wide = geometry.tile
    by_column = {
        name: codes.reshape(*geometry.block_counts, -1).repeat(tall, 0)[:rows].swapaxes(0, 1)
        for name, codes in fields.items()
    }
    columns = weight.T[plan.order]

    def rounded(values: Array, column: Array) -> Array:
        block = jnp.broadcast_to(values[:, None], (rows, wide if fmt.scheme.positional else 1))
        own = {name: codes[column // wide] for name, codes in by_column.items()}
        result = fmt.scheme.requantize(fmt, Blocks(block, jnp.abs(block[:, :1]), tensor_scale), own)
        return result[:, column % block.shape[1]]

    def batch(errors: Array, start: Array) -> tuple[Array, Array]:
        exact, shares, order = (lax.dynamic_slice_in_dim(x, start, BATCH) for x in (columns, plan.shares, plan.order))
        wanted = exact + jnp.matmul(shares, errors, precision="highest")
        within = lax.dynamic_slice_in_dim(shares, start, BATCH, 1)

        def column(own_errors: Array, index: Array) -> tuple[Array, Array]:
            values = wanted[index] + jnp.matmul(within[index], own_errors, precision="highest")
            return own_errors.at[index].set(exact[index] - rounded(values, order[index])), values

        own_errors, values = lax.scan(column, jnp.zeros_like(exact), jnp.arange(BATCH))
        return lax.dynamic_update_slice_in_dim(errors, own_errors, start, 0), values

    values = lax.scan(batch, jnp.zeros_like(columns), jnp.arange(0, len(columns), BATCH))[1]
    return values.reshape(-1, rows)[jnp.argsort(plan.order[:width])].T
