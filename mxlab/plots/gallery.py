"""Every plot and table that some results allow, as files."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import matplotlib as mpl
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from mxlab import files, plots
from mxlab.errors import InputError
from mxlab.plots.layers import BREAKDOWNS
from mxlab.plots.several import named
from mxlab.results import display, rows
from mxlab.results.schema import MIXED, is_comparison, run_settings

IMAGE_TYPES = ("png", "svg", "pdf")
_UNDATED = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def _drawers(runs: Sequence[xr.Dataset]) -> dict[str, Callable[[], Figure]]:
    first = runs[0]
    if any(map(is_comparison, runs)):
        if len(runs) > 1:
            raise InputError("only sweeps can share a plot; plot a comparison by itself")
        return {
            draw.__name__: functools.partial(draw, first)
            for draw in (plots.error_by_cause, plots.block_size, plots.channel_outliers)
        }
    sizes = list(dict.fromkeys(size for run in runs for size in rows.sizes_in_play(display.table(run))))
    drawers = {
        "frontier" if size == sizes[0] else f"frontier_{size}": functools.partial(plots.frontier, runs, size=size)
        for size in sizes
    }
    drawers["predicted_vs_measured"] = functools.partial(plots.predicted_vs_measured, runs)
    if len(runs) == 1:
        searched = all(run_settings(run).get("verb") == "optimize" for run in named(first).values())
        if searched or MIXED in display.table(first).iloc[-1].to_numpy():
            drawers["bit_allocation"] = functools.partial(plots.bit_allocation, first)
        if not searched:
            drawers["heatmap"] = functools.partial(plots.heatmap, first)
        for draw in (plots.rotation_gain, plots.kl_by_position):
            drawers[draw.__name__] = functools.partial(draw, first)
        for by in BREAKDOWNS:
            drawers[f"sensitivity_{by}"] = functools.partial(plots.sensitivity, first, by=by)
    return dict(drawers)


def figures(runs: Sequence[xr.Dataset]) -> Iterator[tuple[str, Figure]]:
    for name, draw in _drawers(runs).items():
        # A plot refuses results that lack what it shows.
        with contextlib.suppress(InputError):
            yield name, draw()


def write_plots(runs: Sequence[xr.Dataset], folder: Path, types: Sequence[str] = IMAGE_TYPES) -> dict[str, bytes]:
    """Write the plots, and the table as Markdown and LaTeX. Returns each plot in the first of `types`."""
    files.writable_folder(folder)
    if len(runs) == 1:
        table = display.summary(runs[0])
    else:
        shown = {name: display.summary(run) for name, run in named(runs).items()}
        table = pd.concat(shown, names=["run"]).fillna("").reset_index("run")
    contents = {"table.md": display.as_markdown(table).encode(), "table.tex": display.as_latex(table).encode()}
    first = {}
    for name, figure in figures(runs):
        for kind in types:
            image = io.BytesIO()
            with mpl.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "mxlab"}):
                figure.savefig(image, format=kind, dpi=160, metadata=_UNDATED[kind])
            # One layout serves all types.
            figure.set_layout_engine("none")
            contents[f"{name}.{kind}"] = image.getvalue()
        first[name] = contents[f"{name}.{types[0]}"]
    for name, content in contents.items():
        with files.replacing(folder / name) as path:
            path.write_bytes(content)
    return first
