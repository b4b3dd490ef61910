"""Scale searches that weigh values as llama-quantize does, which favours a block's large ones."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from mxlab.formats import exact
from mxlab.formats.format import Blocks, Fields, Format, Scheme
from mxlab.formats.schemes import ggml
from mxlab.formats.schemes.nested import KQuant
from mxlab.formats.schemes.scaled import by_size_in_row


class _ByRow(Scheme):
    def weigh(self, rows: Array, importance: Array) -> Array:
        return by_size_in_row(rows, importance)


@dataclass(frozen=True)
class Symmetric(_ByRow, ggml.Symmetric):
    pass


@dataclass(frozen=True)
class Affine(_ByRow, ggml.Affine):
    pass


def _mean_square(x: Array) -> Array:
    return exact.divide(exact.ordered_sum(exact.settle(x * x)), x.shape[-1])


@dataclass(frozen=True)
class WeighedKQuant(KQuant):
    def _weights(self, fmt: Format, blocks: Blocks) -> Array:
        x, bits = blocks.values, fmt.element.bits
        if blocks.weights is not None:
            floor = _mean_square(x) * (1 if bits == 2 else 2)
            return blocks.weights if bits == 6 else blocks.weights * jnp.sqrt(floor + exact.settle(x * x))
        if min(fmt.element.bounds):
            return exact.settle(x * x)
        parts = x.reshape(-1, self.part)
        return jnp.abs(x) if bits == 2 else (jnp.sqrt(_mean_square(parts)) + jnp.abs(parts)).reshape(x.shape)

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        weights = self._weights(fmt, blocks)
        weights = weights if blocks.padding is None else jnp.where(blocks.padding.real, weights, 0)
        return super().fit(fmt, blocks._replace(weights=weights))
