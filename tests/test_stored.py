"""Files that a released mxlab wrote open whole, and its plans run from their saved tables."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import xarray as xr

import mxlab
from mxlab.plots import gallery

STORED = Path(__file__).parent / "stored" / "version-1"
RUN = {"context": 64, "chunks": 4, "calibration_chunks": 2, "quiet": True}


@pytest.mark.parametrize("name", ["sweep", "plan", "comparison"])
def test_results_open_whole(name):
    results, as_written = mxlab.open_results(STORED / name), xr.load_dataset(STORED / name / "results.nc")
    xr.testing.assert_identical(results[list(as_written.data_vars)], as_written)
    numbers = pd.read_csv(STORED / name / "results.csv").select_dtypes("number")
    np.testing.assert_allclose(mxlab.table(results)[numbers.columns], numbers, rtol=1e-12)
    assert len(mxlab.summary(results)) == len(numbers)
    assert {"frontier", "error_by_cause"} & dict(gallery.figures([results])).keys()


def test_a_plan_runs_from_its_saved_tables(monkeypatch):
    monkeypatch.delattr("mxlab.engine.calibration.Calibration._backward")
    monkeypatch.delattr("mxlab.engine.fitting.Fitter._fit")
    again = mxlab.sweep(STORED / "model", plan=STORED / "plan", **RUN)
    # Another CPU flips a few of the cache's roundings.
    assert again["kl"][-1] == pytest.approx(pd.read_csv(STORED / "plan" / "results.csv")["kl"].iloc[-1], rel=0.1)
    assert again.attrs["seed"] == 3


def test_a_capture_opens_whole():
    tensors, as_written = (
        read(STORED / "capture.safetensors") for read in (mxlab.load_tensors, safetensors.numpy.load_file)
    )
    fresh = mxlab.capture(STORED / "model", context=16, layers=0, quiet=True)
    assert tensors.keys() == as_written.keys() == fresh.keys()
    for name, values in tensors.items():
        np.testing.assert_array_equal(values, as_written[name])
        np.testing.assert_allclose(values, fresh[name], atol=1e-4)


def test_a_new_run_in_an_old_folder_keeps_the_old_results(tmp_path):
    out = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    mxlab.sweep(STORED / "model", k="q8_0", out=out, **RUN)
    assert (out / "earlier/1/results.nc").read_bytes() == (STORED / "sweep/results.nc").read_bytes()
