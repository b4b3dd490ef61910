"""From a GGUF file's keys to an Architecture, with the defaults and overrides of llama.cpp's loader."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError
from mxlab.models import families
from mxlab.models.architecture import Architecture
from mxlab.models.families import FULL, LINEAR, SLIDING

Keys = Mapping[str, Any]
FAMILIES = {name: name for name in ("llama", "gpt2", "qwen2", "qwen3", "gemma3", "gemma4")}
FAMILIES |= {"qwen3moe": "qwen3_moe", "gpt-oss": "gpt_oss", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attention.clamp_kqv": "clip_qkv",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# Keys that are read below, or that can't change a text model's arithmetic.
_OTHER_KEYS = re.compile(
    r"attention\.(value_length|(key|value)_length_swa|sliding_window_pattern|recurrent_layers)|vocab_size|pooling_type"
    r"|rope\.(dimension_(count|count_swa|sections)|freq_base|freq_base_swa|scale_linear)|ssm\.inner_size"
    r"|rope\.scaling\.(type|factor|attn_factor|original_context_length|finetuned)|nextn_predict_layers"
)
# The converter writes these, and the loader reads none of them for the families here.
_UNREAD_KEYS = re.compile(r"rope\.scaling\.yarn_(beta_fast|beta_slow|attn_factor|ext_factor|truncate|log_multiplier)")
_WITH_WINDOWS, _WITH_DIVISORS = ("gemma3", "gemma4", "gpt-oss"), ("llama", "gemma4")
CHANNEL_ORDER = "mxlab.channel_order"
DIVISORS = "rope_freqs.weight"
GEMMA3_27B_LAYERS, GEMMA4_SOFTCAP = 62, 30.0


def _refuse(key: str) -> InputError:
    return InputError(f"the GGUF setting {key} is not implemented")


def _layer_types(pattern: Any, count: int, usual: str) -> list[str]:
    """From a flag for each layer, or a period whose last layer has full attention. A period of 0 never ends."""
    flags = pattern if isinstance(pattern, list) else [not pattern or (index + 1) % pattern for index in range(count)]
    return [usual if flag else FULL for flag in flags[:count]]


def _rope(kind: str, own: Keys, stored: Mapping[str, Tensor], head_size: int) -> dict[str, Any]:
    scaling = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1.0
    rope = {
        "rope_type": "default" if scaling == "none" else scaling,
        "factor": factor,
        "rope_theta": own.get("rope.freq_base", 1e4),
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length") or own["context_length"],
        "partial_rotary_factor": own.get("rope.dimension_count", head_size) / head_size,
        "gain": own.get("rope.scaling.attn_factor", 1),
    }
    if DIVISORS in stored:
        if kind not in _WITH_DIVISORS:
            raise InputError(f"llama.cpp has no place for the tensor {DIVISORS} in a {kind} model")
        rope["divisors"] = stored[DIVISORS].read()
    return rope


def _gemma(config: Keys, own: Keys) -> dict[str, Any]:
    pattern = own.get("attention.sliding_window_pattern", 6) if config.get("sliding_window") else 1
    full, size = config["rope_parameters"], own.get("attention.key_length_swa", config["head_dim"])
    sliding = {
        "rope_theta": own.get("rope.freq_base_swa", 1e4),
        "partial_rotary_factor": own.get("rope.dimension_count_swa", own.get("rope.dimension_count", size)) / size,
        "gain": full["gain"],
    }
    types = _layer_types(pattern, config["num_hidden_layers"], SLIDING)
    return {"layer_types": types, "rope_parameters": {FULL: full, SLIDING: sliding}}


def _gemma3(config: Keys, own: Keys, stored: Mapping[str, Tensor]) -> dict[str, Any]:
    wide = config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == GEMMA3_27B_LAYERS
    return _gemma(config, own) | {"query_pre_attn_scalar": wide if is_27b else config["head_dim"]}


def _gemma4(config: Keys, own: Keys, stored: Mapping[str, Tensor]) -> dict[str, Any]:
    common, count = _gemma(config, own), config["num_hidden_layers"]
    types, shared = common["layer_types"], own.get("attention.shared_kv_layers", 0)
    # llama.cpp takes the last two caches to be a sliding and a full one, whatever the pattern says.
    if types[-1] != FULL or (shared and types[:-shared][-2:] != [SLIDING, FULL]):
        raise _refuse("attention.sliding_window_pattern")
    varying = {
        name: np.broadcast_to(config[name], count).tolist() for name in ("num_key_value_heads", "intermediate_size")
    }
    varying["head_dim"] = [own["attention.key_length_swa"] if kind == SLIDING else config["head_dim"] for kind in types]
    shares_v = any(f"blk.{i}.attn_k.weight" in stored and f"blk.{i}.attn_v.weight" not in stored for i in range(count))
    return common | {
        "per_layer_config": {index: {name: own[index] for name, own in varying.items()} for index in range(count)},
        "attention_k_eq_v": shares_v,
        "enable_moe_block": bool(config.get("num_experts")),
        "top_k_experts": config.get("num_experts_per_tok"),
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": own.get("final_logit_softcapping", GEMMA4_SOFTCAP) or None,
    }


def _gpt_oss(config: Keys, own: Keys, stored: Mapping[str, Tensor]) -> dict[str, Any]:
    theta = config["rope_parameters"]["rope_theta"]
    if own.get("rope.freq_base_swa", theta) != theta:
        raise _refuse("rope.freq_base_swa")
    pattern = own.get("attention.sliding_window_pattern", 2)
    types = _layer_types(pattern, config["num_hidden_layers"], SLIDING)
    return {"layer_types": types, "sliding_window": own["attention.sliding_window"]}


def _qwen3_5(config: Keys, own: Keys, stored: Mapping[str, Tensor]) -> dict[str, Any]:
    pattern = own.get("attention.recurrent_layers") or config.get("full_attention_interval", 4)
    return {
        "layer_types": _layer_types(pattern, config["num_hidden_layers"], LINEAR),
        "linear_value_head_dim": own["ssm.inner_size"] // config["linear_num_value_heads"],
    }


def _gpt2(config: Keys, own: Keys, stored: Mapping[str, Tensor]) -> dict[str, Any]:
    return {"n_inner": config["intermediate_size"]}


_PARTICULARS = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "gpt2": _gpt2,
}


def _config(metadata: Keys, stored: Mapping[str, Tensor]) -> dict[str, Any]:
    kind = metadata.get("general.architecture")
    if kind not in FAMILIES:
        raise InputError(f"the GGUF architecture {kind!r} is not implemented; mxlab runs {', '.join(FAMILIES)}")
    own = {k.removeprefix(f"{kind}."): value for k, value in metadata.items() if k.startswith((f"{kind}.", "prism."))}
    for key, value in own.items():
        if not (key in SETTINGS or _OTHER_KEYS.fullmatch(key) or _UNREAD_KEYS.fullmatch(key) or value == 0):
            raise _refuse(key)
    epsilon = "attention.layer_norm_epsilon" if kind == "gpt2" else "attention.layer_norm_rms_epsilon"
    config = {name: own[key] for key, name in SETTINGS.items() if own.get(key) or own.get(key) is False}
    if kind not in _WITH_WINDOWS:
        config.pop("sliding_window", None)
    size = config.get("head_dim") or own["embedding_length"] // own["attention.head_count"]
    config |= {
        "model_type": FAMILIES[kind],
        SETTINGS[epsilon]: own[epsilon],
        "head_dim": size,
        "num_key_value_heads": own.get("attention.head_count_kv", own["attention.head_count"]),
        "num_hidden_layers": own["block_count"] - own.get("nextn_predict_layers", 0),
        "rope_parameters": _rope(kind, own, stored, size),
        "vocab_size": stored["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in stored,
        "norm_topk_prob": True,
    }
    return config | (_PARTICULARS[kind](config, own, stored) if kind in _PARTICULARS else {})


def architecture(metadata: Keys, stored: Mapping[str, Tensor]) -> Architecture:
    """The model that llama.cpp runs for these keys and tensors."""
    try:
        return families.from_config(_config(metadata, stored))
    except KeyError as error:
        raise InputError(f"the GGUF file lacks {error}") from None


def channel_order(metadata: Keys) -> tuple[int, ...]:
    order = metadata.get(CHANNEL_ORDER, [])
    if not (isinstance(order, list) and all(isinstance(channel, int) for channel in order)):
        raise _refuse(CHANNEL_ORDER)
    return tuple(order)
