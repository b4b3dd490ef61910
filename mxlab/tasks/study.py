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
from mxlab.sites import LAYER_SITES
from mxlab.tasks import evaluate, sweep
from mxlab.tasks.experiment import Experiment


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

    def _run(self, method: str, lists: dict[str, Any]) -> xr.Dataset:
        experiment, fixed = self._experiment, dataclasses.asdict(dataclasses.replace(self._options, formats=None))
        if strays := [name for name in lists if name not in (*sweep.LISTS, "plan")]:
            raise unknown("site", strays[0], (*sweep.LISTS, "plan"))
        options = SweepOptions.parse(fixed | lists | {"method": method})
        configurations, attrs = sweep.configurations_of(
            experiment, sweep.combinations_of(options, experiment.formats), options
        )
        absent = {placed.site for c in configurations for placed in c.placements} - {"k", "v", *self.sites}
        if absent and method != "measure":
            raise InputError(f"this study doesn't hold {min(absent)}; make one with that in sites, or measure it")
        placements = {placed for configuration in configurations for placed in configuration.placements}
        memory.require(
            experiment.setup,
            memory.extra_bytes(experiment.setup, experiment.chunks.shape, placements),
            "lower chunks or context",
        )
        return evaluate.evaluate(experiment, configurations, method, attrs)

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
