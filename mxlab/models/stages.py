"""The jitted stages of a layer, shared by all layers and plans."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "sigmoid": jax.nn.sigmoid,
}


def _product(indices: str, x: Array, weight: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    y = jnp.einsum(indices, rows, weight, precision="highest", preferred_element_type=jnp.float32)
    return y.reshape(*x.shape[:-1], -1)


@jax.jit
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x Wᵀ + b, with operands of the weight's type and float32 sums."""
    y = _product("ti,oi->to", x, weight)
    return y if bias is None else y + bias


@jax.jit
def linear_transposed(gradients: list[Array], weights: list[Array]) -> Array:
    """The gradient at the input that some linear layers share."""
    return functools.reduce(jnp.add, (_product("to,oi->ti", g, w) for g, w in zip(gradients, weights, strict=True)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def norm(centred: bool, epsilon: float, x: Array, gain: Array | None, bias: Array | None = None) -> Array:
    """LayerNorm if `centred`, else RMSNorm."""
    if centred:
        x = x - x.mean(-1, keepdims=True)
    y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)
    y = y if gain is None else y * gain
    return y if bias is None else y + bias


@functools.partial(jax.jit, static_argnums=0)
def activate(activation: str, gate: Array, value: Array | None = None) -> Array:
    y = _ACTIVATIONS[activation](gate)
    return y if value is None else y * value


@jax.jit
def clamped_swiglu(limit: float, sharpness: float, gate: Array, value: Array) -> Array:
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(sharpness * gate) * (jnp.clip(value, -limit, limit) + 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def route(active: int, normalise: bool, logits: Array) -> tuple[Array, Array]:
    """Each token's experts and their shares."""
    shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), active)
    return shares / shares.sum(-1, keepdims=True) if normalise else shares, chosen


@jax.jit
def gather_rows(x: Array, tokens: Array) -> Array:
    return x.at[tokens].get(mode="fill", fill_value=0)


@jax.jit
def add_rows(total: Array, rows: Array, shares: Array, tokens: Array, slots: Array) -> Array:
    share = shares.at[tokens, slots].get(mode="fill", fill_value=0)
    return total.at[tokens].add(rows * share[:, None], mode="drop")


@jax.jit
def is_finite(x: Array) -> Array:
    return jnp.isfinite(x).all()


def logits(hidden: Array, head: Array, softcap: float | None) -> Array:
    scores = linear(hidden, head)
    return scores if softcap is None else softcap * jnp.tanh(scores / softcap)
