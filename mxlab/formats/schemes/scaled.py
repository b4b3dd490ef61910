"""One scale a block, and optionally a choice of grids: OCP MX, the NVFP4 family, ROCmFPX, NF4, block FP8."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import exact, search
from mxlab.formats.arithmetic import PlainShift, Quotient, Shift
from mxlab.formats.format import Blocks, CustomRule, Fields, FieldShape, Format, Scheme
from mxlab.formats.grids import E8M0, F32, Grid, Integers, Minifloat

# The significand of a block's peak from which each rule takes the next power of two.
_NEXT_FLOAT = 2.0**-23
EXPONENT_RULES: dict[str, Callable[[Grid], float]] = {
    "floor": lambda grid: 2.0,
    "ceil": lambda grid: 1 + _NEXT_FLOAT,
    "rceil": lambda grid: grid.largest / 2**grid.top_exponent + _NEXT_FLOAT,
    "even": lambda grid: 2 - 2.0 ** -(grid.precision + 1),
    "round": lambda grid: math.sqrt(2),
}
# Scale types with at most this many fraction bits are searched code by code.
COARSE_PRECISION = 4


def exponent_code(peak: Array, grid: Grid, rises_at: float) -> Array:
    """The E8M0 byte for E(peak) − emax, plus one if peak's significand is at least `rises_at`."""
    carry = exact.constant_bits(2.0) - exact.constant_bits(rises_at)
    magnitude = jnp.minimum(exact.to_bits(peak), exact.INFINITY - 1)
    return jnp.where(magnitude == 0, 0, jnp.clip(((magnitude + carry) >> 23) - grid.top_exponent, 0, 254))


def by_size_in_row(rows: Array, importance: Array) -> Array:
    """ggml's and ROCmFPX's weights under an imatrix."""
    mean_square = exact.divide(exact.ordered_sum(rows * rows), rows.shape[-1])
    weights = importance * jnp.sqrt(mean_square + exact.settle(rows * rows))
    return jnp.where(jnp.isfinite(weights), weights, importance)


@dataclass(frozen=True)
class Scaled(Scheme):
    """y = level · scale.

    `grids` are alternatives to the element, chosen per block and flagged beside the scale. `aim` is
    the level for the block's peak where that isn't the largest. `row_weights` selects ROCmFPX's
    weighting, which also gives zero blocks the scale code 0.
    """

    arithmetic: Quotient = field(default_factory=Quotient)
    grids: tuple[Grid, ...] = ()
    aim: float | None = None
    row_weights: bool = False

    def rules(self, fmt: Format) -> tuple[str, ...]:
        if fmt.scale_type == E8M0:
            return (*EXPONENT_RULES, "absmax", "mse", "function")
        return "absmax", "rceil", "rms", "mse", "four_six", "function"

    def check(self, fmt: Format) -> None:
        if fmt.tensor_scale and fmt.scale_type.largest > 2.0**64:
            raise InputError(f"{fmt.scale_type} scales span float32 already and take no tensor scale")
        if fmt.scale_type.nan_code is None:
            raise InputError(f"the scale type {fmt.scale_type} has no code for NaN")

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        flags = {"grids": FieldShape(1, (len(self.grids) - 1).bit_length())} if self.grids else {}
        return super().fields(fmt) | flags

    def _arithmetic(self, fmt: Format) -> Quotient:
        return Shift() if fmt.scale_type == E8M0 and not isinstance(self.arithmetic, Shift) else self.arithmetic

    def _aim(self, fmt: Format, grid: Grid) -> float:
        aim = self.aim or max(grid.largest, fmt.element.largest)
        # Clipping would bias stochastic rounding, so leave room for a scale that rounds down.
        return aim / (1 + 2.0 ** -(fmt.scale_type.precision + 1)) if fmt.stochastic else aim

    def tensor_span(self, fmt: Format) -> float:
        # Four Over Six needs room for scales half as large again.
        top = 2.0**fmt.scale_type.top_exponent if fmt.scale == "four_six" else fmt.scale_type.largest
        return self._aim(fmt, fmt.element) * top

    def tensor_scale(self, fmt: Format, tensor_peak: Array) -> Array:
        return self.arithmetic.tensor_scale(tensor_peak, self.tensor_span(fmt))

    def weigh(self, rows: Array, importance: Array) -> Array:
        return by_size_in_row(rows, importance) if self.row_weights else importance

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        candidates = []
        for index, grid in enumerate(self.grids or (fmt.element,)):
            flag = {"grids": jnp.full(blocks.peak.shape, index, jnp.int32)} if self.grids else {}
            candidates += [{"scales": codes, **flag} for codes in self._scale_codes(fmt, blocks, grid, flag)]
        if len(candidates) == 1:
            return candidates[0]
        return search.best_candidate(fmt, blocks, jax.tree.map(lambda *parts: jnp.stack(parts), *candidates))

    def _scale_codes(self, fmt: Format, blocks: Blocks, grid: Grid, flag: Fields) -> list[Array]:
        arithmetic, scale_type, aim = self._arithmetic(fmt), fmt.scale_type, self._aim(fmt, grid)

        def nearest(magnitude: Array, level: Any) -> Array:
            return arithmetic.code(scale_type, arithmetic.ideal(magnitude, level, blocks.tensor_scale))

        def reach(codes: Array) -> Array:
            return arithmetic.restore(jnp.float32(aim), scale_type, codes, blocks.tensor_scale)

        top_code = scale_type.top_code if isinstance(scale_type, Minifloat) else 254
        if isinstance(fmt.scale, CustomRule):
            wanted = fmt.scale.scales(blocks)
            usable = (jnp.isfinite(wanted) & (wanted >= 0)) | (blocks.peak == 0)
            return [jnp.where(usable, nearest(jnp.where(wanted > 0, wanted, 0), 1.0), scale_type.nan_code or 0)]
        if scale_type == E8M0 and fmt.scale in EXPONENT_RULES:
            return [exponent_code(blocks.peak, grid, EXPONENT_RULES[fmt.scale](grid))]
        if fmt.scale == "rms":
            shares = blocks.values * exact.reciprocal(blocks.peak)
            root = math.sqrt(shares.shape[-1]) if blocks.padding is None else jnp.sqrt(blocks.real_count)
            return [nearest(blocks.peak * jnp.sqrt(exact.ordered_sum(shares * shares)), root)]
        codes = nearest(blocks.peak, aim)
        if fmt.scale == "four_six":
            return [codes, nearest(blocks.peak, aim * 2 / 3)]
        if fmt.scale == "rceil":
            codes = jnp.where((reach(codes) < blocks.peak) & (codes < top_code), codes + 1, codes)
        elif fmt.scale == "mse" and scale_type.precision > COARSE_PRECISION:
            on_grid = replace(fmt, element=grid)
            first = exact.reciprocal(blocks.peak, aim)
            fitted = search.least_squares_scale(on_grid, blocks, first, search.trial_aims(grid, False), blocks.peak)
            return [codes, nearest(jnp.abs(fitted), 1.0)]
        elif fmt.scale == "mse":
            span = (arithmetic.least_code(scale_type), top_code)
            codes = search.best_scale_code(fmt, blocks, {"scales": codes, **flag}, span, reach)
        return [jnp.where(blocks.peak == 0, 0, codes) if self.row_weights else codes]

    def _on_grid(self, fmt: Format, fields: Fields, apply: Callable[[Grid], Array]) -> Array:
        first, *others = self.grids or (fmt.element,)
        result = apply(first)
        for index, grid in enumerate(others, 1):
            result = jnp.where(fields["grids"] == index, apply(grid), result)
        return result

    def round(self, fmt: Format, blocks: Blocks, fields: Fields) -> Array:
        u = self._arithmetic(fmt).normalise(blocks.values, fmt.scale_type, fields["scales"], blocks.tensor_scale)
        return self._on_grid(fmt, fields, lambda grid: grid.round(u, fmt.ties, blocks.noise))

    def restore(self, fmt: Format, levels: Array, fields: Fields, tensor_scale: Array | None) -> Array:
        return self._arithmetic(fmt).restore(levels, fmt.scale_type, fields["scales"], tensor_scale)

    def to_codes(self, fmt: Format, levels: Array, fields: Fields) -> Array:
        return self._on_grid(fmt, fields, lambda grid: grid.encode(levels))

    def to_levels(self, fmt: Format, codes: Array, fields: Fields) -> Array:
        return self._on_grid(fmt, fields, lambda grid: grid.decode(codes))

    def without_extremes(self, fmt: Format) -> Format | None:
        plain = fmt.scale_type == E8M0 and fmt.scale in EXPONENT_RULES and isinstance(fmt.element, Minifloat | Integers)
        return replace(fmt, scheme=replace(self, arithmetic=PlainShift())) if plain and not fmt.stochastic else None

    def with_exact_scales(self, fmt: Format) -> Format:
        rule = "absmax" if fmt.scale in EXPONENT_RULES else fmt.scale
        return replace(fmt, scale_type=F32, scale=rule, tensor_scale=False, scheme=replace(self, arithmetic=Quotient()))


def exactly_scaled(element: Grid, block: int | tuple[int, int] | None) -> Format:
    return Format(element, block, F32, "absmax", Scaled())


@dataclass(frozen=True)
class Cast(Scheme):
    """No block scale: each value stands alone, under the tensor scale if there is one."""

    def check(self, fmt: Format) -> None:
        if fmt.block is not None:
            raise InputError("this format has no blocks")
        if fmt.element.nan_code is None:
            raise InputError(f"{fmt.element} has no code for NaN, so it needs a block scale")
        if fmt.tensor_scale and fmt.element.largest > 2.0**64:
            raise InputError(f"{fmt.element} spans float32 already and takes no tensor scale")

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        return {}

    def tensor_span(self, fmt: Format) -> float:
        return fmt.element.largest

    def tensor_scale(self, fmt: Format, tensor_peak: Array) -> Array:
        return Quotient().tensor_scale(tensor_peak, self.tensor_span(fmt))

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        return {}

    def round(self, fmt: Format, blocks: Blocks, fields: Fields) -> Array:
        x = blocks.values
        levels = fmt.round(x if blocks.tensor_scale is None else exact.divide(x, blocks.tensor_scale), blocks)
        return jnp.where(jnp.isfinite(x) | ~jnp.isfinite(levels), levels, jnp.nan)

    def restore(self, fmt: Format, levels: Array, fields: Fields, tensor_scale: Array | None) -> Array:
        return levels if tensor_scale is None else levels * tensor_scale
