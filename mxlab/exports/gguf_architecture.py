"""From an Architecture to the GGUF keys that describe it. They are read back as llama.cpp would, and compared."""

import dataclasses
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError
from mxlab.exports.gguf_keys import Keys
from mxlab.models import gguf_settings, rope
from mxlab.models.architecture import Architecture, Attention, DeltaNet, Layer
from mxlab.models.model import Model

# What divides the frequency of a pair of channels that doesn't turn.
STILL = 1e30


def _for_each_layer(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _attentions(architecture: Architecture) -> list[Attention]:
    """Those without a window first."""
    return sorted(
        (layer.attention for layer in architecture.layers if layer.attention), key=lambda own: bool(own.window)
    )


def _common(architecture: Architecture) -> Keys:
    attentions = _attentions(architecture)
    if not attentions:
        raise InputError("llama.cpp runs no model of this family without attention")
    first, layers = attentions[0], architecture.layers
    return {
        "context_length": architecture.max_context,
        "embedding_length": architecture.width,
        "block_count": len(layers),
        "feed_forward_length": _for_each_layer(
            [own.mlp_width or (own.experts.width if own.experts else 0) for own in layers]
        ),
        "attention.head_count": first.heads,
        "attention.head_count_kv": _for_each_layer([(layer.attention or first).kv_heads for layer in layers]),
        "attention.key_length": first.head_size,
        "attention.value_length": first.head_size,
        f"attention.layer_norm_{'' if architecture.layer_norm else 'rms_'}epsilon": architecture.epsilon,
    }


def _rope(kind: str, attention: Attention) -> tuple[Keys, np.ndarray | None]:
    """With the divisors of its frequencies, if the file needs them."""
    if attention.rope is None:
        return {}, None
    given, frequencies = attention.rope.settings, np.array(attention.rope.frequencies, np.float32)
    scaling = given.get("rope_type") or given.get("type")
    keys = {"rope.dimension_count": 2 * len(frequencies), "rope.freq_base": float(given["rope_theta"])}
    if scaling in ("linear", "yarn"):
        return keys | {
            "rope.scaling.type": scaling,
            "rope.scaling.factor": float(given["factor"]),
            "rope.scaling.original_context_length": int(given["original_max_position_embeddings"]),
        }, None
    if kind == "gemma4" or (kind, scaling) == ("llama", "llama3"):
        plain = rope.from_settings({"rope_theta": given["rope_theta"]}, attention.head_size).frequencies
        return keys, np.divide(plain, frequencies, np.full_like(frequencies, STILL), where=frequencies > 0)
    return keys, None


def _experts(architecture: Architecture) -> Keys:
    experts = next((layer.experts for layer in architecture.layers if layer.experts), None)
    if experts is None:
        return {}
    keys = {
        "expert_count": experts.count,
        "expert_used_count": experts.active,
        "expert_feed_forward_length": experts.width,
    }
    return keys | ({"expert_shared_feed_forward_length": experts.shared_width} if experts.shared_width else {})


def _period(architecture: Architecture) -> int:
    """Of the layers that have full attention; 0 if none has."""
    return next((index for index, layer in enumerate(architecture.layers, 1) if layer.mixer.kind == "full"), 0)


def _windows(architecture: Architecture) -> Keys:
    sliding = _attentions(architecture)[-1]
    if not (sliding.window and sliding.rope):
        return {}
    return {
        "attention.sliding_window": sliding.window,
        "attention.sliding_window_pattern": _period(architecture),
        "rope.freq_base_swa": float(sliding.rope.settings["rope_theta"]),
    }


def _gemma3(architecture: Architecture) -> Keys:
    return _windows(architecture) | (
        {"final_logit_softcapping": float(architecture.softcap)} if architecture.softcap else {}
    )


def _gemma4(architecture: Architecture) -> Keys:
    size = _attentions(architecture)[-1].head_size
    return _windows(architecture) | {
        "final_logit_softcapping": float(architecture.softcap or 0),
        "attention.sliding_window_pattern": [layer.mixer.kind == "sliding" for layer in architecture.layers],
        "attention.shared_kv_layers": sum(not layer.cache for layer in architecture.layers),
        "embedding_length_per_layer_input": architecture.layer_input_width,
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), size),
    }


def _qwen3_5(architecture: Architecture) -> Keys:
    net = next((layer.mixer for layer in architecture.layers if isinstance(layer.mixer, DeltaNet)), None)
    if net is None or not (turning := _attentions(architecture)[0].rope):
        raise InputError("llama.cpp runs no model of this family without a delta net")
    return {
        # The pairs of channels go in turn to an image's three axes, which for text all hold the position.
        "rope.dimension_sections": [*(len(turning.frequencies[axis::3]) for axis in range(3)), 0],
        "full_attention_interval": _period(architecture),
        "ssm.conv_kernel": net.taps,
        "ssm.state_size": net.key_size,
        "ssm.group_count": net.key_heads,
        "ssm.time_step_rank": net.value_heads,
        "ssm.inner_size": net.value_heads * net.value_size,
    }


_PARTICULARS = {"gemma3": _gemma3, "gemma4": _gemma4, "gpt-oss": _windows, "qwen35": _qwen3_5, "qwen35moe": _qwen3_5}


def moves_rope(architecture: Architecture) -> bool:
    """gpt-oss asks for a YaRN range that isn't rounded. llama.cpp runs it all the same, and rounds the range."""
    turning = architecture.attention(0).rope if architecture.family == "gpt_oss" else None
    return turning is not None and not turning.settings.get("truncate", True)


def _layer_differences(architecture: Architecture, wanted: Layer, run: Layer) -> set[str]:
    found = {"experts"} if (wanted.experts, wanted.mlp_width) != (run.experts, run.mlp_width) else set()
    if not (wanted.attention and run.attention):
        return found | ({"order of layers"} if wanted.mixer != run.mixer else set())
    ours, theirs = wanted.attention, run.attention
    if ours.rope and theirs.rope:
        meant = ours.rope
        if moves_rope(architecture):
            meant = rope.from_settings({**meant.settings, "truncate": True}, ours.head_size)
        numbers = [[own.gain, *own.frequencies] for own in (meant, theirs.rope)]
        if len(numbers[0]) != len(numbers[1]) or not np.allclose(numbers[0], numbers[1], 1e-6, 1 / STILL):
            found.add("RoPE scaling (such as YaRN's betas, truncate or attention_factor)")
    if ours.window != theirs.window:
        found.add("sliding window")
    if replace(ours, rope=None, window=None) != replace(theirs, rope=None, window=None):
        found.add("attention")
    return found


def _check_as_loaded(wanted: Architecture, keys: Keys, stored: dict[str, Any]) -> None:
    """Refuse a model that would come out as another."""
    run = gguf_settings.architecture(keys, stored)
    found = {
        f"{part.name.replace('_', ' ')} {getattr(wanted, part.name)}"
        for part in dataclasses.fields(wanted)
        if part.name not in ("family", "layers", "tied") and getattr(wanted, part.name) != getattr(run, part.name)
    }
    found = found.union(*(_layer_differences(wanted, *pair) for pair in zip(wanted.layers, run.layers, strict=True)))
    if found:
        raise InputError(f"llama.cpp would ignore this model's {' and '.join(sorted(found))}, and run another model")


def settings(model: Model, kind: str, names: Iterable[str]) -> tuple[Keys, np.ndarray | None]:
    """The keys, and the divisors of RoPE's frequencies if it needs them, for a file with these tensors."""
    architecture, own = model.architecture, _common(model.architecture)
    first = _attentions(architecture)[0]
    if kind == "qwen2" and first.heads * first.head_size != architecture.width:
        raise InputError("llama.cpp runs qwen2 only with heads that add up to the model's width")
    if any(
        isinstance(net := layer.mixer, DeltaNet) and net.key_size != net.value_size for layer in architecture.layers
    ):
        raise InputError("llama.cpp runs a delta net only with keys and values of one size")
    turning, divisors = _rope(kind, first)
    own |= turning | _experts(architecture) | (_PARTICULARS[kind](architecture) if kind in _PARTICULARS else {})
    keys, stored = {f"{kind}.{key}": x for key, x in own.items()}, dict.fromkeys(names, model.tensors[model.head_name])
    if divisors is not None:
        stored[gguf_settings.DIVISORS] = Tensor(divisors.shape, lambda start, stop: divisors[start:stop], 32)
    _check_as_loaded(architecture, {"general.architecture": kind, **keys}, stored)
    return keys, divisors
