"""From config.json to an Architecture. A default here is the one that transformers gives the same field."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mxlab.errors import InputError
from mxlab.models import rope
from mxlab.models.architecture import Architecture, Attention, DeltaNet, Experts, Layer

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


def rope_settings(config: Config, theta: float = 10000.0) -> dict[str, Any]:
    flat = {
        "rope_theta": config.get("rope_theta") or theta,
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
    }
    return flat | (config.get("rope_scaling") or config.get("rope_parameters") or {})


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
        family=config["model_type"].removesuffix("_text"),
        layers=tuple(layers),
        width=config["hidden_size"],
        vocabulary=config["vocab_size"],
        max_context=config["max_position_embeddings"],
        epsilon=config.get("rms_norm_eps", 1e-6),
        activation=_activation(config.get("hidden_activation") or config.get("hidden_act", "silu")),
        tied=bool(config.get("tie_word_embeddings")),
        **features,
    )


def _llama_like(config: Config, types: list[str], **features: Any) -> Architecture:
    mixers = [_attention(config, kind, rope_settings(config), **features) for kind in types]
    return _assemble(config, [Layer(mixer, config["intermediate_size"]) for mixer in mixers])


def _llama(config: Config) -> Architecture:
    if config.get("sliding_window"):
        raise _refuse("sliding_window", config["sliding_window"])
    return _llama_like({"max_position_embeddings": 2048, **config}, _layer_types(config, lambda _: FULL, (FULL,)))


def _mistral(config: Config) -> Architecture:
    config = {"sliding_window": 4096, "num_key_value_heads": 8, **config}
    kind = SLIDING if config["sliding_window"] else FULL
    return _llama_like(config, _layer_types(config, lambda _: kind, (kind,)))


def _qwen2(config: Config, **features: Any) -> Architecture:
    config = {"sliding_window": 4096, "max_window_layers": 28, **config}
    slides = config.get("use_sliding_window") and config["sliding_window"]
    types = _layer_types(config, lambda index: SLIDING if slides and index >= config["max_window_layers"] else FULL)
    return _llama_like(config, types, **features)


def _qwen3(config: Config) -> Architecture:
    return _qwen2({"head_dim": 128, **config}, qk_norm=True)


def _experts(config: Config, width: str = "moe_intermediate_size", **features: Any) -> Experts:
    count = config.get("num_experts") or config["num_local_experts"]
    return Experts(count, config.get("top_k_experts") or config["num_experts_per_tok"], config[width], **features)


def _qwen3_moe(config: Config) -> Architecture:
    dense = _qwen2({**config, "max_window_layers": 0}, qk_norm=True)
    experts = _experts(config, normalise=bool(config.get("norm_topk_prob")))
    step, dense_layers = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    layers = [
        layer if index in dense_layers or (index + 1) % step else Layer(layer.mixer, 0, experts)
        for index, layer in enumerate(dense.layers)
    ]
    return replace(dense, layers=tuple(layers))


def _gpt_oss(config: Config) -> Architecture:
    config = {"head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000.0, **config}
    if not (config.get("rope_scaling") or config.get("rope_parameters")):
        raise InputError("a gpt-oss config.json needs its rope_scaling")
    dense = _llama_like(config, _layer_types(config, lambda index: FULL if index % 2 else SLIDING), sinks=True)
    clamp = config.get("swiglu_limit", 7.0), config.get("swiglu_alpha", 1.702)
    experts = _experts(config, "intermediate_size", clamp=clamp)
    return replace(dense, layers=tuple(Layer(layer.mixer, 0, experts) for layer in dense.layers))


_GEMMA = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}


def _gemma_types(config: Config) -> list[str]:
    period = config.get("sliding_window_pattern") or 6
    return _layer_types(config, lambda index: SLIDING if (index + 1) % period else FULL)


def _gemma(config: Config, layers: list[Layer], **features: Any) -> Architecture:
    scale, softcap = config["hidden_size"] ** 0.5, config.get("final_logit_softcapping")
    return _assemble(config, layers, sandwich_norms=True, embedding_scale=scale, softcap=softcap, **features)


def _gemma3(config: Config) -> Architecture:
    config = {**_GEMMA, "vocab_size": 262208, "sliding_window": 4096, "query_pre_attn_scalar": 256, **config}
    given = config.get("rope_parameters") or {}
    settings = {
        SLIDING: {"rope_theta": config.get("rope_local_base_freq", 1e4), **given.get(SLIDING, {})},
        FULL: {
            "rope_theta": config.get("rope_theta", 1e6),
            **given.get(FULL, {}),
            **(config.get("rope_scaling") or {}),
        },
    }
    mixers = [_attention(config, kind, settings[kind], qk_norm=True) for kind in _gemma_types(config)]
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
        "head_dim": config.get("global_head_dim", 512),
        "num_key_value_heads": heads or config["num_key_value_heads"],
    }


def _gemma4(config: Config) -> Architecture:
    config = {**_GEMMA, "vocab_size": 262144, "sliding_window": 512, "hidden_size_per_layer_input": 256, **config}
    settings = config.get("rope_parameters") or {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    }
    types = [*_gemma_types(config)[:-1], FULL]
    owners = len(types) - (config.get("num_kv_shared_layers") or 0)
    lenders = {kind: index for index, kind in enumerate(types[:owners])}
    if set(lenders) != set(types):
        raise _refuse("num_kv_shared_layers", config["num_kv_shared_layers"])
    experts = _experts(config, beside_dense=True) if config.get("enable_moe_block") else None
    layers = []
    for index, kind in enumerate(types):
        own, borrows = {**config, **_gemma4_overrides(config, index, kind)}, index >= owners
        mixer = replace(
            _attention(own, kind, settings[kind], qk_norm=True, v_norm=True),
            scale=1.0,
            v_from_k=bool(config.get("attention_k_eq_v")) and kind == FULL,
            cache_of=lenders[kind] if borrows else None,
            lends_cache=index == lenders[kind] and kind in types[owners:],
        )
        doubled = borrows and config.get("use_double_wide_mlp")
        layers.append(Layer(mixer, own["intermediate_size"] * (2 if doubled else 1), experts))
    return _gemma(config, layers, layer_input_width=config["hidden_size_per_layer_input"] or 0, layer_scalars=True)


def _qwen3_5(config: Config) -> Architecture:
    config = {"head_dim": 256, "partial_rotary_factor": 0.25, **config}
    period = config.get("full_attention_interval", 4)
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
    width, heads = config["n_embd"], config["n_head"]
    scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    layers = []
    for index in range(config["n_layer"]):
        divisor = index + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        mixer = Attention(heads, heads, width // heads, scale / divisor, None, fused=True)
        layers.append(Layer(mixer, config.get("n_inner") or 4 * width))
    renamed = {
        "hidden_size": width,
        "max_position_embeddings": config["n_positions"],
        "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "hidden_act": config.get("activation_function", "gelu_new"),
    }
    config = {"tie_word_embeddings": True, **config, **renamed}
    return _assemble(config, layers, layer_norm=True, gated_mlp=False, learned_positions=True)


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


def from_config(config: Config) -> Architecture:
    family = str(config.get("model_type")).removesuffix("_text")
    if family not in FAMILIES:
        raise InputError(f"the architecture {family!r} is not implemented; mxlab runs {', '.join(FAMILIES)}")
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise InputError("this checkpoint needs its own code (auto_map in config.json), which mxlab never runs")
    if config.get("text_config"):
        outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        # Gemma 3's multimodal wrapper applies no soft cap, whatever its text settings say.
        outer |= {"final_logit_softcapping": None} if family == "gemma3" else {}
        config = {**config["text_config"], **outer, "model_type": family}
    for setting, neutral in NEUTRAL.items():
        if config.get(setting) not in (None, *neutral):
            raise _refuse(setting, config[setting])
    try:
        architecture = FAMILIES[family](config)
    except KeyError as error:
        raise InputError(f"the model's settings lack {error}") from None
    except (TypeError, ZeroDivisionError) as error:
        raise InputError(f"one of the model's settings has an impossible value: {error}") from None
    if not architecture.layers:
        raise InputError("the model has no layers")
    return architecture
