"""Refusing, at the start, a run that can't fit."""

import math
from collections.abc import Collection, Iterable

from mxlab.engine import factors, trace
from mxlab.engine.measure import GROUP_SIZES
from mxlab.engine.setup import Setup, free_bytes
from mxlab.errors import InputError
from mxlab.formats.geometry import Geometry
from mxlab.models.attention import TILE
from mxlab.models.decoder import VOCABULARY_SLICE
from mxlab.models.model import RESIDENT_BYTES
from mxlab.plans import sizes
from mxlab.plans.placements import Placement
from mxlab.plans.slots import heads_at, shape_at, slots, width_at
from mxlab.sites import TOKEN_SITES

GB = 1e9
CODEC_COPIES = 5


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


def needed_bytes(setup: Setup, shape: tuple[int, ...], traced: Collection[str] | None, held: bool = False) -> float:
    """A rough peak for measuring or, with the `traced` sites, for predicting. A study's traces are `held`."""
    architecture, (chunks, context) = setup.model.architecture, shape
    layers, tokens = range(len(architecture.layers)), min(chunks, setup.batch_chunks(context)) * context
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
            + held * chunks * context * sum(traces)
        )
    return 4 * values + min(4 * setup.model.parameters, RESIDENT_BYTES)


def _calibration_bytes(setup: Setup, placements: Iterable[Placement]) -> float:
    """What the widest input's second moments take while they are factored."""
    kinds = {(placed.site, placed.recipe) for placed in placements if placed.calibration}
    needs, architecture = {own for site, recipe in kinds for own in recipe.needs(site)}, setup.model.architecture
    if "curvature" in needs:
        return curvature_bytes(setup)
    return (
        32 * max(width_at(architecture, slot) for slot in slots(architecture, "activations")) ** 2
        if "products" in needs
        else 0
    )


def curvature_bytes(setup: Setup) -> float:
    """One layer's sums beside its trace, or else its widest factor while that is factored."""
    architecture, layers = setup.model.architecture, range(len(setup.model.architecture.layers))
    widest = max(max(shape_at(architecture, slot)) for slot in slots(architecture, "weights"))
    traced = max(_trace_values(setup, index, ["weights"]) for index in layers) * setup.batch_chunks(1)
    return max(2 * max(factors.layer_bytes(architecture, index) for index in layers) + 8 * traced, 32 * widest**2)


def _padding_bytes(setup: Setup, shape: tuple[int, ...], placements: Iterable[Placement]) -> float:
    """What the most padded tensor adds while it is encoded. Padding past the limit is refused."""
    architecture, (chunks, context), most = setup.model.architecture, shape, 0
    chunks = min(chunks, setup.batch_chunks(context))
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


def extra_bytes(setup: Setup, shape: tuple[int, ...], placements: Collection[Placement]) -> float:
    """What these placements need beyond a plain pass."""
    return _calibration_bytes(setup, placements) + _padding_bytes(setup, shape, placements)


def require(setup: Setup, needed: float, advice: str) -> None:
    if needed > (free := free_bytes(setup.devices[0]) * len({d for d in setup.devices if d.platform != "cpu"} or {0})):
        raise InputError(
            f"this run needs about {needed / GB:.1f} GB of memory, and {free / GB:.1f} GB is free; {advice}"
        )
