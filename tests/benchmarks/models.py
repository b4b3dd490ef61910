"""Measuring, predicting, searching and exporting, on a model."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np

import mxlab
from mxlab.models import stages, synthetic
from mxlab.options import RunOptions
from mxlab.plans.slots import slots
from mxlab.tasks.experiment import Experiment
from tests.benchmarks import peers
from tests.benchmarks.timing import cold_and_warm, process, seconds, show

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}
QWEN3_8B = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "head_dim": 128,
}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": False}
PAIRS = [{"k": k, "v": v} for k, v in itertools.product(("mxfp4", "mxfp8_e4m3"), repeat=2)]
TWENTY = [
    f"{name}{step}"
    for name in ("mxfp4", "mxfp4:scale=rceil", "nvfp4", "q4_0", "q4_1", "q5_0", "mxfp6", "mxfp6_e3m2", "mxfp8", "q8_0")
    for step in ("", ":rotate=32")
]


@functools.cache
def _peer(model):
    return peers.Transformers(model, Experiment(RunOptions(model=model)).chunks) if peers.installed("torchao") else None


def _peer_seconds(model, layers=()):
    """For one configuration."""
    return (
        np.mean([seconds(functools.partial(_peer(model).kl, pair, layers)) for pair in PAIRS[::3]])
        if _peer(model)
        else np.nan
    )


def _product_seconds(experiment):
    """A configuration's matrix products alone: linear layers, the causal half of attention, and the head."""
    architecture, (chunks, context) = experiment.architecture, experiment.chunks.shape
    shapes = [
        (chunks * context, *architecture.linear_shape(slot.layer, slot.name)) for slot in slots(architecture, "weights")
    ]
    shapes += [(chunks * context // 2, 4096, architecture.width)] * round(architecture.vocabulary / 4096)
    attention = architecture.attention(0)
    shapes += [(chunks * context * attention.heads, context // 2, attention.head_size)] * 2 * len(architecture.layers)
    times = {
        (t, o, i): cold_and_warm(functools.partial(stages.linear, jnp.ones((t, i)), jnp.ones((o, i))))[1]
        for t, o, i in set(shapes)
    }
    return sum(times[shape] for shape in shapes)


def measure(options):
    experiment = Experiment(RunOptions(model=options.model, quiet=True))

    def each(configurations):
        return seconds(lambda: list(experiment.measurer.measure(configurations, experiment.chunks))) / len(
            configurations
        )

    cold = each([experiment.uniform({"k": "mxfp4", "v": "mxfp8:sink=1"})])
    warm = each([experiment.uniform(pair) for pair in PAIRS])
    layers = range(len(experiment.architecture.layers))
    plans = [mxlab.plan(str(layer), {"site": "kv", "recipe": "mxfp4", "layers": layer}) for layer in layers]
    experiment = Experiment(RunOptions(model=options.model, quiet=True))
    by_layer = each([experiment.planned(plan) for plan in plans])
    rows = [
        {"what": "first configuration, with the baseline", "s": cold},
        {
            "what": "a configuration",
            "s": warm,
            "× peer": _peer_seconds(options.model) / warm,
            "time / products": warm / _product_seconds(experiment),
        },
        {"what": "one layer at a time, each", "s": by_layer, "× peer": _peer_seconds(options.model, (0,)) / by_layer},
    ]
    show("Measuring 8 × 512 tokens", rows)


def _command(options, *words, model=None):
    out = options.scratch / f"run-{len(list(options.scratch.iterdir()))}"
    return process(
        *words, "--model", model or options.model, "--quiet", "--out", f"{out}.gguf" if words[0] == "export" else out
    )


def _row(what, done, **more):
    return {"what": what, "s": done.seconds, "GB": done.gigabytes, **more}


def predict(options):
    rows, grid = [], ("sweep", "--k", ",".join(TWENTY), "--v", ",".join(TWENTY), "--method")
    for method in ("predict", "frontier"):
        done = _command(options, *grid, method)
        rows.append(
            _row(f"20 × 20 grid, {method}", done, **{"× peer": 400 * _peer_seconds(options.model) / done.seconds})
        )
    study = mxlab.Study(options.model, quiet=True)
    for recipe in ("mxfp4", "nvfp4:rotate=32", "q5_1", "rocmfp4"):
        rows.append(
            {
                "what": f"one more recipe in a study: k={recipe}",
                "s": seconds(lambda recipe=recipe: study.predict(k=recipe)),
            }
        )
    show("Predicting 8 × 512 tokens", rows)


def commands(options):
    rows = [_row(" ".join(words), min(process(*words) for _ in range(3))) for words in (["--help"], ["formats"])]
    runs = [
        "sweep",
        "optimize --kv-bits 4.55",
        "optimize --weight-bits 4.55",
        "export --weights q4_0",
        "export --weights q4_0:imatrix:gptq",
    ]
    show("Whole commands", rows + [_row(words, _command(options, *words.split())) for words in runs])


def _long_text(options):
    path = options.scratch / "long.txt"
    path.write_text(mxlab.bundled("data/evaluation.txt").read_text("utf-8") * 12, "utf-8")
    return path


def scaling(options):
    rows, text = [], ("--text", _long_text(options))
    for method, count in (("measure", 2), ("predict", 8)):
        rows += [
            _row(
                f"{method}, {n} chunks",
                _command(options, "sweep", "--kv", "mxfp4", "--method", method, "--chunks", n, *text),
            )
            for n in (count, 10 * count)
        ]
    for count in (2, 20):
        rows.append(
            _row(
                f"measure, {count} configurations",
                _command(options, "sweep", "--kv", ",".join(TWENTY[:count]), "--chunks", 2),
            )
        )
    show("Ten times the work", rows)


def size(options):
    wordy = synthetic.write_checkpoint(options.scratch / "wordy", vocab_size=151936, max_position_embeddings=32768)
    long = _command(
        options, "sweep", "--kv", "q8_0", "--context", 32768, "--chunks", 1, "--text", _long_text(options), model=wordy
    )
    large = synthetic.write_checkpoint(options.scratch / "large", **QWEN3_8B)
    streamed = _command(options, "sweep", "--kv", "mxfp4,q8_0", "--weights", "none,mxfp4", "--chunks", 1, model=large)
    show(
        "Size",
        [_row("151,936 tokens, context 32,768", long), _row("Qwen3-8B's shape, 4 configurations, 1 chunk", streamed)],
    )
