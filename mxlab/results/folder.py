"""A results folder: one set of settings, the latest results, earlier ones, and finished pieces."""

import io
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from mxlab import files
from mxlab.errors import InputError
from mxlab.results import display, rows, runs
from mxlab.results.schema import FORMAT_VERSION, is_comparison, with_run_settings

SETTINGS, DATASET, CSV, REPORT, PLOTS, PIECES = (
    "settings.json",
    "results.nc",
    "results.csv",
    "report.html",
    "plots",
    "pieces",
)
OUTPUTS = (DATASET, CSV, REPORT, PLOTS, files.PLAN, files.PLAN_TABLES)
_HASHED = {
    "model_fingerprint": "another model",
    "token_hash": "other scored tokens",
    "calibration_hash": "other calibration tokens",
}


def open_results(path: str | os.PathLike[str]) -> xr.Dataset:
    """The Dataset in a results folder or a results.nc file, loaded whole."""
    file = Path(path).expanduser()
    file = file / DATASET if file.is_dir() else file
    if not file.is_file():
        raise InputError(f"there is no {file}")
    try:
        results = xr.load_dataset(file, engine="h5netcdf")
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{file} is not a netCDF file of results: {error}") from None
    version = results.attrs.get("format_version")
    if version is None:
        raise InputError(f"{file} was not written by mxlab")
    if version != FORMAT_VERSION:
        raise InputError(f"{file} has format version {version}, and this mxlab reads {FORMAT_VERSION}; upgrade mxlab")
    is_older_sweep = "label" in results and "setting" not in results.dims
    return (with_run_settings(results) if is_older_sweep else results).drop_encoding()


def claim(folder: Path, settings: Mapping[str, Any], also_writes: Iterable[str] = ()) -> None:
    """Make the folder this run's, unless it holds other work. A setting of None agrees with any."""
    files.writable_folder(folder)
    try:
        held = json.loads((folder / SETTINGS).read_bytes())
    except FileNotFoundError:
        held = {}
    except ValueError:
        held = None
    if not isinstance(held, dict) or ("format_version" not in held and (folder / SETTINGS).exists()):
        raise InputError(f"{folder / SETTINGS} is damaged or not mxlab's; give another out")
    if not held and (foreign := [name for name in (*OUTPUTS[:4], *also_writes) if (folder / name).exists()]):
        raise InputError(f"{folder} already has a {foreign[0]} that this run would replace; give another out")
    wanted = {"format_version": FORMAT_VERSION} | {name: value for name, value in settings.items() if value is not None}
    if different := [name for name, value in wanted.items() if held.get(name, value) != value]:
        listed = "; ".join(_HASHED.get(name) or f"{name} {held[name]}, not {wanted[name]}" for name in different)
        raise InputError(f"{folder} holds a run with other settings ({listed}); give another out")
    with files.replacing(folder / SETTINGS) as path:
        path.write_text(json.dumps(held | wanted, indent=1), "utf-8")


def _contents(results: xr.Dataset) -> set[tuple[str, ...]]:
    if "fingerprint" not in results:
        return {("unlike any other", str(id(results)))}
    own: set[tuple[str, ...]] = {(str(name),) for name in results.data_vars} | {(results.attrs.get("verb", ""),)}
    for run in runs.split(results):
        known, prints = rows.table(run.results)[["kl", "kl_predicted"]].notna(), run.results["fingerprint"].to_series()
        where = str(run), *(run.results.attrs.get(name, "") for name in ("model_fingerprint", "token_hash"))
        own |= {(*where, label, prints[label], column) for column in known for label in known.index[known[column]]}
    return own


def set_aside(folder: Path, results: xr.Dataset | None) -> None:
    """Move what is there into earlier/N, unless `results` holds all of it. A plan is copied, and stays."""
    present = [name for name in OUTPUTS if (folder / name).exists()]
    try:
        covered = results is not None and _contents(open_results(folder)) <= _contents(results)
    except InputError:
        covered = False
    if present and not covered:
        earlier = next(path for number in itertools.count(1) if not (path := folder / "earlier" / str(number)).exists())
        earlier.mkdir(parents=True)
        for name in present:
            (shutil.copy2 if name in (files.PLAN, files.PLAN_TABLES) else shutil.move)(folder / name, earlier / name)


def write_data(folder: Path, results: xr.Dataset) -> None:
    large = {
        name: {"zlib": True, "complevel": 1}
        for name, x in results.data_vars.items()
        if x.size > 4096 and x.dtype.kind == "f"
    }
    # HDF5 can crash the process on a write error, so it writes to memory.
    image = io.BytesIO()
    results.to_netcdf(image, engine="h5netcdf", encoding=large)
    (folder / DATASET).write_bytes(image.getbuffer())
    frame = display.table(results)
    if is_comparison(results):
        frame = frame.reset_index()
    else:
        frame = frame.assign(configuration=frame.index.get_level_values(-1)).reset_index(frame.index.names[:-1])
    (folder / CSV).write_text(display.as_csv(frame), "utf-8")
