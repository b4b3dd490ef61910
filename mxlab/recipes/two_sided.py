"""Error feedback along both axes of a weight, with each block's scales fitted when its turn comes.

Groups of rows take turns, within them blocks of columns, and within those single columns. At each level a part is
rounded towards its own values plus a share of all earlier parts' errors, from a block LDL factoring.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax

from mxlab.formats import codec, exact
from mxlab.formats.format import Blocks, Fields, Format
from mxlab.formats.geometry import Geometry
from mxlab.formats.trellis import Trellis
from mxlab.recipes import feedback
from mxlab.recipes.columns import Columns

# More groups than this gain next to nothing, and each takes a pass over the columns.
ROW_GROUPS = 16


class Turns(NamedTuple):
    """An axis's entries in `order`, [turns, size], and each one's `shares` of the earlier turns' errors."""

    order: Any
    shares: Any


class Guidance(NamedTuple):
    """`within` has the feedback inside each block, by turn. `row_weights` is what each row's own error costs."""

    blocks: Turns
    within: feedback.Feedback
    rows: Turns | None = None
    row_weights: Any = None

    @property
    def column_weights(self) -> Any:
        """What each column's own rounding error costs."""
        return self.within.weights.reshape(-1)[np.argsort(self.blocks.order.reshape(-1))]


def _turns(products: np.ndarray, order: np.ndarray, size: int) -> tuple[Turns, list[np.ndarray]]:
    """With what is left of `products` within each turn, given that later ones will make up for it."""
    shares = np.zeros(products.shape, np.float32)
    turns = Turns(order.astype(np.int32).reshape(-1, size), shares.reshape(-1, size, len(order)))
    if size == len(order):
        return turns, [products]
    factor, left = feedback.factored(products, order, np.float32), []
    for start in range(0, len(order), size):
        own = slice(start, start + size)
        corner = np.ascontiguousarray(factor[own, own])
        shares[own, :start] = scipy.linalg.lapack.strtri(corner, lower=True)[0] @ factor[own, :start].copy()
        left.append(corner.T @ corner)
    return turns, left


def guidance(fmt: Format, inputs: np.ndarray, outputs: np.ndarray | None) -> Guidance:
    """For the cost tr(outputs · E · inputs · Eᵀ), with both already damped."""
    geometry = Geometry(fmt, (1, len(inputs)))
    inputs, wide = feedback.padded(inputs, geometry.padded[1]), geometry.tile[1]
    blocks, left = _turns(inputs, feedback.by_importance(inputs, wide), wide)
    within = feedback.Feedback(*map(np.stack, zip(*(feedback.feedback(own, fmt.group) for own in left), strict=True)))
    if outputs is None:
        return Guidance(blocks, within)
    count, size = len(outputs), -(-len(outputs) // ROW_GROUPS)
    outputs = feedback.padded(outputs, count + -count % size)
    order = feedback.by_importance(outputs, 1)
    rows, left = _turns(outputs, order, size)
    return Guidance(blocks, within, rows, np.concatenate(list(map(np.diag, left)))[np.argsort(order)][:count])


def _in_turns(
    x: Array, turns: Turns, rounded: Callable[[Array, Any], tuple[Array, Any]], each: Any
) -> tuple[Array, Any]:
    """x less its rounding, and each turn's results. `rounded(target, its part of each)` gives the same of a target."""
    size = turns.order.shape[1]

    def turn(errors: Array, own: Any) -> tuple[Array, Any]:
        index, values, shares, extra = own
        owed = jnp.matmul(shares, errors, precision="highest")
        error, results = rounded(values + owed, extra)
        return lax.dynamic_update_slice_in_dim(errors, error - owed, index * size, 0), results

    parts = jnp.arange(len(turns.order)), x[turns.order], turns.shares, each
    errors, results = lax.scan(turn, jnp.zeros_like(x), parts)
    return errors[jnp.argsort(turns.order.reshape(-1))], results


def _by_blocks(fmt: Format, x: Array, whole: Blocks, guide: Guidance) -> tuple[Array, tuple[Array, Fields]]:
    """x less its rounding; and the moved values and the fields, as [rows, blocks, …]."""
    width, places = x.shape[1], guide.blocks.order
    # One block alone must not be padded to ggml's struct of several.
    alone = replace(fmt, ggml=None, layout="pairs")

    def rounded(columns: Array, own: tuple[Array, feedback.Feedback]) -> tuple[Array, tuple[Array, Fields]]:
        (is_real, plan), values = own, columns.T
        real = jnp.broadcast_to(is_real, values.shape)
        weights = jnp.where(real, plan.weights / plan.weights.max(), 0) if fmt.searches or fmt.minimises_error else None
        padding = whole.padding and replace(whole.padding, real=real)
        fields = codec.fit(fmt, Blocks(values, exact.peak(values), whole.tensor_scale, weights, None, padding))[1]
        moved, errors = feedback.compensated(values, Columns.of(alone, values.shape, fields, whole.tensor_scale), plan)
        return errors.T, (moved, fields)

    columns = jnp.pad(x, [(0, 0), (0, places.size - width)]).T
    errors, results = _in_turns(columns, guide.blocks, rounded, (places < width, guide.within))
    return errors[:width].T, jax.tree.map(lambda part: part[jnp.argsort(places[:, 0])].swapaxes(0, 1), results)


def compensated(fmt: Format, x: Array, blocks: Blocks, guide: Guidance) -> tuple[Array, Fields]:
    """The values whose plain rounding is the result, and the fields."""
    if guide.rows is None:
        errors, (moved, fields) = _by_blocks(fmt, x, blocks, guide)
    else:
        order = guide.rows.order.reshape(-1)
        rows = jnp.pad(x, [(0, len(order) - len(x)), (0, 0)])
        errors, results = _in_turns(rows, guide.rows, lambda target, _: _by_blocks(fmt, target, blocks, guide), None)
        places = jnp.argsort(order)[: len(x)]
        moved, fields = jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[places], results)
    # A trellis knows its own results, and so isn't searched a second time.
    is_spelt = isinstance(fmt.element, Trellis) and x.shape[1] % fmt.group == 0
    moved = x - errors[: len(x)] if is_spelt else moved.reshape(len(x), -1)[:, : x.shape[1]]
    return moved, {name: own.reshape(-1, own.shape[-1]) for name, own in fields.items()}
