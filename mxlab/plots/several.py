"""Several runs in one figure: their names, and a panel for each."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import xarray as xr
from matplotlib.axes import Axes

from mxlab.errors import InputError
from mxlab.plots import style
from mxlab.results import rows, runs
from mxlab.results.schema import run_settings

Runs = xr.Dataset | Sequence[xr.Dataset] | Mapping[str, xr.Dataset]
MOST_PANELS = 24
_SETTINGS = {"model": "{}", "text": "{}", "context": "context {}", "chunks": "{} chunks"}


def _short(value: Any) -> str:
    return str(value).rstrip("/").rpartition("/")[2]


def _keys(whole: xr.Dataset, run: runs.Run) -> list[str]:
    """A dimension without labels only numbers its runs."""
    return [f"{name}={value}" for name, value in run.keys.items() if name in whole.coords and name != "model"]


def named(given: Runs) -> dict[str, xr.Dataset]:
    """Single runs, by their models' names and what else sets them apart, numbered where those repeat."""
    if isinstance(given, Mapping) and not isinstance(given, xr.Dataset):
        found = [(name, run) for name, whole in given.items() for run in runs.split(whole)]
        return {", ".join(filter(None, [str(name), str(run)])): run.results for name, run in found}
    wholes = given if isinstance(given, Sequence) else [given]
    listed = [(whole, run, run_settings(run.results)) for whole in wholes for run in runs.split(whole)]
    shown = [key for key in _SETTINGS if key == "model" or len({own.get(key) for *_, own in listed}) > 1]
    names = []
    for whole, run, settings in listed:
        settings |= {"model": whole["model"].item()} if "model" in whole.coords and not whole["model"].ndim else {}
        settings |= {"model": run.keys["model"]} if "model" in whole.coords and "model" in run.keys else {}
        words = [_SETTINGS[key].format(_short(settings.get(key, "run"))) for key in shown]
        baseline = rows.quantized_baseline(run.results)
        names.append(", ".join(words + _keys(whole, run)) + (f" ({baseline})" if baseline else ""))
    return {f"{n} ({i + 1})" if names.count(n) > 1 else n: listed[i][1].results for i, n in enumerate(names)}


def panel_for_each(draw: Callable[..., Axes]) -> Callable[..., Axes]:
    """Lets a plot of one run take any number."""

    @functools.wraps(draw)
    def for_each(results: Runs, ax: Axes | None = None, *arguments: Any, **options: Any) -> Axes:
        found = named(results)
        if len(found) == 1:
            return draw(*found.values(), ax, *arguments, **options)
        if ax is not None or len(found) > MOST_PANELS:
            most = "one on a given ax" if ax is not None else f"up to {MOST_PANELS}"
            raise InputError(f"these are {len(found)} runs, and {draw.__name__} draws {most}; use sel or mean first")
        axes, refusals = style.stacked_panels(len(found)), []
        for own, (name, run) in zip(axes, found.items(), strict=True):
            try:
                title = draw(run, own, *arguments, **options).get_title("left")
            except InputError as error:
                refusals.append(error)
                title = style.plain(error, 70)
                own.set_axis_off()
            heading = style.plain(name, 70)
            own.set_title(heading if heading.startswith(title) else f"{heading}\n{title}")
        if len(refusals) == len(found):
            raise refusals[0]
        return axes[0]

    return for_each
