"""Schemes that treat some values of a block apart: its maximum (MX+), or each sign (AMXFP4)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import exact
from mxlab.formats.format import Blocks, Fields, FieldShape, Format, Scheme
from mxlab.formats.grids import Integers
from mxlab.formats.schemes.scaled import Scaled, exactly_scaled

_PLAIN = Scaled()


@dataclass(frozen=True)
class PreciseMaximum(Scheme):
    """MX+: the block's maximum always has the top exponent, so its exponent bits hold more mantissa.

    The scale byte 0 marks a zero block.
    """

    positional = True

    def check(self, fmt: Format) -> None:
        if not isinstance(fmt.block, int) or fmt.block > 256:
            raise InputError("an MX+ block holds at most 256 values in a row, as its index is one byte")

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        return super().fields(fmt) | {"maxima": FieldShape(1, 8)}

    def _top_binade(self, fmt: Format) -> Integers:
        count = 2 ** (fmt.element.bits - 1)
        return Integers(count, 2 * count - 1, 2.0**fmt.element.top_exponent / count, "offset")

    def _is_maximum(self, x: Array, fields: Fields) -> Array:
        return jnp.arange(x.shape[-1]) == fields["maxima"]

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        x = blocks.values
        first = jnp.where(jnp.abs(x) == blocks.peak, jnp.arange(x.shape[-1]), x.shape[-1] - 1).min(-1, keepdims=True)
        return _PLAIN.fit(fmt, blocks) | {"maxima": first}

    def round(self, fmt: Format, blocks: Blocks, fields: Fields) -> Array:
        u = exact.shift_down(blocks.values, fields["scales"] - 127)
        precise = jnp.copysign(self._top_binade(fmt).round(jnp.abs(u), fmt.ties, blocks.noise), u)
        return jnp.where(self._is_maximum(u, fields), precise, fmt.round(u, blocks))

    def restore(self, fmt: Format, levels: Array, fields: Fields, tensor_scale: Array | None) -> Array:
        return jnp.where(fields["scales"] == 0, 0, _PLAIN.restore(fmt, levels, fields, None))

    def to_codes(self, fmt: Format, levels: Array, fields: Fields) -> Array:
        top = self._top_binade(fmt)
        precise = top.encode(jnp.abs(levels)) + jnp.signbit(levels) * top.low
        return jnp.where(self._is_maximum(levels, fields), precise, fmt.element.encode(levels))

    def to_levels(self, fmt: Format, codes: Array, fields: Fields) -> Array:
        top = self._top_binade(fmt)
        precise = top.decode(codes % top.low) * jnp.where(codes < top.low, 1, -1)
        return jnp.where(self._is_maximum(codes, fields), precise, fmt.element.decode(codes))

    def with_exact_scales(self, fmt: Format) -> Format:
        return exactly_scaled(fmt.element, fmt.block)


@dataclass(frozen=True)
class ScalePerSign(Scheme):
    """AMXFP4: one scale for the positive values and one for the rest. A zero scale becomes 1."""

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        return {"scales": FieldShape(2, fmt.scale_type.bits)}

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        x = blocks.values
        peaks = jnp.concatenate([exact.peak(jnp.where(x > 0, x, 0)), exact.peak(jnp.where(x < 0, x, 0))], -1)
        scales = fmt.scale_type.round(exact.divide(peaks, fmt.element.largest))
        return {"scales": fmt.scale_type.encode(jnp.where(scales == 0, 1, scales))}

    def _scale(self, fmt: Format, x: Array, fields: Fields) -> Array:
        scales = fmt.scale_type.decode(fields["scales"])
        return jnp.where(x > 0, scales[:, :1], scales[:, 1:])

    def round(self, fmt: Format, blocks: Blocks, fields: Fields) -> Array:
        return fmt.round(exact.divide(blocks.values, self._scale(fmt, blocks.values, fields)), blocks)

    def restore(self, fmt: Format, levels: Array, fields: Fields, tensor_scale: Array | None) -> Array:
        return levels * self._scale(fmt, levels, fields)
