"""From the decoder's tensors to a GGUF file's, as llama.cpp's converter names, stacks and orders them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from jax import Array

from mxlab.models import gguf_layout
from mxlab.models.architecture import Architecture, DeltaNet
from mxlab.plans.placements import Placement
from mxlab.recipes.step import ORDER, Step, Tables

_MODULES = {module: name for name, module in (gguf_layout.OUTER_NAMES | gguf_layout.LAYER_NAMES).items()}
_MODULES |= {"linear_attn.in_proj_qkv": "attn_qkv", "pre_feedforward_layernorm": "ffn_norm"}
_WHOLE_NAMES = {name: stored for stored, name in (gguf_layout.WHOLE_NAMES | gguf_layout.GEMMA4_ROUTER).items()}
# The others call the norm ahead of their MLP ffn_norm.
_WITH_POST_ATTENTION_NORM = ("gemma3", "gemma4", "gpt_oss", "qwen3_5", "qwen3_5_moe")
_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(\w+)_proj\.(\w+)")


def stored_name(architecture: Architecture, name: str) -> str:
    module, _, kind = name.rpartition(".")
    if not name.startswith("layers."):
        return f"{_MODULES[module]}.{kind}"
    _, index, own = name.split(".", 2)
    module = own.rpartition(".")[0]
    if expert := _EXPERT.fullmatch(own):
        is_fused = architecture.family == "gemma4" and expert[2] != "down"
        return f"blk.{index}.ffn_{'gate_up' if is_fused else expert[2]}_exps.{kind}"
    if module == "post_attention_layernorm" and architecture.family in _WITH_POST_ATTENTION_NORM:
        return f"blk.{index}.post_attention_norm.{kind}"
    return f"blk.{index}.{_WHOLE_NAMES.get(own) or f'{_MODULES[module]}.{kind}'}"


def stacks(architecture: Architecture, names: Iterable[str]) -> dict[str, list[str]]:
    """Each of the file's tensors, with the decoder's that it holds end to end. `names` are in the decoder's order."""
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(stored_name(architecture, name), []).append(name)
    return found


def stored_shape(names: list[str], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of a stack whose members each have this shape."""
    if experts := {found[1] for name in names if (found := _EXPERT.search(name))}:
        return len(experts), shape[0] * len(names) // len(experts), *shape[1:]
    return (shape[0], shape[-1]) if names[0].endswith("conv1d.weight") else shape


def _delta_net(architecture: Architecture, name: str) -> DeltaNet | None:
    mixer = architecture.layers[int(name.split(".")[1])].mixer if ".linear_attn." in name else None
    return mixer if isinstance(mixer, DeltaNet) else None


def in_row_order(architecture: Architecture, kind: str, name: str, rows: np.ndarray) -> np.ndarray:
    """Values or packed bytes, for a file of the architecture `kind`."""
    if kind == "llama" and re.search(r"\.[qk]_proj\.", name):
        size = architecture.attention(0).head_size
        return rows[gguf_layout.paired_rows(len(rows) // size, size)]
    if (net := _delta_net(architecture, name)) and "out_proj" not in name:
        return rows[np.argsort(gguf_layout.dealt_places(net, name, len(rows)))]
    return rows


@dataclass(frozen=True)
class _DealtHeads(Step):
    """A delta net's value heads in a file's order, in which its out_proj's blocks must be formed."""

    net: DeltaNet
    name, rank, sites, asks_of_engine = "dealt heads", ORDER, ("weights",), None

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        return x[..., np.argsort(gguf_layout.dealt_places(self.net, "out_proj", x.shape[-1]))]

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        return y[..., gguf_layout.dealt_places(self.net, "out_proj", y.shape[-1])]


def in_column_order(architecture: Architecture, placed: Placement) -> Placement:
    """The placement whose codes come out as a file needs them."""
    net = _delta_net(architecture, f"layers.{placed.layer}.{placed.name}")
    if net is None or net.value_heads == net.key_heads or not placed.name.endswith("out_proj"):
        return placed
    return placed._replace(recipe=replace(placed.recipe, steps=(*placed.recipe.steps, _DealtHeads(net))))


def stored_values(architecture: Architecture, name: str, values: np.ndarray) -> np.ndarray:
    """Of a tensor that isn't quantized, but for the order of its rows."""
    if (net := _delta_net(architecture, name)) and "out_proj" in name:
        return values[:, np.argsort(gguf_layout.dealt_places(net, name, values.shape[1]))]
    return -np.exp(values) if name.endswith("A_log") else values
