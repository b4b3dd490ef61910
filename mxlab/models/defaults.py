"""What transformers takes a setting to be when config.json leaves it out."""

from typing import Any

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings")
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def _family(sizes: tuple[int | None, ...], heads: tuple[int | None, ...], **others: Any) -> dict[str, Any]:
    common = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": False}
    return common | dict(zip(_SIZES + _HEADS, sizes + heads, strict=True)) | others


_QWEN_WINDOWS = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_DELTA_NET = {
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _family((32000, 4096, 11008, 32, 2048), (32, None, None)),
    "mistral": _family((32000, 4096, 14336, 32, 131072), (32, 8, None), sliding_window=4096),
    "qwen2": _family((151936, 4096, 22016, 32, 32768), (32, 32, None), **_QWEN_WINDOWS),
    "qwen3": _family((151936, 4096, 22016, 32, 32768), (32, 32, 128), **_QWEN_WINDOWS),
    "qwen3_moe": _family(
        (151936, 2048, 6144, 24, 32768),
        (32, 4, None),
        **_QWEN_WINDOWS,
        num_local_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=False,
        decoder_sparse_step=1,
    ),
    "gpt_oss": _family(
        (201088, 2880, 2880, 36, 131072),
        (64, 8, 64),
        sliding_window=128,
        rms_norm_eps=1e-5,
        rope_theta=150000.0,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        num_local_experts=128,
        num_experts_per_tok=4,
        swiglu_limit=7.0,
        swiglu_alpha=1.702,
        attention_bias=True,
    ),
    "gemma3": _family(
        (262208, 2304, 9216, 26, 131072),
        (8, 4, 256),
        **_GEMMA,
        sliding_window=4096,
        query_pre_attn_scalar=256,
        rope_theta=1e6,
        rope_local_base_freq=1e4,
    ),
    "gemma4": _family(
        (262144, 2304, 9216, 30, 131072),
        (8, 4, 256),
        **_GEMMA,
        sliding_window=512,
        global_head_dim=512,
        hidden_size_per_layer_input=256,
        rope_parameters={
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    ),
    "qwen3_5": _family((248320, 4096, 12288, 32, 32768), (16, 4, 256), **_DELTA_NET),
    "qwen3_5_moe": _family(
        (248320, 2048, None, 40, 32768),
        (16, 2, 256),
        **_DELTA_NET,
        num_local_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gpt2": {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
}
