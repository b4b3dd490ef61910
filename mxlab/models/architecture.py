"""What a decoder is made of, and the tensors that this implies. Names are those of transformers."""

import functools
import re
from dataclasses import dataclass

from mxlab.models.rope import Rope

Shape = tuple[int, ...]
EMBEDDING, HEAD, LAYER_EMBEDDING = "embed_tokens.weight", "lm_head.weight", "embed_tokens_per_layer.weight"
# A delta net's two small projections are fused apart from its two large ones.
RATES = ("in_proj_a", "in_proj_b")


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int | None = None
    fused: bool = False
    qk_norm: bool = False
    v_norm: bool = False
    v_from_k: bool = False
    gated: bool = False
    sinks: bool = False
    cache_of: int | None = None
    lends_cache: bool = False

    @property
    def kind(self) -> str:
        return "sliding" if self.window else "full"


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    kind: str = "linear"

    @property
    def mixed_width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class Experts:
    """`beside_dense` is Gemma 4's arrangement; `clamp` is gpt-oss's (limit, sharpness)."""

    count: int
    active: int
    width: int
    normalise: bool = True
    shared_width: int = 0
    beside_dense: bool = False
    clamp: tuple[float, float] | None = None


@dataclass(frozen=True)
class Layer:
    mixer: Attention | DeltaNet
    mlp_width: int
    experts: Experts | None = None

    @property
    def attention(self) -> Attention | None:
        return self.mixer if isinstance(self.mixer, Attention) else None

    @property
    def cache(self) -> Attention | None:
        """The attention, if it writes a K/V cache of its own."""
        return self.attention if self.attention and self.attention.cache_of is None else None


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: tuple[Layer, ...]
    width: int
    vocabulary: int
    max_context: int
    epsilon: float
    activation: str
    tied: bool
    layer_norm: bool = False
    gated_mlp: bool = True
    learned_positions: bool = False
    sandwich_norms: bool = False
    embedding_scale: float = 1.0
    softcap: float | None = None
    layer_input_width: int = 0
    layer_scalars: bool = False

    def __hash__(self) -> int:
        return hash((self.family, len(self.layers), self.width, self.vocabulary))

    def attention(self, index: int) -> Attention:
        attention = self.layers[index].attention
        assert attention, f"layer {index} has no attention"
        return attention

    def cache_layer(self, index: int) -> int:
        """The layer whose cache this layer reads."""
        lender = self.attention(index).cache_of
        return index if lender is None else lender

    def group_of(self, index: int, linear: str) -> str:
        return self._groups(index)[linear]

    def linear_shape(self, index: int, linear: str) -> Shape:
        return self.linears(index)[self.group_of(index, linear)][linear]

    def fused_with(self, index: int, linear: str) -> list[str]:
        """The linear layers that vLLM joins into one matrix with this one, itself included."""
        group = self.linears(index)[self.group_of(index, linear)]
        return [name for name in group if name.endswith(RATES) == linear.endswith(RATES)]

    @functools.lru_cache(maxsize=512)  # noqa: B019
    def _groups(self, index: int) -> dict[str, str]:
        return {name: group for group, names in self.linears(index).items() for name in names}

    @functools.lru_cache(maxsize=512)  # noqa: B019
    def linears(self, index: int) -> dict[str, dict[str, Shape]]:
        """A layer's linear weights as (outputs, inputs), grouped by the input that they share."""
        layer, width = self.layers[index], self.width
        groups = _mixer_linears(layer.mixer, width)
        mlps = {"mlp": layer.mlp_width}
        if experts := layer.experts:
            mlps["mlp.shared_expert"] = experts.shared_width
            mlps |= {f"mlp.experts.{expert}": experts.width for expert in range(experts.count)}
        for name, hidden in mlps.items():
            if hidden:
                inner = ("gate_proj", "up_proj") if self.gated_mlp else ("up_proj",)
                groups[f"{name}.input"] = {f"{name}.{part}": (hidden, width) for part in inner}
                groups[f"{name}.hidden"] = {f"{name}.down_proj": (width, hidden)}
        if extra := self.layer_input_width:
            groups["per_layer.input"] = {"per_layer_input_gate": (extra, width)}
            groups["per_layer.hidden"] = {"per_layer_projection": (width, extra)}
        return groups

    def layer_tensors(self, index: int) -> dict[str, Shape]:
        """All of a layer's tensors but biases."""
        layer, width = self.layers[index], self.width
        shapes = {f"{name}.weight": shape for group in self.linears(index).values() for name, shape in group.items()}
        norms = ["input_layernorm", "post_attention_layernorm"]
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] if self.sandwich_norms else []
        norms += ["post_per_layer_input_norm"] if self.layer_input_width else []
        if experts := layer.experts:
            shapes["mlp.router.weight"] = (experts.count, width)
            if experts.shared_width:
                shapes["mlp.shared_expert_gate.weight"] = (1, width)
            if experts.beside_dense:
                norms += ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
                shapes |= {"router.scale": (width,), "router.per_expert_scale": (experts.count,)}
        if self.layer_scalars:
            shapes["layer_scalar"] = (1,)
        return shapes | {f"{norm}.weight": (width,) for norm in norms} | _mixer_vectors(layer.mixer)

    def tensors(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {EMBEDDING: (self.vocabulary, self.width), "norm.weight": (self.width,)}
        if not self.tied:
            shapes[HEAD] = shapes[EMBEDDING]
        if self.learned_positions:
            shapes["embed_positions.weight"] = (self.max_context, self.width)
        if extra := self.layer_input_width:
            shapes[LAYER_EMBEDDING] = (self.vocabulary, len(self.layers) * extra)
            shapes["per_layer_model_projection.weight"] = (len(self.layers) * extra, self.width)
            shapes["per_layer_projection_norm.weight"] = (extra,)
        for index in range(len(self.layers)):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in self.layer_tensors(index).items()}
        return shapes


def for_any_expert(name: str) -> str:
    """The name with a wildcard in place of an expert's number."""
    return re.sub(r"experts\.\d+", "experts.*", name)


def _mixer_linears(mixer: Attention | DeltaNet, width: int) -> dict[str, dict[str, Shape]]:
    if isinstance(mixer, DeltaNet):
        module, last, inner = "linear_attn", "out_proj", mixer.value_heads * mixer.value_size
        outputs = {"in_proj_qkv": mixer.mixed_width, "in_proj_z": inner}
        outputs |= {"in_proj_b": mixer.value_heads, "in_proj_a": mixer.value_heads}
    else:
        module, last, inner = "self_attn", "o_proj", mixer.heads * mixer.head_size
        cached = [] if mixer.cache_of is not None else ["k_proj"] if mixer.v_from_k else ["k_proj", "v_proj"]
        outputs = {"q_proj": inner * (1 + mixer.gated)} | dict.fromkeys(cached, mixer.kv_heads * mixer.head_size)
        if mixer.fused:
            outputs = {"qkv_proj": sum(outputs.values())}
    return {
        "attention.input": {f"{module}.{name}": (size, width) for name, size in outputs.items()},
        "attention.output": {f"{module}.{last}": (width, inner)},
    }


def _mixer_vectors(mixer: Attention | DeltaNet) -> dict[str, Shape]:
    if isinstance(mixer, DeltaNet):
        return {
            "linear_attn.conv1d.weight": (mixer.mixed_width, 1, mixer.taps),
            "linear_attn.dt_bias": (mixer.value_heads,),
            "linear_attn.A_log": (mixer.value_heads,),
            "linear_attn.norm.weight": (mixer.value_size,),
        }
    normed = ("q", "k")[: 2 if mixer.cache_of is None else 1] if mixer.qk_norm else ()
    shapes: dict[str, Shape] = {f"self_attn.{name}_norm.weight": (mixer.head_size,) for name in normed}
    return shapes | ({"self_attn.sinks": (mixer.heads,)} if mixer.sinks else {})
