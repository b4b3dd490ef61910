"""Finished pieces of work, as files of arrays named by a hash of all that they depend on."""

import hashlib
import json
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mxlab import files

# Raise this when the same settings would give other numbers.
NUMERICS_VERSION = 1

Piece = dict[str, np.ndarray]


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([NUMERICS_VERSION, *parts]).encode()).hexdigest()[:32]


class Store:
    """Pieces in `folder`, or in a temporary one that goes with the store."""

    def __init__(self, folder: Path | None = None) -> None:
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix="mxlab-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.folder = folder

    def has(self, key: str) -> bool:
        return zipfile.is_zipfile(self.folder / f"{key}.npz")

    def get(self, key: str, *names: str) -> Piece | None:
        """The piece, or some of its arrays; None if it is missing or damaged."""
        try:
            with np.load(self.folder / f"{key}.npz", allow_pickle=False) as stored:
                return {name: stored[name] for name in names or stored.files}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None

    def put(self, key: str, piece: Mapping[str, Any]) -> None:
        self.folder.mkdir(exist_ok=True)
        with files.replacing(self.folder / f"{key}.npz") as path:
            np.savez(path, allow_pickle=False, **piece)
