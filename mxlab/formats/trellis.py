"""Trellis codes: a run of values shares one circular string of bits, and each value is read from a window of it."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from mxlab.formats.grids import Grid

WINDOW_BITS, RUN = 12, 64
STATES = 2**WINDOW_BITS
# By bits a value: an odd multiplier that deals the quantiles out to the states, and the levels' spread.
# Both were chosen by a search on Gaussian samples.
CODEBOOKS = {2: (1067, 1.0), 3: (551, 1.05), 4: (719, 1.075), 5: (1663, 1.1), 6: (1217, 1.125)}
# The search takes values as integers within ±REACH · UNIT, so that every square is exact on every device.
UNIT, REACH = 448, 4.5
# The values on each side of the string's seam that decide the bits across it.
SEAM = 8
# Values this near to the levels of a string are that string, with no search. Levels lie six times as far apart.
NEAR = 1e-4
# A search holds the costs of this many runs at a time.
RUNS_AT_ONCE = 128


@functools.cache
def _levels(bits: int) -> np.ndarray:
    """By state. No two are equal, and the states that follow one, or lead to one, have theirs far apart."""
    multiplier, spread = CODEBOOKS[bits]
    return np.asarray(
        spread * scipy.special.ndtri((np.arange(STATES) * multiplier % STATES + 0.5) / STATES), np.float32
    )


@dataclass(frozen=True)
class Trellis(Grid):
    """QTIP's bitshift trellis, for values of unit variance.

    A value's state is its own code below those of the values before it, cut to WINDOW_BITS. Viterbi's search finds
    the string. What two neighbouring states have in common is called their overlap.
    """

    code_bits: int
    has_ends = False

    def __str__(self) -> str:
        return f"{self.code_bits}-bit trellis"

    @property
    def bits(self) -> int:
        return self.code_bits

    @property
    def group(self) -> int:
        return RUN

    def code_count(self, values: int) -> int:
        return values

    @property
    def bounds(self) -> tuple[float, float]:
        return float(_levels(self.bits).min()), float(_levels(self.bits).max())

    def _best_states(self, x: Array, first_costs: Array, last_overlap: Array | None) -> Array:
        """The cheapest path for x [values, runs], from a cost for each overlap [overlaps, runs]."""
        ways, overlaps = 2**self.bits, len(first_costs)
        levels = np.round(_levels(self.bits) * UNIT)

        def forward(costs: Array, value: Array) -> tuple[Array, Array]:
            # A state is (the bits that leave, the overlap that follows), and also (the overlap before, its code).
            before, own = costs.reshape(ways, -1, 1, len(value)), levels.reshape(ways, -1, ways, 1)
            least = functools.reduce(_lesser, (before[way] + (value - own[way]) ** 2 for way in range(ways)))
            return least.reshape(costs.shape), costs

        def backward(overlap: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            (costs, value), states = step, jnp.arange(0, STATES, overlaps)[:, None] + overlap
            totals = jnp.take_along_axis(costs, states // ways, 0) + (value - jnp.asarray(levels)[states]) ** 2
            state = jnp.argmin(totals, 0).astype(jnp.int32) * overlaps + overlap
            return state // ways, state

        last_costs, history = lax.scan(forward, first_costs, x)
        end = jnp.argmin(last_costs, 0).astype(jnp.int32) if last_overlap is None else last_overlap
        return lax.scan(backward, end, (history, x), reverse=True)[1]

    def _states(self, runs: Array) -> Array:
        """A short search across the seam fixes the overlap there, and the whole run then starts and ends on it."""
        x = jnp.round(jnp.clip(jnp.nan_to_num(runs.T), -REACH, REACH) * UNIT)
        free = jnp.zeros((STATES >> self.bits, len(runs)), jnp.float32)
        seam = self._best_states(jnp.concatenate([x[-SEAM:], x[:SEAM]]), free, None)[SEAM] >> self.bits
        return self._best_states(x, jnp.where(jnp.arange(len(free))[:, None] == seam, free, jnp.inf), seam).T

    def round(self, u: Array, ties: str = "even", noise: Array | None = None) -> Array:
        if not u.size:
            return u
        runs = u.reshape(-1, RUN)
        # The first run is enough to tell that ordinary values are no string.
        spelt = lax.cond(jnp.isfinite(self._spelt(runs[:1])).all(), self._spelt, lambda own: own * jnp.nan, runs)
        return lax.cond(jnp.isfinite(spelt).all(), lambda: spelt, lambda: self._searched(runs)).reshape(u.shape)

    def _spelt(self, runs: Array) -> Array:
        """The levels that the values already are, and NaN where they aren't."""
        levels = self.decode(self.encode(runs - NEAR))
        return jnp.where(jnp.abs(levels - runs) < NEAR, levels, jnp.nan)

    def _searched(self, runs: Array) -> Array:
        turns = -(-len(runs) // RUNS_AT_ONCE)
        padded = jnp.pad(runs, [(0, -len(runs) % turns), (0, 0)])
        states = lax.map(self._states, padded.reshape(turns, -1, RUN)).reshape(-1, RUN)[: len(runs)]
        return jnp.asarray(_levels(self.bits))[states]

    def encode(self, levels: Array) -> Array:
        rising = np.argsort(_levels(self.bits)).astype(np.int32)
        places = jnp.searchsorted(_levels(self.bits)[rising], levels, method="scan_unrolled")
        return jnp.asarray(rising).at[places].get(mode="clip") % 2**self.bits

    def decode(self, codes: Array) -> Array:
        runs = codes.reshape(-1, RUN)
        states = sum(jnp.roll(runs, back, 1) << (back * self.bits) for back in range(-(-WINDOW_BITS // self.bits)))
        return jnp.asarray(_levels(self.bits))[states % STATES].reshape(codes.shape)


def _lesser(first: Array, second: Array) -> Array:
    """Costs are never NaN, so `minimum`'s care for that isn't needed."""
    return jnp.where(first < second, first, second)
