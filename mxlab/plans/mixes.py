"""The types that llama-quantize gives a model's tensors when it has an imatrix, as of build 9222."""

from mxlab.formats.catalogue import CATALOGUE
from mxlab.formats.geometry import Geometry
from mxlab.models.architecture import Architecture
from mxlab.plans.slots import Slot, slots, width_at

# Each mix's type for the tensors that no rule below names.
USUAL = {
    "q2_k": "q2_k",
    "q3_k_m": "q3_k",
    "iq4_xs": "iq4_xs",
    "iq4_nl": "iq4_nl",
    "q4_0": "q4_0",
    "q4_k_m": "q4_k",
    "q5_k_m": "q5_k",
    "q6_k": "q6_k",
    "q8_0": "q8_0",
    "mxfp4_moe": "q8_0",
}
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
# Their encoders take no imatrix.
_UNWEIGHTED = ("q8_0", "ggml_mxfp4", "f16")
VALUE_WEIGHTS = ("v_proj", "qkv_proj", "in_proj_qkv")
LAYERS_OF_70B = 80


def fits(name: str, width: int) -> bool:
    return not Geometry(CATALOGUE[name].format, (width,)).is_padded


def fallen_back(name: str, width: int) -> str:
    """The type, or what stands in for it on rows that hold no whole number of its blocks."""
    return next(own for own in (name, _FALLBACKS.get(name, name), "f16") if fits(own, width))


def as_ggml_weighs(name: str) -> str:
    return f"{name}:variant=ggml" if "ggml" in CATALOGUE[name].variants else name


def _gets_more_bits(index: int, count: int) -> bool:
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _has_eight_experts(architecture: Architecture) -> bool:
    return any(layer.experts and layer.experts.count == 8 for layer in architecture.layers)


def _values(mix: str, architecture: Architecture, index: int, count: int) -> str:
    first = next((layer.attention for layer in architecture.layers if layer.attention), None)
    sharing, name = first.heads // first.kv_heads if first else 0, USUAL[mix]
    if mix == "q2_k":
        name = "q4_k" if sharing >= 4 else "q3_k"
    elif mix == "q3_k_m":
        name = "q5_k" if index < 2 else "q4_k"
    elif mix in ("iq4_nl", "iq4_xs") and sharing >= 4:
        name = "q5_k"
    elif mix in ("q4_k_m", "q5_k_m") and _gets_more_bits(index, count):
        name = "q6_k"
    is_known = architecture.family == "qwen2" or (architecture.family in ("llama", "mistral") and sharing > 1)
    is_70b = is_known and len(architecture.layers) == LAYERS_OF_70B
    return "q5_k" if is_70b and name in ("q3_k", "q4_k") else name


def _down(mix: str, index: int, count: int) -> str:
    if mix == "q3_k_m":
        return "q5_k" if index < count // 16 else "q4_k"
    if mix in ("q4_k_m", "q5_k_m") and _gets_more_bits(index, count):
        return "q6_k"
    if mix == "q4_0" and index < count // 8:
        return "q4_1"
    return "q3_k" if mix == "q2_k" else USUAL[mix]


def _attention_output(mix: str, architecture: Architecture) -> str:
    if _has_eight_experts(architecture):
        return "q5_k" if mix in ("q2_k", "q3_k_m", "iq4_nl", "iq4_xs", "q4_k_m") else USUAL[mix]
    return {"q2_k": "q3_k", "q3_k_m": "q4_k"}.get(mix, USUAL[mix])


def _linear(mix: str, architecture: Architecture, slot: Slot, values: list[Slot]) -> str:
    if mix == "mxfp4_moe":
        return "ggml_mxfp4" if ".experts." in slot.name else USUAL[mix]
    if slot.name.endswith((*VALUE_WEIGHTS, "k_proj")) and _has_eight_experts(architecture):
        return "q8_0"
    if slot.name.endswith(VALUE_WEIGHTS):
        return _values(mix, architecture, values.index(slot), len(values))
    if slot.name.endswith("down_proj"):
        return _down(mix, slot.layer, len(architecture.layers))
    return _attention_output(mix, architecture) if slot.name.endswith("o_proj") else USUAL[mix]


def recipes(mix: str, architecture: Architecture) -> dict[Slot, str]:
    """llama-imatrix gathers nothing for the vocabulary's tables, so those are rounded without one."""
    usual, linears = USUAL[mix], slots(architecture, "weights")
    values, chosen = [slot for slot in linears if slot.name.endswith(VALUE_WEIGHTS)], {}
    for slot in linears:
        name = fallen_back(_linear(mix, architecture, slot, values), width_at(architecture, slot))
        chosen[slot] = name if name in _UNWEIGHTED else f"{as_ggml_weighs(name)}:imatrix"
    head = "q6_k" if usual != "q8_0" and fits(usual, architecture.width) else "q8_0"
    embedding = head if architecture.tied else usual
    for site, name in {"embedding": embedding, "layer_embedding": embedding, "head": head}.items():
        chosen |= {
            slot: as_ggml_weighs(fallen_back(name, width_at(architecture, slot))) for slot in slots(architecture, site)
        }
    return chosen
