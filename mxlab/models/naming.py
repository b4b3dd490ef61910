"""From a transformers checkpoint's tensors to the decoder's: one matrix per linear layer, plain norm gains."""

import re

from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError
from mxlab.models.architecture import HEAD, Architecture

_PREFIX = re.compile(r"^(model\.|language_model\.|transformer\.)+")
NOT_TEXT = re.compile(r"^(vision_tower|visual|multi_modal_projector|audio_tower|embed_vision|embed_audio|mtp)\.")
_BUFFERS = re.compile(r"(rotary_emb\.inv_freq|\battn\.(masked_)?bias)$")
_RENAMES = [
    (r"^h\.", "layers."),
    (r"^wte\.", "embed_tokens."),
    (r"^wpe\.", "embed_positions."),
    (r"^ln_f\.", "norm."),
    (r"\.ln_1\.", ".input_layernorm."),
    (r"\.ln_2\.", ".post_attention_layernorm."),
    (r"\.attn\.c_attn\.", ".self_attn.qkv_proj."),
    (r"\.attn\.c_proj\.", ".self_attn.o_proj."),
    (r"\.mlp\.c_fc\.", ".mlp.up_proj."),
    (r"\.mlp\.c_proj\.", ".mlp.down_proj."),
    (r"\.(mlp\.gate|router\.proj)\.weight", ".mlp.router.weight"),
    (r"(\d)\.experts\.", r"\1.mlp.experts."),
]
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|gate_proj|up_proj|down_proj)(_bias)?")
# These families store a norm's gain less one.
OFFSET_NORMS = ("gemma3", "qwen3_5", "qwen3_5_moe")


def unstacked(name: str, tensor: Tensor, interleaved: bool = False, transposed: bool = False) -> dict[str, Tensor]:
    """A stack of experts as separate matrices; any other tensor as it is."""
    match = _STACKED.fullmatch(name)
    if not match:
        return {name: tensor}
    module, projection, is_bias = match.groups()
    parts: dict[str, Tensor] = {}
    for index in range(tensor.shape[0]):
        expert = tensor.part(index).transposed() if transposed and not is_bias else tensor.part(index)
        halves = {projection: expert}
        if projection == "gate_up_proj":
            middle = expert.shape[0] // 2
            gate, up = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(middle), slice(middle, None))
            halves = {"gate_proj": expert.take(gate), "up_proj": expert.take(up)}
        parts |= {f"{module}.{index}.{half}.{'bias' if is_bias else 'weight'}": part for half, part in halves.items()}
    return parts


def decoder_name(stored: str) -> str:
    name = _PREFIX.sub("", stored)
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def decoder_tensors(architecture: Architecture, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for stored_name, tensor in stored.items():
        name = decoder_name(stored_name)
        if NOT_TEXT.match(name) or _BUFFERS.search(stored_name):
            continue
        if re.search(r"\.c_(attn|proj|fc)\.weight$", stored_name):
            tensor = tensor.transposed()
        if architecture.family in OFFSET_NORMS and name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor.plus(1)
        is_gpt_oss = architecture.family == "gpt_oss"
        tensors |= unstacked(name, tensor, interleaved=is_gpt_oss, transposed=is_gpt_oss and tensor.kind != "mxfp4")
    return tensors


def checked(architecture: Architecture, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that the decoder uses. One that it would silently ignore is an error."""
    shapes = architecture.tensors()
    for name in shapes:
        if name not in tensors:
            raise InputError(f"the checkpoint lacks the tensor {name}")
    takes_bias = re.compile(r"(_proj|router|norm)\.weight$" if architecture.layer_norm else r"(_proj|router)\.weight$")
    biases = {
        name.removesuffix("weight") + "bias": shape[:1] for name, shape in shapes.items() if takes_bias.search(name)
    }
    # A layer that borrows its cache may still carry the projections that it doesn't use.
    unused = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\..*")
    used = {}
    for name, tensor in tensors.items():
        expected = shapes.get(name, biases.get(name))
        if expected is None:
            spare = unused.fullmatch(name)
            in_range = spare and int(spare[1]) < len(architecture.layers)
            if name == HEAD or (spare and in_range and not architecture.layers[int(spare[1])].cache):
                continue
            raise InputError(f"the checkpoint's tensor {name} has no place in a {architecture.family} model")
        if tensor.shape != expected:
            raise InputError(f"the tensor {name} has shape {tensor.shape}, but the model's settings imply {expected}")
        if re.match(r"u?int|bool|float8", tensor.kind):
            raise InputError(f"the tensor {name} holds {tensor.kind} codes of a quantization that mxlab doesn't read")
        used[name] = tensor
    return used
