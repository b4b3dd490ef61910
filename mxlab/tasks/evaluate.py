"""Configurations in, a results Dataset out, by any method."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from mxlab.engine import memory
from mxlab.engine.store import digest
from mxlab.errors import InputError
from mxlab.plans.placements import BASELINE, Configuration
from mxlab.plans.slots import OUTSIDE
from mxlab.recipes.recipe import described
from mxlab.results import rows as result_rows
from mxlab.results import schema
from mxlab.results.labels import PADDED
from mxlab.sites import SITES
from mxlab.tasks import against, figures
from mxlab.tasks.experiment import Experiment
from mxlab.text import scored_positions

FRONTIER_POINTS = 10
NOISE_FLOOR = Configuration("float32", float32=True)


def check_predictable(configurations: Sequence[Configuration], method: str) -> None:
    if any(c.checkpoint or OUTSIDE in c.by_layer for c in configurations):
        raise InputError(f"method={method} doesn't cover embedding, head or a quantized checkpoint; measure those")


def check(experiment: Experiment, configurations: Sequence[Configuration], method: str) -> None:
    """Refuse what the method can't do, or the memory can't hold."""
    sites = {placed.site for configuration in configurations for placed in configuration.placements}
    if method != "measure":
        check_predictable(configurations, method)
    traced = None if method == "measure" else sites
    needed = memory.needed_bytes(experiment.setup, experiment.chunks.shape, traced)
    needed += memory.extra_bytes(
        experiment.setup, experiment.chunks.shape, {placed for c in configurations for placed in c.placements}
    )
    memory.require(
        experiment.setup, needed, "lower context" if method == "measure" else "lower context, or use method=measure"
    )


def _frontier(
    configurations: Sequence[Configuration], values: Mapping[Configuration, dict[str, Any]]
) -> list[Configuration]:
    """Up to ten points of the predicted Pareto front, evenly spread in log KL."""
    sizes = np.nan_to_num([[values[c][size] for size in result_rows.SIZES] for c in configurations])
    kl = np.array([values[c]["kl_predicted"] for c in configurations])
    front = result_rows.pareto(sizes, kl) if configurations else []
    picked = front if len(front) <= FRONTIER_POINTS else [front[0], front[-1]]
    heights = np.log(np.maximum(kl, 1e-12))
    while len(picked) < min(FRONTIER_POINTS, len(front)):
        picked.append(
            max(set(front) - set(picked), key=lambda index: (np.abs(heights[picked] - heights[index]).min(), index))
        )
    return [configurations[index] for index in picked]


def _definitions(configurations: Sequence[Configuration]) -> str:
    recipes = {f"{placed.site}={placed.recipe.text}": placed.recipe for c in configurations for placed in c.placements}
    formats = {own.name: own.entry.definition for own in recipes.values() if own.entry and own.entry.definition}
    content = {"formats": formats, "recipes": {text: described(recipe) for text, recipe in recipes.items()}}
    return json.dumps(content, default=lambda _: "function")


def _notes(experiment: Experiment, values: Mapping[Configuration, dict[str, Any]]) -> str:
    """What a reader would otherwise get wrong."""
    notes, baseline = [], next(iter(values.values()))
    if experiment.model.quantized_as:
        notes.append(
            f"The baseline is {experiment.model.baseline}: {baseline['weight_bits']:.3g} bits a weight, and "
            f"{baseline['file_bytes'] / 1e6:.1f} MB. KL is from it, and not from the original model."
        )
    if any(configuration.label.endswith(PADDED) for configuration in values):
        notes.append(
            "Padded: its blocks don't fit this model's rows. No engine stores that, so it is never recommended."
        )
    own_calibration = experiment.provenance()["calibration_hash"]
    for configuration in values:
        if seeds := {placed.seed for placed in configuration.placements} - {experiment.seed}:
            notes.append(f"{configuration.label} ran with its own seed, {min(seeds)}; --seed overrides that.")
        if {placed.calibration for placed in configuration.placements} - {"", own_calibration}:
            notes.append(f"{configuration.label} keeps the calibration text that it was made with.")
    return "\n".join(notes)


def _check_unchanged(experiment: Experiment, configurations: Sequence[Configuration]) -> None:
    for model in (experiment.model, *(c.checkpoint for c in configurations if c.checkpoint)):
        model.check_unchanged()


def evaluate(
    experiment: Experiment,
    configurations: Sequence[Configuration],
    method: str,
    attrs: Mapping[str, Any],
    runner: Callable[..., Any] | None = None,
) -> xr.Dataset:
    """The baseline comes first, whether it was asked for or not."""
    _check_unchanged(experiment, configurations)
    model, (count, context), layers = experiment.model, experiment.chunks.shape, len(experiment.architecture.layers)
    others = list({c.label: c for c in configurations if c.label != BASELINE.label}.values())
    baseline = next((c for c in configurations if c.label == BASELINE.label), BASELINE)
    values = figures.stored(experiment.sizes, [baseline, *others])
    padded = {c: experiment.sizes.padded_sites(c) for c in values}
    shared: dict[str, Any] = {}
    scored, extra = range(context)[scored_positions(context)], {}
    coordinates: dict[str, Any] = {"layer": range(layers), "site": SITES, "chunk": range(count), "position": scored}
    if method != "measure":
        placements = [placed for configuration in others for placed in configuration.placements]
        terms, loss = (
            experiment.predictor.terms(placements, proxies=method == "both"),
            experiment.predictor.baseline_loss(),
        )
        for configuration, own in values.items():
            own |= figures.predicted(configuration, terms, experiment.architecture, loss)
        values[baseline] |= figures.of_baseline(loss)
        if placements:
            shared, more = figures.breakdowns(placements, terms, layers, context)
            coordinates |= more
    if method != "predict":
        chosen = [
            baseline,
            *(_frontier([c for c in others if not padded[c]] or others, values) if method == "frontier" else others),
        ]
        floor = [] if experiment.setup.dtype == "float32" else [NOISE_FLOOR]
        pieces = experiment.measurer.measure(chosen + floor, experiment.chunks, runner)
        for configuration, piece in zip(chosen + floor, pieces, strict=True):
            loss = piece["loss"] if configuration is baseline else loss
            if configuration is NOISE_FLOOR:
                extra["noise_floor_kl"] = float(piece["kl"].mean())
            else:
                values[configuration] |= figures.measured(piece, loss)
    if method == "both":
        shared["proxy_spearman"], coordinates["proxy"] = figures.agreement(list(values.values())), figures.ALL_PROXIES
    by_tensor = functools.cache(against.by_tensor)
    for configuration in others:
        if configuration.checkpoint:
            values[configuration] |= by_tensor(model, configuration.checkpoint)
            coordinates["checkpoint_tensor"] = against.compared_tensors(model)
    key_of = experiment.quantizers.fitter.key_of
    rows = [schema.Row(c.label, digest(key_of(c)), c.columns, c.axes, own, padded[c]) for c, own in values.items()]
    notes = {"method": method, **extra, "definitions": _definitions(others), "notes": _notes(experiment, values)}
    _check_unchanged(experiment, others)
    return schema.dataset(rows, shared, coordinates, experiment.provenance() | notes | dict(attrs))
