"""Labels beside points, placed so that none touches another, a point or the frame, or seems to name a neighbour."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from mxlab.plots.style import GREY, plain

MOST_LABELS = 24
# In points. From this distance on, a label has a line to its mark.
LEADER_FROM = 18
_OFFSETS = [
    (radius, radius * np.array([math.cos(angle), math.sin(angle)]))
    for radius in (7, 12, LEADER_FROM, 28, 44, 64, 90)
    for angle in np.radians([0, 180, 35, -35, 145, 215, 65, -65, 115, 245])
]
_TEXT: dict[str, Any] = {"textcoords": "offset points", "va": "center", "fontsize": 7.5, "in_layout": False}
_LEADER = {"arrowstyle": "-", "color": GREY, "linewidth": 0.4, "shrinkA": 0, "shrinkB": 3}


def _size(ax: Axes, text: str) -> np.ndarray:
    note = ax.annotate(text, (0, 0), (0, 0), xycoords="axes fraction", **_TEXT)
    # Text sets a little wider at some resolutions.
    size = np.multiply(note.get_window_extent().size, [1.1, 1])
    note.remove()
    return size


def place(ax: Axes, labelled: Sequence[tuple[str, float, float]], marks: np.ndarray, lines: np.ndarray) -> None:
    """Label marks in order of priority; one with no free spot stays bare. `marks` and `lines` are points [n, 2]."""
    # An Axes may sit in a subfigure, whose own `figure` is the whole one.
    ax.figure.figure.draw_without_rendering()
    scale, frame = ax.figure.dpi / 72, ax.get_window_extent().padded(-2)
    marks, taken = ax.transData.transform(marks), list[Bbox]()
    obstacles = np.concatenate([marks, ax.transData.transform(lines)])
    for label, x, y in labelled[:MOST_LABELS]:
        text, anchor = plain(label, 34), ax.transData.transform((x, y))
        width, height = _size(ax, text)
        neighbours = marks[np.abs(marks - anchor).max(1) > 1e-6]
        for radius, offset in _OFFSETS:
            spot, on_left, led = anchor + scale * offset, bool(offset[0] < 0), radius >= LEADER_FROM
            box = Bbox.from_bounds(spot[0] - width * on_left, spot[1] - height / 2, width, height)
            leader = np.linspace(anchor, spot, 12)
            inside = frame.contains(*box.min) and frame.contains(*box.max)
            crossed = any(box.padded(2 * scale).overlaps(other) or other.count_contains(leader) for other in taken)
            misleads = (np.hypot(*(neighbours - spot).T) < (8 if led else radius + 1) * scale).any()
            covers = box.padded(2.2 * scale).count_contains(obstacles) + box.padded(4 * scale).count_contains(
                neighbours
            )
            if inside and not (crossed or misleads or covers):
                arrow = _LEADER | {"relpos": (float(on_left), 0.5)} if led else None
                ax.annotate(text, (x, y), tuple(offset), arrowprops=arrow, ha="right" if on_left else "left", **_TEXT)
                taken.append(box)
                obstacles = np.concatenate([obstacles, leader[2:]]) if led else obstacles
                break
