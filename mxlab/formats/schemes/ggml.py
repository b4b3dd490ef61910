"""ggml's integer and codebook types, whose codes come from the scale before it is rounded for storage."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import exact, search
from mxlab.formats.exact import divide, reciprocal
from mxlab.formats.format import Blocks, Fields, FieldShape, Format, Scheme
from mxlab.formats.grids import Minifloat

# ggml takes a block below this as all zeros.
GROUP_EPSILON = 1e-15


def signed_peak(blocks: Blocks) -> Array:
    """The first value of greatest magnitude; +0 in a zero block."""
    x = blocks.values
    return exact.first_sign(x, (jnp.abs(x) == blocks.peak) & (x != 0), blocks.peak)


def searched_scale(fmt: Format, blocks: Blocks) -> Array:
    peak = signed_peak(blocks)
    first = reciprocal(peak, min(fmt.element.bounds))
    return search.least_squares_scale(fmt, blocks, first, search.trial_aims(fmt.element, signed=True), peak)


@dataclass(frozen=True)
class Symmetric(Scheme):
    """y = level · d. On a lopsided grid d takes the sign that puts the peak on the longer side.

    `direct` multiplies by top/peak in place of 1/d, as the x86 q8_0 cache does.
    """

    direct: bool = False

    def rules(self, fmt: Format) -> tuple[str, ...]:
        return "absmax", "mse"

    def _unrounded(self, fmt: Format, blocks: Blocks) -> tuple[Array, Array | None]:
        """The scale, and the multiplier for the codes unless they follow the stored scale."""
        low, high = fmt.element.bounds
        if fmt.scale == "mse":
            scale = searched_scale(fmt, blocks)
            return jnp.abs(scale) if low == -high else scale, None
        peak, aim = (blocks.peak, high) if low == -high else (signed_peak(blocks), low)
        scale = divide(peak, aim)
        return scale, reciprocal(peak, aim) if self.direct else reciprocal(scale)

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        return self.encode(fmt, blocks)[1]

    def encode(self, fmt: Format, blocks: Blocks) -> tuple[Array, Fields]:
        scale, multiplier = self._unrounded(fmt, blocks)
        fields = {"scales": fmt.scale_type.nearest_code(scale)}
        if multiplier is None:
            return self.round(fmt, blocks, fields), fields
        return fmt.round(blocks.values * multiplier, blocks), fields

    def round(self, fmt: Format, blocks: Blocks, fields: Fields) -> Array:
        return fmt.round(blocks.values * reciprocal(fmt.scale_type.decode(fields["scales"])), blocks)

    def restore(self, fmt: Format, levels: Array, fields: Fields, tensor_scale: Array | None) -> Array:
        return levels * fmt.scale_type.decode(fields["scales"])


@dataclass(frozen=True)
class Nonlinear(Symmetric):
    """iq4_nl. "refit" is ggml's cache encoder and "search" its weight encoder; both weight a value by its square."""

    def rules(self, fmt: Format) -> tuple[str, ...]:
        return "refit", "search", "mse"

    def _unrounded(self, fmt: Format, blocks: Blocks) -> tuple[Array, Array | None]:
        if fmt.scale == "mse":
            return super()._unrounded(fmt, blocks)
        x, low = blocks.values, fmt.element.bounds[0]
        weights = exact.settle(x * x)
        if blocks.weights is not None:
            weights = blocks.weights * jnp.sqrt(divide(exact.ordered_sum(weights), blocks.real_count / 2) + weights)
        blocks = blocks._replace(weights=weights)
        peak = jnp.where(blocks.peak < GROUP_EPSILON, 0, signed_peak(blocks))
        if fmt.scale == "search":
            aims = [low + step for step in range(-7, 8)]
            scale = search.least_squares_scale(fmt, blocks, reciprocal(divide(peak, -low)), aims, peak)
            multiplier = reciprocal(jnp.where(peak == 0, 0, scale))
        else:
            multiplier = reciprocal(divide(peak, low))
            products, squares = search.moments(fmt, blocks, multiplier[None])
            scale = reciprocal(squares[0], products[0])
        return jnp.where(peak == 0, 0, scale), multiplier


@dataclass(frozen=True)
class Affine(Scheme):
    """y = level · d + offset, for levels from 0: q4_1, q5_1 and KIVI."""

    def rules(self, fmt: Format) -> tuple[str, ...]:
        return "minmax", "mse"

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        return super().fields(fmt) | {"offsets": FieldShape(1, fmt.scale_type.bits)}

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        return self.encode(fmt, blocks)[1]

    def encode(self, fmt: Format, blocks: Blocks) -> tuple[Array, Fields]:
        x = blocks.values
        low, high = blocks.bounds()
        offset = exact.first_sign(x, x == low, low)
        scale = divide(jnp.abs(high - low), fmt.element.largest)
        if fmt.scale == "mse":
            scale, offset = search.least_squares_range(fmt, blocks, low, high, jnp.inf)
        fields = {"scales": fmt.scale_type.nearest_code(scale), "offsets": fmt.scale_type.nearest_code(offset)}
        if fmt.scale == "mse":
            return self.round(fmt, blocks, fields), fields
        return fmt.round((x - offset) * reciprocal(scale), blocks), fields

    def affine(self, fmt: Format, fields: Fields) -> tuple[Array, Array]:
        return fmt.scale_type.decode(fields["scales"]), fmt.scale_type.decode(fields["offsets"])

    def round(self, fmt: Format, blocks: Blocks, fields: Fields) -> Array:
        scale, offset = self.affine(fmt, fields)
        return fmt.round((blocks.values - offset) * reciprocal(scale), blocks)

    def restore(self, fmt: Format, levels: Array, fields: Fields, tensor_scale: Array | None) -> Array:
        scale, offset = self.affine(fmt, fields)
        return exact.settle(levels * scale) + offset


@dataclass(frozen=True)
class Asymmetric(Affine):
    """As Affine, but the codes follow the scale and offset as they are stored, which a narrow scale type needs."""

    def check(self, fmt: Format) -> None:
        if not (isinstance(fmt.scale_type, Minifloat) and fmt.scale_type.signed):
            raise InputError(f"an offset has a sign, so {fmt.element} needs a scale type such as f16, bf16 or e4m3")

    def encode(self, fmt: Format, blocks: Blocks) -> tuple[Array, Fields]:
        fields = super().encode(fmt, blocks)[1]
        return self.round(fmt, blocks, fields), fields
