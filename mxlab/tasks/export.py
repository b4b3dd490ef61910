"""Exporting a quantized model."""

import os
from pathlib import Path
from typing import Any

from mxlab.engine import memory
from mxlab.errors import InputError
from mxlab.options import ExportOptions
from mxlab.plans.rules import Plan
from mxlab.sites import WEIGHT_SITES
from mxlab.tasks import best_export
from mxlab.tasks.destination import Destination, Exported
from mxlab.tasks.experiment import Experiment


def _as_given(options: ExportOptions, recipes: dict[str, tuple[str, ...]]) -> Exported:
    assert options.out
    if any(len(several) > 1 for several in (*recipes.values(), options.plan)) or (options.plan and options.weights):
        raise InputError("a file holds one configuration: give one plan, or one recipe for each site")
    experiment = Experiment(options, with_text=options.text is not None)
    destination, setup = Destination(experiment, options.out), experiment.setup
    plan = experiment.plan(options.plan[0]) if options.plan else Plan("export", ())
    plan = experiment.overridden(plan, {site: own for site, (own,) in recipes.items()})
    configuration = destination.stored("export", experiment.placements(plan))
    prepared, placements = destination.prepared(configuration), configuration.placements
    memory.require(setup, memory.extra_bytes(setup, (1, 1), placements), "use a recipe without gptq or guided")
    destination.claim(prepared.byte_count())
    experiment.quantizers.fitter.calibrate(placements)
    destination.write(prepared)
    return Exported(destination.path, destination.notes(configuration))


def run(options: ExportOptions) -> Exported:
    recipes = {site: getattr(options, site) for site in WEIGHT_SITES if getattr(options, site)}
    ways = [bool(options.like), options.size is not None, bool(recipes or options.plan)]
    if not options.out or not any(ways):
        raise InputError("export needs out, and like, size, weights or a plan")
    if sum(ways) > 1:
        raise InputError("like and size each choose every recipe; give one of them, or else your own recipes or plan")
    return _as_given(options, recipes) if ways[-1] else best_export.run(options)


def export(model: str | os.PathLike[str] | None = None, /, **given: Any) -> Path:
    """Write the model to `out`: a .gguf file, or else a compressed-tensors folder.

    `like` or `size` gives the best such file, and prints its KL unless `quiet`. `weights` or a `plan` gives your own
    recipes. The options are those of `mxlab export`. Calibration is kept apart from `text`.
    """
    options = ExportOptions.parse({"model": model, **given})
    exported = run(options)
    if exported.report and not options.quiet:
        print(exported)
    return exported.path
