"""Finished pieces of work, as files of arrays named by a hash of all that they depend on."""

import contextlib
import hashlib
import json
import re
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mxlab import files
from mxlab.errors import InputError

# Raise this when the same settings would give other numbers.
NUMERICS_VERSION = 2
# Each piece lists its own key and arrays, so that a lost or foreign member can't pass for one that never was.
_CONTENTS = "contents of the piece"

Piece = dict[str, np.ndarray]


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([NUMERICS_VERSION, *parts]).encode()).hexdigest()[:32]


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as stream:
        array = np.lib.format.read_array(stream, allow_pickle=False)
        # zipfile checks a member only at its end, which a damaged shape may stop short of.
        stream.read()
        return array


class Store:
    """Pieces in `folder`, or in a temporary one that goes with the store."""

    def __init__(self, folder: Path | None = None) -> None:
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix="mxlab-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.folder = folder

    def has(self, key: str) -> bool:
        """Whether the piece is there. Damage inside an array shows only when that is read."""
        return self.get(key, _CONTENTS) is not None

    def get(self, key: str, *names: str) -> Piece | None:
        """The piece, or those of the named arrays that it has; None if it is missing or damaged."""
        try:
            with zipfile.ZipFile(self.folder / f"{key}.npz") as archive:
                own_key, *held = _read(archive, _CONTENTS).tolist()
                wanted = [name for name in names if name in held] if names else held
                return {name: _read(archive, name) for name in wanted} if own_key == key else None
        except MemoryError:
            raise
        except Exception:  # damage can raise nearly anything in zipfile or NumPy
            return None

    def finished(self, key: str) -> Piece:
        """A piece that this run has just made or seen."""
        if (piece := self.get(key)) is None:
            raise InputError(f"{self.folder / key}.npz was removed or damaged during the run; run it again")
        return piece

    def _files(self) -> list[Path]:
        """Its own, whatever else the folder holds."""
        return [
            path for path in self.folder.glob("*.npz") if re.fullmatch(rf"({files.PARTIAL})?[0-9a-f]{{32}}", path.stem)
        ]

    @property
    def byte_count(self) -> int:
        return sum(path.stat().st_size for path in self._files())

    def remove(self) -> None:
        for path in self._files():
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def discard(self, key: str) -> None:
        (self.folder / f"{key}.npz").unlink(missing_ok=True)

    def put(self, key: str, piece: Mapping[str, Any]) -> None:
        self.folder.mkdir(exist_ok=True)
        with files.replacing(self.folder / f"{key}.npz") as path:
            np.savez(path, **{**piece, _CONTENTS: np.array([key, *piece])})
