"""A user's tensors, from memory or from files of any size, to be read a slab at a time."""

import functools
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from mxlab.checkpoints import gguf_files, safetensors_files
from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError

_PICKLE = "{} holds pickled objects, which mxlab never loads; save plain arrays with numpy.save or safetensors"


class Source(NamedTuple):
    """`open()` gives a function from an index, a tuple of slices, to those values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], Callable[[tuple[slice, ...]], Any]]


def of_array(array: Any) -> Source:
    return Source(array.shape, np.dtype(array.dtype), lambda: array.__getitem__)


def _mapped(
    file: Path | IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype, order: Any, index: Any
) -> np.ndarray:
    # Mapping anew for each slab lets the system take back the pages of the last one.
    return np.array(np.memmap(file, dtype, "r", offset, shape or (1,), order).reshape(shape, order=order)[index])


def _of_tensor(tensor: Tensor) -> Source:
    if tensor.place:
        path, offset, dtype = tensor.place
        return Source(tensor.shape, dtype, lambda: functools.partial(_mapped, path, offset, tensor.shape, dtype, "C"))

    def read(index: tuple[slice, ...]) -> np.ndarray:
        return tensor.rows(*index[0].indices(tensor.shape[0])[:2])[:, *index[1:]]

    return Source(tensor.shape, np.dtype(np.float32), lambda: read)


def _npy(name: str, stream: IO[bytes], size: int, reopen: Callable[[], Path | IO[bytes]]) -> Source:
    try:
        version = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
    except ValueError as error:
        raise InputError(f"{name} is not a NumPy array file: {error}") from None
    if dtype.hasobject:
        raise InputError(_PICKLE.format(name))
    # NumPy has no name for bfloat16, and saves it as two raw bytes.
    dtype, offset = np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype, stream.tell()
    if offset + math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"{name} is truncated: its header claims more than it holds")
    return Source(
        shape, dtype, lambda: functools.partial(_mapped, reopen(), offset, shape, dtype, "F" if is_fortran else "C")
    )


def _extracted(path: Path, member: str) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            shutil.copyfileobj(stream, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{member} in {path} is damaged: {error}") from None
    copy.flush()
    return copy


def _npz(path: Path) -> dict[str, Source]:
    sources = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".pkl"):
                    raise InputError(_PICKLE.format(path))
                with archive.open(member) as stream:
                    reopen = functools.partial(_extracted, path, member.filename)
                    sources[member.filename.removesuffix(".npy")] = _npy(
                        f"{member.filename} in {path}", stream, member.file_size, reopen
                    )
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is truncated or not an .npz file: {error}") from None
    return sources


def open_arrays(path: Path) -> dict[str, Source]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if suffix in (".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt"):
        raise InputError(_PICKLE.format(path).replace("holds", "may hold"))
    if suffix == ".npy":
        with path.open("rb") as stream:
            if stream.peek(1)[:1] == b"\x80":
                raise InputError(_PICKLE.format(path))
            return {path.stem: _npy(str(path), stream, path.stat().st_size, lambda: path)}
    if suffix == ".npz":
        return _npz(path)
    if suffix not in (".safetensors", ".gguf"):
        raise InputError(f"{path} is not an .npy, .npz, .safetensors or .gguf file")
    tensors = gguf_files.open_gguf(path).tensors if suffix == ".gguf" else safetensors_files.open_file(path)
    return {name: _of_tensor(tensor) for name, tensor in tensors.items()}
