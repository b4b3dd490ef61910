"""Comparisons and captures."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import xarray as xr

import mxlab
from mxlab.formats.catalogue import CATALOGUE
from tests.helpers import assert_close, gaussian, nmse, weight_like

pytestmark = pytest.mark.slow
CAUSES = ["error_clipping", "error_flush", "error_scale", "error_grid"]


def test_figures_against_numpy():
    x = weight_like(64, 96)
    own, y = mxlab.compare(x, ["mxfp4"]).sel(format="mxfp4"), np.asarray(mxlab.fake_quantize(x, "mxfp4"))
    blocks, error = np.abs(x).reshape(-1, 32), ((x - y) ** 2).reshape(-1, 32)
    peaks = blocks.max(1, keepdims=True)
    expected = {
        "bits": 4.25,
        "sqnr": -10 * np.log10(nmse(x, y)),
        "max_error": np.abs(x - y).max(),
        "crest": np.mean(peaks[:, 0] / np.sqrt((blocks**2).mean(1))),
        "error_clipping": error[blocks > 1.5 * 2 ** np.floor(np.log2(peaks))].sum() / error.sum(),
        "error_flush": np.sum(x[y == 0] ** 2) / error.sum(),
    }
    assert {name: own[name].item() for name in expected} == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(own["channel_rms"], np.sqrt((x**2).mean(0)), rtol=1e-5)


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ([7.9, 4], "error_clipping"),
        ([6, 0.1], "error_flush"),
        ([5, 2.5, 1.25], "error_scale"),
        ([6, 2.4], "error_grid"),
    ],
)
def test_each_cause_by_itself(block, cause):
    assert mxlab.compare(np.pad(block, (0, 32 - len(block))), "mxfp4")[cause].item() == pytest.approx(1)


def test_causes_add_up_for_each_kind_of_format():
    names = list(
        {(type(entry.format.scheme), entry.steps): name for name, entry in CATALOGUE.items() if name != "none"}.values()
    )
    results = mxlab.compare(gaussian(130, 80), names)
    np.testing.assert_allclose(results[CAUSES].to_array().sum("variable"), 1, rtol=1e-5)
    assert (results[CAUSES].to_array() >= 0).all()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_extreme_sizes_and_nan(size):
    x = gaussian(8, 64)
    scaled = x * np.exp2(np.round(np.log2(size)), dtype=np.float32)
    assert mxlab.compare(scaled, "mxfp4")["sqnr"].item() == pytest.approx(mxlab.compare(x, "mxfp4")["sqnr"].item())
    scaled[0, 0] = np.nan
    spoiled = mxlab.compare(scaled, "mxfp4")
    assert spoiled["nonfinite"] == 32 and np.isnan(spoiled["sqnr"]) and np.isnan(spoiled["max_error"])


def test_files_of_each_kind_agree(tmp_path):
    x = weight_like(3, 40, 64)
    narrow, recipes = x.astype(ml_dtypes.bfloat16), ["nvfp4", "q4_0:rotate=32"]
    np.save(tmp_path / "fortran.npy", np.asfortranarray(x))
    np.save(tmp_path / "big.npy", x.astype(">f8"))
    np.save(tmp_path / "narrow.npy", narrow)
    np.savez_compressed(tmp_path / "many.npz", first=x, second=np.asfortranarray(x), ids=np.arange(5), step=3.0)
    safetensors.numpy.save_file({"weight": narrow}, tmp_path / "model.safetensors")
    results, expected = mxlab.compare(sorted(tmp_path.iterdir()), recipes), mxlab.compare(x, recipes)
    assert list(results["tensor"].values) == ["big", "fortran", "first", "second", "weight", "narrow"]
    assert results.attrs["skipped"] == "ids, step"
    for name in results["tensor"].values:
        xr.testing.assert_allclose(results.sel(tensor=name, drop=True), expected)


@pytest.mark.parametrize(("shape", "axis"), [((3, 50, 96), -1), ((96, 70), 0), ((2, 9600), -1)])
def test_slabs_give_the_whole_tensor_s_figures(monkeypatch, shape, axis):
    x, recipes = (
        weight_like(*shape),
        ["nvfp4:block=16x16", "mxfp4:block=24:rotate=32", "fp8", "int8", "q4_0:rotate=32:signs"],
    )
    monkeypatch.setattr("mxlab.engine.tensor_errors.SLAB_VALUES", 3000)
    expected = [nmse(x, mxlab.fake_quantize(x, recipe, axis)) for recipe in recipes]
    np.testing.assert_allclose(mxlab.compare(x, recipes, axis)["nmse"], expected, rtol=1e-4)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("x.npy", lambda path: np.save(path, np.array([Trap()])), "pickled"),
        ("x.npz", lambda path: np.savez(path, x=np.array([Trap()])), "pickled"),
        ("x.npy", lambda path: path.write_bytes(pickle.dumps(Trap())), "pickled"),
        ("x.pt", lambda path: path.write_bytes(pickle.dumps(Trap())), "pickled"),
        ("x.npy", lambda path: np.save(path, ["1.5", "2"]), "holds text"),
        ("x.npy", lambda path: np.save(path, np.zeros((0, 32))), "nothing to compare"),
        ("x.npy", lambda path: np.save(path, np.ones(999)) or path.write_bytes(path.read_bytes()[:500]), "truncated"),
        ("x.npz", lambda path: path.write_bytes(b"PK"), "not an .npz"),
        ("x.safetensors", lambda path: path.write_bytes(b"\xff" * 99), "not a safetensors"),
    ],
)
def test_bad_files(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.compare(tmp_path / name)


def test_a_capture_holds_what_transformers_computes(family, tmp_path):
    torch = pytest.importorskip("torch")
    from tests.helpers import experiment_of

    model, folder = family("llama")
    mxlab.capture(folder, context=64, chunks=2, layers=[1], out=tmp_path / "c.safetensors", quiet=True)
    captured, inputs = mxlab.load_tensors(tmp_path / "c.safetensors"), []
    with (
        torch.no_grad(),
        model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: inputs.append(x[0])),
    ):
        layer = model(input_ids=torch.tensor(experiment_of(folder).chunks)).past_key_values.layers[1]
    assert len(captured) == 7
    for name, expected in {
        "k": layer.keys.transpose(1, 2),
        "v": layer.values.transpose(1, 2),
        "mlp.hidden": inputs[0],
    }.items():
        assert_close(captured[f"layers.1.{name}"], expected)


@pytest.mark.real
def test_the_shipped_capture_is_what_its_command_makes(tmp_path):
    import shlex
    import sys

    from mxlab.checkpoints import safetensors_files
    from tests.helpers import run

    shipped = mxlab.bundled("data/capture.safetensors")
    assert shipped.stat().st_size < 3e6
    run(
        sys.executable,
        "-m",
        *shlex.split(safetensors_files.metadata(shipped)["command"])[:-1],
        tmp_path / "c.safetensors",
    )
    fresh = mxlab.load_tensors(tmp_path / "c.safetensors")
    for name, values in mxlab.load_tensors(shipped).items():
        assert_close(fresh[name], values, 2**-7)
