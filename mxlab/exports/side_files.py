"""What a safetensors folder holds besides weights: tokenizer files, chat templates, its card and its licence."""

import fnmatch
import shutil
from pathlib import Path

import huggingface_hub

from mxlab.checkpoints import source
from mxlab.models.chat import TEMPLATES
from mxlab.models.model import Model

_WEIGHT_SUFFIXES = "safetensors bin pt pth ckpt gguf onnx onnx_data h5 msgpack ot tflite npz index.json"
# Weights in any form, settings that an export replaces, and hidden files.
_LEFT_BEHIND = [*(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()), "config.json", "hf_quant_config.json", ".*"]


def fetch(model: Model) -> None:
    """Running a hub model downloads only what that needs. Offline by the user's choice, the cache is the source."""
    if model.revision and not (Path(model.name).expanduser().exists() or huggingface_hub.constants.HF_HUB_OFFLINE):
        # The hub warns of patterns that match nothing, and every model has a config.json.
        templates = {"allow_patterns": [f"{TEMPLATES}/*", "config.json"]}
        for patterns in ({"ignore_patterns": [*_LEFT_BEHIND, "*/*"]}, templates):
            source.from_hub(
                model.name,
                huggingface_hub.snapshot_download,
                revision=model.revision,
                tqdm_class=source.NoBar,
                **patterns,
            )


def copy(model: Model, folder: Path) -> None:
    for path in (*model.path.iterdir(), *(model.path / TEMPLATES).glob("*")):
        if path.is_file() and not any(fnmatch.fnmatch(path.name, pattern) for pattern in _LEFT_BEHIND):
            target = folder / path.relative_to(model.path)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
