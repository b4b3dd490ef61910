"""Labels beside points, placed so that none touches another, a point or the frame."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from mxlab.plots.style import GREY, plain

MOST_LABELS = 24
# Offsets in points, nearest first.
_OFFSETS = [
    (radius * math.cos(angle), radius * math.sin(angle))
    for radius in (7, 12, 18, 28, 44, 64, 90)
    for angle in np.radians([0, 35, -35, 180, 145, 215, 65, -65, 115, 245])
]


def place(ax: Axes, labelled: Sequence[tuple[str, float, float]], obstacles: np.ndarray) -> None:
    """Label points in order of priority; one with no free spot stays bare. `obstacles` are data points [n, 2]."""
    figure = ax.get_figure(root=True)
    assert figure
    figure.draw_without_rendering()
    scale, frame = ax.figure.dpi / 72, ax.get_window_extent().padded(-2)
    points, taken = ax.transData.transform(obstacles), list[Bbox]()
    for text, x, y in labelled[:MOST_LABELS]:
        line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.4, "shrinkA": 0, "shrinkB": 3}
        note = ax.annotate(plain(text, 34), (x, y), (0, 0), textcoords="offset points", fontsize=7.5, in_layout=False)
        # Text sets a little wider at some resolutions.
        width, height = np.multiply(note.get_window_extent().size, [1.1, 1])
        note.remove()
        anchor = ax.transData.transform((x, y))
        for dx, dy in _OFFSETS:
            left, middle = anchor + scale * np.array([dx, dy]) - [width * (dx < 0), 0]
            box = Bbox.from_bounds(left, middle - height / 2, width, height)
            inside = frame.contains(*box.min) and frame.contains(*box.max)
            leader = np.linspace(anchor, anchor + scale * np.array([dx, dy]), 12)
            crossed = any(box.padded(2 * scale).overlaps(other) or other.count_contains(leader) for other in taken)
            if inside and not crossed and not box.padded(2.2 * scale).count_contains(points):
                line["relpos"] = (float(dx < 0), 0.5)
                side: dict[str, Any] = {
                    "ha": "right" if dx < 0 else "left",
                    "va": "center",
                    "fontsize": 7.5,
                    "in_layout": False,
                }
                arrow = line if math.hypot(dx, dy) > 13 else None
                ax.annotate(plain(text, 34), (x, y), (dx, dy), textcoords="offset points", arrowprops=arrow, **side)
                taken.append(box)
                points = np.concatenate([points, leader[2:]]) if arrow else points
                break
