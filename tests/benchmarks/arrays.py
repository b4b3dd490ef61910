"""Formats, bytes, rotations and `compare`."""

import functools

import jax
import numpy as np

import mxlab
from mxlab.formats.catalogue import CATALOGUE
from tests.benchmarks import peers
from tests.benchmarks.timing import cold_and_warm, process, rate, seconds, show
from tests.helpers import gaussian

SHAPES = {"4K": (16, 256), "1M": (1024, 1024), "8M": (2048, 4096), "64M": (8192, 8192), "awkward": (10007, 104)}


def formats(options):
    for size in options.sizes:
        x = gaussian(*SHAPES[size], seed=options.seed)
        held, rows = jax.device_put(x), []
        copy = rate(functools.partial(jax.jit(lambda x: x * 2), held), x.size)
        for name in options.formats or CATALOGUE:
            cold, warm = cold_and_warm(functools.partial(mxlab.fake_quantize, held, name))
            makers = {"qwix": peers.qwix, "torchao": peers.torchao, "gguf": peers.gguf_package}
            makers["ggml C"] = functools.partial(peers.ggml_c, options.ggml)
            theirs = {peer: rate(own, x.size) for peer, make in makers.items() if (own := make(name, x))}
            ours = x.size / warm / 1e6
            row = {"format": name, "cold s": cold, "M/s": ours, "time / x*2": copy / ours}
            rows.append(row | {f"× {peer}": ours / theirs.get(peer, np.nan) for peer in makers})
        show(f"Quantize and decode, {size} values (x*2: {copy:.0f} M/s)", rows)


def _byte_rates(name, held):
    packed = mxlab.quantize(held, name)
    data = packed.to_bytes()
    steps = {
        "quantize": lambda: mxlab.quantize(held, name),
        "dequantize": lambda: mxlab.dequantize(packed),
        "to_bytes": packed.to_bytes,
        "from_bytes": lambda: mxlab.from_bytes(data, name, held.shape),
    }
    return {"format": name} | {step: rate(function, held.size) for step, function in steps.items()}


def packing(options):
    held = jax.device_put(gaussian(*SHAPES["8M"], seed=options.seed))
    show(
        "Codes and bytes, 8M values, M/s",
        [_byte_rates(name, held) for name in options.formats or ("mxfp4", "nvfp4", "q4_0", "q8_0", "mxfp6", "q6_k")],
    )


def rotations(options):
    rows = []
    for size in (32, 64, 128, 576, 4096):
        held = jax.device_put(gaussian(2**20 // size, size, seed=options.seed))
        matrix = mxlab.hadamard(np.eye(size))
        product = rate(
            functools.partial(jax.jit(functools.partial(jax.numpy.matmul, precision="highest")), held, matrix),
            held.size,
        )
        ours = rate(functools.partial(mxlab.hadamard, held), held.size)
        rows.append({"size": str(size), "M/s": ours, "× matrix product": ours / product})
    show("Hadamard rotation, 1M values", rows)


def compare(options):
    rows, recipes = [], ["mxfp4", "nvfp4", "q4_0"]
    for size in options.sizes:
        x = gaussian(*SHAPES[size], seed=options.seed)
        np.save(options.scratch / "x.npy", x)
        warm = cold_and_warm(functools.partial(mxlab.compare, x, recipes))[1]
        whole = process("compare", options.scratch / "x.npy", "--formats", ",".join(recipes))
        theirs = [own for name in recipes if (own := peers.torchao(name, x) or peers.gguf_package(name, x))]
        peer = sum(map(seconds, theirs)) if len(theirs) == len(recipes) else np.nan
        rows.append(
            {
                "values": size,
                "warm s": warm,
                "× peers' bare round trips": peer / warm,
                "command s": whole.seconds,
                "GB": whole.gigabytes,
            }
        )
    show("compare, three formats", rows)
