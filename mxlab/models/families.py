"""From config.json to an Architecture, as transformers reads it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mxlab.errors import InputError
from mxlab.models import rope
from mxlab.models.architecture import Architecture, Attention, DeltaNet, Experts, Layer
from mxlab.models.defaults import DEFAULTS

Config = Mapping[str, Any]
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"} | dict.fromkeys(
    ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"
)
# Settings that change the arithmetic, with the values under which they don't.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "rope_interleaved": (False,),
    "add_cross_attention": (False,),
    "attn_logit_softcapping": (),
    "use_bidirectional_attention": (False, "vision"),
    "is_causal": (True,),
    "attn_output_gate": (True,),
    "clip_qkv": (),
    "transformers_weights": (),
}
# GPT-2's own names for settings, and the common ones, which outrank them.
GPT2_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def _refuse(setting: str, value: Any) -> InputError:
    return InputError(f"the model setting {setting}={value!r} is not implemented")


def _activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise _refuse("activation", name)
    return ACTIVATIONS[name]


def _layer_types(
    config: Config, default: Callable[[int], str], allowed: tuple[str, ...] = (SLIDING, FULL)
) -> list[str]:
    count = config["num_hidden_layers"]
    types = config.get("layer_types") or [default(index) for index in range(count)]
    if len(types) != count or set(types) - set(allowed):
        raise _refuse("layer_types", types)
    return list(types)


def _rope_of_kind(config: Config, given: Config) -> dict[str, Any]:
    """RoPE's settings for one kind of layer. transformers reads no `truncate` at this depth."""
    return _completed_rope(config, {name: value for name, value in given.items() if name != "truncate"})


def _completed_rope(config: Config, given: Config) -> dict[str, Any]:
    settings = {
        "rope_theta": config.get("rope_theta") or 10000.0,
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **given,
    }
    if settings.get("factor", 1) is None:
        settings["factor"] = config["max_position_embeddings"] / settings["original_max_position_embeddings"]
    return settings


def rope_settings(config: Config) -> dict[str, Any]:
    """For a family with one RoPE. A trained length at the top level outranks the one inside."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if {SLIDING, FULL} & set(given):
        raise _refuse("rope_parameters", given)
    if trained := config.get("original_max_position_embeddings"):
        given["original_max_position_embeddings"] = trained
    return _completed_rope(config, given)


def _attention(config: Config, kind: str, settings: Config, **features: Any) -> Attention:
    heads = config["num_attention_heads"]
    kv_heads, size = (
        config.get("num_key_value_heads") or heads,
        config.get("head_dim") or config["hidden_size"] // heads,
    )
    if heads % kv_heads:
        raise InputError(f"{heads} attention heads don't divide among {kv_heads} K/V heads")
    partial = settings.get("partial_rotary_factor") or 1
    if partial != 1 and not features.get("gated") and settings.get("rope_type") != "proportional":
        raise _refuse("partial_rotary_factor", partial)
    window = config["sliding_window"] if kind == SLIDING else None
    return Attention(heads, kv_heads, size, size**-0.5, rope.from_settings(settings, size), window, **features)


def _assemble(config: Config, layers: list[Layer], **features: Any) -> Architecture:
    return Architecture(
        family=config["model_type"],
        layers=tuple(layers),
        width=config["hidden_size"],
        vocabulary=config["vocab_size"],
        max_context=config["max_position_embeddings"],
        epsilon=float(config["rms_norm_eps"]),
        activation=_activation(config["hidden_act"]),
        tied=bool(config["tie_word_embeddings"]),
        **features,
    )


def _llama_like(config: Config, types: list[str], **features: Any) -> Architecture:
    mixers = [_attention(config, kind, rope_settings(config), **features) for kind in types]
    return _assemble(config, [Layer(mixer, config["intermediate_size"]) for mixer in mixers])


def _llama(config: Config) -> Architecture:
    if config.get("sliding_window"):
        raise _refuse("sliding_window", config["sliding_window"])
    return _llama_like(config, _layer_types(config, lambda _: FULL, (FULL,)))


def _mistral(config: Config) -> Architecture:
    kind = SLIDING if config["sliding_window"] else FULL
    return _llama_like(config, _layer_types(config, lambda _: kind, (kind,)))


def _qwen_window(config: Config) -> int | None:
    return config["sliding_window"] if config["use_sliding_window"] else None


def _qwen2(config: Config, **features: Any) -> Architecture:
    first = config["max_window_layers"] if _qwen_window(config) else config["num_hidden_layers"]
    allowed = (SLIDING, FULL) if _qwen_window(config) else (FULL,)
    types = _layer_types(config, lambda index: SLIDING if index >= first else FULL, allowed)
    return _llama_like(config, types, **features)


def _qwen3(config: Config) -> Architecture:
    return _qwen2(config, qk_norm=True)


def _experts(config: Config, width: str = "moe_intermediate_size", **features: Any) -> Experts:
    count = config.get("num_experts") or config["num_local_experts"]
    return Experts(count, int(config["num_experts_per_tok"]), int(config[width]), **features)


def _qwen3_moe(config: Config) -> Architecture:
    kind = SLIDING if _qwen_window(config) else FULL
    dense = _llama_like(config, _layer_types(config, lambda _: kind, (kind,)), qk_norm=True)
    experts = _experts(config, normalise=bool(config["norm_topk_prob"]))
    step, dense_layers = config["decoder_sparse_step"], config.get("mlp_only_layers") or ()
    layers = [
        layer if index in dense_layers or (index + 1) % step else Layer(layer.mixer, 0, experts)
        for index, layer in enumerate(dense.layers)
    ]
    return replace(dense, layers=tuple(layers))


def _gpt_oss(config: Config) -> Architecture:
    dense = _llama_like(config, _layer_types(config, lambda index: FULL if index % 2 else SLIDING), sinks=True)
    experts = _experts(config, "intermediate_size", clamp=(config["swiglu_limit"], config["swiglu_alpha"]))
    return replace(dense, layers=tuple(Layer(layer.mixer, 0, experts) for layer in dense.layers))


def _gemma_types(config: Config, period: int) -> list[str]:
    return _layer_types(config, lambda index: SLIDING if (index + 1) % period else FULL)


def _gemma(config: Config, layers: list[Layer], **features: Any) -> Architecture:
    scale, softcap = config["hidden_size"] ** 0.5, config.get("final_logit_softcapping")
    config = {**config, "hidden_act": config["hidden_activation"]}
    return _assemble(config, layers, sandwich_norms=True, embedding_scale=scale, softcap=softcap, **features)


def _gemma3(config: Config) -> Architecture:
    # This default outranks the older key `type` in rope_scaling, as it does in transformers.
    given = config.get("rope_parameters") or {FULL: {"rope_type": "default"}}
    settings = {
        SLIDING: {"rope_theta": config["rope_local_base_freq"], **(given.get(SLIDING) or {})},
        FULL: {**(given.get(FULL) or {}), **(config.get("rope_scaling") or {})},
    }
    types = _gemma_types(config, config.get("sliding_window_pattern") or 6)
    mixers = [_attention(config, kind, _rope_of_kind(config, settings[kind]), qk_norm=True) for kind in types]
    scale = config["query_pre_attn_scalar"] ** -0.5
    return _gemma(config, [Layer(replace(mixer, scale=scale), config["intermediate_size"]) for mixer in mixers])


def _gemma4_overrides(config: Config, index: int, kind: str) -> Config:
    if "per_layer_config" in config:
        overrides = {int(key): value for key, value in (config["per_layer_config"] or {}).items()}.get(index, {})
        if set(overrides) - {"head_dim", "num_key_value_heads", "intermediate_size"}:
            raise _refuse("per_layer_config", overrides)
        return overrides
    if kind != FULL:
        return {}
    heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
    return {
        "head_dim": config["global_head_dim"],
        "num_key_value_heads": heads or config["num_key_value_heads"],
    }


def _gemma4(config: Config) -> Architecture:
    settings = config.get("rope_scaling") or config["rope_parameters"]
    types = [*_gemma_types(config, 6)[:-1], FULL]
    owners = len(types) - (config.get("num_kv_shared_layers") or 0)
    lenders = {kind: index for index, kind in enumerate(types[:owners])}
    if set(lenders) != set(types):
        raise _refuse("num_kv_shared_layers", config["num_kv_shared_layers"])
    experts = None
    if config.get("enable_moe_block"):
        experts = _experts({**config, "num_experts_per_tok": config["top_k_experts"]}, beside_dense=True)
    layers = []
    for index, kind in enumerate(types):
        own, borrows = {**config, **_gemma4_overrides(config, index, kind)}, index >= owners
        mixer = replace(
            _attention(own, kind, _rope_of_kind(config, settings[kind]), qk_norm=True, v_norm=True),
            scale=1.0,
            v_from_k=bool(config.get("attention_k_eq_v")) and kind == FULL,
            cache_of=lenders[kind] if borrows else None,
            lends_cache=index == lenders[kind] and kind in types[owners:],
        )
        doubled = borrows and config.get("use_double_wide_mlp")
        layers.append(Layer(mixer, own["intermediate_size"] * (2 if doubled else 1), experts))
    return _gemma(config, layers, layer_input_width=config["hidden_size_per_layer_input"] or 0, layer_scalars=True)


def _qwen3_5(config: Config) -> Architecture:
    period = config["full_attention_interval"]
    types = _layer_types(config, lambda index: LINEAR if (index + 1) % period else FULL, (LINEAR, FULL))
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    # For text, the three axes of its multimodal RoPE hold the same position, which leaves plain RoPE.
    mixers: dict[str, Attention | DeltaNet] = {
        FULL: _attention(config, FULL, rope_settings(config), qk_norm=True, gated=True),
        LINEAR: DeltaNet(*(config[f"linear_{size}"] for size in sizes)),
    }
    if "moe" in config["model_type"]:
        experts = _experts(config, shared_width=config["shared_expert_intermediate_size"])
        return _assemble(config, [Layer(mixers[kind], 0, experts) for kind in types])
    return _assemble(config, [Layer(mixers[kind], config["intermediate_size"]) for kind in types])


def _gpt2(config: Config) -> Architecture:
    config = {**config, **{own: config[common] for own, common in GPT2_NAMES.items() if common in config}}
    width, heads = config["n_embd"], config["n_head"]
    scale = (width // heads) ** -0.5 if config["scale_attn_weights"] else 1.0
    layers = []
    for index in range(config["n_layer"]):
        divisor = index + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        mixer = Attention(heads, heads, width // heads, scale / divisor, None, fused=True)
        layers.append(Layer(mixer, config.get("n_inner") or 4 * width))
    renamed = {
        "hidden_size": width,
        "max_position_embeddings": config["n_positions"],
        "rms_norm_eps": config["layer_norm_epsilon"],
        "hidden_act": config["activation_function"],
    }
    return _assemble({**config, **renamed}, layers, layer_norm=True, gated_mlp=False, learned_positions=True)


FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": _llama,
    "gpt2": _gpt2,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "gpt_oss": _gpt_oss,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
}


def text_settings(config: Config) -> dict[str, Any]:
    """The text model's settings, with transformers' defaults."""
    family = str(config.get("model_type")).removesuffix("_text")
    if family not in FAMILIES:
        raise InputError(f"the architecture {family!r} is not implemented; mxlab runs {', '.join(FAMILIES)}")
    if config.get("text_config"):
        outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        # Gemma 3's multimodal wrapper applies no soft cap, whatever its text settings say.
        outer |= {"final_logit_softcapping": None} if family == "gemma3" else {}
        config = {**config["text_config"], **outer}
    given = {name: value for name, value in config.items() if not (name == "rope_parameters" and value is None)}
    return DEFAULTS[family] | given | {"model_type": family}


def reads_bias(config: Config, name: str) -> bool:
    """Whether transformers builds a bias of this name for these text settings."""
    family = config["model_type"]
    if family == "gpt2":
        return True
    if ".self_attn." in name:
        if family == "qwen2":
            return bool(re.search(r"\.[qkv]_proj\.", name))
        return family != "mistral" and bool(config.get("attention_bias"))
    return family == "gpt_oss" or (family == "llama" and bool(config.get("mlp_bias")))


def from_config(config: Config) -> Architecture:
    has_code, config = "AutoModelForCausalLM" in (config.get("auto_map") or {}), text_settings(config)
    family = config["model_type"]
    if has_code:
        raise InputError("this checkpoint needs its own code (auto_map in config.json), which mxlab never runs")
    if family != "gemma4" and config.get("per_layer_config"):
        raise _refuse("per_layer_config", config["per_layer_config"])
    for setting, neutral in NEUTRAL.items():
        if config.get(setting) not in (None, *neutral):
            raise _refuse(setting, config[setting])
    try:
        architecture = FAMILIES[family](config)
    except KeyError as error:
        raise InputError(f"the model's settings lack {error}") from None
    except InputError:
        raise
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"one of the model's settings has an impossible value: {error}") from None
    if not architecture.layers:
        raise InputError("the model has no layers")
    return architecture
