"""The command line: what it prints, and how it refuses."""

import json
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors

import mxlab
from mxlab import cli
from tests.helpers import gaussian, run


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """command(*words) gives (exit status or message, standard output)."""
    monkeypatch.chdir(tmp_path)

    def invoke(*words):
        monkeypatch.setattr(sys, "argv", ["mxlab", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr().out

    return invoke


def test_help_and_formats_do_not_import_jax():
    script = (
        "import sys, atexit; from mxlab.cli import main; atexit.register(lambda: print('jax' in sys.modules)); main()"
    )
    assert run(sys.executable, "-c", script, "sweep", "--help").endswith("False\n")
    listing = run(sys.executable, "-c", script, "formats")
    assert listing.endswith("False\n") and "rocmfp4_fast" in listing


def test_the_default_sweep_and_its_plots(command, tiny, tmp_path):
    status, printed = command("sweep", "--model", tiny, "--context", 64, "--chunks", 2)
    (out,) = (tmp_path / "runs").iterdir()
    assert status == 0 and "k=mxfp4:rotate=32 v=mxfp8" in printed and "weights=nvfp4" in printed
    assert command("plot", out, out / "results.nc", "--out", "both")[0] == 0
    assert {"frontier.pdf", "frontier_weight_bits.svg", "table.md", "table.tex"} <= {
        path.name for path in (tmp_path / "both").iterdir()
    }


def test_capture_then_compare(command, tiny, tmp_path):
    assert command("capture", "--model", tiny, "--context", 32, "--tensors", "k,up_proj.weight")[0] == 0
    status, printed = command(
        "compare", "capture.safetensors", "--formats", "mxfp4,nvfp4", "--tensors", "*.k", "--out", "c"
    )
    assert status == 0 and len(printed.splitlines()) == 1 + 4 + 2
    assert mxlab.open_results("c")["sqnr"].shape == (2, 2)
    assert "exists already" in command("capture", "--model", tiny)[0]


def test_check(command, monkeypatch):
    status, printed = command("check", "--formats", "mxfp4,q4_0")
    assert status == 0 and printed.count("bit-exact") == 10 and "model: predicted KL" in printed
    monkeypatch.setattr("mxlab.formats.exact.divide", lambda x, y: x * (1 / y))
    assert "disagrees with the CPU on division" in command("check", "--formats", "none")[0]


def test_notebooks_are_copied_and_never_overwritten(command, tmp_path):
    command("notebooks", "course")
    first, *others = sorted((tmp_path / "course").iterdir())
    first.write_text("mine")
    assert command("notebooks", "course")[0] == 0
    assert first.read_text() == "mine" and len(others) == 10


def config_with(**changes):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return edit


def cut(folder):
    (shard,) = folder.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-99])


def written(name, content):
    return lambda folder: (folder.parent / name).write_bytes(content)


def plan(*lines):
    return written("p.toml", "\n".join(["[[rule]]", *lines]).encode())


REFUSALS = [
    ("--k mxpf4", None, "did you mean 'mxfp4'"),
    ("--k mxfp4:rotat=32", None, "did you mean 'rotate'"),
    ("--k mxfp4:rotate=48", None, "48 doesn't divide the head size 64"),
    ("--k q4_0:gptq", None, "not of k"),
    ("--kv q4_0 --v q8_0", None, "can't stand beside"),
    ("--weights q4_0:rotate=32 --activations q8_0:rotate=64", None, "same rotation"),
    ("--head q4_0 --method predict", None, "doesn't cover embedding, head"),
    ("--method predcit", None, "did you mean 'predict'"),
    ("--chunks 500", None, "too short"),
    ("--chunks 0", None, "from 1 to"),
    ("--context 9000", None, "past the model's limit of 8192"),
    ("--text missing.txt", None, "can't read"),
    ("--text t.txt", written("t.txt", "wörter ".encode("utf-16") * 9999), "UTF-8"),
    ("--device tpu:9", None, "no device"),
    ("--out file/out", written("file", b""), "can't write to the folder"),
    ("--out .", written("results.csv", b"mine"), "already has a results.csv"),
    ("", config_with(model_type="qwen3_next"), "'qwen3_next' is not implemented"),
    ("", config_with(model_type="deepseek_v3"), "'deepseek_v3' is not implemented"),
    ("", config_with(rope_scaling={"rope_type": "dynamic", "factor": 2}), "'dynamic' is not implemented"),
    ("", config_with(auto_map={"AutoModelForCausalLM": "code.Model"}), "never runs"),
    ("", config_with(num_hidden_layers=1), "has no place"),
    ("", cut, "truncated"),
    ("", lambda folder: next(folder.glob("*.safetensors")).unlink(), "has no model-"),
    ("--plan p.toml", plan('site = "k"', 'recipe = "q4_0"', 'attention = "sliding"'), "matches nothing"),
    ("--plan p.toml", plan('site = "weights"', 'recipe = "q4_0"', 'tensors = "q_proj, upproj"'), "matches nothing"),
    ("--plan p.toml", plan('site = "k"', 'recipe = "q4_0"', 'layers = "1-2"'), "has layers 0-1"),
    ("--plan p.toml", plan('site = "k"', 'recipe = "q4_0"', "layer = 1"), "did you mean 'layers'"),
    (
        "--plan p.toml",
        plan('site = "k"', 'recipe = "q4_0"', "[[rule]]", 'site = "kv"', 'recipe = "q8_0"'),
        "override all",
    ),
    (
        "--plan p.toml",
        plan('site = "k"', 'recipe = "f"', "[formats.f]", 'element = "e2m1"', 'scale = "x.py:f"'),
        "never runs code",
    ),
    ("--plan p.toml", written("p.toml", b"version = 2"), "format version 2"),
    ("--plan strx", None, "did you mean 'strix'"),
    ("--k mxfp4,block=16", None, "as in mxfp4:block=16"),
    ("--k mxfp4 nvfp4", None, "separate recipes with commas"),
    ("p.toml", plan('site = "k"', 'recipe = "q4_0"'), "give it after --plan"),
    ("--define s.toml", written("s.toml", b"chunks = 2"), "no [formats.NAME]"),
    ("s.toml", written("s.toml", b'k = "q4_0"\n[formats.unused]\nscale = "x.py:f"'), "give it after --define"),
    ("s.toml", written("s.toml", b'define = "x.PY"'), "give --define yourself"),
    ("s.toml", written("s.toml", b'scheduler = "tcp://127.0.0.1:1"'), "give --scheduler yourself"),
    ("--define x.py", written("x.py", b"1 / 0"), "ZeroDivisionError"),
    ("--define x.py", written("x.py", b""), "defines nothing"),
    ("--weights mxfp4:block=1048576", None, "would pad a tensor"),
    ("--k q8_0:block=1048576:axis=tokens", None, "use a shorter block"),
    ("--bos", None, "names no BOS token"),
    ("s.toml", written("s.toml", b"chunk = 2"), "did you mean 'chunks'"),
    ("s.toml", written("s.toml", b"k = mxfp4"), "not valid TOML"),
]


@pytest.mark.parametrize(("words", "prepare", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_bad_input_gets_one_line_before_any_work(command, tiny, tmp_path, monkeypatch, words, prepare, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    if prepare:
        prepare(folder)
    monkeypatch.delattr("mxlab.models.decoder.embed")
    status, printed = command("sweep", "--model", folder, *words.split())
    assert message in status and "\n" not in status and not printed
    assert not (tmp_path / "runs").exists()


def test_a_run_that_cannot_fit_says_what_to_lower(command, tiny, monkeypatch):
    monkeypatch.setattr("mxlab.engine.room.free_on_host", lambda: 10**7)
    assert "GB is free; lower context" in command("sweep", "--model", tiny)[0]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "nor a public repository"),
        (errors.LocalEntryNotFoundError, "isn't cached"),
    ],
)
def test_hub_failures(command, monkeypatch, error, message):
    def fail(*_, **__):
        raise error.__new__(error, "no answer")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert message in command("sweep", "--model", "some/model")[0]


def test_commands_take_a_file_of_formats(command, tiny, tmp_path):
    np.save("x.npy", gaussian(4, 64))
    (tmp_path / "f.toml").write_text('[formats.mine]\nelement = "int3"\nblock = 16\n')
    assert "mine    3.5" in command("compare", "x.npy", "--formats", "mine", "--define", "f.toml")[1]
    assert "mine     3.5" in command("compare", "x.npy", "--define", "f.toml")[1]
    small = "--model", tiny, "--context", 64, "--chunks", 2, "--define", "f.toml", "--out", "out"
    assert "kv=mine        3.5" in command("sweep", "--kv", "mine", *small)[1]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "[formats.mine]" in page and "unknown with under 4 chunks" in page
