"""Plots of where a recipe hurts: by layer, head, channel and token."""

import re

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colors
from matplotlib.axes import Axes

from mxlab.errors import InputError, unknown
from mxlab.plots import style
from mxlab.plots.configurations import KL, main_recipe
from mxlab.plots.several import panel_for_each
from mxlab.plots.style import GREY, plain, styled
from mxlab.results.labels import BASELINE
from mxlab.results.restore import LOST
from mxlab.results.rows import marked, table
from mxlab.results.schema import MIXED, NONE
from mxlab.sites import VOCABULARY_SITES

BREAKDOWNS = ("layer", "head", "channel", "tensor", "position")
POSITION_BINS = 16
# The first tokens draw attention as no others do.
SINK_TOKENS = 4


def _variable(results: xr.Dataset, *names: str) -> xr.DataArray:
    """The first of the variables that has values."""
    for name in names:
        if name in results and results[name].notnull().any():
            return results[name]
    is_predicted = "kl_predicted" in results and results["kl_predicted"].notnull().any()
    lacks_prediction = all(name.startswith("predicted") for name in names) and not is_predicted
    advice = "; use method=predict or method=both" if lacks_prediction else ""
    raise InputError(f"these results have no {names[0]}{advice}")


def _terms(results: xr.Dataset, variable: xr.DataArray) -> dict[tuple[str, str], xr.DataArray]:
    """A per-layer variable for each site and recipe, from the first configuration that has the pair."""
    found: dict[tuple[str, str], xr.DataArray] = {}
    for label, row in table(results).iterrows():
        for site in variable["site"].values:
            key = site, row[site] if row[site] != MIXED else f"{MIXED}: {label}"
            if row[site] != NONE and key not in found and site not in VOCABULARY_SITES:
                own = variable.sel(configuration=label, site=site)
                found |= {key: own} if own.notnull().any() else {}
    return found


def _in_use(rows: pd.DataFrame, variable: xr.DataArray) -> xr.DataArray:
    """A selection of configurations leaves the terms of the others' recipes behind."""
    used = [
        [
            bool(rows[site].isin([recipe.partition(" in the basis of ")[0], MIXED, LOST]).any())
            for site in variable["site"].values
        ]
        for recipe in variable["recipe"].values
    ]
    return variable.where(xr.DataArray(used, dims=("recipe", "site")))


def _name(rows: pd.DataFrame, site: str, recipe: str) -> str:
    return f"{site}={marked(rows, site, recipe)}"


def _binned(curve: xr.DataArray, alone: int = 0) -> xr.DataArray:
    """Means over runs of positions, after the first `alone`, which stay as they are."""
    curve = curve.dropna(curve.dims[0]) if curve.notnull().any() else curve
    (name,), length = curve.dims, curve.size
    edges = np.unique(
        [*range(min(alone, length)), *np.linspace(min(alone, length), length, POSITION_BINS + 1, dtype=int)]
    )
    positions, values = (np.add.reduceat(x.values, edges[:-1]) / np.diff(edges) for x in (curve[name], curve))
    return xr.DataArray(values, {name: positions})


def _image(ax: Axes, cells: xr.DataArray, site: str | None, recipe: str | None) -> tuple[str, str]:
    """A layer × something map of one recipe at one site: by default, the pair with the most KL, which it returns."""
    totals = (
        cells.sum([name for name in cells.dims if name not in ("site", "recipe")], min_count=1).to_series().dropna()
    )
    pairs = [(r, s) for r, s in totals.sort_values(ascending=False).index if site in (None, s) and recipe in (None, r)]
    if not pairs:
        raise InputError(f"no prediction of {cells.name} for site {site} and recipe {recipe}")
    own = cells.sel(recipe=pairs[0][0], site=pairs[0][1])
    across = str(own.dims[-1])
    own = own.dropna(across, how="all")
    top = float(own.max())
    image = ax.imshow(
        own.T.clip(top / 1e3), style.SEQUENTIAL, colors.LogNorm() if top > 0 else None, aspect="auto", origin="lower"
    )
    bar = ax.figure.colorbar(image, ax=ax, label=f"predicted {KL}")
    style.log_ticks(bar.ax.yaxis)
    if across == "tensor":
        ax.set_yticks(range(own.sizes[across]), [plain(name) for name in own[across].values])
    else:
        style.numbered_by(ax.yaxis, own[across].values)
    style.numbered_by(ax.xaxis, own["layer"].values)
    return pairs[0][1], pairs[0][0]


@styled
@panel_for_each
def sensitivity(
    results: xr.Dataset, ax: Axes | None = None, by: str = "layer", site: str | None = None, recipe: str | None = None
) -> Axes:
    """Where recipes hurt: predicted KL by "layer", "head", "channel", "tensor" or "position".

    Without predictions, "layer" shows measured SQNR. `site` and `recipe` narrow the choice.
    """
    if by not in BREAKDOWNS:
        raise unknown("breakdown", by, BREAKDOWNS)
    variable = _variable(results, f"predicted_by_{by}", *(["sqnr"] if by == "layer" else []))
    (ax,), rows = style.panels(ax, 1, 8.0), table(results)
    variable = _in_use(rows, variable) if "recipe" in variable.dims else variable
    if by in ("head", "channel", "tensor"):
        title = plain(_name(rows, *_image(ax, variable, site, recipe)), 70)
        return style.finish(ax, title, "layer", by, grid=False, whole_x=True)
    if by == "layer":
        terms = _terms(results, variable)
    else:
        terms = {
            (s, r): _binned(variable.sel(site=s, recipe=r), SINK_TOKENS)
            for s in variable["site"].values
            for r in variable["recipe"].values
        }
    wanted = {
        key: y for key, y in terms.items() if site in (None, key[0]) and recipe in (None, key[1]) and (y > 0).any()
    }
    if not wanted:
        raise InputError(f"these results have nothing by {by} for site {site} and recipe {recipe}")
    curves = {
        _name(rows, s, r): (r, y[y.dims[0]], y.where(y > 0) if variable.name != "sqnr" else y)
        for (s, r), y in wanted.items()
    }
    style.lines(ax, curves)
    if variable.name == "sqnr":
        return style.finish(ax, "Tensor error by layer", "layer", "SQNR (dB)", whole_x=True)
    style.logarithmic(ax, "y")
    across, each = ("layer", "") if by == "layer" else ("position of the quantized token", " per token")
    return style.finish(ax, f"Predicted KL by {by}", across, f"predicted {KL}{each}", whole_x=True)


@styled
@panel_for_each
def rotation_gain(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """By layer, how much each rotated recipe gains over the same one unrotated: in predicted KL, or else in SQNR."""
    variable = _variable(results, "predicted_by_layer", "sqnr")
    terms, curves = _terms(results, variable), {}
    for (site, recipe), rotated in terms.items():
        bare = re.sub(r":(rotate=[^:]*|signs)", "", recipe)
        if bare != recipe and (site, bare) in terms:
            before = terms[site, bare]
            gain = rotated - before if variable.name == "sqnr" else 10 * np.log10(before / rotated)
            curves[_name(table(results), site, recipe)] = recipe, gain["layer"], gain
    if not curves:
        raise InputError("these results have no recipe both with and without a rotation")
    (ax,) = style.panels(ax, 1, 8.0)
    ax.axhline(0, color=GREY, linewidth=0.8)
    style.lines(ax, curves)
    measure = "SQNR" if variable.name == "sqnr" else "predicted KL"
    return style.finish(
        ax, "Rotation helps above the line and harms below it", "layer", f"gain in {measure} (dB)", whole_x=True
    )


@styled
@panel_for_each
def bit_allocation(results: xr.Dataset, ax: Axes | None = None, configuration: str | None = None) -> Axes:
    """Bits by layer and site for one configuration: by default the last plan, as `optimize` chose it."""
    rows = table(results)
    if rows.empty:
        raise InputError("these results have no configuration")
    label = configuration or max(rows.index[::-1], key=lambda own: (own == "plan=optimized", own.startswith("plan=")))
    if label not in rows.index:
        raise unknown("configuration", label, rows.index)
    bits, entries = _variable(results, "bits_by_layer").sel(configuration=label), {}
    (ax,) = style.panels(ax, 1, 7.2, 3.6)
    sites = [site for site in bits["site"].values if rows[site][label] != NONE and bits.sel(site=site).notnull().any()]
    for index, site in enumerate(sites):
        width = 0.84 / len(sites)
        centres = np.arange(bits.sizes["layer"]) + (index - (len(sites) - 1) / 2) * width
        entries[site] = ax.bar(centres, bits.sel(site=site), width, color=style.PALETTE[(6, 5, 7, 8, 9)[index % 5]])
    ax.set_xlim(-0.6, bits.sizes["layer"] - 0.4)
    style.numbered_by(ax.xaxis, bits["layer"].values)
    style.legend(ax, entries)
    return style.finish(ax, plain(label, 70), "layer", "size (bits per value)", whole_x=True)


@styled
@panel_for_each
def kl_by_position(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Measured KL along the context, in bins: a rising line means that error builds up."""
    variable, curves = _variable(results, "kl_by_position"), {}
    for label, row in table(results).drop(BASELINE, errors="ignore").query("kl > 0").iterrows():
        if (curve := _binned(variable.sel(configuration=label))).notnull().any():
            curves[str(label)] = main_recipe(row), curve["position"], curve
    if not curves:
        raise InputError("these results have no measured KL")
    (ax,) = style.panels(ax, 1, 8.0)
    style.lines(ax, curves)
    style.logarithmic(ax, "y")
    return style.finish(ax, "KL along the context", "position in the chunk (tokens)", KL, whole_x=True)
