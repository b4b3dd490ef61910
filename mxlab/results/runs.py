"""Several runs in one Dataset: joining models and seeds, and taking apart whatever was joined."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from mxlab.errors import InputError
from mxlab.results.restore import restored, restored_comparison
from mxlab.results.schema import AXES, run_settings, with_run_settings

MOST_RUNS = 1000
DIMENSIONS = ("model", "seed")


class Run(NamedTuple):
    """`keys` has its label, or else its number, on each dimension that runs were joined along."""

    keys: dict[str, Any]
    results: xr.Dataset

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.keys.items())


def split(results: xr.Dataset) -> list[Run]:
    """Each run as a sweep or a comparison gives it, whatever `concat`, `sel` and `mean` have done."""
    main = next((name for name in ("kl", "nmse") if isinstance(results, xr.Dataset) and name in results), None)
    if main is None:
        raise InputError("expected the Dataset of a sweep or of compare, with all its variables")
    if not results[main].size:
        raise InputError("this selection of the results is empty")
    own = (*AXES, "configuration") if main == "kl" else ("tensor", "format")
    sizes, found = {str(name): size for name, size in results[main].sizes.items() if name not in own}, []
    for index in np.ndindex(*sizes.values()):
        run = results.isel(dict(zip(sizes, index, strict=True)))
        run = restored(run) if main == "kl" else restored_comparison(run)
        keys = {name: results[name].values[place] for name, place in zip(sizes, index, strict=True)}
        found.append(Run(keys, run.assign_attrs(run_settings(run)) if keys else run))
    return found


def _concatenated(runs: Sequence[xr.Dataset], name: str, labels: Sequence[Any]) -> xr.Dataset:
    """In the runs' own order of labels. Text on which they agree stays free of the dimension, and survives a mean."""
    indexes = {
        dim: np.concatenate([run[dim].values for run in runs if dim in run.dims]) for run in runs for dim in run.dims
    }
    order = {dim: np.array(list(dict.fromkeys(values)), values.dtype) for dim, values in indexes.items()}
    blanks = {own: "" for run in runs for own, x in run.items() if x.dtype.kind in "OU"}
    runs = [run.reindex({dim: order[dim] for dim in run.dims}, fill_value=blanks) for run in runs]
    agreed = [own for own in blanks if all(own in run and run[own].equals(runs[0][own]) for run in runs)]
    index = xr.DataArray(np.array(labels, object if isinstance(labels[0], str) else None), dims=name, name=name)
    parts = [run.drop_vars(agreed) for run in runs]
    whole = xr.concat(
        parts, index, data_vars="all", coords="minimal", compat="override", join="outer", fill_value=blanks
    )
    return whole.assign({own: runs[0][own] for own in agreed})


def joined(runs: Sequence[xr.Dataset]) -> xr.Dataset:
    """From each model's seeds in turn. Attributes on which they differ join their run settings."""
    if len(runs) == 1:
        return runs[0]
    models, seeds = (list(dict.fromkeys(run.attrs[name] for run in runs)) for name in DIMENSIONS)
    same = {name: value for name, value in runs[0].attrs.items() if all(run.attrs.get(name) == value for run in runs)}
    notes = {
        (f"{run.attrs['model']}: " if len(models) > 1 and "notes" not in same else "") + line: None
        for run in runs
        for line in run.attrs["notes"].splitlines()
    }
    differing = [name for name in runs[0].attrs if name not in (*same, *DIMENSIONS, "notes")]
    runs = [with_run_settings(run, differing) for run in runs]
    by_model = [[run for run in runs if run.attrs["model"] == model] for model in models]
    parts = [_concatenated(own, "seed", seeds) if len(own) > 1 else own[0] for own in by_model]
    whole = _concatenated(parts, "model", models) if len(parts) > 1 else parts[0]
    whole.attrs = same | {"model": " and ".join(models), "notes": "\n".join(notes)}
    return whole
