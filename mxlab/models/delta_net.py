"""Qwen3.5's linear attention: a short causal convolution, then the gated delta rule in spans of tokens."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxlab.models.architecture import DeltaNet

SPAN = 64
_matmul = functools.partial(jnp.matmul, precision="highest")


class Memory(NamedTuple):
    """What a delta net keeps of earlier tokens: the convolution's last inputs, and the recurrent state."""

    history: Array
    state: Array

    @classmethod
    def empty(cls, net: DeltaNet, chunks: int) -> "Memory":
        return cls(
            jnp.zeros((chunks, net.taps - 1, net.mixed_width)),
            jnp.zeros((chunks, net.value_heads, net.key_size, net.value_size)),
        )


def _unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _unit_lower_inverse(below: Array) -> Array:
    """The inverse of I plus the part of `below` under its diagonal, by merging ever larger blocks.

    jaxlib's batched triangular solve can deadlock a CPU with few cores when two run at once.
    """
    span = below.shape[-1]
    inverse, index = jnp.broadcast_to(jnp.eye(span, dtype=below.dtype), below.shape), np.arange(span)
    for size in 2 ** np.arange(span.bit_length() - 1):
        block = index // size
        corners = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse -= _matmul(_matmul(inverse, below * corners), inverse)
    return inverse


@jax.checkpoint
def _advance(state: Array, span: tuple[Array, ...]) -> tuple[Array, Array]:
    """Per token: state ← decay·state, then state += k ⊗ rate·(v − k·state), and the output is q·state."""
    q, k, v, rate, log_decay = span
    fallen = jnp.cumsum(log_decay, -2)
    earlier = jnp.tri(q.shape[-2], dtype=bool)
    decay = jnp.where(earlier, jnp.exp(jnp.where(earlier, fallen - fallen.mT, 0)), 0)
    # The span's writes depend on each other through a unit lower triangular system.
    overlaps = _matmul(rate * k, k.mT) * decay
    wanted = rate * (v - _matmul(k * jnp.exp(fallen), state))
    writes = _matmul(_unit_lower_inverse(overlaps), wanted)
    output = _matmul(q * jnp.exp(fallen), state) + _matmul(_matmul(q, k.mT) * decay, writes)
    last = fallen[..., -1:, :]
    return state * jnp.exp(last) + _matmul((k * jnp.exp(last - fallen)).mT, writes), output


@functools.partial(jax.jit, static_argnums=0)
def mix(
    net: DeltaNet,
    memory: Memory | None,
    mixed: Array,
    rate: Array,
    step: Array,
    taps: Array,
    step_bias: Array,
    log_rate: Array,
) -> tuple[Array, Memory]:
    """[chunks, tokens, value heads, channels] from the layer's projections, and the memory after them."""
    chunks, length, _ = mixed.shape
    memory, span = memory or Memory.empty(net, chunks), SPAN if length > 1 else 1
    history = jnp.concatenate([memory.history, mixed], 1)
    mixed = jax.nn.silu(sum(history[:, tap : tap + length] * taps[:, 0, tap] for tap in range(net.taps)))
    keys = net.key_heads * net.key_size
    q, k, v = jnp.split(mixed, [keys, 2 * keys], -1)
    q, k = (
        _unit(x.reshape(chunks, length, -1, net.key_size)).repeat(net.value_heads // net.key_heads, 2) for x in (q, k)
    )
    log_decay = -jnp.exp(log_rate) * jax.nn.softplus(step + step_bias)

    def spans(x: Array) -> Array:
        x = jnp.pad(x.reshape(chunks, length, net.value_heads, -1), [(0, 0), (0, -length % span), (0, 0), (0, 0)])
        return x.reshape(chunks, -1, span, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    inputs = tuple(map(spans, (q * net.key_size**-0.5, k, v, jax.nn.sigmoid(rate), log_decay)))
    state, outputs = lax.scan(_advance, memory.state, inputs)
    outputs = outputs.transpose(1, 0, 3, 2, 4).reshape(chunks, -1, net.value_heads, net.value_size)
    return outputs[:, :length], Memory(history[:, length:], state)
