"""GGUF files from llama.cpp's own tools."""

import shutil
import struct

import gguf
import numpy as np
import pytest

import mxlab
from mxlab.checkpoints import gguf_files
from mxlab.models import decoder, gguf_tokenizer, synthetic
from mxlab.models.model import open_model
from tests.helpers import assert_close, assert_same_bits, convert, edited, llama_perplexity, run
from tests.models import families

TOKENS = np.random.default_rng(0).integers(3, 257, (2, 100))
TEXT = mxlab.bundled("data/evaluation.txt")
# llama.cpp drops these families' sliding windows, and always truncates YaRN's range.
AS_IN_LLAMA_CPP = {"mistral": {"sliding_window": None}, "qwen2": {"use_sliding_window": False}}


@pytest.fixture(scope="module")
def converted(family, llama_cpp_source, tmp_path_factory):
    folders = {name: family(name, **AS_IN_LLAMA_CPP.get(name, {}))[1] for name in families.MODELS}
    folders["gpt_oss"] = edited(folders["gpt_oss"], tmp_path_factory.mktemp("gpt_oss"), rope_parameters=families.YARN)
    return dict(zip(folders, convert(llama_cpp_source, "f32", *folders.values()), strict=True))


def test_each_family_matches_its_safetensors_form(converted, subtests):
    for name, file in converted.items():
        with subtests.test(name):
            model, original = open_model(file), open_model(file.parent)
            assert_close(decoder.logits(model, TOKENS), decoder.logits(original, TOKENS), 2e-5)
            assert model.tokenizer.encode("In the 3 days").ids == original.tokenizer.encode("In the 3 days").ids


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "gemma-4"])
def test_tokens_of_published_vocabularies(llama_cpp_source, name):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = gguf_tokenizer.from_metadata(gguf_files.open_gguf(path).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    texts = texts if texts[-1] else texts[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected
    if name != "gemma-4":
        again = gguf_tokenizer.from_metadata(gguf_tokenizer.to_metadata(tokenizer, tokenizer.get_vocab_size(), "a b"))
        assert [again.encode(text, add_special_tokens=False).ids for text in texts] == expected


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of 256 and 512, as K-quants need."""
    folder = synthetic.write_checkpoint(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=512)
    return mxlab.export(folder, weights="bf16", out=folder / "bf16.gguf", quiet=True)


@pytest.mark.parametrize("kind", ["q4_0", "q3_k_m", "q4_k_m", "q5_k_m", "iq4_xs"])
def test_llama_quantize_files_score_as_in_llama_cpp(wide, llama_cpp, tmp_path, kind):
    run(llama_cpp / "bin" / "llama-quantize", wide, tmp_path / "q.gguf", kind)
    settings = {"text": TEXT, "context": 128, "chunks": 16, "quiet": True}
    row = mxlab.table(mxlab.sweep(wide, against=tmp_path / "q.gguf", **settings)).iloc[-1]
    assert row["ppl"] == pytest.approx(
        llama_perplexity(llama_cpp, tmp_path / "q.gguf", TEXT, context=128, chunks=16)[0], rel=0.005
    )
    assert row["kl"] > 0
    assert row["file_bytes"] == (tmp_path / "q.gguf").stat().st_size


def test_split_files(wide, llama_cpp, tmp_path):
    run(llama_cpp / "bin" / "llama-gguf-split", "--split-max-tensors", 8, wide, tmp_path / "part")
    first, second, last = sorted(tmp_path.glob("part-*.gguf"))
    assert_same_bits(decoder.logits(open_model(second), TOKENS), decoder.logits(open_model(wide), TOKENS))
    last.unlink()
    with pytest.raises(mxlab.InputError, match=f"{last.name} is missing"):
        open_model(first)


def patched(source, target, offset, layout, value):
    data = bytearray(source.read_bytes())
    struct.pack_into(layout, data, offset, value)
    target.write_bytes(data)
    return target


@pytest.mark.parametrize(
    ("place", "layout", "value", "message"),
    [
        ("type", "<I", 41, "ambiguous"),
        ("type", "<I", 44, "ambiguous"),
        ("type", "<I", 105, "unknown type id 105"),
        ("rows", "<Q", 2**40, "claims more"),
        ("tensor count", "<Q", 2**60, "claims more"),
        ("first key", "<Q", 2**50, "claims more"),
        ("version", "<I", 1, "version 1"),
    ],
)
def test_bad_headers(wide, tmp_path, place, layout, value, message):
    field = gguf.GGUFReader(wide).tensors[0].field
    starts = field.offset + np.cumsum([0, *(part.nbytes for part in field.parts)])
    offset = {"type": starts[4], "rows": starts[3] + 8, "tensor count": 8, "first key": 24, "version": 4}[place]
    with pytest.raises(mxlab.InputError, match=message):
        open_model(patched(wide, tmp_path / "bad.gguf", int(offset), layout, value))


@pytest.mark.parametrize("kept", [0, 20, 3000, -100])
def test_a_cut_file(wide, tmp_path, kept):
    (tmp_path / "cut.gguf").write_bytes(wide.read_bytes()[:kept])
    with pytest.raises(mxlab.InputError, match=r"truncated|not a GGUF"):
        open_model(tmp_path / "cut.gguf")


def test_a_mismatched_vocabulary(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    text = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(
        text.replace('"a":', '"swap":').replace('"b":', '"a":').replace('"swap":', '"b":')
    )
    with pytest.raises(mxlab.InputError, match="different vocabularies"):
        mxlab.sweep(tiny, against=other, context=64)
    with pytest.raises(mxlab.InputError, match="differ in the tensor"):
        mxlab.sweep(tiny, against=synthetic.write_checkpoint(tmp_path / "deeper", num_hidden_layers=3), context=64)
