"""Writing a results folder."""

from collections.abc import Callable
from pathlib import Path

import filelock
import xarray as xr

from mxlab import files
from mxlab.results import folder


def publish(out: Path, results: xr.Dataset, also: Callable[[], None] | None = None) -> None:
    """The data first, then plots and the report. `also` writes more files, in place of any that are there."""
    from mxlab.plots import gallery, report

    (out / folder.PIECES).mkdir(exist_ok=True)
    with filelock.FileLock(out / folder.PIECES / "lock"):
        folder.set_aside(out, None if also else results)
        if also:
            also()
        folder.write_data(out, results)
        images = gallery.write_plots([results], out / folder.PLOTS)
        if "format" not in results.coords:
            with files.replacing(out / folder.REPORT) as path:
                path.write_text(report.render(results, images), "utf-8")
