"""Perplexity and KL on WikiText-2, against figures from transformers with torchao, llama.cpp and the ROCmFPX fork.

The cases with `--real` alone stand for each kind; `--all-figures` adds the rest, which takes five minutes more.
"""

import jax
import numpy as np
import pytest

import mxlab
from mxlab.engine import fitting
from mxlab.engine.quantizers import Quantizers
from mxlab.options import DEFAULT_MODEL

pytestmark = pytest.mark.real
# (relative in perplexity, relative in KL, absolute in KL)
WEIGHTS, OTHER_TIES, FORK = (0.0005, 0.01, 0), (0.005, 0.02, 0), (0.005, 0.03, 0)
FINE, COARSE = (0.003, 0.1, 0), (0.025, 0.1, 0)
# llama.cpp also rounds Q and activations.
ITS_WEIGHTS, ITS_FINE, ITS_COARSE = (0.007, 0.02, 6e-4), (0.005, 0.1, 6e-4), (0.027, 0.15, 6e-4)
# The reference takes this cache's tensor scale from each scored chunk, later tokens included.
NVFP4_CACHE = 17.7699, 0.05747


def llama_cpp(k, v, rotated):
    return {"k": k + ":order=interleaved" + ":rotate=64" * rotated, "v": v + ":rotate=64" * rotated, "q": "q8_0"}


def rotated_k(name):
    return {"k": f"{name}:rotate=32", "v": name}


MAIN = [
    ({"weights": "nvfp4:tensor_scale=separate"}, 20.5783, 0.18830, WEIGHTS),
    (llama_cpp("q4_0", "q4_0", True), 17.2544, 0.02928, ITS_COARSE),
]
OTHERS = [
    (rotated_k("mxfp8"), 16.9558, 0.00345, FINE),
    ({"kv": "mxfp4"}, 19.1565, 0.12460, COARSE),
    ({"kv": "mxfp8"}, 17.0328, 0.00778, FINE),
    ({"kv": "mxfp6_e2m3"}, 17.0158, 0.00541, FINE),
    ({"kv": "q4_0"}, 18.1606, 0.06416, COARSE),
    (rotated_k("mxfp6_e2m3"), 16.9273, 0.00288, FINE),
    (rotated_k("mxfp4"), 18.3257, 0.06233, COARSE),
    (rotated_k("nvfp4"), 17.4945, 0.03641, COARSE),
    (rotated_k("q4_0"), 17.3926, 0.02772, COARSE),
    ({"v": "mxfp4"}, 17.1598, 0.01496, COARSE),
    ({"kv": "mxfp4:scale=rceil"}, 19.2963, 0.13073, COARSE),
    ({"kv": "mxfp4:rope=before"}, 19.1479, 0.12374, COARSE),
    ({"kv": "mxfp4:sink=4"}, 18.7327, 0.10988, COARSE),
    ({"kv": "nvfp4:tensor_scale=none"}, 17.7657, 0.05600, COARSE),
    ({"kv": "q4_0:rotate=64"}, 17.4258, 0.02740, COARSE),
    ({"kv": "q4_0:order=interleaved"}, 18.4747, 0.09875, COARSE),
    ({"weights": "mxfp8"}, 17.2115, 0.01947, WEIGHTS),
    ({"weights": "mxfp4"}, 27.3681, 0.48778, WEIGHTS),
    ({"weights": "ggml_mxfp4"}, 27.4108, 0.48804, WEIGHTS),
    ({"weights": "mxfp4:scale=mse"}, 23.7328, 0.33076, OTHER_TIES),
    ({"weights": "q4_0"}, 20.7161, 0.20527, WEIGHTS),
    ({"weights": "q8_0"}, 16.9496, 0.00101, ITS_WEIGHTS),
    ({"weights": "ggml_nvfp4"}, 20.7702, 0.18632, ITS_WEIGHTS),
    ({"weights": "rocmfp4"}, 20.1712, 0.16194, FORK),
    ({"weights": "rocmfp4_fast"}, 20.4819, 0.18404, FORK),
    (llama_cpp("q8_0", "q8_0", True), 16.9696, 0.00017, ITS_FINE),
    (llama_cpp("q8_0", "q8_0", False), 16.9682, 0.00058, ITS_FINE),
    (llama_cpp("q8_0", "q4_0", True), 17.0671, 0.00374, ITS_COARSE),
    (llama_cpp("q8_0", "q4_0", False), 17.1461, 0.00601, ITS_COARSE),
    (llama_cpp("q4_0", "q4_0", False), 18.5600, 0.09943, ITS_COARSE),
    (llama_cpp("iq4_nl", "iq4_nl", True), 17.4312, 0.02752, ITS_COARSE),
    (llama_cpp("iq4_nl", "iq4_nl", False), 18.3399, 0.06266, ITS_COARSE),
]


def check(model, text, baseline, cases, subtests):
    plans = [mxlab.plan(str(own), *({"site": s, "recipe": r} for s, r in own.items())) for own, *_ in cases]
    results = mxlab.sweep(model, text=text, plan=plans, quiet=True)
    first, *rows = mxlab.table(results).itertuples()
    assert first.ppl == pytest.approx(baseline, rel=1e-4)
    for row, (own, ppl, kl, (in_ppl, in_kl, beyond)) in zip(rows, cases, strict=True):
        with subtests.test(str(own)):
            assert row.ppl == pytest.approx(ppl, rel=in_ppl)
            assert row.kl == pytest.approx(kl, abs=in_kl * kl + beyond)
    return results


def test_smollm2(shared, request, subtests):
    cases = MAIN + OTHERS * request.config.getoption("--all-figures")
    results = check(DEFAULT_MODEL, shared / "corpus" / "wiki.test.raw", 16.95245, cases, subtests)
    assert results.attrs["token_hash"] == "aa2419cb0713459196a3d4a31b8e0a88da6df3ba300288e52e6afd9bb978e642"


@pytest.mark.exhaustive
def test_gpt2(shared, request, subtests):
    cases = [(rotated_k("mxfp4"), 27.7048, 0.07184, COARSE)]
    cases += [({"kv": "mxfp4"}, 29.2064, 0.10314, COARSE)] * request.config.getoption("--all-figures")
    check("openai-community/gpt2", shared / "corpus" / "wiki.test.raw", 25.81080, cases, subtests)


@pytest.mark.all_figures
def test_an_nvfp4_cache_whose_tensor_scale_looks_ahead_as_the_reference_s_does(shared, subtests, monkeypatch):
    by_chunk = jax.vmap(lambda x: mxlab.fake_quantize(x, "nvfp4"))
    monkeypatch.setattr(Quantizers, "flowing", lambda self, placed, first, x, counted: (by_chunk(x), None))
    cases = [({"kv": "nvfp4:tensor_scale=none"}, *NVFP4_CACHE, COARSE)]
    check(DEFAULT_MODEL, shared / "corpus" / "wiki.test.raw", 16.95245, cases, subtests)


@pytest.mark.all_figures
def test_an_nvfp4_cache_over_calibrated_tensor_scales(shared, monkeypatch):
    """Where a fixed scale falls within its octave moves the result, and the reference's falls anew in each chunk."""
    figures = []
    for headroom in fitting.HEADROOM * 2 ** (np.arange(4) / 4):
        monkeypatch.setattr(fitting, "HEADROOM", headroom)
        results = mxlab.sweep(text=shared / "corpus" / "wiki.test.raw", kv="nvfp4", quiet=True)
        figures.append(mxlab.table(results)[["ppl", "kl"]].iloc[-1])
    for ours, theirs, tolerance in zip(np.mean(figures, 0), NVFP4_CACHE, COARSE, strict=False):
        assert ours == pytest.approx(theirs, rel=tolerance)
