"""GPTQ for any format: columns are rounded in turn, under fixed scales, and later ones absorb the error.

Columns that a format codes together take their turn together, by a block LDL factoring.
"""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax

from mxlab.errors import InputError
from mxlab.recipes.columns import Columns

BATCH = 32


class Feedback(NamedTuple):
    """Columns by falling importance, and how much of each one's error goes to each later one: [later, earlier].

    `weights` is what each column's own rounding error then costs, in the columns' first order.
    """

    order: Any
    shares: Any
    weights: Any


def factored(products: np.ndarray, order: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    """The lower triangular R for which RᵀR is `products` in this order.

    Beside huge channels, float32 sums can leave a matrix indefinite; more damping mends that.
    """
    for damping in (0, *np.logspace(-6, 0, 7) * np.diag(products).max()):
        ordered = np.asarray(products.take(order[::-1], 0).take(order[::-1], 1), dtype)
        ordered[np.diag_indices(len(order))] += damping
        with contextlib.suppress(np.linalg.LinAlgError):
            return scipy.linalg.cholesky(ordered, overwrite_a=True, check_finite=False)[::-1, ::-1]
    raise InputError("a layer's inputs overflow float32 when squared, so error feedback can't be calibrated")


def padded(products: np.ndarray, size: int) -> np.ndarray:
    """Padding meets no input, so it is free of the other columns and its error weighs next to nothing."""
    if size == len(products):
        return products
    least = np.diag(products).min() * np.eye(size - len(products), dtype=products.dtype)
    return np.asarray(scipy.linalg.block_diag(products, least))


def by_importance(products: np.ndarray, run: int) -> np.ndarray:
    """The columns, in runs that stay together, from the run with the greatest diagonal on."""
    turns = np.argsort(-np.diag(products).reshape(-1, run).sum(-1), kind="stable")
    return (turns[:, None] * run + np.arange(run)).reshape(-1)


def _batch(width: int, group: int) -> int:
    """The columns whose errors are gathered in one matrix product."""
    return max(min(BATCH, width) // group, 1) * group


def feedback(products: np.ndarray, group: int) -> Feedback:
    """From H = E[x xᵀ], already damped.

    With H = (I + A) D (I + A)ᵀ, A strictly upper and D diagonal, both in blocks of `group`, adding A[k, j] times
    column k's total error to column j is GPTQ's update, and needs no inverse.
    """
    products = padded(products, len(products) + -len(products) % group)
    order = by_importance(products, group)
    factor, turns = factored(products, order), len(order) // group
    turn = np.arange(len(order)) // group
    if group == 1:
        unit = factor / np.diag(factor)[:, None]
    else:
        rows = factor.reshape(turns, group, -1)
        unit = np.linalg.solve(np.einsum("gigj->gij", rows.reshape(turns, group, -1, group)), rows)
    shares = np.where(turn[:, None] > turn, unit.reshape(factor.shape), 0).astype(np.float32)
    weights, padding = np.float32(np.diag(factor)[np.argsort(order)] ** 2), -len(order) % _batch(len(order), group)
    return Feedback(np.pad(order, (0, padding)).astype(np.int32), np.pad(shares, (0, padding)), weights)


@jax.jit
def compensated(weight: Array, rounder: Columns, plan: Feedback) -> tuple[Array, Array]:
    """The values whose plain rounding by `rounder` is GPTQ's result; and the weight less that result."""
    (rows, width), group = weight.shape, rounder.format.group
    whole = width + -width % group
    size = _batch(whole, group)
    columns = jnp.pad(weight, [(0, 0), (0, whole - width)]).T[plan.order]

    def batch(errors: Array, start: Array) -> tuple[Array, Array]:
        exact, shares, order = (lax.dynamic_slice_in_dim(x, start, size) for x in (columns, plan.shares, plan.order))
        wanted = exact + jnp.matmul(shares, errors, precision="highest")
        within = lax.dynamic_slice_in_dim(shares, start, size, 1)

        def turn(own_errors: Array, first: Array) -> tuple[Array, Array]:
            own_exact, own_wanted, own_shares, places = (
                lax.dynamic_slice_in_dim(x, first, group) for x in (exact, wanted, within, order)
            )
            values = own_wanted + jnp.matmul(own_shares, own_errors, precision="highest")
            # The encoder will pad with zeros, whatever is wanted there.
            values = values if whole == width else jnp.where(places[:, None] < width, values, 0)
            error = own_exact - rounder.nearest(values.T, places[0]).T
            return lax.dynamic_update_slice_in_dim(own_errors, error, first, 0), values

        own_errors, values = lax.scan(turn, jnp.zeros_like(exact), jnp.arange(0, size, group))
        return lax.dynamic_update_slice_in_dim(errors, own_errors, start, 0), values

    errors, values = lax.scan(batch, jnp.zeros_like(columns), jnp.arange(0, len(columns), size))
    places = jnp.argsort(plan.order[:whole])[:width]
    return values.reshape(-1, rows)[places].T, errors[places].T
