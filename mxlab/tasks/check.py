"""This device against the CPU: every format, the rotations and a small model."""

import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from mxlab import options
from mxlab.engine.setup import find_devices
from mxlab.formats import exact
from mxlab.formats.catalogue import CATALOGUE
from mxlab.formats.grids import E2M1, E4M3
from mxlab.models import synthetic
from mxlab.recipes import arrays
from mxlab.recipes.parse import parse_recipe
from mxlab.tasks.sweep import sweep

ROTATIONS = (32, 64, 80, 128, 640)
SHAPE = (256, 1280)
# Relative limits for the small model. A quantized cache flips roundings, so it can only agree loosely.
PERPLEXITY_LIMIT, WEIGHT_KL_LIMIT, CACHE_KL_LIMIT = 1e-4, 1e-2, 0.1


def _sample() -> np.ndarray:
    """Heavy tails over many scales; half of it in bfloat16, where ties are common; and a zero, a NaN and an Inf."""
    random = np.random.default_rng(0)
    x = (random.standard_t(4, SHAPE) * np.exp(2 * random.standard_normal((SHAPE[0], 1)))).astype(np.float32)
    x[::2] = x[::2].astype(ml_dtypes.bfloat16)
    x[1], x[3, 0], x[5, 0] = 0, np.nan, np.inf
    return x


def _differences(first: Any, second: Any) -> int:
    first, second = np.asarray(first), np.asarray(second)
    return int(((first.view(np.int32) != second.view(np.int32)) & ~(np.isnan(first) & np.isnan(second))).sum())


def _row(name: str, wrong: int, function: Callable[[Any], Any], x: Any) -> dict[str, str]:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(function(x))
        seconds.append(time.perf_counter() - start)
    parity = f"FAILED: {wrong} values differ" if wrong else "bit-exact"
    return {"check": name, "parity": parity, "M values/s": f"{x.size / min(seconds) / 1e6:.0f}"}


def _against_cpu(
    name: str, function: Callable[[Any], Any], device: Any, also: Callable[[Any], Any] | None = None
) -> dict[str, str]:
    here, there = jax.device_put(_sample(), device), jax.device_put(_sample(), jax.local_devices(backend="cpu")[0])
    expected = function(there)
    return _row(name, sum(_differences(own(here), expected) for own in (function, also) if own), function, here)


def _through_bytes(recipe: str, x: jax.Array) -> jax.Array:
    with jax.default_device(x.device):
        return arrays.dequantize(arrays.from_bytes(arrays.quantize(x, recipe).to_bytes(), recipe, x.shape))


def _primitives(device: Any) -> list[dict[str, str]]:
    """Against NumPy, so that these mean something on a CPU too."""
    x, divide = _sample()[6:], jax.jit(lambda x: exact.divide(x, x[:, :1]))
    here = jax.device_put(x, device)
    rows = [_row("division", _differences(divide(here), x / x[:, :1]), divide, here)]
    for grid, dtype in ((E2M1, ml_dtypes.float4_e2m1fn), (E4M3, ml_dtypes.float8_e4m3fn)):
        codes = np.resize(np.arange(2**grid.bits, dtype=np.uint8), SHAPE)
        here, expected = jax.device_put(codes.astype(np.int32), device), codes.view(dtype).astype(np.float32)
        decode = jax.jit(grid.decode)
        rows.append(_row(f"{grid} decoding", _differences(decode(here), expected), decode, here))
    return rows


def _model(device: str | None) -> list[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "kv": "mxfp4:rotate=32,none",
            "weights": "nvfp4,none",
            "context": 128,
            "chunks": 4,
            "method": "both",
        }
        here, there = (
            sweep(synthetic.write_checkpoint(Path(folder)), device=own, quiet=True, **settings)
            for own in (device, "cpu")
        )
    plain, cached = {"k": "none", "v": "none"}, {"k": "mxfp4:rotate=32", "v": "mxfp4:rotate=32", "weights": "none"}
    figures = {
        "model: perplexity": ("ppl", plain | {"weights": "none"}, PERPLEXITY_LIMIT),
        "model: KL of weights": ("kl", plain | {"weights": "nvfp4"}, WEIGHT_KL_LIMIT),
        "model: KL of a cache": ("kl", cached, CACHE_KL_LIMIT),
        "model: predicted KL": ("kl_predicted", cached, CACHE_KL_LIMIT),
    }
    rows = []
    for name, (variable, cell, limit) in figures.items():
        gap = abs(float(here[variable].sel(cell) / there[variable].sel(cell)) - 1)
        rows.append(
            {
                "check": name,
                "parity": ("" if gap <= limit else "FAILED: ") + f"off by {gap:.1e}, limit {limit:g}",
                "M values/s": "",
            }
        )
    return rows


def check(device: str | None = None, formats: Sequence[str] | None = None) -> pd.DataFrame:
    """A parity and speed table. A format passes if rounding here, and its bytes from here, give the CPU's bits."""
    own = find_devices(device)[0]
    recipes = [parse_recipe(text).text for text in options.checked("formats", formats or list(CATALOGUE), "words")]
    rows = _primitives(own)
    for recipe in tqdm(recipes, f"checking {own.device_kind}", leave=False, disable=None):
        rounded = functools.partial(arrays.fake_quantize, recipe=recipe)
        rows.append(_against_cpu(recipe, rounded, own, functools.partial(_through_bytes, recipe)))
    rows += [_against_cpu(f"hadamard {size}", functools.partial(arrays.hadamard, size=size), own) for size in ROTATIONS]
    return pd.DataFrame(rows + _model(device))
