"""Measuring on dask.distributed. Workers compute pieces; only the client stores them, so none is lost or doubled."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mxlab.engine.fitting import Fitter
from mxlab.engine.measure import Job, Measurer
from mxlab.engine.quantizers import Quantizers
from mxlab.engine.setup import Setup, find_devices
from mxlab.engine.store import Piece, digest
from mxlab.errors import InputError
from mxlab.models.model import Model, open_model
from mxlab.plans.rules import Calibrated, hash_of

CONNECT_SECONDS = 10
# JAX already uses all of a worker's cores, and a Measurer isn't for sharing.
_ONE_AT_A_TIME = threading.Lock()


class Checkpoint(NamedTuple):
    """How a worker finds a model, and knows that it is the client's. New `stamps` make it open the files anew."""

    name: str
    fingerprint: str
    stamps: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, model: Model) -> "Checkpoint":
        name = model.name if model.revision else str(model.path.resolve())
        return cls(name, model.fingerprint, tuple(model.stamps.values()))


@functools.lru_cache(maxsize=8)
def _opened(checkpoint: Checkpoint) -> Model:
    model = open_model(checkpoint.name)
    if model.fingerprint != checkpoint.fingerprint:
        raise InputError(f"a worker's {checkpoint.name} differs from the client's")
    return model


@functools.lru_cache(maxsize=1)
def _measurer(checkpoint: Checkpoint, device: str | None, dtype: str, own_tables_hash: str) -> Measurer:
    """Other tables from a user's `fit` need a new one, which has derived nothing from the old."""
    setup = Setup(_opened(checkpoint), devices=find_devices(device), dtype=dtype, quiet=True)
    return Measurer(Quantizers(Fitter(setup)))


@dataclass
class _Order:
    settings: tuple[Checkpoint, str | None, str]
    calibrations: list[Calibrated]
    own_tables: dict[Any, Any]

    @functools.cached_property
    def own_tables_hash(self) -> str:
        return digest(list(map(hash_of, self.own_tables.values())))

    def device_kind(self) -> str:
        return str(find_devices(self.settings[1])[0].device_kind)

    def run(self, job: Job, checkpoints: list[Checkpoint | None]) -> tuple[str, list[Piece]]:
        with _ONE_AT_A_TIME:
            measurer = _measurer(*self.settings, self.own_tables_hash)
            for calibrated in self.calibrations:
                measurer.quantizers.fitter.add(calibrated)
            measurer.quantizers.fitter.own_tables |= self.own_tables
            own = [
                replace(c, checkpoint=other and _opened(other))
                for c, other in zip(job.configurations, checkpoints, strict=True)
            ]
            measurer.quantizers.fitter.calibrate(placed for configuration in own for placed in configuration.placements)
            with measurer.setup.working("", 0):
                return self.device_kind(), measurer.run(job._replace(configurations=own))


def _run_job(job: Job, checkpoints: list[Checkpoint | None], order: _Order) -> tuple[str, list[Piece]]:
    return order.run(job, checkpoints)


@contextlib.contextmanager
def connected(scheduler: Any) -> Iterator[Any]:
    """A client for an address or a cluster; a client given as it is stays open."""
    try:
        import distributed
    except ImportError:
        raise InputError("a scheduler needs dask.distributed: install mxlab's cluster extra") from None
    if isinstance(scheduler, distributed.Client):
        yield scheduler
        return
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"can't reach the scheduler {scheduler}: {error}") from None
    with client:
        yield client


class Cluster:
    """Runs a Measurer's jobs on the workers, which must all have one kind of device."""

    def __init__(self, client: Any, setup: Setup, device: str | None) -> None:
        self.client, self.settings = client, (Checkpoint.of(setup.model), device, setup.dtype)
        self.device_kind = client.submit(_Order(self.settings, [], {}).device_kind, pure=False).result()

    def run(
        self, measurer: Measurer, jobs: Sequence[Job], advance: Callable[[int], Any]
    ) -> Iterator[tuple[Job, list[Piece]]]:
        import distributed

        # As a task, and not scattered data, the order survives the loss of any worker.
        fitter = measurer.quantizers.fitter
        order = functools.partial(_Order, self.settings, fitter.calibrated, fitter.own_tables)
        shared = self.client.submit(order, pure=False)
        futures = {}
        for number, job in enumerate(jobs):
            checkpoints = [Checkpoint.of(c.checkpoint) if c.checkpoint else None for c in job.configurations]
            sent = job._replace(configurations=[replace(c, checkpoint=None) for c in job.configurations])
            task = functools.partial(_run_job, sent, checkpoints)
            futures[self.client.submit(task, shared, key=f"measure-{digest(shared.key, number)}", priority=-number)] = (
                job
            )
        try:
            for future in distributed.as_completed(futures, loop=self.client.loop):
                device_kind, pieces = future.result()
                if device_kind != self.device_kind:
                    raise InputError(f"the workers have different devices, {self.device_kind} and {device_kind}")
                advance(measurer.cost([futures[future]], with_baseline=False))
                yield futures[future], pieces
        finally:
            self.client.cancel(list(futures))
