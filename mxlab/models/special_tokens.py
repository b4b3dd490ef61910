"""The tokens that a checkpoint names for a role, such as BOS, and whether a text starts with that one."""

from typing import Any

from mxlab.checkpoints import safetensors_files
from mxlab.errors import InputError
from mxlab.models import families
from mxlab.models.model import Model

# llama.cpp adds BOS for these whatever the tokenizer says: without it their perplexity is in the tens of thousands.
ALWAYS_BOS = ("gemma4",)


def side_file(model: Model, name: str) -> dict[str, Any]:
    """An optional JSON file of a safetensors folder."""
    return safetensors_files.read_json(model.path / name) if (model.path / name).is_file() else {}


def named_ids(model: Model, role: str) -> list[int]:
    """The ids named for "bos", "eos", "pad" and so on, the tokenizer's first. One that isn't a token means none."""
    ids = [model.metadata.get(f"tokenizer.ggml.{role}_token_id")]
    if model.path.is_dir():
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            token = side_file(model, name).get(f"{role}_token")
            token = token.get("content") if isinstance(token, dict) else token
            ids.append(model.tokenizer.token_to_id(token) if isinstance(token, str) else None)
        config = side_file(model, "config.json")
        for settings in (config, families.text_settings(config), side_file(model, "generation_config.json")):
            named = settings.get(f"{role}_token_id")
            ids += named if isinstance(named, list) else [named]
    return list(dict.fromkeys(i for i in ids if type(i) is int and 0 <= i < model.architecture.vocabulary))


def bos(model: Model, wanted: bool | None = None) -> int | None:
    """The token that starts each chunk, if any. By default, there is one where the model's own runtime adds it."""
    probe = model.tokenizer.encode("a")
    added = probe.ids[0] if probe.ids and probe.sequence_ids[0] is None else None
    if wanted is None:
        wanted = added is not None or model.architecture.family in ALWAYS_BOS
    if not wanted:
        return None
    ids = named_ids(model, "bos") if added is None else [added]
    if not ids:
        raise InputError(
            f"{model.name} names no BOS token; add bos_token to its tokenizer's settings, or give --no-bos"
        )
    return ids[0]
