"""Comparing formats on the user's own tensors."""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import mxlab
from mxlab import options
from mxlab.checkpoints import array_files
from mxlab.checkpoints.array_files import Source
from mxlab.engine import tensor_errors
from mxlab.errors import InputError
from mxlab.recipes import arrays
from mxlab.recipes.definitions import given_by
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.recipe import described
from mxlab.results import folder
from mxlab.results.schema import COMPARISON, FORMAT_VERSION
from mxlab.strings import name_matches
from mxlab.tasks.publish import publish

DEFAULT_FORMATS = ("mxfp4", "nvfp4", "rocmfp4", "q4_0", "mxfp6", "mxfp8", "q8_0")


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


def _chosen(sources: dict[str, Source], patterns: Sequence[str]) -> dict[str, Source]:
    for pattern in patterns:
        if not any(name_matches(name, pattern) for name in sources):
            raise InputError(f"no tensor matches {pattern!r}; the names begin {', '.join(list(sources)[:4])}")
    sources = {
        name: own for name, own in sources.items() if not patterns or any(name_matches(name, p) for p in patterns)
    }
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
    define: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> xr.Dataset:
    """Bits, SQNR, worst error, crest factor and the error's causes, by `format` and, for named tensors, by `tensor`.

    `data` is an array, a dict of arrays, or one or more .npy, .npz, .safetensors or .gguf files. `tensors` picks
    names by pattern, `define` adds formats as a sweep's `formats` or `define` does,
    and `out` is a folder to write.
    """
    defined = given_by(define=define) if isinstance(define, str | os.PathLike) else given_by(define)
    texts = options.checked(
        "formats", (*defined.formats, *DEFAULT_FORMATS) if formats is None else formats or "", "words"
    )
    recipes, seed = [parse_recipe(text, defined=defined) for text in texts], arrays.check_seed(seed)
    every, is_bare = _sources(data)
    sources = _chosen(every, options.checked("tensors", tensors or (), "words"))
    prepared = {}
    for (name, source), recipe in itertools.product(sources.items(), recipes):
        try:
            prepared[name, recipe.text] = arrays.placed(recipe, source.shape, axis, imatrix)
        except InputError as error:
            raise InputError(f"tensor {name!r} with {recipe.text}: {error}") from None
    if out:
        folder.claim(Path(out).expanduser(), {"task": "compare"})
    figures, channels = [], []
    for name, source in sources.items():
        slab, own_axis = tensor_errors.reader(source), axis % len(source.shape)
        rms, peak = tensor_errors.channels(source, own_axis, slab)
        channels.append(rms)
        for recipe, _, importance in (prepared[name, text] for text in texts):
            figures.append(tensor_errors.figures(source, own_axis, recipe, importance, seed, slab, peak))
    results = _dataset(list(sources), texts, figures, channels)
    definitions = json.dumps({recipe.text: described(recipe) for recipe in recipes})
    results.attrs = {"format_version": FORMAT_VERSION, "mxlab_version": mxlab.__version__, "axis": axis, "seed": seed}
    results.attrs |= {
        "definitions": definitions,
        "skipped": ", ".join(name for name in every if name not in sources and not tensors),
    }
    results = results.isel(tensor=0, drop=True) if is_bare else results
    if out:
        publish(Path(out).expanduser(), results)
    return results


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
