"""How much memory is free, and how the part that a run's own work leaves is shared among its caches."""

import functools
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from mxlab.models.architecture import Architecture
from mxlab.models.model import RESIDENT_BYTES
from mxlab.models.resident import Resident

# The compiler's threads take this much address space, and end the process if they can't have it.
COMPILER_RESERVE = 7 * 10**8
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Claim(NamedTuple):
    """A cache's `share` of the spare memory.

    A CPU rereads and rounds weights in a small part of the time that it takes to multiply by them. So there a cache
    stops at `enough_bytes`, or at `enough_layers` in float32 if that is more.
    """

    share: float
    enough_bytes: int
    enough_layers: float = 0


CLAIMS = {
    "weights": Claim(0.6, RESIDENT_BYTES, 1.1),
    "decoded weights": Claim(0.12, 2**29, 1.1),
    "searched codes": Claim(0.06, 3 * 2**29),
    "states": Claim(0.04, 2**29),
    "tables": Claim(0.03, 2**29),
    "rounding inputs": Claim(0.03, 2**28),
}


def _within_ulimits() -> list[int]:
    """What `ulimit -v` and `ulimit -d` leave."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return []
    process = psutil.Process()
    used = {psutil.RLIMIT_AS: process.memory_info().vms, psutil.RLIMIT_DATA: process.memory_info().data}
    limits = {kind: process.rlimit(kind)[0] for kind in used}
    return [
        max(limits[kind] - used[kind] - COMPILER_RESERVE, 0) for kind in used if limits[kind] != psutil.RLIM_INFINITY
    ]


def free_on_host() -> int:
    quotas = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min(
        psutil.virtual_memory().available, *map(int, filter(str.isdigit, quotas)), *_within_ulimits(), sys.maxsize
    )


def free_bytes(device: Any) -> int:
    return int((device.memory_stats() or {}).get("bytes_limit") or free_on_host())


def _layer_bytes(architecture: Architecture) -> int:
    layers = map(architecture.layer_tensors, range(len(architecture.layers)))
    return 4 * max(sum(map(math.prod, shapes.values())) for shapes in layers)


class Room:
    """On one device. Until a run says what its work needs, that is taken to be half."""

    def __init__(self, device: Any, architecture: Architecture) -> None:
        self.free, self.on_cpu, self.layer_bytes = (
            free_bytes(device),
            device.platform == "cpu",
            _layer_bytes(architecture),
        )
        self.working: float | None = None

    def reserve(self, byte_count: float) -> None:
        self.working = max(self.working or 0, byte_count)

    def budget(self, cache: str) -> float:
        share, enough_bytes, enough_layers = CLAIMS[cache]
        enough = max(enough_bytes, enough_layers * self.layer_bytes) if self.on_cpu else math.inf
        spare = self.free / 2 if self.working is None else max(self.free - self.working, 0)
        return min(share * spare, enough)

    def cache(self, name: str, evicts: bool = True) -> Resident:
        return Resident(functools.partial(self.budget, name), evicts)
