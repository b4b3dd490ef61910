"""A cache's layout: which tokens it keeps unquantized, and along which axis its blocks run."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array


@functools.partial(jax.jit, static_argnums=0)
def _tokens_last(sink: int, x: Array) -> Array:
    # Groups start after the sink, whose tokens move to the end as zeros.
    return jnp.moveaxis(jnp.pad(x[:, sink:], [(0, 0), (0, min(sink, x.shape[1])), (0, 0), (0, 0)]), 1, -1)


@functools.partial(jax.jit, static_argnums=0)
def _tokens_back(sink: int, x: Array) -> Array:
    return jnp.roll(jnp.moveaxis(x, -1, 1), sink, 1)


@jax.jit
def _with_sink(sink: int, x: Array, y: Array) -> Array:
    return jnp.where((jnp.arange(x.shape[1]) < sink)[:, None, None], x, y)


@dataclass(frozen=True)
class CacheLayout:
    """Tensors are [chunks, tokens, heads, channels]."""

    sink: int = 0
    recent: int = 0
    along_tokens: bool = False
    before_rope: bool = False

    @property
    def spelling(self) -> list[str]:
        words = {f"sink={self.sink}": self.sink, f"recent={self.recent}": self.recent}
        words |= {"axis=tokens": self.along_tokens, "rope=before": self.before_rope}
        return [word for word, is_set in words.items() if is_set]

    @property
    def asks_of_engine(self) -> list[str]:
        abilities = {
            "store K before RoPE, and apply RoPE on reading": self.before_rope,
            "keep the first tokens at 16 bits": self.sink,
            "keep the latest tokens at 16 bits": self.recent,
            "quantize groups of tokens as they fill": self.along_tokens,
        }
        return [ability for ability, is_used in abilities.items() if is_used]

    def arranged(self, x: Array) -> Array:
        """With the blocks' axis last."""
        return _tokens_last(self.sink, x) if self.along_tokens else x

    def restored(self, y: Array) -> Array:
        return _tokens_back(self.sink, y) if self.along_tokens else y

    def with_sink(self, x: Array, y: Array) -> Array:
        return _with_sink(self.sink, x, y) if self.sink else y
