"""What all passes of a run share: the model, the devices, the store and the progress bar."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from tqdm.auto import tqdm

from mxlab.engine.room import Room
from mxlab.engine.store import Store, digest
from mxlab.errors import InputError
from mxlab.models import decoder
from mxlab.models.model import Model

# A batch holds at most this many tokens, and this many values of the hidden state.
BATCH_TOKENS, BATCH_VALUES = 4096, 2**23
Arrays = TypeVar("Arrays")


def find_devices(name: str | None) -> list[Any]:
    """The devices for "cpu", "gpu", "cuda", "tpu" or one of them such as "gpu:1"; by default JAX's own choice."""
    backend, _, index = (name or "").lower().partition(":")
    try:
        devices = jax.local_devices(backend=backend or None)
        return [devices[int(index)]] if index else devices
    except (RuntimeError, ValueError, IndexError):
        present = ", ".join(f"{device.platform}:{device.id}" for device in jax.local_devices())
        raise InputError(f"there is no device {name!r}; JAX finds {present} (GPUs need the cuda extra)") from None


def paced(arrays: Arrays) -> Arrays:
    """A CPU finishes them first, so that queued work holds no memory. Other devices must never run out of work."""
    return jax.block_until_ready(arrays) if jax.default_backend() == "cpu" else arrays


def require_finite(marks: Iterable[Any], where: str) -> None:
    if not all(marks):
        raise InputError(f"the unquantized model gives NaN or Inf in {where}, so it can't be calibrated")


@dataclass(eq=False)
class Setup:
    model: Model
    store: Store = field(default_factory=Store)
    devices: list[Any] = field(default_factory=jax.local_devices)
    dtype: str = "float32"
    quiet: bool = False

    def __post_init__(self) -> None:
        self.room = Room(self.devices[0], self.model.architecture)
        self.model.resident.limit = self.room.cache("weights").limit

    def key(self, *parts: Any) -> str:
        return digest(self.model.fingerprint, self.dtype, self.devices[0].device_kind, *parts)

    def batch_chunks(self, context: int) -> int:
        tokens = min(BATCH_TOKENS, BATCH_VALUES // self.model.architecture.width)
        return max(tokens // context, len(self.devices))

    def batches(self, chunks: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """(first chunk's number, chunks) for each batch."""
        size = self.batch_chunks(chunks.shape[1])
        return [(start, chunks[start : start + size]) for start in range(0, len(chunks), size)]

    def sharing(self, chunks: int) -> int:
        """The most devices that can take equal shares."""
        return max(n for n in range(1, len(self.devices) + 1) if chunks % n == 0)

    def spread(self, state: decoder.State) -> decoder.State:
        """The state with its chunks shared among as many devices as divide them."""
        count = self.sharing(len(state.hidden))
        if count == 1:
            return state
        mesh = jax.sharding.Mesh(self.devices[:count], ("chunks",))
        return jax.device_put(state, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("chunks")))

    @contextlib.contextmanager
    def working(self, task: str, total: int) -> Iterator[tqdm]:
        """A progress bar, with the run's device as the default."""
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
        pause = 0.2 if sys.stderr.isatty() else 2
        bar = tqdm(
            total=total, desc=task, disable=self.quiet or not total, bar_format=shape, smoothing=0, mininterval=pause
        )
        device = self.devices[0]
        # Naming JAX's own default would make it compile everything a second time.
        with bar, contextlib.nullcontext() if device == jax.local_devices()[0] else jax.default_device(device):
            yield bar
