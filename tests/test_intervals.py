"""Error bars hold the truth as often as they claim to, or are left out."""

import re
import textwrap

import numpy as np
import pytest

import mxlab
from mxlab import intervals
from mxlab.results import display
from tests.helpers import SMALL, cases, run

pytestmark = pytest.mark.slow
TEXT = mxlab.bundled("data/evaluation.txt")


@pytest.mark.parametrize("chunk_spread", [0, 0.3])
@pytest.mark.parametrize(("chunks", "positions"), [(4, 31), (4, 255), (5, 255), (8, 255), (32, 63)])
def test_coverage_of_skewed_scores(chunks, positions, chunk_spread):
    random = np.random.default_rng(0)
    levels = random.lognormal(-(chunk_spread**2) / 2, chunk_spread, (1000, chunks, 1))
    runs = levels * random.lognormal(-0.5, 1, (1000, chunks, positions))
    misses = np.array([abs(scores.mean() - 1) / intervals.error_of_mean(scores) for scores in runs])
    assert 0.64 < (misses < 1).mean() < 0.85
    assert (misses < 2).mean() > 0.89


def test_chunks_that_agree_by_chance_claim_no_certainty():
    scores = np.tile(np.random.default_rng(0).exponential(size=255), (4, 1))
    assert intervals.error_of_mean(scores) == pytest.approx(1 / (4 * 255) ** 0.5, rel=0.2)


@pytest.mark.parametrize("chunks", [1, 2, 3])
def test_too_few_chunks_give_no_error(tiny, chunks):
    results = mxlab.sweep(tiny, kv="q4_0", **SMALL | {"chunks": chunks})
    assert mxlab.table(results)[["kl_se", "ppl_ratio_se", "top1_se"]].isna().all(axis=None)
    assert "±" not in mxlab.summary(results)["KL"].iloc[-1]


def test_an_error_is_never_shown_as_zero():
    assert display._with_error(0.01432, 0.00002, 3) == "0.01432 ± 0.00002"


@pytest.mark.parametrize("size", cases([(16, 1), (16, 4), (64, 4)], [(16, 4)]), ids=str)
def test_coverage_on_a_model(tiny, tmp_path, size):
    context, chunks = size
    # An error speaks of more text of the same kind, and the bundled text changes its kind as it goes.
    lines = np.random.default_rng(0).permutation(textwrap.wrap(TEXT.read_text("utf-8"), context))
    (tmp_path / "whole.txt").write_text(text := " ".join(lines), "utf-8")
    settings, parts = {"k": "none,q4_0", "weights": "none,q5_0", "context": context, "quiet": True}, []
    truth = mxlab.table(mxlab.sweep(tiny, text=tmp_path / "whole.txt", chunks=16384 // context, **settings))["kl"]
    for start in range(0, 16384, 1024):
        (tmp_path / "part.txt").write_text(text[start:], "utf-8")
        part = mxlab.sweep(tiny, text=tmp_path / "part.txt", chunks=chunks, method="both", **settings)
        parts.append(mxlab.table(part).iloc[1:])
    assert np.mean([rows["kl"].between(rows["kl_predicted_low"], rows["kl_predicted_high"]) for rows in parts]) >= 0.9
    if chunks >= intervals.LEAST_CHUNKS:
        misses = np.array([(rows["kl"] - truth[1:]).abs() / rows["kl_se"] for rows in parts])
        assert (misses < 1).mean() > 0.55 and (misses < 2).mean() > 0.85


@pytest.mark.parametrize("chunks", [1, 6])
def test_perplexity_s_error_is_llama_perplexity_s(tiny, llama_cpp, tmp_path, chunks):
    file = mxlab.export(tiny, weights="bf16", out=tmp_path / "m.gguf", quiet=True)
    words = (llama_cpp / "bin/llama-perplexity", "-m", file, "-f", TEXT, "-c", 128, "-b", 128, "--chunks", chunks)
    # Its logger can lose the last line on a busy machine.
    found = next(filter(None, (re.search(r"PPL = [\d.]+ \+/- ([\d.]+)", run(*words)) for _ in range(5))))
    ours = mxlab.sweep(file, k="none", context=128, chunks=chunks, quiet=True)
    assert ours["ppl_se"].item() == pytest.approx(float(found[1]), rel=3e-3)
