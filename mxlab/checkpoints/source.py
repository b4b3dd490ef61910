"""Finding a checkpoint on disk or on the Hugging Face hub, and naming its content."""

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from mxlab import files
from mxlab.checkpoints import safetensors_files
from mxlab.errors import InputError

SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    safetensors_files.INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


class NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def from_hub(name: str, download: Callable[..., Any], *arguments: Any, **options: Any) -> Path:
    try:
        return Path(download(name, *arguments, **options))
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(f"{name!r} is neither a path here nor a public repository on huggingface.co") from None
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, OSError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a path here, isn't cached, and huggingface.co didn't supply it (is it misspelt?): {cause}"
        ) from None


def locate_settings(model: str) -> Path:
    """The model's folder or file. A hub model's weights needn't be there yet."""
    path = Path(model).expanduser()
    if model and path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or model.endswith(".gguf"):
        raise InputError(f"there is no file or folder {model!r}")
    return from_hub(model, huggingface_hub.snapshot_download, allow_patterns=SETTINGS_FILES, tqdm_class=NoBar)


def locate(model: str, check_settings: Callable[[Path], object]) -> Path:
    """The model's folder or file. `check_settings` may refuse a hub model before its weights download."""
    folder = locate_settings(model)
    if folder == Path(model).expanduser():
        return folder
    check_settings(folder)
    missing = [name for name in safetensors_files.shard_names(folder) if not (folder / name).exists()]
    if missing:
        from_hub(model, huggingface_hub.snapshot_download, revision=folder.name, allow_patterns=missing)
    return folder


def revision(folder: Path) -> str:
    """The hub commit of a downloaded folder."""
    return folder.name if folder.parent.name == "snapshots" else ""


def content_hash(paths: Iterable[Path]) -> str:
    # The hub's cache names a file by its hash, but an edit through a link keeps that name.
    return hashlib.sha256(" ".join(map(files.sha256, paths)).encode()).hexdigest()
