"""Models and seeds as dimensions, and whatever xarray makes of results."""

import functools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import mxlab
from mxlab import cli, plots
from mxlab.models import synthetic
from mxlab.plots import gallery
from tests.helpers import SMALL, edited, gaussian

RECIPES = {"k": "mxfp4,mxfp4:rotate=32:signs", "v": "q8_0", "plan": "kivi", "method": "both"}
SIGNED = "k=mxfp4:rotate=32:signs v=q8_0"
PLOTS = [plots.frontier, plots.heatmap, plots.predicted_vs_measured, plots.kl_by_position, plots.bit_allocation]
PLOTS += [functools.partial(plots.sensitivity, by=by) for by in ("layer", "head", "position")]


@pytest.fixture(scope="module")
def other(tiny, tmp_path_factory):
    return edited(
        synthetic.write_checkpoint(tmp_path_factory.mktemp("other") / "m"),
        tmp_path_factory.mktemp("other") / "flat",
        rope_theta=50.0,
    )


@pytest.fixture(scope="module")
def alone(tiny):
    return [mxlab.sweep(tiny, seed=seed, **RECIPES, **SMALL) for seed in (0, 1)]


def test_models_and_seeds_are_dimensions(tiny, other, alone, tmp_path, monkeypatch):
    every = gallery._drawers
    monkeypatch.setattr(gallery, "_drawers", lambda runs: {name: every(runs)[name] for name in ("frontier", "heatmap")})
    words = ["sweep", "--model", tiny, "--model", other, "--seed", "0,1", "--out", tmp_path, "--quiet"]
    words += [word for name, value in (RECIPES | {"context": 64, "chunks": 2}).items() for word in (f"--{name}", value)]
    done = CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)
    assert done.output.split()[:3] == ["model", "seed", "configuration"]
    results = mxlab.open_results(tmp_path)
    assert results["kl"].dims == ("model", "seed", "k", "v", "plan") and list(results["k"]) == list(alone[0]["k"])
    for seed in (0, 1):
        pd.testing.assert_frame_equal(mxlab.table(results.sel(model=str(tiny), seed=seed)), mxlab.table(alone[seed]))
    kl = mxlab.table(results)["kl"]
    assert kl[str(tiny), 0, SIGNED] != kl[str(tiny), 1, SIGNED] != kl[str(other), 1, SIGNED]
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "results.csv", index_col=["model", "seed", "configuration"])["kl"], kl
    )
    assert (
        len(set(results["run_settings"].sel(setting="model_fingerprint").values)) == 2
        and "--seed 0,1" in results.attrs["command"]
    )
    assert (tmp_path / "report.html").read_text().count("best configuration") == 4
    titles = [ax.get_title("left") for ax in plots.kl_by_position(results.mean("seed")).axes]
    assert [title.partition("\n")[0] for title in titles] == ["tiny", "flat"]
    assert plots.frontier(results.mean(["model", "seed"])).axes[0].get_title("left") == "mean of runs"


def test_every_model_is_checked_before_any_runs(tiny, monkeypatch):
    monkeypatch.setattr("mxlab.tasks.evaluate.evaluate", None)
    with pytest.raises(mxlab.InputError, match="there is no file or folder"):
        mxlab.sweep([tiny, tiny / "missing"], kv="q8_0", **SMALL)


def joined(runs):
    return xr.concat(runs, "run", join="outer")


def along_k(runs):
    parts = [runs[0].sel(k=names) for names in (["none", "mxfp4"], ["none", "mxfp4:rotate=32:signs"])]
    return xr.concat(parts, "k", data_vars="all")


RESHAPED = {
    "concat": (joined, lambda kl: [*kl[0], *kl[1]]),
    "concat, sel": (lambda runs: joined(runs).isel(run=1), lambda kl: kl[1]),
    "concat, mean": (lambda runs: joined(runs).mean("run"), lambda kl: (kl[0] + kl[1]) / 2),
    "concat along a site": (along_k, lambda kl: kl[0]),
    "a recipe": (lambda runs: runs[0].sel(k="mxfp4"), lambda kl: kl[0][1:2]),
    "a configuration": (lambda runs: runs[0].sel(configuration=SIGNED), lambda kl: kl[0][2:3]),
    "a site and layer": (lambda runs: runs[0].sel(site="k", layer=1), lambda kl: kl[0]),
    "mean of layers": (lambda runs: runs[0].mean("layer"), lambda kl: kl[0]),
}


@pytest.mark.parametrize("name", RESHAPED)
def test_tables_and_plots_take_what_xarray_leaves(name, alone):
    reshape, wanted = RESHAPED[name]
    results, kl = reshape(alone), [mxlab.table(run)["kl"].to_numpy() for run in alone]
    np.testing.assert_allclose(mxlab.table(results)["kl"], wanted(kl))
    assert set(mxlab.summary(results)["configuration"]) <= set(alone[0]["configuration"].values)
    for draw in PLOTS:
        assert draw(results).axes[0].has_data()


def test_a_mean_over_a_site_is_not_passed_off_as_a_configuration(alone):
    rows = mxlab.table(alone[0].sel(k=alone[0]["k"][1:], plan="none").mean("k"))
    assert list(rows.index) == ["k=* v=q8_0"] and rows["kl"].item() == pytest.approx(
        mxlab.table(alone[0])["kl"][1:3].mean()
    )


def test_runs_with_other_sites_join_and_runs_that_disagree_do_not_merge(tiny, alone):
    weights = mxlab.sweep(tiny, weights="q8_0", **SMALL)
    rows = mxlab.table(xr.concat([alone[0], weights], pd.Index(["cache", "weights"], name="study"), join="outer"))
    pd.testing.assert_frame_equal(rows.loc["weights"], mxlab.table(weights))
    assert len(rows.loc["cache"]) == 4
    with pytest.raises(mxlab.InputError, match="mixes runs with different sites"):
        mxlab.table(joined([alone[0], weights]).mean("run"))
    for method in ("measure", "predict"):
        runs = [mxlab.sweep(tiny, k="none,mxfp4", method=method, **more, **SMALL) for more in ({}, {"v": "none,q8_0"})]
        with pytest.raises(mxlab.InputError, match="mixes runs with different sites"):
            mxlab.table(joined(runs).mean("run"))
    with pytest.raises(mxlab.InputError, match="no longer say"):
        mxlab.summary(weights.mean())
    with pytest.raises(mxlab.InputError, match="join them along a new dimension"):
        mxlab.table(xr.concat(alone, "k", data_vars="all"))


def test_a_selected_layer_keeps_its_number(alone):
    ax = plots.sensitivity(alone[0].sel(layer=[1]), by="head").axes[0]
    assert ax.xaxis.get_major_formatter()(0, 0) == "1"


def test_comparisons_join_too():
    runs = [mxlab.compare({"x": gaussian(4, 64, seed=seed)}, "q4_0,mxfp4") for seed in (0, 1)]
    results = joined(runs)
    assert list(mxlab.table(results)["sqnr"]) == [value for run in runs for value in run["sqnr"].values.flat]
    for own in (results, results.mean("run"), results.sel(format="q4_0"), results.mean("tensor")):
        assert len(mxlab.summary(own)) == own["sqnr"].size
        assert plots.error_by_cause(own).axes[0].has_data() and plots.channel_outliers(own).axes[0].has_data()
