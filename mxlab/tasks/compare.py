"""Comparing formats on the user's own tensors, a slab at a time."""

import fnmatch
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

import mxlab
from mxlab import metrics, options
from mxlab.checkpoints import array_files
from mxlab.checkpoints.array_files import Source
from mxlab.errors import InputError
from mxlab.formats import codec, exact
from mxlab.formats.custom import describe
from mxlab.formats.geometry import Geometry
from mxlab.recipes import arrays
from mxlab.recipes.basis import WHOLE, Change
from mxlab.recipes.parse import parse_recipe, user_entries
from mxlab.recipes.recipe import Recipe
from mxlab.results import folder
from mxlab.results.schema import COMPARISON, FORMAT_VERSION
from mxlab.tasks.publish import publish

DEFAULT_FORMATS = ("mxfp4", "nvfp4", "rocmfp4", "q4_0", "mxfp6", "mxfp8", "q8_0")
SLAB_VALUES, MOST_CHANNELS = 2**21, 2**16
_SUMS = (
    "signal",
    "error",
    "clipping",
    "flush",
    "rest",
    "ideal",
    "clipped",
    "zeroed",
    "nonfinite",
    "crest",
    "blocks",
    "worst",
)


def _sources(data: Any) -> tuple[dict[str, Source], bool]:
    """The tensors by name, and whether `data` is one bare array."""
    several = data if isinstance(data, list | tuple) and data else [data]
    if all(isinstance(item, str | os.PathLike) for item in several):
        paths = list(dict.fromkeys(Path(item).expanduser() for item in several))
        found = {(path, name): source for path in paths for name, source in array_files.open_arrays(path).items()}
        names = [name for _, name in found]
        return {
            name if len(set(names)) == len(names) else f"{path}:{name}": own for (path, name), own in found.items()
        }, False
    named = data if isinstance(data, Mapping) else {"array": data}
    held = {str(name): x if isinstance(x, np.ndarray | jax.Array) else np.asarray(x) for name, x in named.items()}
    return {name: array_files.of_array(x) for name, x in held.items()}, not isinstance(data, Mapping)


def load_tensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Every tensor in an .npy, .npz, .safetensors or .gguf file, as float32."""
    sources = array_files.open_arrays(Path(path).expanduser())
    return {
        name: np.asarray(arrays.as_array(own.open()((slice(None),) * len(own.shape)))) for name, own in sources.items()
    }


def _slabs(shape: tuple[int, ...], axis: int, recipe: Recipe, weighted: bool = False) -> Iterator[tuple[slice, ...]]:
    """Indices of slabs that cut no block, tile or rotation."""
    order = [*(other for other in range(len(shape)) if other != axis), axis]
    geometry, basis = Geometry(recipe.format, tuple(shape[i] for i in order)), recipe.shaping.basis
    whole_rows = basis.rotate == WHOLE or basis.signs or basis.interleaved or weighted
    run = math.lcm(Geometry(recipe.format, (1, 1)).padded[-1], basis.rotate or 1)
    whole_rows = whole_rows or (recipe.format.block is None and bool(recipe.format.fields))
    units = [*[1] * len(shape), geometry.tile[0], shape[axis] if whole_rows else run][-len(shape) :]
    steps, room = {}, SLAB_VALUES
    for own, unit in zip(order[::-1], units[::-1], strict=True):
        steps[own] = min(shape[own], max(room // unit, 1) * unit)
        room = max(room // steps[own], 1)
    return itertools.product(
        *([slice(i, i + steps[own]) for i in range(0, length, steps[own])] for own, length in enumerate(shape))
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _entered_peak(change: Change, axis: int, x: Array) -> Array:
    return exact.finite_peak(change.enter(jnp.moveaxis(x, axis, -1).astype(jnp.float32)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _block_sums(recipe: Recipe, axis: int, seed: int, x: Array, guide: codec.Guide, unit: Array) -> Array:
    """_SUMS for each block. Squares are of values times `unit`, so that they stay within float32."""
    fmt, change, x = recipe.format, Change(recipe.shaping.basis, seed), jnp.moveaxis(x, axis, -1).astype(jnp.float32)
    entered, geometry = change.enter(x), Geometry(recipe.format, x.shape)
    blocks = codec.to_blocks(fmt, entered, guide)
    levels, fields = codec.fit(fmt, blocks)
    decoded = fmt.scheme.restore(fmt, levels, fields, blocks.tensor_scale)
    real, values = geometry.to_blocks(jnp.ones(x.shape, bool)), blocks.values
    ideal = (
        geometry.to_blocks(codec.round_trip(fmt.scheme.with_exact_scales(fmt), entered, guide)) if fields else decoded
    )
    flushed = (decoded == 0) & (values != 0)
    clipped, error = codec.clipped(fmt, blocks, fields, decoded) & ~flushed, ((decoded - values) * unit) ** 2
    rest = ~clipped & ~flushed
    terms = [(values * unit) ** 2, error, error * clipped, error * flushed, error * rest]
    terms += [
        jnp.where((ideal != 0) | (values == 0), ((ideal - values) * unit) ** 2, 0),
        clipped,
        flushed,
        ~jnp.isfinite(decoded),
    ]
    sums = [jnp.where(real, term, 0).astype(jnp.float32).sum(-1) for term in terms]
    used = sums[0] > 0
    crest = jnp.where(used, blocks.peak[:, 0] * unit * jax.lax.rsqrt(sums[0] / real.sum(-1)), 0)
    worst = exact.peak(geometry.to_blocks(change.leave(geometry.from_blocks(decoded)) - x))[:, 0]
    return jnp.stack([*sums, crest, used, worst])


def _figures(
    source: Source, axis: int, recipe: Recipe, guide: codec.Guide, seed: int, read: Any, peak: float
) -> dict[str, float]:
    slabs, change = (
        list(_slabs(source.shape, axis, recipe, guide.importance is not None)),
        Change(recipe.shaping.basis, seed),
    )
    if recipe.format.tensor_scale:
        guide = guide._replace(tensor_peak=max(_entered_peak(change, axis, read(index)) for index in slabs))
    totals, worst = np.zeros(len(_SUMS) - 1), np.float32(0)
    unit = np.float32(2.0 ** np.clip(-math.frexp(peak)[1], -126, 126))
    for number, index in enumerate(slabs):
        own = guide._replace(key=jax.random.fold_in(guide.key, number)) if number and guide.key is not None else guide
        sums = np.asarray(_block_sums(recipe, axis, seed, read(index), own, unit))
        totals, worst = totals + sums[:-1].sum(1, dtype=np.float64), np.maximum(worst, sums[-1].max())
    total, count = dict(zip(_SUMS, totals, strict=False)), math.prod(source.shape)
    moved = (*np.delete(source.shape, axis).tolist(), source.shape[axis])
    grid = np.minimum(total["rest"], total["ideal"])
    causes = {"clipping": total["clipping"], "flush": total["flush"], "scale": total["rest"] - grid, "grid": grid}
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "bits": Geometry(recipe.format, moved).stored_bits / count,
            "sqnr": float(metrics.decibels(total["signal"], total["error"])),
            "nmse": total["error"] / total["signal"],
            "max_error": float(worst),
            "crest": total["crest"] / total["blocks"],
            **{f"error_{cause}": part / (total["error"] or 1) for cause, part in causes.items()},
            "clipped": total["clipped"] / count,
            "zeroed": total["zeroed"] / count,
            "nonfinite": total["nonfinite"],
        }


def _channels(source: Source, axis: int, read: Any) -> tuple[np.ndarray, float]:
    """Each channel's RMS, and the greatest finite magnitude. Each head has channels of its own."""
    has_heads = len(source.shape) == 4 and axis == 3 and math.prod(source.shape[2:]) <= MOST_CHANNELS
    kept = (2, 3) if has_heads else (axis,) * (source.shape[axis] <= MOST_CHANNELS)
    squares, peak = np.zeros([source.shape[own] for own in kept]), 0.0
    for index in _slabs(source.shape, axis, parse_recipe("none")):
        x = np.asarray(read(index), np.float32)
        peak = max(peak, float(np.abs(x).max(initial=0, where=np.isfinite(x))))
        squares[tuple(index[own] for own in kept)] += np.square(x, dtype=np.float64).sum(
            tuple(set(range(x.ndim)) - set(kept))
        )
    return np.sqrt(squares.reshape(-1) * squares.size / math.prod(source.shape))[: squares.size * bool(kept)], peak


def _chosen(sources: dict[str, Source], patterns: Sequence[str]) -> dict[str, Source]:
    def matches(name: str, pattern: str) -> bool:
        return name == pattern or bool(re.match(r"(.*\.)?" + fnmatch.translate(pattern), name))

    for pattern in patterns:
        if not any(matches(name, pattern) for name in sources):
            raise InputError(f"no tensor matches {pattern!r}; the names begin {', '.join(list(sources)[:4])}")
    sources = {name: own for name, own in sources.items() if not patterns or any(matches(name, p) for p in patterns)}
    for name, own in sources.items():
        if not (jnp.issubdtype(own.dtype, jnp.number) or own.dtype == bool) or own.dtype.kind == "c":
            raise InputError(
                f"tensor {name!r} holds {'text' if own.dtype.kind in 'US' else own.dtype}, not real numbers"
            )
    # Beside floats, integers are ids or packed codes, and scalars are settings.
    floats = {
        name: own
        for name, own in sources.items()
        if jnp.issubdtype(own.dtype, jnp.floating) and own.shape and all(own.shape)
    }
    sources = floats if floats and not patterns else sources
    empty = [name for name, own in sources.items() if not (own.shape and all(own.shape))]
    if empty or not sources:
        raise InputError(
            "there is nothing to compare" + (f": tensor {empty[0]!r} has no row of values" if sources else "")
        )
    return sources


def compare(
    data: Any,
    formats: str | Sequence[str] | None = None,
    axis: int = -1,
    *,
    tensors: str | Sequence[str] | None = None,
    imatrix: Any = None,
    seed: int = 0,
    define: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> xr.Dataset:
    """Bits, SQNR, worst error, crest factor and the error's causes, by `format` and, for named tensors, by `tensor`.

    `data` is an array, a dict of arrays, or one or more .npy, .npz, .safetensors or .gguf files. `tensors` picks
    names by pattern, `define` adds formats as a sweep's `formats` does, and `out` is a folder to write.
    """
    texts = options.checked("formats", DEFAULT_FORMATS if formats is None else formats or "", "words")
    recipes, seed = [parse_recipe(text, formats=user_entries(define or {})) for text in texts], arrays.check_seed(seed)
    every, is_bare = _sources(data)
    sources = _chosen(every, options.checked("tensors", tensors or (), "words"))
    prepared = {}
    for (name, source), recipe in itertools.product(sources.items(), recipes):
        try:
            prepared[name, recipe.text] = arrays.fitted(recipe, source.shape, axis, imatrix)
        except InputError as error:
            raise InputError(f"tensor {name!r} with {recipe.text}: {error}") from None
    if out:
        folder.claim(Path(out).expanduser(), {"task": "compare"})
    figures, channels = [], []
    for name, source in sources.items():
        read, own_axis = functools.lru_cache(1)(functools.partial(_read, source.open())), axis % len(source.shape)

        def slab(index: tuple[slice, ...], read: Any = read) -> Array:
            return read(tuple((part.start, part.stop) for part in index))

        rms, peak = _channels(source, own_axis, slab)
        channels.append(rms)
        for recipe, _, importance in (prepared[name, text] for text in texts):
            figures.append(_figures(source, own_axis, recipe, arrays.guide(recipe, seed, importance), seed, slab, peak))
    results = _dataset(list(sources), texts, figures, channels)
    definitions = json.dumps({recipe.text: describe(recipe) for recipe in recipes})
    results.attrs = {"format_version": FORMAT_VERSION, "mxlab_version": mxlab.__version__, "axis": axis, "seed": seed}
    results.attrs |= {
        "definitions": definitions,
        "skipped": ", ".join(name for name in every if name not in sources and not tensors),
    }
    results = results.isel(tensor=0, drop=True) if is_bare else results
    if out:
        publish(Path(out).expanduser(), results)
    return results


def _read(reader: Any, spans: tuple[tuple[int, int], ...]) -> Array:
    return arrays.as_array(reader(tuple(slice(*span) for span in spans)))


def _dataset(
    names: list[str], texts: Sequence[str], figures: list[dict[str, float]], channels: list[np.ndarray]
) -> xr.Dataset:
    width = max(map(len, channels))
    values = {name: np.reshape([own[name] for own in figures], (len(names), -1)) for name in figures[0]}
    values["channel_rms"] = np.array([np.pad(rms, (0, width - len(rms)), constant_values=np.nan) for rms in channels])
    variables = {
        name: (
            ("tensor", "channel" if name == "channel_rms" else "format"),
            values[name],
            {"units": units, "long_name": meaning},
        )
        for name, (units, meaning) in COMPARISON.items()
        if values[name].size
    }
    coordinates = {"tensor": np.array(names, object), "format": np.array(texts, object)}
    return xr.Dataset(variables, coordinates | ({"channel": np.arange(width)} if width else {}))
