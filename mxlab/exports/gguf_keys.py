"""An exported GGUF file's keys: those of a GGUF source, or those that say what a folder's files say."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import numpy as np

from mxlab.bundle import bundled
from mxlab.checkpoints.gguf_files import Contents
from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError
from mxlab.exports import side_files
from mxlab.models import families, gguf_settings, gguf_tokenizer, rope, special_tokens
from mxlab.models.architecture import Architecture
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


def _differences(wanted: Architecture, run: Architecture) -> list[str]:
    found = {f"activation {wanted.activation}"} if wanted.activation != run.activation else set()
    for index in range(len(wanted.layers)):
        ours, theirs = wanted.attention(index), run.attention(index)
        assert ours.rope and theirs.rope
        if not np.allclose(
            [ours.rope.gain, *ours.rope.frequencies], [theirs.rope.gain, *theirs.rope.frequencies], 1e-6, 0
        ):
            found.add("RoPE scaling (such as YaRN's betas, truncate or attention_factor)")
        if ours.window != theirs.window:
            found.add("sliding window")
        if replace(ours, rope=None, window=None) != replace(theirs, rope=None, window=None):
            found.add("attention")
    return sorted(found)


def _check_as_loaded(model: Model, kind: str, keys: Keys, divisors: np.ndarray | None) -> None:
    """Read the keys back as llama.cpp does, and refuse a model that would come out as another."""
    stored = {"token_embd.weight": model.tensors[model.head_name]}
    if divisors is not None:
        stored[gguf_settings.DIVISORS] = Tensor(divisors.shape, lambda start, stop: divisors[start:stop], 32)
    run = gguf_settings.architecture({"general.architecture": kind, **keys}, stored)
    if differences := _differences(model.architecture, run):
        raise InputError(f"llama.cpp would ignore this model's {' and '.join(differences)}, and run another model")


def settings(model: Model, kind: str) -> tuple[Keys, np.ndarray | None]:
    """The architecture's keys, and the divisors of RoPE's frequencies if the file needs them."""
    architecture, attention = model.architecture, model.architecture.attention(0)
    given = families.rope_settings(families.text_settings(side_file(model, "config.json")))
    scaling, divisors = given.get("rope_type") or given.get("type") or "default", None
    if kind == "qwen2" and attention.heads * attention.head_size != architecture.width:
        raise InputError("llama.cpp runs qwen2 only with heads that add up to the model's width")
    own: Keys = {
        "context_length": architecture.max_context,
        "embedding_length": architecture.width,
        "block_count": len(architecture.layers),
        "feed_forward_length": architecture.layers[0].mlp_width,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": architecture.epsilon,
        "rope.dimension_count": attention.head_size,
        "rope.freq_base": float(given["rope_theta"]),
    }
    if scaling in ("linear", "yarn"):
        own["rope.scaling.type"], own["rope.scaling.factor"] = scaling, float(given["factor"])
        own["rope.scaling.original_context_length"] = int(given["original_max_position_embeddings"])
    elif scaling == "llama3" and kind == "llama":
        assert attention.rope
        plain = rope.from_settings({"rope_theta": given["rope_theta"]}, attention.head_size).frequencies
        divisors = np.divide(plain, attention.rope.frequencies, dtype=np.float32)
    keys = {f"{kind}.{key}": value for key, value in own.items()}
    _check_as_loaded(model, kind, keys, divisors)
    return keys, divisors


def _chat_templates(model: Model) -> dict[str, str]:
    """By name. As in transformers, files of their own outrank the tokenizer's settings."""
    paths = {path.stem: path for path in sorted((model.path / side_files.TEMPLATES).glob("*.jinja"))}
    paths |= {"default": path} if (path := model.path / "chat_template.jinja").is_file() else {}
    if paths:
        return {name: path.read_text("utf-8", "replace") for name, path in paths.items()}
    given = side_file(model, "tokenizer_config.json").get("chat_template")
    given = given or side_file(model, "chat_template.json").get("chat_template")
    if isinstance(given, list):
        given = {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: template for name, template in named.items() if isinstance(template, str)}


def _tokenizer(model: Model) -> Keys:
    keys: Keys = {}
    for role, name in _ROLES.items():
        # A model may end on several tokens, and llama.cpp stops at all three of these.
        names = (name, "eot", "eom") if role == "eos" else (name,)
        ids = zip(names, special_tokens.named_ids(model, role), strict=False)
        keys |= {f"tokenizer.ggml.{own}_token_id": token for own, token in ids}
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in _chat_templates(model).items()}
    if "default" in templates:
        keys["tokenizer.chat_template"] = templates.pop("default")
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
        keys |= {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
    sample = bundled("data/evaluation.txt").read_text("utf-8")
    return keys | gguf_tokenizer.to_metadata(model.tokenizer, model.architecture.vocabulary, sample)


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
