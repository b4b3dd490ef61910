"""Refusing, at the start, a run that can't fit."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from mxlab.engine import factors, room, trace
from mxlab.engine.measure import GROUP_SIZES
from mxlab.engine.setup import Setup
from mxlab.errors import InputError
from mxlab.formats.geometry import Geometry
from mxlab.models.attention import TILE
from mxlab.models.decoder import VOCABULARY_SLICE
from mxlab.plans import sizes
from mxlab.plans.placements import Placement
from mxlab.plans.slots import heads_at, shape_at, slots, width_at
from mxlab.sites import TOKEN_SITES

GB = 1e9
CODEC_COPIES = 5
# Of an n × n matrix on the host, while it is damped and factored.
FACTORING_BYTES = 32


@dataclass(frozen=True, order=True)
class Need:
    """Bytes on each device, and on the host. Caches aren't among them: those take what is left."""

    device: float = 0
    host: float = 0

    def __add__(self, other: "Need") -> "Need":
        return Need(self.device + other.device, self.host + other.host)


def _chunks_on_a_device(setup: Setup, chunks: int, context: int) -> int:
    """Of one batch. Devices share its chunks, and each holds all the weights."""
    batch = min(chunks, setup.batch_chunks(context))
    return batch if setup.room.on_cpu else batch // setup.sharing(batch)


def _input_and_output_widths(setup: Setup, index: int) -> tuple[float, float]:
    """Values per token that enter and leave a layer's linear layers."""
    architecture, inputs, outputs = setup.model.architecture, 0.0, 0.0
    experts = architecture.layers[index].experts
    for group, shapes in architecture.linears(index).items():
        share = 1.5 * experts.active / experts.count if experts and ".experts." in group else 1
        inputs += share * next(iter(shapes.values()))[1]
        outputs += share * sum(shape[0] for shape in shapes.values())
    return inputs, outputs


def _trace_values(setup: Setup, index: int, sites: Collection[str]) -> float:
    """Per token."""
    (inputs, outputs), attention = (
        _input_and_output_widths(setup, index),
        setup.model.architecture.layers[index].attention,
    )
    values = inputs if {"weights", "activations"} & set(sites) else 0
    values += trace.DRAWS * ((outputs if "weights" in sites else 0) + (inputs if "activations" in sites else 0))
    if attention:
        per_query_head, per_cache_head = 1 + trace.DRAWS * (1 + ("q" in sites)), 3 + 2 * trace.DRAWS
        values += attention.head_size * (attention.heads * per_query_head + attention.kv_heads * per_cache_head)
    return values


def needed_bytes(setup: Setup, shape: tuple[int, ...], traced: Collection[str] | None, held: bool = False) -> Need:
    """A rough peak for measuring or, with the `traced` sites, for predicting. A study's traces are `held`."""
    architecture, (chunks, context) = setup.model.architecture, shape
    layers, tokens = range(len(architecture.layers)), _chunks_on_a_device(setup, chunks, context) * context
    largest = max(
        rows * columns for i in layers for group in architecture.linears(i).values() for rows, columns in group.values()
    )
    heads = max((layer.attention.heads for layer in architecture.layers if layer.attention), default=0)
    working = tokens * max(sum(_input_and_output_widths(setup, index)) for index in layers)
    values = (
        5 * largest + 4 * heads * TILE * context + working + tokens * architecture.width * (GROUP_SIZES["streamed"] + 2)
    )
    if traced is not None:
        traces = [_trace_values(setup, index, traced) for index in layers]
        values += (
            2 * working
            + tokens * (len(layers) * architecture.width + max(traces))
            + held * len(setup.batches(np.empty(shape))) * tokens * sum(traces)
        )
    # The host holds the weights that it is reading ahead.
    return Need(4 * values, 4 * 4 * largest)


def _calibration_bytes(setup: Setup, placements: Iterable[Placement]) -> Need:
    """One layer's second moments while they are summed, and the widest while it is factored."""
    kinds = {(placed.site, placed.recipe) for placed in placements if placed.calibration}
    needs, architecture = {own for site, recipe in kinds for own in recipe.needs(site)}, setup.model.architecture
    if "curvature" in needs:
        return curvature_bytes(setup)
    if "products" not in needs:
        return Need()
    layers = (architecture.linears(index).values() for index in range(len(architecture.layers)))
    squares = [[next(iter(group.values()))[1] ** 2 for group in groups] for groups in layers]
    sums, widest = 4 * max(map(sum, squares)), max(map(max, squares))
    return Need(sums + 8 * widest, _host_bytes(setup, sums, widest))


def _host_bytes(setup: Setup, sums: float, widest_square: float) -> float:
    """A CPU's arrays need no copy to be stored."""
    return max(0 if setup.room.on_cpu else sums, FACTORING_BYTES * widest_square)


def curvature_bytes(setup: Setup) -> Need:
    """One layer's sums beside its trace, and its widest factor while that is factored."""
    architecture, layers = setup.model.architecture, range(len(setup.model.architecture.layers))
    widest = max(max(shape_at(architecture, slot)) for slot in slots(architecture, "weights"))
    traced = max(_trace_values(setup, index, ["weights"]) for index in layers) * setup.batch_chunks(1)
    sums = max(factors.layer_bytes(architecture, index) for index in layers)
    return Need(2 * sums + 8 * traced, _host_bytes(setup, sums, widest**2))


def _padding_bytes(setup: Setup, shape: tuple[int, ...], placements: Iterable[Placement]) -> float:
    """What the most padded tensor adds while it is encoded. Padding past the limit is refused."""
    architecture, (chunks, context), most = setup.model.architecture, shape, 0
    chunks = _chunks_on_a_device(setup, chunks, context)
    for slot, recipe in {
        (s.slot, s.recipe)
        for s in placements
        if sizes.is_padded(architecture, s.slot, s.recipe) or s.recipe.layout.along_tokens
    }:
        geometry = sizes.geometry_at(architecture, slot, recipe)
        if slot.site in TOKEN_SITES:
            rows, width = chunks * heads_at(architecture, slot), width_at(architecture, slot)
            geometry = Geometry(
                recipe.format, (rows, width, context) if recipe.layout.along_tokens else (rows * context, width)
            )
        elif not slot.name:
            geometry = Geometry(recipe.format, (min(geometry.shape[0], VOCABULARY_SLICE), geometry.shape[1]))
        try:
            geometry.check_padding()
        except InputError as error:
            raise InputError(f"recipe {recipe.text!r} at {slot.site}: {error}") from None
        most = max(most, math.prod(geometry.padded) - math.prod(geometry.shape))
    return 4 * CODEC_COPIES * most


def extra_bytes(setup: Setup, shape: tuple[int, ...], placements: Collection[Placement]) -> Need:
    """What these placements need beyond a plain pass."""
    return _calibration_bytes(setup, placements) + Need(_padding_bytes(setup, shape, placements))


def require(setup: Setup, need: Need, advice: str) -> None:
    """The run's caches then share what this leaves."""
    device = setup.devices[0]
    if setup.room.on_cpu:
        demands = {"memory": (need.device + need.host, room.free_on_host())}
    else:
        demands = {
            f"memory on each {device.device_kind}": (need.device, room.free_bytes(device)),
            "the host's memory": (need.host, room.free_on_host()),
        }
    for place, (needed, free) in demands.items():
        if needed > free:
            raise InputError(
                f"this run needs about {needed / GB:.1f} GB of {place}, and {free / GB:.1f} GB is free; {advice}"
            )
    setup.room.reserve(need.device + need.host * setup.room.on_cpu)
