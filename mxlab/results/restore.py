"""One sweep in the schema's shape again, after xarray has joined, selected or averaged it."""

import re
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mxlab.errors import InputError
from mxlab.results.labels import AS_IN_THE_BASE, BASELINE, PADDED, WEIGHTS_ONLY, label_of
from mxlab.results.schema import AXES, DETAILS, MIXED, NONE, RUN, SUMMARIES
from mxlab.sites import SITES

# Stands for a label that a mean, or a selection with drop=True, has taken away.
LOST = "*"
_TEXTS = (*(f"{site}_recipe" for site in SITES), "fingerprint", "padded")
_ON_THE_GRID = (*SUMMARIES, "label")
_SIZE_OF = {"k": "k_bits", "v": "v_bits", "weights": "weight_bits", "activations": "activation_bits"}


def _dimensions(name: str, results: xr.Dataset) -> tuple[str, ...]:
    if name in _ON_THE_GRID:
        return tuple(axis for axis in AXES if axis in results.coords)
    return DETAILS[name][0] if name in DETAILS else ("setting" if name == RUN else "configuration",)


def _first(variable: xr.Variable, along: list[Any]) -> xr.Variable:
    """The first value that isn't missing."""
    values = variable.transpose(*along, ...).values
    values = values.reshape(-1, *values.shape[len(along) :])
    present = pd.notna(values) & (values != "")
    found = np.take_along_axis(values, present.argmax(0)[None], 0)[0]
    if values.dtype.kind == "f" and not np.isclose(values, found, rtol=1e-4)[present].all():
        raise InputError("these runs differ on a configuration that they share; join them along a new dimension")
    return xr.Variable([name for name in variable.dims if name not in along], found, variable.attrs)


def _shaped(results: xr.Dataset) -> xr.Dataset:
    """Each variable on its own dimensions, with each label once. One that has lost a dimension is left out."""
    known = [str(name) for name in results.data_vars if name in (*_ON_THE_GRID, *DETAILS, *_TEXTS, RUN)]
    labels = {name: np.atleast_1d(own.values) for name, own in results.coords.items()}
    labels.setdefault("layer", np.array([LOST], object))
    variables = {}
    for name in known:
        variable, dimensions = results[name].variable, _dimensions(name, results)
        if set(dimensions) <= labels.keys():
            strays = [own for own in variable.dims if own not in dimensions]
            variable = (_first(variable, strays) if strays else variable).set_dims(dimensions)
            variables[name] = variable
    used = {name: labels[name] for variable in variables.values() for name in variable.dims}
    for name, own in used.items():
        if len(distinct := pd.unique(own)) < len(own):
            for key, variable in variables.items():
                if name in variable.dims:
                    parts = [_first(variable.isel({name: own == label}), [name]) for label in distinct]
                    variables[key] = xr.Variable.concat(parts, name).transpose(*variable.dims)
            used[name] = distinct
    return xr.Dataset(variables, used, results.attrs)


def _bare(label: str) -> str:
    return re.sub(r"^(against|base)=", "plan=", label.replace(WEIGHTS_ONLY, "")).removesuffix(PADDED)


def _lost_axes(results: xr.Dataset, labels: list[str]) -> list[str]:
    words = {word.partition("=")[0] for label in labels for word in _bare(label).split()}
    words |= {"k", "v"} if "kv" in words else set()
    return [axis for axis in AXES if axis in words and axis not in results.dims]


def _label_at(point: dict[str, str], by_bare: dict[str, str], in_the_base: list[str]) -> str:
    """The configuration's own label, if there is one."""
    plan = point.get("plan", NONE)
    if plan == NONE:
        label = label_of(point)
        return (point.get("head") == NONE and by_bare.get(f"{label} head=none")) or by_bare.get(label, label)
    lead = by_bare.get(f"plan={plan}", f"plan={plan}").removesuffix(PADDED)
    label = label_of(point, lead, in_the_base)
    return by_bare.get(_bare(label), label)


def _check_unmixed(results: xr.Dataset, index: tuple[int, ...], label: str) -> None:
    """Joining repeats a run along the axes that it lacks, and a mean then mixes its cells with other configurations."""
    is_sound = label in results.indexes["configuration"]
    for name, detail in {"kl": "kl_by_chunk", "kl_predicted": "predicted_by_configuration"}.items():
        if is_sound and detail in results:
            own = results[detail].sel(configuration=label).mean().item()
            is_sound = np.isnan(own) or np.isclose(results[name].values[index], own, rtol=1e-3, atol=1e-12)
    if not is_sound:
        raise InputError("this mean mixes runs with different sites or chunks; average runs of the same sweep")


def _labelled_by_axes(results: xr.Dataset) -> xr.Dataset:
    """A mean drops all text, but the axes still say what each cell is."""
    if "configuration" not in results.dims:
        raise InputError("these results no longer say what their configurations were; keep that dimension")
    labels = sorted(results["configuration"].values, key=len)
    by_bare = {_bare(label): label for label in labels}
    axes, lost = list(map(str, results["kl"].dims)), dict.fromkeys(_lost_axes(results, labels), LOST)
    in_the_base = [axis for axis in axes if AS_IN_THE_BASE in results[axis].values]
    grid, texts = np.full(results["kl"].shape, "", object), {}
    for index in map(tuple, np.argwhere(results["file_bytes"].notnull().values)):
        point = lost | {axis: results[axis].values[place] for axis, place in zip(axes, index, strict=True)}
        grid[index] = label = _label_at(point, by_bare, in_the_base)
        if not lost and "label" not in results and len(labels) > 1:
            _check_unmixed(results, index, label)
        is_plan = point.get("plan", NONE) != NONE
        recipes = {site: MIXED for site, size in _SIZE_OF.items() if is_plan and results[size].values[index] < 16}
        recipes |= {site: own for site, own in point.items() if site in SITES and own not in (NONE, AS_IN_THE_BASE)}
        texts[label] = {f"{site}_recipe": recipes.get(site, NONE) for site in SITES}
        texts[label]["padded"] = " ".join(recipes) if label.endswith(PADDED) else ""
    return _with_texts(results.assign(label=(axes, grid)), texts)


def _with_texts(results: xr.Dataset, texts: dict[str, dict[str, str]]) -> xr.Dataset:
    """With these configurations, in their old order, and these texts wherever they have none."""
    old = [label for label in results["configuration"].values if label in texts]
    order = np.array(list(dict.fromkeys([*old, *texts])), object)
    results = results.reindex(configuration=order)
    for name in next(iter(texts.values()), {}):
        rebuilt = xr.DataArray(np.array([texts[label][name] for label in order], object), dims="configuration")
        results[name] = results[name].where(results[name].notnull(), rebuilt) if name in results else rebuilt
    return results


def _without_broadcast_axes(results: xr.Dataset) -> xr.Dataset:
    """Joining runs with different sites repeats each along the axes of the others."""
    for axis in results["label"].dims:
        if results.sizes[axis] > 1 and (results["label"] == results["label"].isel({axis: 0}, drop=True)).all():
            results = results.isel({axis: 0}, drop=True)
    return results


def _without_missing_layers(results: xr.Dataset) -> xr.Dataset:
    """Joining gives a model the layers of a deeper one."""
    if "bits_by_layer" not in results:
        return results
    has_bits = results["bits_by_layer"].notnull().any(("configuration", "site")).values
    return results.isel(layer=has_bits) if has_bits.any() else results


def restored(results: xr.Dataset) -> xr.Dataset:
    if missing := [name for name in SUMMARIES if name not in results]:
        raise InputError(f"this Dataset has lost the variable {missing[0]}; select by label, and keep all variables")
    results = _shaped(results)
    if "configuration" not in results.dims and "label" in results:
        labels = [own for own in results["label"].values.flat if isinstance(own, str) and own]
        results = results.assign_coords(configuration=np.array(list(dict.fromkeys(labels)), object))
    if "label" not in results or "k_recipe" not in results:
        results = _labelled_by_axes(results)
    results["label"] = results["label"].where(results["label"].notnull(), "")
    results = _without_broadcast_axes(results)
    on_the_grid = set(results["label"].values.flat)
    kept = [own for own in results["configuration"].values if own in on_the_grid]
    results = results.sel(configuration=np.array(sorted(kept, key=lambda own: own != BASELINE), object))
    return _without_missing_layers(results)


def restored_comparison(results: xr.Dataset) -> xr.Dataset:
    """With the dimension `format`, and without the formats that only other runs had."""
    if "format" not in results.dims:
        by_format = [name for name in results.data_vars if name != "channel_rms"]
        name = results["format"].item() if "format" in results.coords else LOST
        results = results.drop_vars("format", errors="ignore")
        results = results.assign({own: results[own].expand_dims(format=[name], axis=-1) for own in by_format})
    if "channel_rms" in results and "format" in results["channel_rms"].dims:
        results = results.assign(channel_rms=results["channel_rms"].mean("format"))
    return results.drop_duplicates("format").dropna("format", how="all", subset=["bits"])
