"""Writing files whole or not at all, hashing them, and reading TOML."""

import contextlib
import hashlib
import shutil
import tomllib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mxlab.errors import InputError

PARTIAL = ".partial-"
# What `optimize` leaves in its folder.
PLAN, PLAN_TABLES = "plan.toml", "plan.safetensors"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` if the block ends well."""
    temporary = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        shutil.rmtree(temporary) if temporary.is_dir() else temporary.unlink(missing_ok=True)


def writable_folder(folder: Path) -> Path:
    probe = folder / f"{PARTIAL}{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise InputError(f"can't write to the folder {folder}: {error.strerror}") from None
    return folder


def new_file(path: str | Path) -> Path:
    """A path to write to, that holds nothing yet."""
    path = Path(path).expanduser()
    if path.exists():
        raise InputError(f"{path} exists already; remove it or give another name")
    writable_folder(path.parent)
    return path


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def stamp(path: Path) -> tuple[int, ...]:
    """What changes whenever the file is written or replaced. Unlike mtime, ctime can't be set back."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_unchanged(path: Path, earlier: tuple[int, ...]) -> None:
    if stamp(path) != earlier:
        raise InputError(f"{path} has changed since it was opened; start the run or the Study again")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} isn't UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
