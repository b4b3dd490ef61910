"""What is checked of a user's step when it is first used."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxlab.errors import InputError
from mxlab.formats import traces

ROWS = 6
# A rotation in bfloat16 is undone by its transpose to within this share of the RMS.
TOLERANCE = 5e-3
Function = Callable[[Any, Any], Any]


def _relative_error(found: Any, wanted: Any) -> float:
    return float(np.linalg.norm(np.asarray(found) - wanted) / np.linalg.norm(wanted))


def check_rows_alone(role: str, function: Function, tables: Any, width: int) -> None:
    if traces.reads_other_rows(lambda rows: function(rows, tables), traces.sample(ROWS, width)):
        raise InputError(f"{role} mixes rows, so a token could read a later token; work along the last axis alone")


def check_inverse(name: str, there_and_back: Callable[[Any], Any], heads: int, width: int) -> None:
    x = traces.sample(ROWS * heads, width).reshape(ROWS, heads, width)
    if not (error := _relative_error(there_and_back(x), x)) <= TOLERANCE:
        found = f"is off by {100 * error:.3g}% of x" if np.isfinite(error) else "gives NaN or Inf"
        raise InputError(f"leave doesn't undo enter in the step {name}: leave(enter(x)) {found}")


def is_linear(enter: Function, tables: Any, width: int) -> bool:
    """Up to a shift, at small and large values. Tables yet to be learned may start where it only seems so."""

    def bends(own: Any, x: np.ndarray) -> bool:
        first, second, middle = (np.asarray(enter(rows, own)) for rows in (x, x[::-1], (x + x[::-1]) / 2))
        return _relative_error(middle, (first + second) / 2) > 1e-4

    moved = jax.tree.map(lambda x: 1.1 * x + 0.01 if jnp.issubdtype(x.dtype, jnp.floating) else x, tables)
    samples = [np.float32(gain) * traces.sample(ROWS, width) for gain in (0.01, 1, 1000)]
    with np.errstate(all="ignore"):
        return not any(bends(own, x) for own in (tables, moved) for x in samples)
