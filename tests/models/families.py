"""Small random models of each family, saved by transformers, with every feature on."""

import functools

from mxlab.models.synthetic import byte_tokenizer

BASE = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 8.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": 24,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 257,
    "final_logit_softcapping": 5.0,
}
QWEN3_5 = {
    "layer_types": [LINEAR, FULL],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
# name: (transformers' model type, settings)
MODELS = {
    "llama": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64},
        },
    ),
    "gpt2": ("gpt2", {"n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": 512, "n_ctx": 512}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1, "rope_parameters": YARN},
    ),
    "qwen3": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 24,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "sliding_window": 24,
            "query_pre_attn_scalar": 32,
            "final_logit_softcapping": 5.0,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32}),
}


def randomise(model):
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim >= 2 and "bias" not in name and "conv1d" not in name:
                tensor.normal_(0, 0.12)
            elif tensor.is_floating_point():
                tensor.add_(0.2 * torch.randn_like(tensor))
    return model.eval()


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@functools.cache
def built(name, root, **changes):
    """(transformers' model, its folder)."""
    import transformers

    kind, settings = MODELS[name]
    common = {key: BASE[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")} if kind == "gpt2" else BASE
    config = transformers.AutoConfig.for_model(kind, **common | settings | changes)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    return model, save(model, root / "-".join([name, *changes]))
