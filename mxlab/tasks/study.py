"""A live study: one capture, then any number of predictions with no pass of the model."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from mxlab.engine import memory
from mxlab.errors import InputError, unknown
from mxlab.options import RunOptions, SweepOptions
from mxlab.plans.rules import Plan
from mxlab.sites import LAYER_SITES
from mxlab.tasks import base, evaluate, sweep
from mxlab.tasks.experiment import Experiment
from mxlab.tasks.objective import Objective

_ASKED = (*sweep.LISTS, "plan", "base")


class Study:
    """Holds a model's tensors and gradients at `sites`. The options are `sweep`'s model, text and calibration ones.

    A calibrated recipe still needs its statistics, once. Weights and activations take far more memory than a cache.
    """

    def __init__(
        self, model: str | os.PathLike[str] | None = None, /, sites: Sequence[str] = ("k", "v"), **options: Any
    ) -> None:
        self.sites = tuple(sites.split(",") if isinstance(sites, str) else sites)
        for site in self.sites:
            if site not in LAYER_SITES:
                raise unknown("site to hold", site, LAYER_SITES)
        self._options = RunOptions.parse({"model": model, **options})
        self._experiment = experiment = Experiment(self._options)
        needed = memory.needed_bytes(experiment.setup, experiment.chunks.shape, self.sites, held=True)
        memory.require(experiment.setup, needed, "lower chunks or context, or hold fewer sites")
        experiment.claim_out()
        experiment.predictor.hold(self.sites)
        self.layers = len(experiment.architecture.layers)
        if experiment.architecture.layers[-1].cache:
            # These compile what all recipes share, and take the statistics that tensor scales need.
            self.predict(kv="fp8_e4m3")

    def __repr__(self) -> str:
        return f"Study({self._options.model!r}, sites={self.sites})"

    def _options_for(self, method: str, lists: dict[str, Any]) -> SweepOptions:
        if strays := [name for name in lists if name not in _ASKED]:
            raise unknown("site", strays[0], _ASKED)
        fixed = dataclasses.asdict(dataclasses.replace(self._options, formats=None))
        return SweepOptions.parse(fixed | lists | {"method": method})

    def _run(self, method: str, lists: dict[str, Any]) -> xr.Dataset:
        experiment, options = self._experiment, self._options_for(method, lists)
        configurations, attrs = sweep.configurations_of(
            experiment, sweep.combinations_of(options, experiment.defined), options
        )
        placements = {placed for configuration in configurations for placed in configuration.placements}
        if method != "measure":
            evaluate.check_predictable(configurations, method)
            self._require_held({placed.site for placed in placements}, ", or measure it")
        memory.require(
            experiment.setup,
            memory.extra_bytes(experiment.setup, experiment.chunks.shape, placements),
            "lower chunks or context",
        )
        return evaluate.evaluate(experiment, configurations, method, attrs)

    def _require_held(self, sites: set[str], otherwise: str = "") -> None:
        if absent := sites - {"k", "v", *self.sites}:
            raise InputError(f"this study doesn't hold {min(absent)}; make one with that in sites{otherwise}")

    def objective(self, **recipes: Any) -> Objective:
        """KL on this study's text, as a differentiable function of your steps' tables and your formats' levels.

        It takes one recipe for each site, or one plan, or recipes on top of a plan as `base`.
        """
        experiment, options = self._experiment, self._options_for("predict", recipes)
        combinations, plans = sweep.combinations_of(options, experiment.defined), (*options.plan, *options.base)
        if max(len(combinations), len(plans)) != 1 or (combinations and options.plan):
            raise InputError("an objective is for one configuration: give one recipe for each site, or one plan")
        if any(map(base.is_checkpoint, options.base)):
            raise InputError("an objective doesn't cover a quantized checkpoint; give a plan or a preset as base")
        plan = experiment.plan(plans[0]) if plans else Plan("", ())
        point = combinations[0] if combinations else {}
        plan = experiment.overridden(plan, base.changes(point) if options.base else point)
        if outside := [rule.site for rule in plan.rules if rule.site not in LAYER_SITES]:
            raise InputError(f"an objective doesn't cover the site {outside[0]}")
        self._require_held({rule.site for rule in plan.rules})
        return Objective(experiment, plan)

    def predict(self, **recipes: Any) -> xr.Dataset:
        """Predicted KL for lists of recipes by site, or for plans, as `sweep(method="predict")` gives it."""
        return self._run("predict", recipes)

    def measure(self, **recipes: Any) -> xr.Dataset:
        return self._run("measure", recipes)

    def both(self, **recipes: Any) -> xr.Dataset:
        return self._run("both", recipes)

    def tensor(self, layer: int, name: str) -> np.ndarray:
        """A layer's "q", "k" or "v" as [chunks, tokens, heads, channels], or a weight such as "self_attn.k_proj"."""
        if not -self.layers <= layer < self.layers:
            raise InputError(f"layer {layer} is out of range: the model has layers 0-{self.layers - 1}")
        self._experiment.model.check_unchanged()
        traces = [list(captured.traces)[::-1][layer] for captured in self._experiment.predictor.held.values()]
        linears = [linear for group in traces[0].block.linears.values() for linear in group]
        if name in linears:
            return np.asarray(traces[0].block.tensor(f"{name}.weight"))
        if not all(name in trace.values for trace in traces):
            raise unknown("tensor", name, [*traces[0].values, *linears])
        return np.concatenate([trace.values[name] for trace in traces])
