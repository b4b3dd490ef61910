import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

from mxlab.checkpoints import gguf_files
from mxlab.exports import gguf_keys
from mxlab.formats.catalogue import CATALOGUE
from mxlab.options import RunOptions
from mxlab.tasks.experiment import Experiment

SMALL = {"context": 64, "chunks": 2, "calibration_chunks": 2, "quiet": True}


def cases(values, usual):
    """For `parametrize`. Those that aren't `usual` run only under --exhaustive, as each takes seconds to compile."""
    return [pytest.param(value, marks=() if value in usual else pytest.mark.exhaustive) for value in values]


def one_format_of_each_kind():
    formats = {name: entry.format for name, entry in reversed(CATALOGUE.items())}
    kinds = {
        (type(fmt.scheme), type(fmt.element), type(fmt.block), fmt.tensor_scale): name for name, fmt in formats.items()
    }
    return sorted(kinds.values())


def assert_same_bits(actual, expected):
    """Equal float32 arrays, signs of zero included; any NaN equals any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected, np.float32)
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual) & (actual == 0), np.signbit(expected) & (expected == 0))


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def weight_like(*shape, seed=0):
    """Heavy tails, uneven rows, and bfloat16 values, among which exact ties are common."""
    rng = np.random.default_rng(seed)
    x = rng.standard_t(5, shape) * np.exp(rng.standard_normal((*shape[:-1], 1)))
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def nmse(x, y):
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    return np.sum((x - y) ** 2) / np.sum(x**2)


def run(*command, **options):
    """The command's output and messages; it must succeed."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def convert(source, kind, *folders):
    run(sys.executable, Path(__file__).parent / "models" / "convert.py", source, kind, *folders)
    return [folder / f"{kind}.gguf" for folder in folders]


def llama_perplexity(prefix, model, text, *extra, context=512, chunks=8):
    """llama-perplexity's (perplexity, KL), from a float32 cache."""
    sizes = ("-c", context, "-b", context, "--chunks", chunks, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    # llama.cpp logs from a thread that it doesn't wait for, so a busy machine can lose the last lines.
    for _ in range(5):
        output = run(prefix / "bin" / "llama-perplexity", "-m", model, "-f", text, *sizes, *extra)
        perplexity = re.search(r"(?:Final estimate: PPL =|Mean PPL\(Q\) +:) +([\d.]+)", output)
        kl = re.search(r"Mean +KLD: +([\d.]+)", output)
        if perplexity and (kl or "--kl-divergence" not in extra):
            return float(perplexity[1]), kl and float(kl[1])
    raise AssertionError(output[-3000:])


def assert_close(actual, expected, tolerance=1e-4):
    """Within a share of the largest value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def experiment_of(folder, **options):
    """An experiment on a few short chunks of the bundled text."""
    return Experiment(RunOptions.parse({"model": folder, **SMALL, **options}))


def edited(folder, target, drop=(), **changes):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (target / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))
    return target


def rewritten(source, target, **changes):
    """The GGUF file with some of its architecture's keys set, or dropped by None."""
    contents = gguf_files.open_gguf(source)
    kind = contents.metadata["general.architecture"]
    named = {
        key if key.startswith(("tokenizer", "general")) else f"{kind}.{key}": value for key, value in changes.items()
    }
    writer = gguf_keys.Writer(target, kind)
    writer.add_keys({key: x for key, x in (gguf_keys.copied(contents, kind) | named).items() if x is not None})
    for tensor in gguf.GGUFReader(source).tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return target


def in_layer(configuration, layer):
    """A layer's placements by site and name."""
    return {(placed.site, placed.name): placed for placed in configuration.by_layer[layer]}
