"""Safetensors files, single or sharded."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from mxlab.checkpoints.tensor import Tensor, in_file
from mxlab.errors import InputError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": np.bool_,
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)},
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path.parent} has no {path.name}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def open_file(path: Path) -> dict[str, Tensor]:
    # The library checks the header against the file; its NumPy reader can't return float8, so the reading is ours.
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or not a safetensors file: {error}") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise InputError(f"tensor {name!r} in {path} has the type {entry['dtype']}, which mxlab doesn't read")
        tensors[name] = in_file(
            path, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), DTYPES[entry["dtype"]]
        )
    return tensors


def write_file(path: Path, arrays: dict[str, np.ndarray], notes: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode
    contiguous = {name: np.array(array, order="C", copy=None) for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, notes)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    # The library makes the file private, whatever the umask.
    path.chmod(mode)


def metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}


def _weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's shard. As in transformers, a single file outranks an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return {}
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(Path(str(name)).name == name for name in weight_map.values()):
        raise InputError(f"{folder / INDEX} needs a weight_map that names files in its own folder")
    return weight_map


def shard_names(folder: Path) -> list[str]:
    return sorted(set(_weight_map(folder).values())) or [SINGLE]


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in shard_names(folder)]
    for file in files:
        if not file.is_file():
            hint = "; mxlab reads safetensors and GGUF, never pickled weights" if file.name == SINGLE else ""
            raise InputError(f"{folder} has no {file.name}{hint}")
    return files


def open_folder(folder: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """All shards' tensors; and for each that stands in several shards, the one that the index chose."""
    copies: dict[str, dict[str, Tensor]] = {}
    for file in weight_files(folder):
        for name, tensor in open_file(file).items():
            copies.setdefault(name, {})[file.name] = tensor
    weight_map = _weight_map(folder)
    chosen = {name: weight_map.get(name, "") for name, by_shard in copies.items() if len(by_shard) > 1}
    for name, shard in chosen.items():
        if shard not in copies[name]:
            raise InputError(f"the tensor {name} is in {' and '.join(copies[name])}, and {INDEX} names neither")
    return {name: by_shard[chosen.get(name) or min(by_shard)] for name, by_shard in copies.items()}, chosen
