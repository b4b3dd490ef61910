"""SmolLM2-135M in and out of llama.cpp, on WikiText-2."""

import json
import shutil

import pytest

import mxlab
from mxlab.models.model import open_model
from mxlab.options import DEFAULT_MODEL
from tests.helpers import convert, llama_perplexity, run

pytestmark = [pytest.mark.real, pytest.mark.all_figures]
CALIBRATION_CHUNKS = 32


def test_quantized_files_in_and_exports_out(shared, llama_cpp, llama_cpp_source, tmp_path):
    text, calibration = (shared / "corpus" / f"wiki.{part}.raw" for part in ("test", "valid.head"))
    (base,) = convert(llama_cpp_source, "f16", shutil.copytree(open_model(DEFAULT_MODEL).path, tmp_path / "model"))
    files = {name: tmp_path / f"{number}.gguf" for number, name in enumerate(("plain", "imatrix", "iq4_xs"))}
    run(
        llama_cpp / "bin/llama-imatrix",
        "-m",
        base,
        "-f",
        calibration,
        "--chunks",
        CALIBRATION_CHUNKS,
        "-c",
        512,
        "-o",
        tmp_path / "i.gguf",
    )
    run(llama_cpp / "bin/llama-quantize", base, files["plain"], "q4_0")
    for name, kind in (("imatrix", "q4_0"), ("iq4_xs", "iq4_xs")):
        run(llama_cpp / "bin/llama-quantize", "--imatrix", tmp_path / "i.gguf", base, files[name], kind)

    (tmp_path / "part.txt").write_text(part := text.read_text("utf-8")[:200_000], "utf-8")
    listed = run(
        llama_cpp / "bin/llama-tokenize",
        "-m",
        files["plain"],
        "-f",
        tmp_path / "part.txt",
        "--ids",
        "--log-disable",
        "--no-escape",
    )
    assert open_model(files["plain"]).tokenizer.encode(part).ids == json.loads(
        listed[listed.index("[") : listed.index("]") + 1]
    )

    options = {"embedding": "q8_0", "calibration": calibration, "calibration_chunks": CALIBRATION_CHUNKS, "quiet": True}
    for recipe in ("q4_0:imatrix:gptq", "iq4_nl:imatrix:gptq", "mxfp4", "nvfp4"):
        files[recipe] = mxlab.export(weights=recipe, out=tmp_path / f"{len(files)}.gguf", **options)
    ours = mxlab.table(mxlab.sweep(text=text, against=list(files.values()), quiet=True))["ppl"].iloc[1:]
    saved = ("--kl-divergence-base", tmp_path / "logits")
    llama_perplexity(llama_cpp, base, text, *saved)
    theirs = {name: llama_perplexity(llama_cpp, file, text, *saved, "--kl-divergence") for name, file in files.items()}
    print(theirs, list(ours), {name: file.stat().st_size for name, file in files.items()})
    assert [ppl for ppl, _ in theirs.values()] == pytest.approx(list(ours), rel=0.005)
    assert files["q4_0:imatrix:gptq"].stat().st_size <= files["plain"].stat().st_size
    assert theirs["q4_0:imatrix:gptq"][1] <= min(0.6 * theirs["plain"][1], theirs["imatrix"][1])
