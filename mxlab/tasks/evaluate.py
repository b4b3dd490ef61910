"""Configurations in, a results Dataset out, by any method."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from mxlab.engine import memory
from mxlab.engine.predict import PREDICTED_SITES
from mxlab.engine.store import digest
from mxlab.errors import InputError
from mxlab.formats.custom import describe
from mxlab.options import SITES
from mxlab.plans.steps import BASELINE, Configuration
from mxlab.results import rows as result_rows
from mxlab.results import schema
from mxlab.tasks import against, figures
from mxlab.tasks.bench import Bench
from mxlab.text import scored_positions

FRONTIER_POINTS = 10
NOISE_FLOOR = Configuration("float32", float32=True)


def check(bench: Bench, configurations: Sequence[Configuration], method: str) -> None:
    """Refuse what the method can't do, or the memory can't hold."""
    sites = {step.site for configuration in configurations for step in configuration.steps}
    if method != "measure" and (sites - set(PREDICTED_SITES) or any(c.checkpoint for c in configurations)):
        raise InputError(f"method={method} doesn't cover embedding, head or against; measure those")
    traced = None if method == "measure" else sites
    needed = memory.needed_bytes(bench.setup, bench.chunks.shape, traced)
    needed += memory.step_bytes(bench.setup, bench.chunks.shape, {step for c in configurations for step in c.steps})
    memory.require(bench.setup, needed, "lower context" + ", or use method=measure" * (method != "measure"))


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
    recipes = {f"{step.site}={step.recipe.text}": step.recipe for c in configurations for step in c.steps}
    formats = {own.name: own.entry.definition for own in recipes.values() if own.entry and own.entry.definition}
    content = {"formats": formats, "recipes": {text: describe(recipe) for text, recipe in recipes.items()}}
    return json.dumps(content, default=lambda _: "function")


def _notes(bench: Bench, values: Mapping[Configuration, dict[str, Any]]) -> str:
    """What a reader would otherwise get wrong."""
    notes, baseline = [], next(iter(values.values()))
    if bench.model.quantized_as:
        notes.append(
            f"The baseline is {bench.model.baseline}: {baseline['weight_bits']:.3g} bits a weight, and "
            f"{baseline['file_bytes'] / 1e6:.1f} MB. KL is from it, and not from the original model."
        )
    if any(configuration.label.endswith(result_rows.PADDED) for configuration in values):
        notes.append(
            "Padded: its blocks don't fit this model's rows. No engine stores that, so it is never recommended."
        )
    own_calibration = bench.provenance()["calibration_hash"]
    for configuration in values:
        if seeds := {step.seed for step in configuration.steps} - {bench.seed}:
            notes.append(f"{configuration.label} ran with its own seed, {min(seeds)}; --seed overrides that.")
        if {step.calibration for step in configuration.steps} - {"", own_calibration}:
            notes.append(f"{configuration.label} keeps the calibration text that it was made with.")
    return "\n".join(notes)


def _check_unchanged(bench: Bench, configurations: Sequence[Configuration]) -> None:
    for model in (bench.model, *(c.checkpoint for c in configurations if c.checkpoint)):
        model.check_unchanged()


def evaluate(
    bench: Bench,
    configurations: Sequence[Configuration],
    method: str,
    attrs: Mapping[str, Any],
    runner: Callable[..., Any] | None = None,
) -> xr.Dataset:
    """The baseline comes first, whether it was asked for or not."""
    _check_unchanged(bench, configurations)
    model, (count, context), layers = bench.model, bench.chunks.shape, len(bench.architecture.layers)
    others = list({c.label: c for c in configurations if c.label != BASELINE.label}.values())
    baseline = next((c for c in configurations if c.label == BASELINE.label), BASELINE)
    values = figures.stored(bench.sizes, [baseline, *others])
    padded = {c: bench.sizes.padded_sites(c) for c in values}
    shared: dict[str, Any] = {}
    scored, extra = range(context)[scored_positions(context)], {}
    coordinates: dict[str, Any] = {"layer": range(layers), "site": SITES, "chunk": range(count), "position": scored}
    if method != "measure":
        steps = [step for configuration in others for step in configuration.steps]
        terms, loss = bench.predictor.terms(steps, proxies=method == "both"), bench.predictor.baseline_loss()
        for configuration, own in values.items():
            own |= figures.predicted(configuration, terms, bench.architecture, loss)
        values[baseline] |= figures.of_baseline(loss)
        if steps:
            shared, more = figures.breakdowns(steps, terms, layers, context)
            coordinates |= more
    if method != "predict":
        chosen = [
            baseline,
            *(_frontier([c for c in others if not padded[c]] or others, values) if method == "frontier" else others),
        ]
        floor = [NOISE_FLOOR] * (bench.setup.dtype != "float32")
        pieces = bench.measurer.measure(chosen + floor, bench.chunks, runner)
        for configuration, piece in zip(chosen + floor, pieces, strict=True):
            loss = piece["loss"] if configuration is baseline else loss
            if configuration is NOISE_FLOOR:
                extra["noise_floor_kl"] = float(piece["kl"].mean())
            else:
                values[configuration] |= figures.measured(piece, loss)
    if method == "both":
        shared["proxy_spearman"], coordinates["proxy"] = figures.agreement(list(values.values())), figures.ALL_PROXIES
    for configuration in others:
        if configuration.checkpoint:
            values[configuration] |= against.by_tensor(model, configuration.checkpoint)
            coordinates["checkpoint_tensor"] = against.compared_tensors(model)
    rows = [schema.Row(c.label, digest(c.key), c.columns, c.axes, own, padded[c]) for c, own in values.items()]
    described = {"method": method, **extra, "definitions": _definitions(others), "notes": _notes(bench, values)}
    _check_unchanged(bench, others)
    return schema.dataset(rows, shared, coordinates, bench.provenance() | described | dict(attrs))
