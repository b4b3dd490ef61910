"""Sweeps: recipes crossed over sites, saved plans and quantized checkpoints, on some models and one text."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xarray as xr

from mxlab.engine import cluster
from mxlab.errors import InputError
from mxlab.options import SweepOptions, with_file
from mxlab.plans.files import plan_of
from mxlab.plans.placements import Configuration
from mxlab.plans.rules import Plan
from mxlab.recipes.definitions import Definitions, given_by
from mxlab.recipes.parse import parse_recipe
from mxlab.results import runs
from mxlab.results.labels import AS_IN_THE_BASE
from mxlab.sites import SITES
from mxlab.tasks import against, base, evaluate, reproduce
from mxlab.tasks.experiment import Combinations, Experiment, crossed
from mxlab.tasks.publish import publish

Location = str | os.PathLike[str]
LISTS = (*SITES, "kv")


def default_combinations(head_size: int) -> Combinations:
    """Four kinds of K against two of V, and three kinds of weights by themselves."""
    keys = ["mxfp8", "mxfp4", f"mxfp4:rotate={min(head_size & -head_size, 32)}", "nvfp4"]
    return crossed({"k": keys, "v": ["mxfp8", "mxfp4"]}) + crossed({"weights": ["mxfp4", "nvfp4", "q4_0"]})


def combinations_of(options: SweepOptions, defined: Definitions) -> Combinations:
    """The crossed recipes, each of which has been checked."""
    combinations = crossed({name: getattr(options, name) for name in LISTS})
    for site, recipe in dict.fromkeys(pair for point in combinations for pair in point.items()):
        if not (options.base and recipe == AS_IN_THE_BASE):
            parse_recipe(recipe, site, defined)
        elif defined.entry(recipe):
            raise InputError(f"beside a base, {recipe!r} means that base's own recipes; rename your format")
    return combinations


def configurations_of(
    experiment: Experiment, combinations: Combinations, options: SweepOptions
) -> tuple[list[Configuration], dict[str, str]]:
    """The rows to run, and the attributes that say how to run them again."""
    if not (combinations or options.plan or options.against or options.base):
        combinations = default_combinations(
            min((layer.cache.head_size for layer in experiment.architecture.layers if layer.cache), default=32)
        )
    files = [given for given in options.base if base.is_checkpoint(given)]
    plans = {given: experiment.plan(given) for given in (*options.base, *options.plan) if given not in files}
    experiment.adopt_seed(plans.values())
    planned, checkpoints = [plans[given] for given in dict.fromkeys(options.plan)], dict.fromkeys(options.against)
    bases = [plans[given] for given in options.base if given in plans]
    names = [*(plan.name for plan in (*bases, *planned)), *files, *checkpoints, "none"]
    if len(set(names)) < len(names):
        raise InputError("each plan, checkpoint and base needs a name of its own, other than 'none'")
    if files:
        configurations = base.on_checkpoint(experiment, files[0], combinations)
    elif bases:
        configurations = base.on_plan(experiment, bases[0], combinations)
    else:
        configurations = list(map(experiment.uniform, combinations))
    configurations += [
        *map(experiment.planned, planned),
        *(against.configuration(experiment.model, n) for n in checkpoints),
    ]
    return configurations, reproduce.described(options, "sweep", experiment.defined, plans)


class _Prepared(NamedTuple):
    experiment: Experiment
    configurations: list[Configuration]
    attrs: dict[str, str]


def _prepared(options: SweepOptions, defined: Definitions, combinations: Combinations) -> list[_Prepared]:
    """Every model and seed, checked before any of them runs."""
    found: list[_Prepared] = []
    for own in options.runs():
        last = found[-1].experiment if found else None
        model, store = (last.model, last.setup.store) if last and last.options.model == own.model else (None, None)
        on_cluster = options.scheduler is not None
        experiment = Experiment(own, on_cluster=on_cluster, defined=defined, model=model, store=store)
        found.append(_Prepared(experiment, *configurations_of(experiment, combinations, options)))
        evaluate.check(experiment, found[-1].configurations, options.method)
    return found


def _evaluated(prepared: _Prepared, options: SweepOptions, client: Any, is_one_of_several: bool) -> xr.Dataset:
    experiment, runner = prepared.experiment, None
    if client is not None:
        workers = cluster.Cluster(client, experiment.setup, options.device)
        experiment.measurer.device_kind, runner = workers.device_kind, workers.run
    experiment.claim_out(is_one_of_several=is_one_of_several)
    return evaluate.evaluate(experiment, prepared.configurations, options.method, prepared.attrs, runner)


def run(options: SweepOptions) -> xr.Dataset:
    defined = given_by(options.formats, options.define)
    combinations, count = combinations_of(options, defined), len(options.runs())
    if options.scheduler is not None and options.method == "predict":
        raise InputError("a scheduler shares out measurements, and method=predict has none")
    if count > runs.MOST_RUNS:
        raise InputError(f"these models and seeds make {count} runs; a sweep takes up to {runs.MOST_RUNS}")
    with cluster.connected(options.scheduler) if options.scheduler is not None else contextlib.nullcontext() as client:
        waiting = _prepared(options, defined, combinations)
        out = waiting[0].experiment.out
        # A finished run lets go of its model's memory.
        results = runs.joined([_evaluated(waiting.pop(0), options, client, count > 1) for _ in range(count)])
    if out:
        publish(out, results)
    return results


def sweep(model: Location | Sequence[Location] | None = None, /, **options: Any) -> xr.Dataset:
    """What each configuration costs, as a Dataset with a dimension for each site given.

    `model` is a hub id, a folder, a GGUF file, or a .toml file of options. The options are those of `mxlab sweep`:
    lists of recipes such as `k=["mxfp8", "mxfp4:rotate=32"]`, `method`, `text`, `chunks`, `out` and so on.
    A list of models, or of seeds as `seed`, adds that dimension.
    """
    return run(SweepOptions.parse(with_file(model, options)))


def plan(name: str, *rules: Mapping[str, Any]) -> Plan:
    """A plan for `sweep(plan=...)`, from rules such as {"site": "k", "recipe": "q8_0", "layers": "0-3"}."""
    if not rules:
        raise InputError("a plan needs a name and at least one rule")
    return plan_of(str(name), rules)
