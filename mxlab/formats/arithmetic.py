"""Orders of operations between values, block scales and the tensor scale. They differ only in rounding."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from mxlab.formats import exact
from mxlab.formats.exact import divide, reciprocal, settle
from mxlab.formats.grids import Grid, Minifloat

# Keeps a tensor scale's product with E4M3's least normal, and its reciprocal, within float32's normals.
LEAST_TENSOR_SCALE = 2.0**-120


@dataclass(frozen=True)
class Quotient:
    """u = x / (s·g) and y = q·(s·g), as papers write it. A scale of zero gives a zero block."""

    def tensor_scale(self, tensor_peak: Array, span: float) -> Array:
        return jnp.where(tensor_peak == 0, 1, jnp.maximum(divide(tensor_peak, span), LEAST_TENSOR_SCALE))

    def ideal(self, peak: Array, aim: float, tensor_scale: Array | None) -> Array:
        """The unrounded block scale that puts `peak` on the level `aim`."""
        return divide(peak, aim if tensor_scale is None else aim * tensor_scale)

    def least_code(self, scale_type: Grid) -> int:
        return 0

    def code(self, scale_type: Grid, ideal: Array) -> Array:
        return jnp.maximum(scale_type.nearest_code(ideal), self.least_code(scale_type))

    def step(self, scale: Array, tensor_scale: Array | None) -> Array:
        return scale if tensor_scale is None else settle(scale * tensor_scale)

    def normalise(self, x: Array, scale_type: Grid, codes: Array, tensor_scale: Array | None) -> Array:
        step = self.step(scale_type.decode(codes), tensor_scale)
        return divide(x, jnp.where(step == 0, jnp.inf, step))

    def restore(self, levels: Array, scale_type: Grid, codes: Array, tensor_scale: Array | None) -> Array:
        return levels * self.step(scale_type.decode(codes), tensor_scale)


@dataclass(frozen=True)
class Shift(Quotient):
    """E8M0 scales move exponents exactly, down to float32's subnormals."""

    def normalise(self, x: Array, scale_type: Grid, codes: Array, tensor_scale: Array | None) -> Array:
        return exact.shift_down(x, codes - 127)

    def restore(self, levels: Array, scale_type: Grid, codes: Array, tensor_scale: Array | None) -> Array:
        return jnp.where(codes == 255, jnp.nan, exact.shift_up(levels, codes - 127))


@dataclass(frozen=True)
class PlainShift(Shift):
    """E8M0 scales as plain products, where no subnormal or NaN can arise."""

    def normalise(self, x: Array, scale_type: Grid, codes: Array, tensor_scale: Array | None) -> Array:
        return x * exact.from_bits((254 - codes) << 23)

    def restore(self, levels: Array, scale_type: Grid, codes: Array, tensor_scale: Array | None) -> Array:
        return levels * exact.from_bits(codes << 23)


@dataclass(frozen=True)
class Torchao(Quotient):
    """u = x·((1/g)/s), with s never subnormal."""

    def ideal(self, peak: Array, aim: float, tensor_scale: Array | None) -> Array:
        return divide(peak, aim) if tensor_scale is None else divide(divide(peak, aim), tensor_scale)

    def least_code(self, scale_type: Grid) -> int:
        return 1 << scale_type.precision if isinstance(scale_type, Minifloat) else 0

    def normalise(self, x: Array, scale_type: Grid, codes: Array, tensor_scale: Array | None) -> Array:
        return x * reciprocal(scale_type.decode(codes), 1.0 if tensor_scale is None else reciprocal(tensor_scale))


@dataclass(frozen=True)
class Rocm(Torchao):
    """u = x·(1/s), with s zero only in a zero block and its ties going down."""

    def least_code(self, scale_type: Grid) -> int:
        return 1

    def code(self, scale_type: Grid, ideal: Array) -> Array:
        return jnp.maximum(scale_type.nearest_code(ideal, "inward"), 1)


@dataclass(frozen=True)
class CompressedTensors(Quotient):
    """The tensor scale G is stored upside down: u = x / (s/G)."""

    def tensor_scale(self, tensor_peak: Array, span: float) -> Array:
        inverted = divide(1.0, tensor_peak) * span
        return jnp.where(jnp.isfinite(inverted), inverted, 1)

    def ideal(self, peak: Array, aim: float, tensor_scale: Array | None) -> Array:
        return divide(peak, aim) if tensor_scale is None else tensor_scale * divide(peak, aim)

    def code(self, scale_type: Grid, ideal: Array) -> Array:
        codes = scale_type.nearest_code(ideal)
        return jnp.where(codes == 0, scale_type.nearest_code(jnp.float32(0.125)), codes)

    def step(self, scale: Array, tensor_scale: Array | None) -> Array:
        return scale if tensor_scale is None else divide(scale, tensor_scale)


@dataclass(frozen=True)
class GgmlNvfp4(Quotient):
    """ggml's UE4M3 encoder: ties away, no carry out of the subnormals, and 448 from 248 up."""

    def code(self, scale_type: Grid, ideal: Array) -> Array:
        subnormal = jnp.minimum(jnp.floor(ideal * 512 + 0.5), 7).astype(jnp.int32)
        codes = jnp.where(ideal < 2.0**-6, subnormal, scale_type.nearest_code(ideal, "away"))
        return jnp.where(ideal >= 248, 126, codes)
