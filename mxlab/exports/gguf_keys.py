"""An exported GGUF file's keys: those of a GGUF source, or those that say what a folder's files say."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub

from mxlab.bundle import bundled
from mxlab.checkpoints.gguf_files import Contents
from mxlab.exports import side_files
from mxlab.models import chat, gguf_tokenizer, special_tokens
from mxlab.models.model import Model
from mxlab.models.special_tokens import side_file

Keys = dict[str, Any]
# These describe the source's own layout and quantization.
_NOT_COPIED = re.compile(r"(split|quantize)\..*|general\.(architecture|alignment|file_type|quantization_version)")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_SAMPLING = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temperature": "temp"}
_SAMPLING |= {"repetition_penalty": "penalty_repeat"}
_CARD_TEXTS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_CARD_LISTS = {"tags": "tags", "language": "languages"}


@dataclass(frozen=True)
class Verbatim:
    """A type and a value, as the source file holds them."""

    data: bytes


class Writer(gguf.GGUFWriter):
    """The library can't write all that llama.cpp reads, such as an empty array, so copied values bypass it."""

    def _pack_val(self, val: Any, *arguments: Any, **options: Any) -> bytes:
        return val.data if isinstance(val, Verbatim) else super()._pack_val(val, *arguments, **options)

    def add_keys(self, keys: Mapping[str, Any]) -> None:
        for key, value in keys.items():
            if isinstance(value, Verbatim):
                kind = gguf.GGUFValueType.STRING
            else:
                is_count = type(value) is int and not key.startswith("general.sampling.")
                kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            self.add_key_value(key, value, kind)


def copied(contents: Contents, kind: str) -> Keys:
    """The source's keys, for the architecture name `kind`."""
    prefix, keys = contents.metadata["general.architecture"] + ".", {}
    with contents.files[0].open("rb") as stream:
        for key, span in contents.spans.items():
            if not _NOT_COPIED.fullmatch(key):
                stream.seek(span.start)
                renamed = f"{kind}.{key.removeprefix(prefix)}" if key.startswith(prefix) else key
                keys[renamed] = Verbatim(stream.read(span.stop - span.start))
    return keys


def _tokenizer(model: Model) -> Keys:
    keys: Keys = {}
    for role, name in _ROLES.items():
        # A model may end on several tokens, and llama.cpp stops at all three of these.
        names = (name, "eot", "eom") if role == "eos" else (name,)
        ids = zip(names, special_tokens.named_ids(model, role), strict=False)
        keys |= {f"tokenizer.ggml.{own}_token_id": token for own, token in ids}
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in chat.templates(model).items()}
    if "default" in templates:
        keys["tokenizer.chat_template"] = templates.pop("default")
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
        keys |= {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
    sample = bundled("data/evaluation.txt").read_text("utf-8")
    keys |= gguf_tokenizer.to_metadata(model.tokenizer, model.architecture.vocabulary, sample)
    return keys | bos(special_tokens.bos(model))


def _general(model: Model) -> Keys:
    own: Keys = {"name": Path(model.name).name or model.path.resolve().name}
    generation, card = side_file(model, "generation_config.json"), {}
    for name, key in _SAMPLING.items():
        if isinstance(value := generation.get(name), int | float) and abs(value) < 2**31:
            own[f"sampling.{key}"] = int(value) if name == "top_k" else float(value)
    # A card that is missing, or isn't YAML, has nothing to keep.
    with contextlib.suppress(Exception):
        card = huggingface_hub.metadata_load(model.path / "README.md") or {}
    for name, key in (_CARD_TEXTS | _CARD_LISTS).items():
        if value := card.get(name):
            words = list(map(str, value if isinstance(value, list) else [value]))
            own[key] = words if name in _CARD_LISTS else ", ".join(words)
    return {f"general.{key}": value for key, value in own.items()}


def bos(token: int | None) -> Keys:
    """Keys that make llama.cpp start each text with this token, or with none."""
    keys: Keys = {"tokenizer.ggml.add_bos_token": token is not None}
    return keys if token is None else keys | {"tokenizer.ggml.bos_token_id": token}


def side_data(model: Model) -> Keys:
    """A folder's vocabulary, special tokens, chat templates, sampling defaults and licence."""
    side_files.fetch(model)
    return _general(model) | _tokenizer(model)
