"""`export --like` and `--size`."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import mxlab
from mxlab import cli
from mxlab.engine import factors, table_order
from mxlab.models.model import open_model
from mxlab.options import ExportOptions
from mxlab.recipes import two_sided
from tests.helpers import run

pytestmark = pytest.mark.slow
TEXT = mxlab.bundled("data/calibration.txt")
RUN = {"calibration": TEXT, "calibration_chunks": 4, "context": 128, "chunks": 4, "quiet": True}


@pytest.fixture(scope="module", autouse=True)
def any_order_will_do():
    """A random model's table gains nothing from one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_order, "WORTHWHILE", np.inf)
        yield


@pytest.fixture(scope="module")
def best(square, tmp_path_factory):
    """The file, and what the command printed."""
    out, words = tmp_path_factory.mktemp("best") / "best.gguf", [f"--{k.replace('_', '-')}={x}" for k, x in RUN.items()]
    done = CliRunner().invoke(cli.app, ["export", f"--model={square}", "--like=Q4_0", f"--out={out}", *words[:-1]])
    assert done.exit_code == 0, done.exception
    assert list(out.parent.iterdir()) == [out]
    return out, done.stdout


def test_the_report_is_of_the_written_file_and_the_plain_mix(square, best):
    file, printed = best
    results = mxlab.sweep(square, plan="q4_0", against=file, **RUN)
    _, plain, ours = mxlab.table(results).itertuples()
    assert "LoRA" in printed and open_model(file).channel_order and results["checkpoint_sqnr"].min() > 5
    (kl, size), (plain_kl, plain_size) = (
        (float(kl), int(size.replace(",", "")))
        for kl, size in re.findall(r"KL ([\d.e-]+).* in ([\d,]+) bytes", printed)
    )
    assert (kl, plain_kl) == pytest.approx((ours.kl, plain.kl), rel=0.01)
    assert size == file.stat().st_size <= plain_size and kl < 0.5 * plain_kl


def test_it_beats_llama_quantize_in_fewer_bytes(square, best, llama_cpp, tmp_path):
    source, imatrix = mxlab.export(square, weights="bf16", out=tmp_path / "s.gguf", quiet=True), tmp_path / "i.gguf"
    run(llama_cpp / "bin/llama-imatrix", "-m", source, "-f", TEXT, "--chunks", 4, "-c", 512, "-o", imatrix)
    run(llama_cpp / "bin/llama-quantize", "--imatrix", imatrix, source, tmp_path / "q.gguf", "q4_0")
    _, theirs, ours = mxlab.table(mxlab.sweep(square, against=[tmp_path / "q.gguf", best[0]], **RUN)).itertuples()
    assert ours.file_bytes <= theirs.file_bytes and ours.kl < 0.5 * theirs.kl


def test_a_killed_run_goes_on_to_the_same_file(square, best, tmp_path, monkeypatch):
    calls = []

    def counted(function):
        def call(*arguments):
            calls.append(function.__name__)
            if len(calls) == 12:
                raise KeyboardInterrupt
            return function(*arguments)

        return call

    monkeypatch.setattr(factors.Sums, "add", counted(factors.Sums.add))
    monkeypatch.setattr(two_sided, "guidance", counted(two_sided.guidance))
    seen = []
    for _ in range(12):
        try:
            file = mxlab.export(square, like="q4_0", out=tmp_path / "m.gguf", **RUN)
            break
        except KeyboardInterrupt:
            seen, calls[:] = seen + calls, []
            assert [path.name for path in tmp_path.iterdir()] == ["m.gguf.unfinished"]
    assert set(seen) == {"add", "guidance"} and file.read_bytes() == best[0].read_bytes()


def test_a_size_from_a_gguf_source_on_its_own_text(square, tmp_path):
    source = mxlab.export(square, weights="bf16", out=tmp_path / "s.gguf", quiet=True)
    options = RUN | {"calibration": None, "calibration_chunks": 1}
    file = mxlab.export(source, size="180kB", keep_channels=True, out=tmp_path / "m.gguf", **options)
    assert 0.97 * 180_000 < file.stat().st_size <= 180_000
    np.testing.assert_array_equal(open_model(file).load("norm.weight"), open_model(square).load("norm.weight"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("like", "out", "plain"), [("strix", "m.gguf", "plan"), ("mxfp4", "folder", "weights")])
def test_other_targets(square, tmp_path, like, out, plain):
    out = mxlab.export(square, like=like, out=tmp_path / out, **RUN)
    _, theirs, ours = mxlab.table(mxlab.sweep(square, **{plain: like}, against=out, **RUN)).itertuples()
    assert ours.kl < 0.7 * theirs.kl and ours.weight_bits <= 1.2 * theirs.weight_bits


def test_a_folder_with_experts(family, tmp_path):
    shapes = {"moe_intermediate_size": 64, "num_attention_heads": 2}
    folder = family("qwen3_moe", **shapes)[1]
    out = mxlab.export(folder, like="nvfp4", out=tmp_path / "out", **RUN)
    _, plain, ours = mxlab.table(mxlab.sweep(folder, weights="nvfp4", against=out, **RUN))["kl"]
    assert open_model(out).quantized_as == ["nvfp4"] and ours < 0.7 * plain


@pytest.mark.parametrize(
    ("size", "expected"), [("4.2GB", 4_200_000_000), ("1.5 GiB", 3 * 2**29), ("90mb", 9 * 10**7), (1e9, 10**9), (7, 7)]
)
def test_sizes_as_typed(size, expected):
    assert ExportOptions.parse({"size": size}).size == expected


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("m.gguf", {"like": "q4_km"}, "q4_k_m"),
        ("m.gguf", {"like": "nvfp4"}, "folder for vLLM"),
        ("folder", {"like": "q4_k_m"}, "must end in .gguf"),
        ("m.gguf", {"like": "q4_0", "weights": "q4_0"}, "give one of them"),
        ("m.gguf", {"size": 4.2}, "least possible here is 1"),
        ("m.gguf", {"size": "4,2GB"}, "such as 900MB"),
        ("m.gguf", {"size": "4G"}, "such as 900MB"),
    ],
)
def test_refusals_come_before_any_work(square, tmp_path, out, options, message):
    with pytest.raises(mxlab.InputError, match=message):
        mxlab.export(square, out=tmp_path / out, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lacking", ["disk", "memory"])
def test_too_little_room(square, tmp_path, monkeypatch, lacking):
    if lacking == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    else:
        monkeypatch.setattr("mxlab.engine.room.free_on_host", lambda: 10**6)
    with pytest.raises(mxlab.InputError, match=f"GB of {lacking}"):
        mxlab.export(square, like="q4_0", out=tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())
