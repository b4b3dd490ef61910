"""Full disks, damaged pieces, files that change, and limits on memory."""

import os
import shutil
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pytest
import xarray as xr

import mxlab
from mxlab.engine.measure import Measurer
from mxlab.engine.store import Store
from mxlab.formats import executables
from mxlab.models import synthetic
from mxlab.models.model import open_model
from tests.helpers import SMALL, gaussian, run

pytestmark = pytest.mark.slow
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")


def rewrite(folder):
    """In place, with the same size and time of modification."""
    (shard,) = folder.glob("*.safetensors")
    before = shard.stat()
    with shard.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\0\0")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_checkpoint_that_changes_under_a_study(tiny, tmp_path):
    study = mxlab.Study(shutil.copytree(tiny, tmp_path / "m"), **SMALL)
    rewrite(tmp_path / "m")
    for method in (study.predict, study.measure):
        with pytest.raises(mxlab.InputError, match="has changed since it was opened"):
            method(k="q4_0")


def test_a_checkpoint_that_changes_during_a_run_leaves_no_piece(tiny, tmp_path, monkeypatch):
    folder, measure = shutil.copytree(tiny, tmp_path / "m"), Measurer.run
    monkeypatch.setattr(Measurer, "run", lambda *arguments: rewrite(folder) or measure(*arguments))
    with pytest.raises(mxlab.InputError, match="has changed since it was opened"):
        mxlab.sweep(folder, k="q4_0", out=tmp_path / "out", **SMALL)
    assert not list((tmp_path / "out").rglob("*.npz"))


def test_an_edit_through_a_hub_cache_link_changes_the_fingerprint(tmp_path):
    (shard,) = synthetic.write_checkpoint(tmp_path / "snapshots" / "abc").glob("*.safetensors")
    (tmp_path / "blobs").mkdir()
    shard.symlink_to(shard.rename(tmp_path / "blobs" / ("0" * 64)))
    before = open_model(shard.parent).fingerprint
    rewrite(shard.parent)
    assert open_model(shard.parent).fingerprint != before


def test_no_damaged_byte_gives_a_wrong_piece(tmp_path):
    store, piece = Store(tmp_path), {"a": np.arange(12.0).reshape(3, 4), "b": np.ones(2)}
    store.put("key", piece)
    whole = (tmp_path / "key.npz").read_bytes()
    for place in range(len(whole)):
        (tmp_path / "key.npz").write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        if (found := store.get("key")) is not None:
            np.testing.assert_equal(found, piece)
    (tmp_path / "other.npz").write_bytes(whole)
    assert store.get("other") is None


def test_pieces_that_lost_an_array_are_made_again(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("mxlab.plots.gallery.write_plots", lambda *_: {})
    settings = {"k": "nvfp4:balance", "weights": "q4_0:gptq", "method": "both", "out": tmp_path, **SMALL}
    first = mxlab.sweep(tiny, **settings)
    for piece in (tmp_path / "pieces").glob("*.npz"):
        with zipfile.ZipFile(piece) as archive:
            members = {name: archive.read(name) for name in archive.namelist()[1:]}
        with zipfile.ZipFile(piece, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    xr.testing.assert_identical(mxlab.sweep(tiny, **settings), first)


def limited(limit, size, *words):
    script = f"import resource; resource.setrlimit(resource.{limit}, ({size},) * 2); from mxlab.cli import main; main()"
    return subprocess.run([sys.executable, "-c", script, *map(str, words)], capture_output=True, text=True)


@linux
def test_a_write_error_leaves_the_last_results_in_place(tiny, tmp_path):
    mxlab.sweep(tiny, k="q4_0", out=tmp_path, **SMALL)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.parent.name != "pieces"}
    words = ("--model", tiny, "--k", "mxfp4", "--context", 64, "--chunks", 2, "--out", tmp_path)
    done = limited("RLIMIT_FSIZE", 30_000, "sweep", *words)
    assert done.returncode == 1 and "can't write the results" in done.stderr.splitlines()[-1]
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.parent.name != "pieces"} == before


@linux
def test_the_memory_check_knows_ulimit_v(tiny):
    script = f"""
import resource, psutil, mxlab
mxlab.sweep({str(tiny)!r}, k="none", context=16, chunks=1)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9,) * 2)
try:
    mxlab.sweep({str(tiny)!r}, k="q8_0:block=4096")
except mxlab.InputError as error:
    print(error)
"""
    assert "GB of memory, and 0.3 GB is free" in run(sys.executable, "-c", script)


@linux
def test_compiled_code_is_let_go_before_memory_maps_run_out(monkeypatch):
    jax.clear_caches()
    start, counts = executables._maps_in_use(), []
    for name, value in {
        "MOST_MAPS": start + 100,
        "_kept": start,
        "SECONDS_BETWEEN_COUNTS": 0,
        "_next_count": 0,
    }.items():
        monkeypatch.setattr(executables, name, value)
    for rows in range(1, 40):
        mxlab.fake_quantize(gaussian(rows, 32), "mxfp4")
        counts.append(executables._maps_in_use())
    assert max(counts) < start + 100 < start + np.diff(counts).clip(0).sum()


def test_many_quantizers_are_predicted_in_several_passes_to_the_same_numbers(tiny, monkeypatch):
    settings = {"k": "mxfp4,q4_0,q8_0", "v": "q4_0,q5_0", "method": "predict", **SMALL}
    whole = mxlab.sweep(tiny, **settings)
    monkeypatch.setattr("mxlab.engine.predict.QUANTIZERS_IN_A_PASS", 3)
    xr.testing.assert_identical(mxlab.sweep(tiny, **settings), whole)
