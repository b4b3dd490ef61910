"""Plots of `compare`'s results."""

import re

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mxlab.errors import InputError
from mxlab.plots import style
from mxlab.plots.several import panel_for_each
from mxlab.plots.style import plain, styled
from mxlab.results.labels import PADDED

CAUSES = {"grid": "grid rounding", "scale": "scale rounding", "clipping": "clipping", "flush": "flush to zero"}
_SHADES = ("#d9d9d9", "#9e9e9e", "#332288", "#DDCC77")
MOST_TENSORS = 6


def _pooled(results: xr.Dataset, *factors: str) -> xr.DataArray:
    """The product of some variables, averaged over the tensors by their sizes."""
    if "nmse" not in results:
        raise InputError("this plot takes the results of compare")
    product = results[list(factors)].to_dataarray().prod("variable", skipna=False)
    return product.weighted(results["value_count"].fillna(0)).mean("tensor") if "tensor" in product.dims else product


@styled
@panel_for_each
def error_by_cause(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Each format's squared error, split by cause, with its size and SQNR."""
    total = _pooled(results, "nmse")
    (ax,) = style.panels(ax, 1, 8.0, 1.4 + 0.3 * len(total))
    places, left, entries = np.arange(len(total)), np.zeros(len(total)), {}
    for (cause, name), shade in zip(CAUSES.items(), _SHADES, strict=True):
        share = np.nan_to_num(
            100 * _pooled(results, "nmse", f"error_{cause}").values / np.where(total > 0, total, np.nan)
        )
        entries[name] = ax.barh(places, share, 0.72, left, color=shade)
        left += share
    bits = _pooled(results, "bits")
    quality = [f"{-10 * np.log10(error):.1f} dB" if error else "exact" for error in total.values]
    padded = _pooled(results, "padded").values if "padded" in results else np.zeros(len(total))
    formats = [name + PADDED if share else name for name, share in zip(total["format"].values, padded, strict=True)]
    names = zip(formats, bits.values, quality, strict=True)
    ax.set_yticks(places, [f"{plain(name, 60)}  {size:.2f} bits, {sqnr}" for name, size, sqnr in names])
    ax.set(xlim=(0, 100), ylim=(len(total) - 0.5, -0.5))
    style.legend(ax, entries)
    return style.finish(ax, "Where the error comes from", "share of squared error (%)", "", grid=False)


@styled
@panel_for_each
def block_size(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """SQNR against block length, with a curve for each recipe that was compared at several `block=N`."""
    curves: dict[str, dict[int, float]] = {}
    for recipe, error in _pooled(results, "nmse").to_series().items():
        if (match := re.search(r":block=(\d+)(?=:|$)", recipe)) and error > 0:
            curves.setdefault(recipe.replace(match[0], ""), {})[int(match[1])] = -10 * np.log10(error)
    curves = {recipe: dict(sorted(points.items())) for recipe, points in curves.items() if len(points) > 1}
    if not curves:
        raise InputError(
            "these results have no recipe at several block lengths, such as mxfp4:block=16 and mxfp4:block=32"
        )
    (ax,) = style.panels(ax, 1, 7.2)
    style.lines(
        ax, {recipe: (recipe, list(points), list(points.values())) for recipe, points in curves.items()}, markersize=4
    )
    lengths = sorted({length for points in curves.values() for length in points})
    ax.set_xscale("log", base=2)
    ax.set_xticks(lengths[:: -(-len(lengths) // 10)], [str(length) for length in lengths[:: -(-len(lengths) // 10)]])
    ax.minorticks_off()
    return style.finish(ax, "Error against block length", "block length (values)", "SQNR (dB)")


@styled
@panel_for_each
def channel_outliers(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Each channel's RMS over the median channel's, for the tensors with the largest outliers."""
    if "channel_rms" not in results or "channel" not in results.dims:
        raise InputError("this plot takes the results of compare, with their channels")
    rms = results["channel_rms"] if "tensor" in results.dims else results["channel_rms"].expand_dims(tensor=["tensor"])
    relative = (rms / rms.median("channel")).where(rms > 0)
    relative = relative.where(np.isfinite(relative)).dropna("tensor", how="all")
    if not relative.size:
        raise InputError("these tensors have no channels to show")
    (ax,) = style.panels(ax, 1, 8.0)
    entries = {}
    worst = relative["tensor"].values[np.argsort(-relative.max("channel").values)[:MOST_TENSORS]]
    for name, colour in zip((name for name in relative["tensor"].values if name in worst), style.PALETTE, strict=False):
        own = relative.sel(tensor=name).dropna("channel")
        (entries[name],) = ax.plot(own["channel"], own, color=colour, linewidth=0.9)
    style.logarithmic(ax, "y")
    style.legend(ax, entries)
    return style.finish(ax, "Channel outliers", "channel", "RMS (× the median channel's)", whole_x=True)
