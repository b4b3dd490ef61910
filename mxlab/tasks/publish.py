"""Writing a results folder."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock
import xarray as xr

from mxlab import files
from mxlab.errors import InputError
from mxlab.results import folder
from mxlab.results.schema import is_comparison


def publish(out: Path, results: xr.Dataset, also: Callable[[Path], None] | None = None) -> None:
    """The data first, then plots and the report. `also(folder)` writes more files, in place of any that are there.

    The last results stay where they are until the new data is whole on the disk.
    """
    from mxlab.plots import gallery, report

    (out / folder.PIECES).mkdir(exist_ok=True)
    with filelock.FileLock(out / folder.PIECES / "lock"):
        with tempfile.TemporaryDirectory(prefix=files.PARTIAL, dir=out) as staging:
            try:
                folder.write_data(Path(staging), results)
                if also:
                    also(Path(staging))
            except OSError as error:
                raise InputError(
                    f"can't write the results to {out}: {error.strerror or error}. What was there is untouched, "
                    "and the same run will resume from its finished pieces"
                ) from None
            folder.set_aside(out, None if also else results)
            for path in Path(staging).iterdir():
                path.replace(out / path.name)
        images = gallery.write_plots([results], out / folder.PLOTS)
        if not is_comparison(results):
            with files.replacing(out / folder.REPORT) as path:
                path.write_text(report.render(results, images), "utf-8")
