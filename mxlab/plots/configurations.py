"""Plots with a mark for each configuration."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mxlab.errors import InputError, unknown
from mxlab.plots import labels, style
from mxlab.plots.several import Runs, named, panel_for_each
from mxlab.plots.style import GREY, look, plain, styled
from mxlab.results import rows as result_rows
from mxlab.results.display import figure
from mxlab.results.labels import BASELINE, PADDED
from mxlab.results.schema import AXES, NONE, SUMMARIES
from mxlab.sites import SITES

KL = "KL divergence (nats)"
MOST_CELLS = 40
# As a share of the largest size.
LEAST_SIZE_RANGE = 0.1
_RING: dict[str, Any] = {"marker": "o", "markersize": 11, "markerfacecolor": "none", "markeredgecolor": GREY}


def main_recipe(row: pd.Series, first: Sequence[str] = ()) -> str:
    return next((row[site] for site in (*first, *SITES) if row[site] != NONE), NONE)


def _format_name(row: pd.Series, first: Sequence[str] = ()) -> str:
    return main_recipe(row, first).partition(":")[0] + (PADDED if row["padded"] else "")


def _interval(rows: pd.DataFrame, measured: bool) -> np.ndarray:
    if measured:
        return np.nan_to_num([rows["kl_se"], rows["kl_se"]])
    return np.nan_to_num(
        [rows["kl_predicted"] - rows["kl_predicted_low"], rows["kl_predicted_high"] - rows["kl_predicted"]]
    )


def _format_key(name: str) -> Line2D:
    return Line2D([], [], linestyle="", **look(name))


def _run_look(number: int, runs: Mapping[str, xr.Dataset]) -> dict[str, Any]:
    """Colour and shape stand for a format, so runs that share a plot differ in how a mark is filled."""
    return {"fillstyle": style.FILLS[number % len(style.FILLS)], "markersize": 7 if len(runs) > 1 else 5}


def _marks(
    ax: Axes, rows: pd.DataFrame, size: str, x: pd.Series, run_look: dict[str, Any], entries: dict[str, Line2D]
) -> None:
    formats = [_format_name(row, result_rows.SIZES.get(size, ())) for _, row in rows.iterrows()]
    for (name, measured), part in rows.groupby([np.array(formats), rows["kl"].notna()], sort=False):
        own = look(str(name)) | run_look
        faint: dict[str, Any] = {} if measured else {"markerfacecolor": "none", "alpha": 0.5 if len(rows) > 40 else 0.9}
        bars = _interval(part, bool(measured)) if measured or len(rows) <= 40 else None
        ax.errorbar(x[part.index], result_rows.best_kl(part), bars, linestyle="", elinewidth=0.8, **own, **faint)
        entries.setdefault(str(name), _format_key(str(name)))


def _treads(sizes: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """[segment, end, (x, y)]: from each point of the front to the next size. A riser would cross that size's losers."""
    return np.stack([np.column_stack([ends, losses[:-1]]) for ends in (sizes[:-1], sizes[1:])], 1)


def _size_axis(ax: Axes) -> None:
    """Plain numbers, and wide enough that a tensor scale's few bits don't look like a difference."""
    low, high = ax.get_xlim()
    middle, half = (low + high) / 2, max((high - low) / 2, LEAST_SIZE_RANGE * high / 2)
    ax.set_xlim(middle - half, middle + half)
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))


def _frontier_panel(
    ax: Axes, runs: dict[str, xr.Dataset], size: str
) -> tuple[list[tuple[str, float, float]], np.ndarray, np.ndarray]:
    """Returns what labels.place takes."""
    entries: dict[str, Line2D] = {}
    keys: dict[str, Line2D] = {}
    of_runs: dict[str, Line2D] = {}
    ranked, marks, lines, hidden = [], [np.zeros((0, 2))], [np.zeros((0, 2))], 0
    for number, (run, results) in enumerate(runs.items()):
        rows = result_rows.comparable(result_rows.table(results), size)
        drawable = (result_rows.best_kl(rows) > 0) & np.isfinite(result_rows.best_kl(rows) + rows[size])
        rows, hidden = rows[drawable], hidden + int((~drawable).sum())
        if rows.empty:
            continue
        x, kl = rows[size] / (1e6 if size.endswith("bytes") else 1), result_rows.best_kl(rows)
        _marks(ax, rows, size, x, _run_look(number, runs), entries)
        trusted = result_rows.contenders(rows).index
        front = trusted[result_rows.pareto(x[trusted].to_numpy(), kl[trusted].to_numpy())[::-1]]
        line: dict[str, Any] = {"color": GREY, "linewidth": 1, "linestyle": style.LINES[number % len(style.LINES)]}
        treads = _treads(x[front].to_numpy(), kl[front].to_numpy())
        ax.plot(*np.pad(treads, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan).reshape(-1, 2).T, zorder=1, **line)
        ax.plot(x[front], kl[front], linestyle="", zorder=1, **_RING)
        if len(runs) > 1:
            of_runs[run] = Line2D([], [], marker="o", **line, **_run_look(number, runs))
        if len(front):
            keys["Pareto front"] = Line2D(
                [], [], linestyle="" if len(runs) > 1 else "-", color=GREY, linewidth=1, **_RING
            )
        if rows["kl"].isna().any():
            keys["predicted"] = Line2D([], [], linestyle="", marker="o", color=GREY, markerfacecolor="none")
        if "search_kl" in results and size in results["search_size"]:
            bits, losses = (results[name].sel(search_size=size).values for name in ("search_bits", "search_kl"))
            near = (np.abs(bits - x.iloc[-1]) <= 1) & (losses > 0)
            (keys["best plans on calibration text"],) = ax.plot(bits[near], losses[near], ":", color=GREY)
        shown = rows.index if len(rows) * len(runs) <= labels.MOST_LABELS else front
        ranked += [(label not in front, label, x[label], kl[label]) for label in shown]
        marks.append(np.column_stack([x, kl]))
        lines.append(np.linspace(treads[:, 0], treads[:, 1], 80).reshape(-1, 2))
    ax.margins(0.12, 0.1)
    if len(marks) > 1:
        style.logarithmic(ax, "y")
        _size_axis(ax)
    units, meaning = SUMMARIES[size]
    title = next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs"
    title += f" ({hidden} with zero or no KL not shown)" if hidden else ""
    style.finish(ax, plain(title, 70), f"{meaning} ({'MB' if units == 'bytes' else 'bits per value'})", KL)
    style.legend(ax, of_runs | keys | entries, 18)
    # Seeds that a recipe doesn't use give the very same point.
    labelled = list(dict.fromkeys(entry[1:] for entry in sorted(ranked, key=lambda entry: entry[0])))
    return labelled, np.concatenate(marks), np.concatenate(lines)


@styled
def frontier(results: Runs, ax: Axes | None = None, size: str | None = None) -> Axes:
    """KL against size, with standard errors and rings on the Pareto front. Hollow marks are predictions.

    `results` may be several runs. `size` is a column such as "kv_bits"; by default each quantized part gets a panel.
    """
    runs = named(results)
    if size is not None and size not in SUMMARIES:
        raise unknown("size", size, SUMMARIES)
    found = [name for run in runs.values() for name in result_rows.sizes_in_play(result_rows.table(run))]
    sizes = [size] if size else list(dict.fromkeys(found))
    axes = style.panels(ax, len(sizes), 7.6, 4.8)
    drawn = [_frontier_panel(own, runs, name) for own, name in zip(axes, sizes, strict=False)]
    for own, points in zip(axes, drawn, strict=True):
        labels.place(own, *points)
    return axes[0]


def _ticks(names: Sequence[str]) -> tuple[range, list[str]]:
    every = range(0, len(names), -(-len(names) // MOST_CELLS))
    return every, [plain(names[index], 60 if len(names) > 8 else 26) for index in every]


@styled
@panel_for_each
def heatmap(
    results: xr.Dataset, ax: Axes | None = None, value: str | None = None, rows: str = "k", columns: str = "v"
) -> Axes:
    """One figure over two sites' recipes: by default KL, predicted where the sweep didn't measure all.

    Any other site is held at "none" or, where that has no results, at its first recipe.
    """
    if not {rows, columns} <= set(results.dims):
        raise InputError(f"a heat map needs results with recipes for both {rows} and {columns}")
    complete = (results["kl"].notnull() | results["kl_predicted"].isnull()).all()
    value = value or ("kl" if complete else "kl_predicted")
    table = result_rows.table(results)
    grid, held = results[value].where(results["label"] != BASELINE), []
    for axis in (axis for axis in AXES if axis in grid.dims and axis not in (rows, columns)):
        grid = grid.isel({axis: int(grid.count([other for other in grid.dims if other != axis]).values.argmax())})
        if grid[axis].item() != NONE:
            held.append(f", {axis}={result_rows.marked(table, axis, grid[axis].item())}")
    grid = grid.transpose(rows, columns).dropna(rows, how="all").dropna(columns, how="all")
    if not grid.size:
        raise InputError(f"these results have no {value} over {rows} and {columns}")
    cells, (tall, wide) = grid.values, np.minimum(grid.shape, MOST_CELLS)
    (ax,) = style.panels(ax, 1, 4.2 + wide * (0.75 if wide <= 8 else 0.5), 2.2 + tall * (0.5 if tall <= 8 else 0.3))
    positive = cells[np.isfinite(cells) & (cells > 0)]
    scale = (
        colors.LogNorm(positive.min(), positive.max())
        if positive.size and positive.max() > 8 * positive.min()
        else None
    )
    image = ax.imshow(cells, style.SEQUENTIAL, scale, aspect="auto")
    units, meaning = SUMMARIES[value]
    bar = ax.figure.colorbar(image, ax=ax, label=f"{meaning} ({units})", format="%g")
    if scale:
        style.log_ticks(bar.ax.yaxis)
    slant: dict[str, Any] = {"rotation": 30 if wide <= 8 else 60, "ha": "right", "rotation_mode": "anchor"}
    across, down = ([result_rows.marked(table, site, name) for name in grid[site].values] for site in (columns, rows))
    ax.set_xticks(*_ticks(across), **slant)
    ax.set_yticks(*_ticks(down))
    for (row, column), cell in np.ndenumerate(cells) if max(cells.shape) <= 20 else ():
        dark = cell > 0 and np.asarray(image.norm(cell)) > 0.55
        text = figure(cell, 2 if wide > 8 and value.startswith("kl") else 3 if value.startswith("kl") else 4)
        ax.text(
            column,
            row,
            text,
            ha="center",
            va="center",
            fontsize=8 if wide <= 8 else 6,
            color="white" if dark else "black",
        )
    title = plain(next(iter(named(results))) + "".join(held), 50)
    return style.finish(ax, title, f"{columns.capitalize()} recipe", f"{rows.capitalize()} recipe", grid=False)


@styled
def predicted_vs_measured(results: Runs, ax: Axes | None = None) -> Axes:
    """Each prediction with its interval, against the measurement. Points on the diagonal agree."""
    runs, keys, entries, ratios = named(results), {}, {}, []
    (ax,) = style.panels(ax, 1, 6.4, 4.8)
    for number, (run, own) in enumerate(runs.items()):
        rows = result_rows.table(own).query("kl > 0 and kl_predicted > 0")
        for name, part in rows.groupby(np.array([_format_name(row) for _, row in rows.iterrows()]), sort=False):
            errors = _interval(part, False), _interval(part, True)
            ax.errorbar(
                part["kl"],
                part["kl_predicted"],
                *errors,
                linestyle="",
                elinewidth=0.6,
                **look(str(name)) | _run_look(number, runs),
            )
            entries[str(name)] = _format_key(str(name))
        if len(runs) > 1:
            keys[run] = Line2D([], [], linestyle="", marker="o", color=GREY, **_run_look(number, runs))
        ratios += list(rows["kl_predicted"] / rows["kl"])
    if not ratios:
        raise InputError("these results have no configuration that is both predicted and measured; use method=both")
    style.logarithmic(ax, "x")
    style.logarithmic(ax, "y")
    ends = min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.plot(ends, ends, color=GREY, linewidth=0.8, zorder=1)
    ax.set(xlim=ends, ylim=ends)
    style.legend(ax, keys | entries, 18)
    title = f"The median prediction is off by {np.median(np.abs(np.array(ratios) - 1)):.0%}"
    return style.finish(ax, title, f"measured {KL}", f"predicted {KL}")
