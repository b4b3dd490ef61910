"""The forward pass. It runs in Python between jitted stages, so that a subclass can step in at any site."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.formats import executables
from mxlab.models import attention, delta_net, stages
from mxlab.models.architecture import EMBEDDING, LAYER_EMBEDDING, Attention, DeltaNet, Experts
from mxlab.models.attention import Cache
from mxlab.models.model import Model, to_device

VOCABULARY_SLICE = 4096
BEFORE_ROPE = "before_rope"
# A table's rows for sorted token ids.
Rows = Callable[[np.ndarray], np.ndarray]


class State(NamedTuple):
    """What passes from layer to layer. `lent` holds the caches that later layers reuse, by their layer."""

    hidden: Array
    layer_inputs: Array | None
    lent: dict[int, Cache]


class Block:
    """One layer. Each tensor that flows through it passes `tap`, and each weight comes from `weight`."""

    def __init__(self, model: Model, index: int, dtype: str = "float32") -> None:
        self.model, self.index, self.architecture, self.dtype = model, index, model.architecture, dtype
        self.layer = model.architecture.layers[index]
        self.linears = model.architecture.linears(index)

    def tensor(self, name: str) -> Array:
        return self.model.load(f"layers.{self.index}.{name}")

    def optional(self, name: str) -> Array | None:
        return self.model.optional(f"layers.{self.index}.{name}")

    def tap(self, site: str, name: str, x: Array, tokens: np.ndarray | None = None) -> Array:
        """What the layer goes on with in place of x. An expert's x has its `tokens`, then zero rows."""
        return x

    def weight(self, group: str, name: str) -> Array:
        return self.tensor(f"{name}.weight")

    def operand(self, group: str, name: str) -> Array:
        return self.weight(group, name).astype(self.dtype)

    def project(self, group: str, x: Array, tokens: np.ndarray | None = None) -> list[Array]:
        """The outputs of the linear layers that share the input x."""
        x = self.tap("activations", group, x, tokens)
        return [
            stages.linear(x, self.operand(group, name), self.optional(f"{name}.bias")) for name in self.linears[group]
        ]

    def select(self, cache: Cache) -> Cache:
        """The cache, with whatever some queries see in place of it."""
        return cache

    def attend(self, q: Array, cache: Cache) -> Array:
        return attention.attend(*self.attention_settings, q, cache)

    def recur(self, net: DeltaNet, *arrays: Array) -> Array:
        return delta_net.mix(net, None, *arrays)[0]

    @property
    def attention_settings(self) -> tuple[int | None, float, Array | None]:
        assert self.layer.attention
        return self.layer.attention.window, self.layer.attention.scale, self.optional("self_attn.sinks")

    def rope(self, x: Array, inverse: bool = False) -> Array:
        assert self.layer.attention
        return self.layer.attention.rope.apply(x, inverse) if self.layer.attention.rope else x

    def __call__(self, state: State) -> State:
        executables.release_if_many()
        hidden, lent, mixer = state.hidden, dict(state.lent), self.layer.mixer
        x = self._norm("input_layernorm", hidden)
        mixed = self._attention(mixer, x, lent) if isinstance(mixer, Attention) else self._delta_net(mixer, x)
        (mixed,) = self.project("attention.output", mixed.reshape(*x.shape[:2], -1))
        if self.architecture.sandwich_norms:
            hidden += self._norm("post_attention_layernorm", mixed)
            fed = self._feed_forward(self._norm("pre_feedforward_layernorm", hidden), hidden)
            hidden += self._norm("post_feedforward_layernorm", fed)
        else:
            hidden += mixed
            hidden += self._feed_forward(self._norm("post_attention_layernorm", hidden), hidden)
        if state.layer_inputs is not None:
            (gate,) = self.project("per_layer.input", hidden)
            gated = stages.activate(self.architecture.activation, gate, state.layer_inputs[:, :, self.index])
            hidden += self._norm("post_per_layer_input_norm", self.project("per_layer.hidden", gated)[0])
        if self.architecture.layer_scalars:
            hidden *= self.tensor("layer_scalar")
        return State(hidden, state.layer_inputs, lent)

    def _norm(self, name: str | None, x: Array) -> Array:
        return _norm(self.model, name and f"layers.{self.index}.{name}", x)

    def _attention(self, spec: Attention, x: Array, lent: dict[int, Cache]) -> Array:
        outputs = self.project("attention.input", x)
        q, *cached = jnp.split(outputs[0], 3, -1) if spec.fused else outputs
        q = q.reshape(*x.shape[:2], spec.heads, -1)
        q, gate = jnp.split(q, 2, -1) if spec.gated else (q, None)
        if spec.cache_of is None:
            k, v = (part.reshape(*x.shape[:2], spec.kv_heads, -1) for part in (cached[0], cached[-1]))
            k = self._norm("self_attn.k_norm", k) if spec.qk_norm else k
            k = self.tap("k", "", self.rope(self.tap("k", BEFORE_ROPE, k)))
            cache = self.select(Cache(k, self.tap("v", "", self._norm(None, v) if spec.v_norm else v)))
            if spec.lends_cache:
                lent[self.index] = cache
        else:
            cache = lent[spec.cache_of]
        q = self.rope(self._norm("self_attn.q_norm", q) if spec.qk_norm else q)
        mixed = self.attend(self.tap("q", "", q), cache)
        return mixed if gate is None else stages.activate("sigmoid", gate, mixed)

    def _delta_net(self, net: DeltaNet, x: Array) -> Array:
        mixed, gate, rate, step = self.project("attention.input", x)
        constants = (self.tensor(f"linear_attn.{name}") for name in ("conv1d.weight", "dt_bias", "A_log"))
        output = self.recur(net, mixed, rate, step, *constants)
        return stages.activate("silu", gate.reshape(output.shape), self._norm("linear_attn.norm", output))

    def _mlp(self, name: str, x: Array, tokens: np.ndarray | None = None) -> Array:
        inner = self.project(f"{name}.input", x, tokens)
        clamp = self.layer.experts and self.layer.experts.clamp
        hidden = (
            stages.clamped_swiglu(*clamp, *inner) if clamp else stages.activate(self.architecture.activation, *inner)
        )
        if tokens is not None:
            hidden *= np.arange(len(hidden))[:, None] < len(tokens)
        return self.project(f"{name}.hidden", hidden, tokens)[0]

    def _feed_forward(self, x: Array, residual: Array) -> Array:
        experts = self.layer.experts
        if experts is None:
            return self._mlp("mlp", x)
        if experts.beside_dense:
            routed_by = self._norm(None, residual) * (self.tensor("router.scale") * x.shape[-1] ** -0.5)
            sparse = self._experts(experts, self._norm("pre_feedforward_layernorm_2", residual), routed_by)
            dense = self._norm("post_feedforward_layernorm_1", self._mlp("mlp", x))
            return dense + self._norm("post_feedforward_layernorm_2", sparse)
        output = self._experts(experts, x, x)
        if experts.shared_width:
            gate = stages.linear(x, self.tensor("mlp.shared_expert_gate.weight"))
            output += stages.activate("sigmoid", gate, self._mlp("mlp.shared_expert", x))
        return output

    def _experts(self, experts: Experts, x: Array, routed_by: Array) -> Array:
        flat = x.reshape(-1, x.shape[-1])
        logits = stages.linear(
            routed_by.reshape(flat.shape), self.tensor("mlp.router.weight"), self.optional("mlp.router.bias")
        )
        shares, chosen = stages.route(experts.active, experts.normalise, logits)
        if experts.beside_dense:
            shares *= self.tensor("router.per_expert_scale")[chosen]
        total, choices = jnp.zeros_like(flat), np.asarray(chosen)
        for expert in np.unique(choices):
            places = np.argwhere(choices == expert)
            # Padding to a power of two keeps compiled shapes few; the padding's tokens are out of range.
            padding = max(1 << (len(places) - 1).bit_length(), 32) - len(places)
            tokens, slots = np.pad(places, [(0, padding), (0, 0)], constant_values=len(flat)).T
            output = self._mlp(f"mlp.experts.{expert}", stages.gather_rows(flat, tokens), places[:, 0])
            total = stages.add_rows(total, output, shares, tokens, slots)
        return total.reshape(x.shape)


def _norm(model: Model, name: str | None, x: Array) -> Array:
    gain, bias = (model.load(f"{name}.weight"), model.optional(f"{name}.bias")) if name else (None, None)
    return stages.norm(model.architecture.layer_norm, model.architecture.epsilon, x, gain, bias)


def tensor_name(site: str, name: str) -> str:
    """What captures, statistics and traces call the tensor at a tap."""
    return f"{site}_{name}" if name == BEFORE_ROPE else name or site


def vocabulary_slices(model: Model, size: int = VOCABULARY_SLICE) -> Iterator[tuple[int, int]]:
    vocabulary = model.architecture.vocabulary
    return ((start, min(start + size, vocabulary)) for start in range(0, vocabulary, size))


def embed(model: Model, tokens: np.ndarray, tables: Mapping[str, Rows] | None = None, first: int = 0) -> State:
    """The first layer's input for [chunks, tokens] from position `first` on. `tables` replaces embeddings by name."""
    architecture = model.architecture
    used, places = np.unique(tokens, return_inverse=True)

    def looked_up(name: str) -> Array:
        if tables and name in tables:
            return to_device(tables[name](used)[places])
        return to_device(np.concatenate([model.tensors[name].rows(int(i), int(i) + 1) for i in used])[places])

    hidden = looked_up(EMBEDDING) * architecture.embedding_scale
    if architecture.learned_positions:
        hidden += model.load_rows("embed_positions.weight", first, first + tokens.shape[1])
    layer_inputs = None
    if width := architecture.layer_input_width:
        shape = (*tokens.shape, -1, width)
        projected = stages.linear(hidden, model.load("per_layer_model_projection.weight")) * architecture.width**-0.5
        own = looked_up(LAYER_EMBEDDING).reshape(shape) * width**0.5
        layer_inputs = (_norm(model, "per_layer_projection_norm", projected.reshape(shape)) + own) * 0.5**0.5
    return State(hidden, layer_inputs, {})


def final_norm(model: Model, hidden: Array) -> Array:
    return _norm(model, "norm", hidden)


def logits(model: Model, tokens: np.ndarray) -> Array:
    """All logits of the unquantized model for [chunks, tokens]."""
    state = embed(model, tokens)
    for index in range(len(model.architecture.layers)):
        state = Block(model, index)(state)
    return stages.logits(final_norm(model, state.hidden), model.load(model.head_name), model.architecture.softcap)
