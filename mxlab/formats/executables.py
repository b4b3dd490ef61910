"""Letting go of compiled code before it ends the process.

JAX keeps every executable, each takes dozens of memory maps on a CPU, and Linux kills a process that runs out of those.
"""

import time
from pathlib import Path

import jax

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# Under a higher limit, it is the executables' memory that this bounds.
MOST_MAPS = 65530
SECONDS_BETWEEN_COUNTS = 1.0
_next_count, _kept = 0.0, 0


def _maps_in_use() -> int:
    return _MAPS.read_bytes().count(b"\n")


def release_if_many() -> None:
    """Call this before work that may compile. It costs a look at the clock, and one count a second."""
    global _next_count, _kept
    if time.monotonic() < _next_count:
        return
    if _MAPS.exists() and _LIMIT.exists():
        limit = min(int(_LIMIT.read_text()), MOST_MAPS)
        # Maps that clearing didn't free last time aren't ours to count.
        if _maps_in_use() > _kept + 0.6 * (limit - _kept):
            jax.clear_caches()
            _kept = _maps_in_use()
    _next_count = time.monotonic() + SECONDS_BETWEEN_COUNTS
