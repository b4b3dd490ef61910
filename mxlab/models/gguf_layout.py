"""From a GGUF file's settings and tensors to the decoder's, undoing what llama.cpp's converter does."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mxlab.checkpoints.gguf_files import Contents
from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError
from mxlab.models import families, naming
from mxlab.models.architecture import Architecture, DeltaNet
from mxlab.models.families import FULL, LINEAR, SLIDING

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
ROPE_SETTINGS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}
# Keys that are read below, or that can't change a text model's arithmetic.
_OTHER_KEYS = re.compile(
    r"attention\.(value_length|(key|value)_length_swa|sliding_window_pattern|recurrent_layers)|vocab_size|pooling_type"
    r"|rope\.(dimension_(count|count_swa|sections)|freq_base_swa|scaling\.finetuned)|ssm\.inner_size|nextn_predict_layers"
)
OUTER_NAMES = {
    "token_embd": "embed_tokens",
    "position_embd": "embed_positions",
    "output_norm": "norm",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_PARTS = ("gate", "up", "down", "gate_up")
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PARTS},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PARTS},
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"{end}_ffw_norm_{n}": f"{end}_feedforward_layernorm_{n}" for end in ("pre", "post") for n in "12"},
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv+in_proj_z",
    "ssm_beta_alpha": "linear_attn.in_proj_b+in_proj_a",
    **{f"ssm_{part}": f"linear_attn.in_proj_{part[0]}" for part in ("alpha", "beta")},
    **{f"ssm_{part}": f"linear_attn.{part}" for part in ("conv1d", "norm")},
    "ssm_out": "linear_attn.out_proj",
}
_WHOLE_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    "layer_output_scale.weight": "layer_scalar",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    **{
        f"ffn_{p}_exps.{kind}": f"mlp.experts.{p}_proj{end}"
        for p in _PARTS
        for kind, end in (("weight", ""), ("bias", "_bias"))
    },
}
_GEMMA4_ROUTER = {"ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale"}
GEMMA3_27B_LAYERS = 62


def _layer_types(pattern: Any, count: int, usual: str) -> list[str]:
    """From a flag for each layer, or a period whose last layer has full attention."""
    flags = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(count)]
    return [usual if flag else FULL for flag in flags[:count]]


def _gemma(config: dict[str, Any], own: Mapping[str, Any], stored: Mapping[str, Tensor]) -> dict[str, Any]:
    count, size = config["num_hidden_layers"], config["head_dim"]
    types = _layer_types(
        own.get("attention.sliding_window_pattern", 6) if config.get("sliding_window") else 1, count, SLIDING
    )
    ropes = {FULL: config["rope_parameters"], SLIDING: {"rope_theta": own.get("rope.freq_base_swa", 1e4)}}
    config |= {"layer_types": types, "rope_parameters": ropes}
    if config["model_type"] == "gemma3":
        wide = config["hidden_size"] // config["num_attention_heads"]
        return config | {"query_pre_attn_scalar": wide if count == GEMMA3_27B_LAYERS else size}
    varying = {
        name: np.broadcast_to(config[name], count).tolist() for name in ("num_key_value_heads", "intermediate_size")
    }
    varying["head_dim"] = [own["attention.key_length_swa"] if kind == SLIDING else size for kind in types]
    shares_v = any(f"blk.{i}.attn_k.weight" in stored and f"blk.{i}.attn_v.weight" not in stored for i in range(count))
    layers = {index: {name: values[index] for name, values in varying.items()} for index in range(count)}
    return config | {
        "per_layer_config": layers,
        "attention_k_eq_v": shares_v,
        "enable_moe_block": bool(config.get("num_experts")),
    }


def _config(contents: Contents) -> dict[str, Any]:
    kind, stored = contents.metadata.get("general.architecture"), contents.tensors
    if kind not in FAMILIES:
        raise InputError(f"the GGUF architecture {kind!r} is not implemented; mxlab runs {', '.join(FAMILIES)}")
    own = {
        key.removeprefix(f"{kind}."): value
        for key, value in contents.metadata.items()
        if key.startswith((f"{kind}.", "prism."))
    }
    for key, value in own.items():
        if key not in SETTINGS and key not in ROPE_SETTINGS and not _OTHER_KEYS.fullmatch(key) and value != 0:
            raise InputError(f"the GGUF setting {key} is not implemented")
    config = {name: own[key] for key, name in SETTINGS.items() if own.get(key) or own.get(key) is False}
    rope = {"rope_theta": 1e4} | {
        name: own[key] for key, name in ROPE_SETTINGS.items() if own.get(key, "none") != "none"
    }
    rope |= {"divisors": stored["rope_freqs.weight"].read()} if "rope_freqs.weight" in stored else {}
    config |= {
        "model_type": FAMILIES[kind],
        "rope_parameters": rope,
        "vocab_size": stored["token_embd.weight"].shape[0],
    }
    config |= {"tie_word_embeddings": "output.weight" not in stored, "norm_topk_prob": True}
    config["num_hidden_layers"] -= own.get("nextn_predict_layers", 0)
    config["hidden_size_per_layer_input"] = own.get("embedding_length_per_layer_input", 0)
    size = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    rope["partial_rotary_factor"] = own.get("rope.dimension_count", size) / size
    if kind == "gpt2":
        names = {"n_embd": "hidden_size", "n_head": "num_attention_heads", "n_layer": "num_hidden_layers"}
        names |= {"n_inner": "intermediate_size", "n_positions": "max_position_embeddings"}
        config |= {name: config[common] for name, common in names.items()}
    elif kind == "gpt-oss":
        # Older converters don't record this, and every published gpt-oss has it off.
        rope.setdefault("truncate", False)
        config["layer_types"] = _layer_types(
            own.get("attention.sliding_window_pattern", 2), config["num_hidden_layers"], SLIDING
        )
    elif kind.startswith("qwen35"):
        pattern = own.get("attention.recurrent_layers") or config.get("full_attention_interval", 4)
        config["layer_types"] = _layer_types(pattern, config["num_hidden_layers"], LINEAR)
        config["linear_value_head_dim"] = own["ssm.inner_size"] // config["linear_num_value_heads"]
    return _gemma(config, own, stored) if kind.startswith("gemma") else config


def paired_rows(heads: int, size: int) -> np.ndarray:
    """For each row of a Llama file's Q or K, the transformers row that it holds."""
    return np.arange(heads * size).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)


def _ungrouped(net: DeltaNet, name: str, tensor: Tensor) -> Tensor:
    """The converter deals a delta net's value heads out by their place within each key head's group."""
    if name.endswith("norm.weight"):
        return tensor
    axis = int("out_proj" in name)
    keys = net.mixed_width - net.value_heads * net.value_size if re.search("qkv|conv1d", name) else 0
    values = np.arange(keys, tensor.shape[axis]).reshape(net.value_heads // net.key_heads, net.key_heads, -1)
    order = np.concatenate([np.arange(keys), values.swapaxes(0, 1).reshape(-1)])
    tensor = tensor.derived(tensor.shape, lambda x: np.take(x, order, axis))
    return tensor.derived(tensor.shape, lambda x: np.log(-x)) if name.endswith("A_log") else tensor


def _layer_tensors(architecture: Architecture, index: int, stored_name: str, tensor: Tensor) -> dict[str, Tensor]:
    mixer, (stem, _, kind) = architecture.layers[index].mixer, stored_name.rpartition(".")
    module = (
        "pre_feedforward_layernorm"
        if stem == "ffn_norm" and architecture.sandwich_norms
        else LAYER_NAMES.get(stem, stem)
    )
    module = "linear_attn.in_proj_qkv" if stem == "attn_qkv" and isinstance(mixer, DeltaNet) else module
    name = (_WHOLE_NAMES | _GEMMA4_ROUTER).get(stored_name, f"{module}.{kind}")
    tensors = naming.unstacked(name, tensor)
    if isinstance(mixer, DeltaNet):
        if "+" in module:
            first, second = module.split("+")
            cut = architecture.linear_shape(index, first)[0]
            tensors = {
                f"{first}.weight": tensor.take(slice(cut)),
                f"linear_attn.{second}.weight": tensor.take(slice(cut, None)),
            }
        tensors = {
            name: _ungrouped(mixer, name, part) if "linear_attn" in name else part for name, part in tensors.items()
        }
    elif architecture.family == "llama" and stem in ("attn_q", "attn_k") and tensor.shape[0] % mixer.head_size == 0:
        tensors = {name: tensor.take(np.argsort(paired_rows(tensor.shape[0] // mixer.head_size, mixer.head_size)))}
    return {f"layers.{index}.{name}": part for name, part in tensors.items()}


def _with_tensor_scales(family: str, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(".input_scale")}
    for name in [name for name in tensors if name.endswith(".scale")]:
        weight = name.removesuffix("scale") + "weight"
        if weight in tensors and not (family == "gemma4" and name.endswith(tuple(_GEMMA4_ROUTER))):
            tensors[weight] = tensors[weight].times(tensors.pop(name))
    return tensors


def decoder_form(contents: Contents) -> tuple[Architecture, dict[str, Tensor]]:
    try:
        architecture = families.from_config(_config(contents))
    except KeyError as error:
        raise InputError(f"the GGUF file lacks {error}") from None
    tensors: dict[str, Tensor] = {}
    for name, tensor in _with_tensor_scales(architecture.family, contents.tensors).items():
        if match := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            # Blocks past the last layer predict further tokens.
            if int(match[1]) < len(architecture.layers):
                tensors |= _layer_tensors(architecture, int(match[1]), match[2], tensor)
        elif not re.match(r"rope_freqs\.|v\.|mm\.|a\.", name):
            stem, _, kind = name.rpartition(".")
            tensors[f"{OUTER_NAMES.get(stem, stem)}.{kind}"] = tensor
    # The converter drops axes of length one.
    for name, shape in architecture.tensors().items():
        if name in tensors and 1 in shape and tensors[name].size == np.prod(shape):
            tensors[name] = tensors[name].reshaped(shape)
    return architecture, tensors
