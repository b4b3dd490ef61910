"""One look for all plots."""

import functools
import io
import textwrap
import zlib
from collections.abc import Callable
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

# Okabe and Ito's colours without the yellow, then three of Paul Tol's: all stay apart under colour blindness.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#332288", "#999933", "#882255", "#333333")
MARKERS = "osD^vP<>Xh"
LINES = ("-", "--", ":", "-.")
FILLS = ("full", "left", "bottom", "right", "top")
MOST_LINES = 12
SEQUENTIAL, GREY = "YlGnBu", "#777777"
_COMMON = ("mxfp4", "nvfp4", "q4_0", "mxfp8", "rocmfp4", "mxfp6", "q8_0", "iq4_nl", "turboquant4", "mixed")
_SAME = {"mxfp8_e4m3": "mxfp8", "mxfp6_e2m3": "mxfp6"}
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 3,
    "text.usetex": False,
    "text.parse_math": True,
}
_Arguments = ParamSpec("_Arguments")


class Plot(Figure):
    """A Figure that a notebook shows by itself, and that pyplot doesn't hold on to."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


def styled(draw: Callable[_Arguments, Any]) -> Callable[_Arguments, Figure]:
    @functools.wraps(draw)
    def in_style(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Figure:
        with mpl.rc_context(_STYLE):
            return draw(*arguments, **options).figure.figure

    return in_style


def panels(ax: Axes | None, count: int = 1, width: float = 6.4, height: float = 4.2) -> list[Axes]:
    """The caller's axes, or `count` new ones side by side."""
    if ax is not None:
        return [ax]
    return _grid(1, count, width, height)


def stacked_panels(count: int) -> list[Axes]:
    return _grid(count, 1, 8.0, 4.2)


def _grid(rows: int, columns: int, width: float, height: float) -> list[Axes]:
    figure = Plot((width * columns, height * rows), layout="constrained")
    FigureCanvasAgg(figure)
    return list(figure.subplots(rows, columns, squeeze=False).flat)


def numbered_by(axis: Axis, labels: Any) -> None:
    """For marks at 0, 1, 2, … that stand for these labels, which a selection may have thinned."""
    axis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axis.set_major_formatter(lambda place, _: str(labels[int(place)]) if place in range(len(labels)) else "")


def plain(text: object, width: int = 44) -> str:
    """A user's text for a label: never mathematics, and wrapped."""
    lines = textwrap.wrap(str(text), width, max_lines=4, placeholder="…", break_on_hyphens=False)
    return "\n".join(lines).replace("$", r"\$")


def look(recipe: str) -> dict[str, Any]:
    """The colour and marker of a recipe's format, the same in every plot."""
    name = recipe.partition(":")[0].strip().lower()
    name = _SAME.get(name, name)
    if name in _COMMON:
        return {"color": PALETTE[_COMMON.index(name)], "marker": MARKERS[0]}
    marker, colour = divmod(zlib.crc32(name.encode()), len(PALETTE))
    return {"color": PALETTE[colour], "marker": MARKERS[1 + marker % (len(MARKERS) - 1)]}


def logarithmic(ax: Axes, which: str) -> None:
    """A log axis with plain numbers, close enough together to read a short range."""
    getattr(ax, f"set_{which}scale")("log")
    log_ticks(getattr(ax, f"{which}axis"))


def log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    steps = (1,) if high > 1e3 * low else (1, 2, 5) if high > 5 * low else None
    axis.set_major_locator(ticker.LogLocator(subs=steps) if steps else ticker.MaxNLocator(5))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def finish(ax: Axes, title: str, x: str, y: str, grid: bool = True, whole_x: bool = False) -> Axes:
    ax.set(title=title, xlabel=x, ylabel=y)
    if grid:
        ax.grid(color="#e6e6e6", linewidth=0.6)
    if whole_x:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def legend(ax: Axes, entries: dict[str, Any], most: int = 12) -> None:
    """Beside the axes, where it hides no data."""
    if entries:
        names = list(entries)[:most]
        title = f"first {most} of {len(entries)}" if len(entries) > most else None
        labels = [" " + plain(name, 36) for name in names]
        ax.legend([entries[name] for name in names], labels, loc="upper left", bbox_to_anchor=(1.01, 1), title=title)


def lines(ax: Axes, curves: dict[str, tuple[str, Any, Any]], **extra: Any) -> None:
    """Curves by name, as (recipe, x, y). Those of one colour differ in dashes."""
    entries, used = {}, list[str]()
    for name, (recipe, x, y) in list(curves.items())[:MOST_LINES]:
        own = look(recipe)
        turns, repeat = divmod(used.count(own["color"]), len(LINES))
        dashes, own = LINES[repeat], own | ({"marker": "x+1"[turns - 1], "markersize": 5} if turns else {})
        own.setdefault("markersize", 3)
        (entries[name],) = ax.plot(x, y, linestyle=dashes, linewidth=1.2, **own | extra)
        used.append(own["color"])
    legend(ax, entries | dict.fromkeys(list(curves)[MOST_LINES:]), MOST_LINES)
