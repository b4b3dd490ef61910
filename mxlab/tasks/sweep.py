"""Sweeps: recipes crossed over sites, saved plans and quantized checkpoints, on one model and text."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import xarray as xr

from mxlab.engine import cluster
from mxlab.errors import InputError
from mxlab.formats.catalogue import Entry
from mxlab.options import SweepOptions, with_file
from mxlab.plans.files import plan_of
from mxlab.plans.placements import Configuration
from mxlab.plans.rules import Plan
from mxlab.recipes.parse import parse_recipe, user_entries
from mxlab.sites import SITES
from mxlab.tasks import against, evaluate, reproduce
from mxlab.tasks.experiment import Combinations, Experiment, crossed
from mxlab.tasks.publish import publish

LISTS = (*SITES, "kv")


def default_combinations(head_size: int) -> Combinations:
    """Four kinds of K against two of V, and three kinds of weights by themselves."""
    keys = ["mxfp8", "mxfp4", f"mxfp4:rotate={min(head_size & -head_size, 32)}", "nvfp4"]
    return crossed({"k": keys, "v": ["mxfp8", "mxfp4"]}) + crossed({"weights": ["mxfp4", "nvfp4", "q4_0"]})


def combinations_of(options: SweepOptions, formats: Mapping[str, Entry]) -> Combinations:
    """The crossed recipes, each of which has been checked."""
    combinations = crossed({name: getattr(options, name) for name in LISTS})
    for site, recipe in dict.fromkeys(pair for point in combinations for pair in point.items()):
        parse_recipe(recipe, site, formats)
    return combinations


def configurations_of(
    experiment: Experiment, combinations: Combinations, options: SweepOptions
) -> tuple[list[Configuration], dict[str, str]]:
    """The rows to run, and the attributes that say how to run them again."""
    if not (combinations or options.plan or options.against):
        combinations = default_combinations(
            min((layer.cache.head_size for layer in experiment.architecture.layers if layer.cache), default=32)
        )
    plans = list(map(experiment.plan, dict.fromkeys(options.plan)))
    experiment.adopt_seed(plans)
    names = [*(plan.name for plan in plans), *dict.fromkeys(options.against), "none"]
    if len(set(names)) < len(names):
        raise InputError("each plan needs a name of its own, other than 'none'")
    checkpoints = [against.configuration(experiment.model, name) for name in dict.fromkeys(options.against)]
    configurations = [*map(experiment.uniform, combinations), *map(experiment.planned, plans), *checkpoints]
    return configurations, reproduce.described(options, "sweep", experiment.formats, plans)


def run(options: SweepOptions) -> xr.Dataset:
    formats = user_entries(options.formats, options.define)
    combinations = combinations_of(options, formats)
    if options.scheduler is not None and options.method == "predict":
        raise InputError("a scheduler shares out measurements, and method=predict has none")
    with cluster.connected(options.scheduler) if options.scheduler is not None else contextlib.nullcontext() as client:
        experiment, runner = Experiment(options, on_cluster=client is not None, formats=formats), None
        configurations, attrs = configurations_of(experiment, combinations, options)
        evaluate.check(experiment, configurations, options.method)
        if client is not None:
            workers = cluster.Cluster(client, experiment.setup, options.device)
            experiment.measurer.device_kind, runner = workers.device_kind, workers.run
        experiment.claim_out()
        results = evaluate.evaluate(experiment, configurations, options.method, attrs, runner)
    if experiment.out:
        publish(experiment.out, results)
    return results


def sweep(model: str | os.PathLike[str] | None = None, /, **options: Any) -> xr.Dataset:
    """What each configuration costs, as a Dataset with a dimension for each site given.

    `model` is a hub id, a folder, a GGUF file, or a .toml file of options. The options are those of `mxlab sweep`:
    lists of recipes such as `k=["mxfp8", "mxfp4:rotate=32"]`, `method`, `text`, `chunks`, `out` and so on.
    """
    return run(SweepOptions.parse(with_file(model, options)))


def plan(name: str, *rules: Mapping[str, Any]) -> Plan:
    """A plan for `sweep(plan=...)`, from rules such as {"site": "k", "recipe": "q8_0", "layers": "0-3"}."""
    if not rules:
        raise InputError("a plan needs a name and at least one rule")
    return plan_of(str(name), rules)
