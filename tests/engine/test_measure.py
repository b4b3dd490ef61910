"""The measuring pass: its figures, its causality and its sharing of work."""

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

import mxlab
from mxlab import metrics
from mxlab.engine.quantized import QuantizedBlock, attention_errors
from mxlab.models import decoder, synthetic
from mxlab.models.attention import Cache
from mxlab.models.model import open_model
from tests.helpers import SMALL, experiment_of, gaussian

CACHE_STEPS = [
    "nvfp4",
    "fp8:rotate=head:signs",
    "mxfp4:rounding=stochastic",
    "q4_0:center:smooth:sink=2",
    "q4_0:balance:rotate=32:imatrix:order=interleaved",
    "turboquant3:center:balance=matrix:rope=before:recent=5",
    "kivi2:axis=tokens:block=8:sink=3:recent=2",
    "nvfp4:block=16x16:axis=tokens",
]


def hidden(experiment, configuration, tokens):
    state = decoder.embed(experiment.model, tokens)
    for index in range(len(experiment.architecture.layers)):
        state = QuantizedBlock(experiment.quantizers, configuration, index, 0)(state)
    return np.asarray(state.hidden)


@pytest.fixture(scope="module")
def experiment(tiny):
    return experiment_of(tiny)


@pytest.mark.parametrize(
    "recipes",
    [
        *({"k": recipe, "v": recipe} for recipe in CACHE_STEPS),
        {"k": "q4_0:balance", "q": "nvfp4"},
        {"activations": "nvfp4:wush", "weights": "nvfp4"},
        {"activations": "fp8:smooth", "weights": "fp8"},
    ],
    ids=str,
)
def test_a_later_token_moves_no_earlier_output(experiment, recipes):
    configuration, changed = experiment.uniform(recipes), experiment.chunks.copy()
    changed[0, 37:] = 300
    before, after = (hidden(experiment, configuration, tokens) for tokens in (experiment.chunks, changed))
    np.testing.assert_array_equal(before[0, :37], after[0, :37])
    np.testing.assert_array_equal(before[1], after[1])
    assert (before[0, 37:] != after[0, 37:]).any()
    assert (before != hidden(experiment, experiment.uniform({}), experiment.chunks)).any()


def test_every_format_is_causal_in_a_cache_or_refused(format_names, experiment):
    x = gaussian(1, 32, 2, 64)
    later = np.where(np.arange(32)[:, None, None] < 20, x, 50 * x)
    for name in set(format_names) - {"none", "deepseek_fp8"}:
        placed = experiment.uniform({"v": name}).placements[0]
        first, second = (experiment.quantizers.flowing(placed, 0, own)[0] for own in (x, later))
        np.testing.assert_array_equal(first[:, :20], second[:, :20], name)
    with pytest.raises(mxlab.InputError, match="later tokens"):
        experiment.uniform({"v": "deepseek_fp8"})


def test_the_cache_is_really_read_quantized(tiny):
    zeros = {"zeros": {"element": "e2m1", "scale_type": "f32", "scale": lambda blocks: 0 * blocks[:, 0]}}
    results = mxlab.sweep(tiny, k="none,zeros", v="none,zeros", formats=zeros, **SMALL)
    assert (results["kl"].values.ravel()[1:] > 0.02).all()
    assert (results["zeroed"].sel(configuration="kv=zeros", site=["k", "v"]) == 1).all()
    np.testing.assert_allclose(results["attention_error"].sel(configuration="v=zeros"), 1, rtol=1e-6)


def test_fifty_configurations_compile_no_more_model_code_than_two(tiny):
    compiled = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        jax.clear_caches()
        mxlab.sweep(tiny, k="mxfp4,q8_0", v="mxfp4", **SMALL)
        assert {"jit(linear)", "jit(attend)"} <= set(compiled)
        compiled.clear()
        recipes = ["mxfp4", "q8_0", "q4_0", "mxfp6", "mxfp8"]
        mxlab.sweep(tiny, k=recipes, v=recipes + [f"{recipe}:ties=away" for recipe in recipes], **SMALL)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert set(compiled) == {"jit(inspect)"}
    assert len(compiled) <= 8


def test_figures_against_whole_logits_in_float64(tmp_path):
    folder = synthetic.write_checkpoint(tmp_path, vocab_size=9000, tie_word_embeddings=False)
    recipes = {"weights": "q4_0", "embedding": "nvfp4", "head": "mxfp4:block=24x16"}
    row = mxlab.table(mxlab.sweep(folder, **recipes, **SMALL | {"chunks": 4})).iloc[-1]
    chunks, rounded = experiment_of(folder, chunks=4).chunks, open_model(folder)
    for name, tensor in rounded.tensors.items():
        if len(tensor.shape) == 2:
            recipe = recipes[{"embed_tokens.weight": "embedding", "lm_head.weight": "head"}.get(name, "weights")]
            values = np.asarray(mxlab.fake_quantize(tensor.read(), recipe))
            rounded.tensors[name] = tensor.derived(tensor.shape, lambda _, values=values: values)
    p, q = (
        scipy.special.log_softmax(np.float64(decoder.logits(m, chunks))[:, 32:63], -1)
        for m in (open_model(folder), rounded)
    )
    kl = (np.exp(p) * (p - q)).sum(-1)
    base, loss = (-np.take_along_axis(own, chunks[:, 33:, None], -1)[..., 0] for own in (p, q))
    ratio = np.exp((loss - base).mean())

    def error(scores):
        return max(scipy.stats.t(3).ppf(0.8413) * scipy.stats.sem(scores.mean(1)), scipy.stats.sem(scores, None))

    expected = {
        "ppl_se": np.exp(loss.mean()) * scipy.stats.sem(loss, None),
        "kl": kl.mean(),
        "kl_se": error(kl),
        "kl_p99": np.percentile(kl, 99),
        "ppl": np.exp(loss.mean()),
        "ppl_ratio": ratio,
        "ppl_ratio_se": ratio * error(loss - base),
        "top1": (p.argmax(-1) == q.argmax(-1)).mean(),
        "delta_p_rms": np.sqrt(np.mean((np.exp(-loss) - np.exp(-base)) ** 2)),
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("noise", [1e-4, 0.05, 3, 300])
def test_kl_has_no_noise_floor_and_no_ceiling(noise):
    base = 4 * gaussian(16, 4, 5000)
    moved, targets = base + noise * gaussian(16, 4, 5000, seed=1), np.zeros(16, np.int32)
    firsts = [metrics.baseline_slice(base[:, i], targets - 5000 * i) for i in range(4)]
    seconds = [
        metrics.compared_slice(base[:, i], own.log_total, p, moved[:, i], targets - 5000 * i)
        for i, (own, p) in enumerate(firsts)
    ]
    scores = metrics.merged(metrics.stacked([own for own, _ in firsts]), metrics.stacked(seconds))
    p, q = (scipy.special.log_softmax(np.float64(own).reshape(16, -1), -1) for own in (base, moved))
    np.testing.assert_allclose(scores.kl, (np.exp(p) * (p - q)).sum(-1), rtol=1e-3)
    np.testing.assert_allclose(scores.loss, -q[:, 0], rtol=1e-5)


def test_layer_figures_against_numpy(tiny):
    results = mxlab.sweep(tiny, kv="mxfp4", **SMALL).sel(configuration="kv=mxfp4", layer=0)
    captured = mxlab.capture(tiny, context=64, chunks=2, quiet=True)
    q, k, v = (np.float64(captured[f"layers.0.{name}"]) for name in "qkv")
    rounded_k, rounded_v = (np.float64(mxlab.fake_quantize(x, "mxfp4")) for x in (k, v))
    blocks = np.abs(k).reshape(-1, 32)
    own = results.sel(site="k")
    assert own["sqnr"] == pytest.approx(10 * np.log10((k**2).sum() / ((k - rounded_k) ** 2).sum()), abs=1e-3)
    assert own["clipped"] == pytest.approx((blocks > 1.5 * 2 ** np.floor(np.log2(blocks.max(1, keepdims=True)))).mean())
    assert own["zeroed"] == pytest.approx((rounded_k == 0).mean())

    def attention(k, v):
        scores = np.einsum("thd,shd->hts", q[0], k[0].repeat(2, 1)) / 8 - 1e4 * ~np.tri(64, dtype=bool)
        log_weights = scipy.special.log_softmax(scores, -1)[:, 32:63]
        return log_weights, np.einsum("hts,shd->htd", np.exp(log_weights), v[0].repeat(2, 1))

    (p, output), (moved_p, moved) = attention(k, v), attention(rounded_k, rounded_v)
    assert results["attention_kl"] == pytest.approx((np.exp(p) * (p - moved_p)).sum(-1).mean(), rel=1e-3)
    assert results["attention_error"] == pytest.approx(((moved - output) ** 2).sum() / (output**2).sum(), rel=1e-3)


def test_attention_figures_of_a_long_chunk_come_from_a_sample_of_its_queries():
    q, k, v = (gaussian(1, 700, heads, 8, seed=seed) for seed, heads in enumerate((4, 2, 2)))
    moved = k + 0.3 * gaussian(*k.shape, seed=3)
    count, kl, *_ = attention_errors(100, 0.5, None, (q, Cache(k, v)), (q, Cache(moved, v)))
    hidden = 1e4 * (~np.tri(700, dtype=bool) | np.tri(700, k=-100, dtype=bool))
    p, moved_p = (
        scipy.special.log_softmax(np.einsum("thd,shd->hts", q[0], own[0].repeat(2, 1)) / 2 - hidden, -1)[:, 350:699]
        for own in (np.float64(k), np.float64(moved))
    )
    assert count == 4 * 256 and kl / count == pytest.approx((np.exp(p) * (p - moved_p)).sum(-1).mean(), rel=0.05)


def test_nan_is_counted_and_never_turns_finite(tiny):
    broken = {"broken": {"element": "e2m1", "scale": lambda blocks: blocks[:, 0] * np.nan}}
    results = mxlab.sweep(tiny, k="broken,q8_0", formats=broken, **SMALL)
    assert results["nonfinite"].sel(k="broken") > 2 * 64 * 128
    assert np.isnan([results[name].sel(k="broken") for name in ("kl", "ppl", "top1")]).all()
    assert results["nonfinite"].sel(k="q8_0") == 0


def test_shared_prefixes_give_the_numbers_of_separate_runs(tmp_path, monkeypatch):
    folder = synthetic.write_checkpoint(tmp_path, num_hidden_layers=6)
    plans = [mxlab.plan(f"layer {i}", {"site": "kv", "recipe": "mxfp4", "layers": i}) for i in range(6)]
    apart = [mxlab.sweep(folder, plan=plan, **SMALL)["kl"].values[-1] for plan in plans]
    calls, call = [], decoder.Block.__call__
    monkeypatch.setattr(decoder.Block, "__call__", lambda self, state: calls.append(self.index) or call(self, state))
    np.testing.assert_array_equal(mxlab.sweep(folder, plan=plans, **SMALL)["kl"][1:], apart)
    assert len(calls) == 6 + (6 + 5 + 4 + 3 + 2 + 1)


def test_batches_add_up(tiny, monkeypatch):
    settings = SMALL | {"weights": "q4_0", "activations": "q8_0", "head": "q8_0", "chunks": 5}
    whole = mxlab.sweep(tiny, **settings)
    monkeypatch.setattr("mxlab.engine.setup.BATCH_TOKENS", 128)
    parts = mxlab.sweep(tiny, **settings)
    for name in ("kl_by_chunk", "loss_by_chunk", "sqnr", "zeroed"):
        np.testing.assert_allclose(parts[name], whole[name], rtol=0.02)


def test_bfloat16_is_recorded_with_its_noise_floor(tiny):
    plain, narrow = (mxlab.sweep(tiny, weights="q4_0", dtype=dtype, **SMALL) for dtype in ("float32", "bfloat16"))
    assert "noise_floor_kl" not in plain.attrs
    assert narrow.attrs["dtype"] == "bfloat16"
    assert 1e-8 < narrow.attrs["noise_floor_kl"] < 1e-4
    assert narrow["kl"].values[-1] == pytest.approx(plain["kl"].values[-1], rel=0.05)
