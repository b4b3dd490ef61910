"""From a GGUF file's tensors to the decoder's, undoing what llama.cpp's converter does."""

import re
from collections.abc import Mapping

import numpy as np

from mxlab.checkpoints.gguf_files import Contents
from mxlab.checkpoints.tensor import Tensor
from mxlab.models import gguf_settings, naming
from mxlab.models.architecture import Architecture, DeltaNet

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
WHOLE_NAMES = {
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
GEMMA4_ROUTER = {"ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale"}


def paired_rows(heads: int, size: int) -> np.ndarray:
    """For each row of a Llama file's Q or K, the transformers row that it holds."""
    return np.arange(heads * size).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)


def is_float32(name: str, shape: tuple[int, ...]) -> bool:
    """Whether the converter writes one of the decoder's tensors as float32, whatever type it is asked for."""
    return len(shape) != 2 or name.endswith(("router.weight", "shared_expert_gate.weight", "embed_positions.weight"))


def dealt_places(net: DeltaNet, name: str, length: int) -> np.ndarray:
    """Where a file has each row of a delta net's tensor, or each column of its out_proj.

    The converter deals the value heads out by their place within each key head's group.
    """
    if name.endswith("norm.weight"):
        return np.arange(length)
    keys = net.mixed_width - net.value_heads * net.value_size if re.search("qkv|conv1d", name) else 0
    values = np.arange(keys, length).reshape(net.value_heads // net.key_heads, net.key_heads, -1)
    return np.concatenate([np.arange(keys), values.swapaxes(0, 1).reshape(-1)])


def _ungrouped(net: DeltaNet, name: str, tensor: Tensor) -> Tensor:
    axis = int("out_proj" in name)
    order = dealt_places(net, name, tensor.shape[axis])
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
    name = (WHOLE_NAMES | GEMMA4_ROUTER).get(stored_name, f"{module}.{kind}")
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
        if weight in tensors and not (family == "gemma4" and name.endswith(tuple(GEMMA4_ROUTER))):
            tensors[weight] = tensors[weight].times(tensors.pop(name))
    return tensors


def is_read(architecture: Architecture, name: str) -> bool:
    """Whether a file's tensor takes part in the text model. Blocks past the last layer predict further tokens."""
    block = re.match(r"blk\.(\d+)\.", name)
    return int(block[1]) < len(architecture.layers) if block else not re.match(r"v\.|mm\.|a\.", name)


def decoder_form(contents: Contents) -> tuple[Architecture, dict[str, Tensor]]:
    architecture = gguf_settings.architecture(contents.metadata, contents.tensors)
    tensors: dict[str, Tensor] = {}
    for name, tensor in _with_tensor_scales(architecture.family, contents.tensors).items():
        if not is_read(architecture, name) or name == gguf_settings.DIVISORS:
            continue
        if match := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            tensors |= _layer_tensors(architecture, int(match[1]), match[2], tensor)
        else:
            stem, _, kind = name.rpartition(".")
            tensors[f"{OUTER_NAMES.get(stem, stem)}.{kind}"] = tensor
    # The converter drops axes of length one.
    for name, shape in architecture.tensors().items():
        if name in tensors and 1 in shape and tensors[name].size == np.prod(shape):
            tensors[name] = tensors[name].reshaped(shape)
    return architecture, tensors
