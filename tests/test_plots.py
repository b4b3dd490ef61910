"""Plots, tables and the report."""

import io
import itertools
import shutil

import matplotlib.figure
import matplotlib.text
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mxlab
from mxlab import plots
from mxlab.plots import gallery, report
from mxlab.results import display, rows, schema
from tests.helpers import SMALL, weight_like

ODD = r"=$\bad{$<img/src=x>&_|%"


def made_up(count, seed=0):
    """A K × V grid of about `count` cells, with figures that fall with size."""
    random, side = np.random.default_rng(seed), round(count**0.5)
    recipes = [f"{random.choice(['mxfp4', 'nvfp4', 'q5_0', 'mine'])}:rotate={2**i}:center:sink=1" for i in range(side)]
    bits, found = dict(zip(recipes, random.choice([4.25, 4.5, 5.5, 6.25, 8.5], side), strict=True)), []
    for k, v in itertools.product(recipes, repeat=2):
        kl = (4 ** -bits[k] + 4 ** -bits[v] / 5) * 30 * random.lognormal(0, 0.2)
        values = {"kv_bits": (bits[k] + bits[v]) / 2, "kl": kl, "kl_se": kl / 20, "nonfinite": 0}
        found.append(schema.Row(f"k={k} v={v}", "", {"k": k, "v": v}, {"k": k, "v": v}, values))
    return schema.dataset(found, {}, {}, {"model": "made up"})


@pytest.mark.parametrize("count", [4, 25, 500])
def test_labels_never_collide(count):
    frontier, heatmap = plots.frontier(made_up(count)), plots.heatmap(made_up(count))
    for figure, texts in (
        (frontier, frontier.axes[0].texts),
        (heatmap, [*heatmap.axes[0].texts, *heatmap.axes[0].get_yticklabels()]),
    ):
        figure.draw_without_rendering()
        boxes = [matplotlib.text.Text.get_window_extent(text) for text in texts]
        assert len(boxes) >= 3
        assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_a_label_without_a_line_is_nearest_to_its_own_mark():
    losses = dict(zip("abcdefgh", [0.289, 0.164, 0.157, 0.167, 0.168, 0.182, 0.176, 0.116], strict=True))
    found = [
        schema.Row(name, "", {"k": name}, {"k": name}, {"kv_bits": 4.5, "kl": kl, "kl_se": 0, "nonfinite": 0})
        for name, kl in losses.items()
    ]
    (ax,) = plots.frontier(schema.dataset(found, {}, {}, {})).axes
    ax.figure.draw_without_rendering()
    heights = {name: ax.transData.transform((4.5, kl))[1] for name, kl in losses.items()}
    assert len(ax.texts) == len(losses)
    for text in (text for text in ax.texts if text.arrow_patch is None):
        middle = text.get_window_extent().intervaly.mean()
        assert min(heights, key=lambda name: abs(heights[name] - middle)) == text.get_text()


def test_plots_draw_on_given_axes_and_keep_a_format_s_colour():
    figure = matplotlib.figure.Figure()
    colours = []
    for ax, seed in zip(figure.subplots(2), (0, 1), strict=True):
        assert plots.frontier([made_up(100, seed), made_up(16)], ax) is figure
        legend = ax.get_legend()
        colours.append(
            {
                text.get_text().strip(): line.get_color()
                for text, line in zip(legend.texts, legend.legend_handles, strict=True)
            }
        )
    assert colours[0]["nvfp4"] == colours[1]["nvfp4"] != colours[0]["mxfp4"]


@pytest.fixture(scope="module")
def odd(tiny, tmp_path_factory):
    """Results in which the model and a format have names full of markup."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("odd") / ODD.replace("/", " "))
    recipes = {
        "k": [ODD, f"{ODD}:rotate=32"],
        "v": "q8_0",
        "weights": "none,q8_0",
        "formats": {ODD: {"element": "int4"}},
    }
    return mxlab.sweep(folder, method="both", **recipes, **SMALL | {"chunks": 4})


def test_users_text_stays_text(odd, tmp_path):
    images = gallery.write_plots([odd], tmp_path, ["png"])
    assert len(images) == 11
    page = report.render(odd, images)
    assert (
        "<img/src" not in page
        and "&lt;img/src=x&gt;" in page
        and "http" not in page.replace("base64", "").split("<img")[0]
    )
    assert pd.read_csv(io.StringIO(display.as_csv(mxlab.table(odd))))["k"][1] == f"'{ODD}"
    assert r"=\$\\bad{\$\<img/src=x\>\&\_\|%" in (tmp_path / "table.md").read_text("utf-8")
    assert r"=\$\textbackslash{}bad\{\$\textless{}img/src=x\textgreater{}\&\_\textbar{}\%" in (
        tmp_path / "table.tex"
    ).read_text("utf-8")
    assert "&lt;img" in mxlab.summary(odd)._repr_html_()


def test_plots_of_a_comparison_show_its_figures():
    x = weight_like(32, 256)
    results = mxlab.compare({ODD: x}, ["mxfp4:block=16", "mxfp4:block=64"])
    np.testing.assert_allclose(plots.block_size(results).axes[0].lines[0].get_ydata(), results["sqnr"][0])
    assert sum(bar.get_width() for bar in plots.error_by_cause(results).axes[0].patches) == pytest.approx(200)
    rms = np.sqrt((x**2).mean(0))
    np.testing.assert_allclose(
        plots.channel_outliers(results).axes[0].lines[0].get_ydata(), rms / np.median(rms), rtol=1e-5
    )


def test_a_plot_of_several_tensors_weights_them_by_size():
    results = mxlab.compare({"matrix": weight_like(255, 32), "bias": np.ones(1)}, "mxfp4")
    (label,) = plots.error_by_cause(results).axes[0].get_yticklabels()
    assert f"{256 * 32 * 4.25 / (255 * 32 + 1):.2f} bits" in label.get_text()


def test_a_printed_summary_keeps_all_its_columns(odd):
    shown = mxlab.summary(odd)
    assert str(shown).splitlines()[0].split() == " ".join(shown.columns).split()


def test_the_answer_names_the_best_and_what_is_within_noise():
    swing = np.array([1.0, 3, 1, 3])
    by_chunk = {
        "best": swing,
        "tied": swing + np.array([0.5, -0.4, 0.5, -0.4]),
        "worse": swing + 0.02,
        "larger": swing / 2,
        "useless": swing,
    }
    sizes = {"larger": 6, "useless": 8}
    found = [
        schema.Row(
            name,
            "",
            {"k": name},
            {"k": name},
            {"kv_bits": sizes.get(name, 4), "kl": kl.mean(), "kl_by_chunk": kl, "nonfinite": 0},
        )
        for name, kl in by_chunk.items()
    ]
    choices = rows.choices(schema.dataset(found, {}, {}, {}), "kv_bits")
    assert [(choice.label, choice.ties) for choice in choices] == [("best", ["tied"]), ("larger", [])]


def test_results_of_a_newer_format_are_refused(odd, tmp_path):
    odd.assign_attrs(format_version=2).to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    with pytest.raises(mxlab.InputError, match="format version 2"):
        mxlab.open_results(tmp_path)


def sized(**points):
    """Made-up results from label=(bits, KL)."""
    found = [
        schema.Row(name, "", {"k": name}, {"k": name}, {"kv_bits": bits, "kl": kl, "nonfinite": 0})
        for name, (bits, kl) in points.items()
    ]
    return schema.dataset(found, {}, {}, {})


def test_sizes_that_differ_by_a_tensor_scale_get_a_plain_axis():
    (ax,) = plots.frontier(sized(nvfp4=(4.50006, 0.188), q4_0=(4.5, 0.205))).axes
    ax.figure.draw_without_rendering()
    assert not ax.xaxis.get_offset_text().get_text()
    assert all(4 < float(label.get_text()) < 5 for label in ax.get_xticklabels())
    assert np.ptp(ax.get_xlim()) > 0.4


def test_the_front_s_line_passes_through_no_loser():
    (ax,) = plots.frontier(sized(small=(4.25, 0.4), loser=(4.5, 0.2), best=(4.5, 0.1), large=(6, 0.01))).axes
    (line,) = (line.get_xydata() for line in ax.lines if line.get_linestyle() == "-")
    segments = [pair.tolist() for pair in np.stack([line[:-1], line[1:]], 1) if np.isfinite(pair).all()]
    assert segments == [[[4.25, 0.4], [4.5, 0.4]], [[4.5, 0.1], [6, 0.1]]]


def test_a_slice_of_joined_results_has_its_own_title():
    runs = [sized(q4_0=(4.5, kl)).assign_attrs(model=name) for name, kl in (("first", 0.1), ("second", 0.2))]
    joined = xr.concat(list(map(schema.with_run_settings, runs)), "run")
    assert [plots.frontier(joined.isel(run=i)).axes[0].get_title("left") for i in (0, 1)] == ["first", "second"]
