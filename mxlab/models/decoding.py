"""The forward pass one token at a time, for many sequences at once, with a cache."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxlab.models import attention, decoder, delta_net, stages
from mxlab.models.architecture import Architecture, DeltaNet
from mxlab.models.attention import Cache
from mxlab.models.model import Model


@functools.partial(jax.jit, donate_argnums=0)
def _written(cache: Cache, token: Cache, position: Array) -> Cache:
    return jax.tree.map(
        lambda whole, own: lax.dynamic_update_slice_in_dim(whole, own.swapaxes(1, 2), position, 2), cache, token
    )


class _Remembering(decoder.Block):
    """A layer that keeps what it needs of the tokens before `position`."""

    def __init__(self, model: Model, index: int, dtype: str, length: int) -> None:
        super().__init__(model, index, dtype)
        self.length, self.position = length, 0
        self._cache: Cache | None = None
        self._memory: delta_net.Memory | None = None

    def rope(self, x: Array, inverse: bool = False) -> Array:
        rope = self.architecture.attention(self.index).rope
        return rope.apply(x, inverse, self.position) if rope else x

    def select(self, cache: Cache) -> Cache:
        whole = self._cache or cache.map(lambda x: jnp.zeros((len(x), x.shape[2], self.length, x.shape[3])))
        self._cache = _written(whole, cache, np.int32(self.position))
        return self._cache

    def attend(self, q: Array, cache: Cache) -> Array:
        return attention.attend_at(*self.attention_settings, q, cache, np.int32(self.position))

    def recur(self, net: DeltaNet, *arrays: Array) -> Array:
        output, self._memory = delta_net.mix(net, self._memory, *arrays)
        return output


def sequence_bytes(architecture: Architecture, length: int) -> int:
    """What one sequence's cache takes."""
    values = sum(
        2 * length * layer.cache.kv_heads * layer.cache.head_size for layer in architecture.layers if layer.cache
    )
    nets = (layer.mixer for layer in architecture.layers if isinstance(layer.mixer, DeltaNet))
    return 4 * (values + sum(math.prod((net.value_heads, net.key_size, net.value_size)) for net in nets))


class Decoding:
    """Sequences of up to `length` tokens that all advance together."""

    def __init__(self, model: Model, length: int, dtype: str = "float32") -> None:
        self.model, self.dtype, self.position = model, dtype, 0
        self.blocks = [_Remembering(model, index, dtype, length) for index in range(len(model.architecture.layers))]

    def __call__(self, tokens: np.ndarray) -> Array:
        """The logits [sequences, vocabulary] after one more token of each."""
        model, state = self.model, decoder.embed(self.model, tokens[:, None], first=self.position)
        for block in self.blocks:
            model.read_ahead(block.index + 1)
            block.position = self.position
            state = block(state)
        self.position += 1
        hidden, spans = decoder.final_norm(model, state.hidden)[:, 0], decoder.vocabulary_slices(model)
        heads = (model.load_rows(model.head_name, *span).astype(self.dtype) for span in spans)
        return jnp.concatenate([stages.logits(hidden, rows, model.architecture.softcap) for rows in heads], 1)
