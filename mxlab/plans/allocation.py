"""Choosing one option for each part of a model: a multiple-choice knapsack."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse

GAP, NODE_LIMIT = 2e-3, 2000
# What each option of each part uses of something, and how much there is.
Limit = tuple[np.ndarray, float]


class Part(NamedTuple):
    """Slots that take one recipe together: `bits` and `kl` for each option, and the budget that they count against."""

    budget: str
    values: int
    bits: np.ndarray
    kl: np.ndarray


def _solve(parts: Sequence[Part], cost: np.ndarray, limits: Sequence[Limit]) -> list[int] | None:
    owners = np.repeat(np.arange(len(parts)), [len(part.bits) for part in parts])
    one_each = scipy.sparse.csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))))
    usable = np.isfinite(np.concatenate([part.kl for part in parts]))
    cost, slack = np.where(usable, cost, 0), 0.0
    while True:
        constraints = [scipy.optimize.LinearConstraint(one_each, 1, 1)]
        for uses, limit in limits:
            # A limit of 1e6 puts the solver's absolute tolerance far below one option's share.
            constraints.append(
                scipy.optimize.LinearConstraint(np.where(usable, uses, 0) * (1e6 / limit), ub=1e6 - slack)
            )
        typical = np.median(cost[cost > 0]) if (cost > 0).any() else 1
        found = scipy.optimize.milp(
            np.minimum(cost / typical, 1e9),
            integrality=1,
            bounds=scipy.optimize.Bounds(0, usable * 1.0),
            constraints=constraints,
            options={"mip_rel_gap": GAP, "node_limit": NODE_LIMIT},
        )
        if found.x is None:
            return None
        chosen = found.x > 0.5
        if all(uses[chosen].sum() <= limit * (1 + 1e-12) for uses, limit in limits):
            return [int(np.argmax(chosen[owners == index])) for index in range(len(parts))]
        slack = 10 * slack or 0.01


def least_bits(parts: Sequence[Part], budget: str) -> float:
    """The smallest size on offer, in bits per value."""
    own = [part for part in parts if part.budget == budget]
    return sum(part.bits.min() for part in own) / sum(part.values for part in own)


def within_bits(parts: Sequence[Part], budgets: Mapping[str, float], others: Sequence[Limit] = ()) -> list[int] | None:
    """Each part's option, for the least KL within each budget of bits per value, and any other limits."""
    limits = list(others)
    for name, bits in budgets.items():
        uses = np.concatenate([np.where(part.budget == name, part.bits, 0) for part in parts])
        limits.append((uses, bits * sum(part.values for part in parts if part.budget == name)))
    return _solve(parts, np.concatenate([part.kl for part in parts]), limits)


def within_kl(parts: Sequence[Part], kl: float) -> list[int] | None:
    """Each part's option, for the fewest bits within a KL."""
    return _solve(
        parts, np.concatenate([part.bits for part in parts]), [(np.concatenate([part.kl for part in parts]), kl)]
    )


def trade_off(parts: Sequence[Part], points: int = 48) -> np.ndarray:
    """(bits per value, KL) along the lower convex hull, as [2, points]: the least KL + price · bits, by price."""
    losses = [np.nan_to_num(part.kl, nan=math.inf) for part in parts]
    curve = []
    for price in np.geomspace(1e-6, 1e2, points) / sum(part.values for part in parts):
        best = [int(np.argmin(kl + price * part.bits)) for part, kl in zip(parts, losses, strict=True)]
        curve.append(np.sum([(part.bits[index], part.kl[index]) for part, index in zip(parts, best, strict=True)], 0))
    return np.transpose(curve) / [[sum(part.values for part in parts)], [1]]
