"""GPTQ for any format: columns are rounded in turn, under fixed scales, and later ones absorb the error.

Columns that a format codes together take their turn together, by a block LDL factoring.
"""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax

from mxlab.errors import InputError
from mxlab.recipes.columns import Columns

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


def _batch(group: int) -> int:
    """The columns whose errors are gathered in one matrix product."""
    return max(BATCH // group, 1) * group


def feedback(products: np.ndarray, group: int) -> Feedback:
    """From H = E[x xᵀ], already damped.

    With H = (I + A) D (I + A)ᵀ, A strictly upper and D diagonal, both in blocks of `group`, adding A[k, j] times
    column k's total error to column j is GPTQ's update, and needs no inverse.
    """
    importance = np.diag(products)
    if missing := -len(products) % group:
        # Padding meets no input, so it is free of the other columns and its error weighs next to nothing.
        products = scipy.linalg.block_diag(products, importance.min() * np.eye(missing, dtype=products.dtype))
    turns = np.argsort(-np.diag(products).reshape(-1, group).sum(-1), kind="stable")
    order = (turns[:, None] * group + np.arange(group)).reshape(-1)
    factor = _factored(products, order[::-1])[::-1, ::-1]
    turn = np.arange(len(order)) // group
    if group == 1:
        unit = factor / np.diag(factor)[:, None]
    else:
        rows = factor.reshape(len(turns), group, -1)
        unit = np.linalg.solve(np.einsum("gigj->gij", rows.reshape(len(turns), group, -1, group)), rows)
    shares = np.where(turn[:, None] > turn, unit.reshape(factor.shape), 0).astype(np.float32)
    padding = -len(order) % _batch(group)
    return Feedback(jnp.asarray(np.pad(order, (0, padding)), jnp.int32), jnp.asarray(np.pad(shares, (0, padding))))


@jax.jit
def compensated(weight: Array, rounder: Columns, plan: Feedback) -> Array:
    """The values whose plain rounding by `rounder` is GPTQ's result."""
    (rows, width), group = weight.shape, rounder.format.group
    size, whole = _batch(group), width + -width % group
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

    values = lax.scan(batch, jnp.zeros_like(columns), jnp.arange(0, len(columns), size))[1]
    return values.reshape(-1, rows)[jnp.argsort(plan.order[:whole])[:width]].T
