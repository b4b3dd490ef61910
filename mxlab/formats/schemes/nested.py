"""Blocks with sub-blocks that refine their scale: K-quants, shared microexponents, HiF4, macro-blocks."""

import abc
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import exact, search
from mxlab.formats.exact import divide, reciprocal
from mxlab.formats.format import Blocks, Fields, FieldShape, Format, Scheme
from mxlab.formats.grids import BF16, E8M0, F32, Integers
from mxlab.formats.schemes import ggml
from mxlab.formats.schemes.scaled import exactly_scaled, exponent_code


def _part_peaks(x: Array, size: int) -> Array:
    return exact.fenced(exact.peak, x.reshape(-1, size)).reshape(len(x), -1)


@dataclass(frozen=True)
class Nested(Scheme):
    """A scheme whose finest scale covers `part` values. Inside, arrays are [blocks, parts, part]."""

    part: int
    positional = nested = True

    def check(self, fmt: Format) -> None:
        if not isinstance(fmt.block, int) or fmt.block % self.unit:
            raise InputError(f"this format's block must be a multiple of {self.unit}")

    @property
    def unit(self) -> int:
        return self.part

    def parts(self, fmt: Format) -> int:
        return fmt.tile(0)[1] // self.part

    @abc.abstractmethod
    def normalise(self, fmt: Format, x: Array, fields: Fields) -> Array: ...

    @abc.abstractmethod
    def scale_up(self, fmt: Format, levels: Array, fields: Fields) -> Array: ...

    def round(self, fmt: Format, blocks: Blocks, fields: Fields) -> Array:
        x = blocks.values
        return fmt.round(self.normalise(fmt, x.reshape(len(x), -1, self.part), fields).reshape(x.shape), blocks)

    def restore(self, fmt: Format, levels: Array, fields: Fields, tensor_scale: Array | None) -> Array:
        def in_parts(levels: Array, fields: Fields) -> Array:
            values = self.scale_up(fmt, levels, fields)
            return jnp.where(jnp.isnan(fmt.scale_type.decode(fields["scales"][:, :1, None])), jnp.nan, values)

        return exact.fenced(in_parts, levels.reshape(len(levels), -1, self.part), fields).reshape(levels.shape)

    def with_exact_scales(self, fmt: Format) -> Format:
        return exactly_scaled(fmt.element, fmt.block)


@dataclass(frozen=True)
class KQuant(Nested):
    """Sub-blocks hold small integer multiples of the block's f16 scale and, on an unsigned grid, of its f16 minimum."""

    multiples: Integers

    def _plain(self, fmt: Format) -> Format:
        """The format of one sub-block, with exact scales."""
        scheme = ggml.Symmetric() if min(fmt.element.bounds) else ggml.Affine()
        return Format(fmt.element, self.part, F32, "mse", scheme)

    def with_exact_scales(self, fmt: Format) -> Format:
        return self._plain(fmt)

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        names = ["scales"] if min(fmt.element.bounds) else ["scales", "offsets"]
        shapes = {name: FieldShape(1, fmt.scale_type.bits) for name in names}
        return shapes | {f"sub_{name}": FieldShape(self.parts(fmt), self.multiples.bits) for name in names}

    def _product(self, fmt: Format, fields: Fields, name: str) -> Array:
        return (fmt.scale_type.decode(fields[name]) * self.multiples.decode(fields[f"sub_{name}"]))[..., None]

    def _plain_fields(self, fmt: Format, fields: Fields) -> Fields:
        products = {name: self._product(fmt, fields, name)[..., 0] for name in ("scales", "offsets") if name in fields}
        return {name: exact.to_bits(-x if name == "offsets" else x) for name, x in products.items()}

    def flattened(self, fmt: Format, fields: Fields) -> tuple[Format, Fields]:
        return self._plain(fmt), {name: x.reshape(-1, 1) for name, x in self._plain_fields(fmt, fields).items()}

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        plain, parts, count = self._plain(fmt), blocks.split(self.part), len(blocks.values)
        if min(fmt.element.bounds):
            wanted = {"scales": ggml.searched_scale(plain, parts)}
        else:
            low, high = parts.bounds()
            scale, offset = search.least_squares_range(plain, parts, jnp.minimum(low, 0), high, 0.0)
            wanted = {"scales": scale, "offsets": -offset}
        fields, nearest = {}, {}
        for name, values in wanted.items():
            values = values.reshape(count, -1)
            extreme = ggml.signed_peak(Blocks(values, exact.peak(values)))
            fields[name] = fmt.scale_type.nearest_code(divide(extreme, self.multiples.low or self.multiples.high))
            nearest[name] = exact.settle(values * reciprocal(fmt.scale_type.decode(fields[name]))).reshape(-1, 1)

        # Each sub-block then keeps the best of the multiples next to its ideal ones.
        shared = {name: jnp.repeat(codes, self.parts(fmt), 0) for name, codes in fields.items()}
        nudges = [(0, 0), (-1, 0), (1, 0)] + [(0, -1), (0, 1), (-1, -1), (1, 1)] * (len(wanted) - 1)
        steps = dict(zip(wanted, np.array(nudges, np.float32).T[..., None, None], strict=False))
        multiples = {f"sub_{name}": self.multiples.nearest_code(nearest[name] + steps[name]) for name in wanted}
        best = search.best_candidate(plain, parts, multiples | self._plain_fields(fmt, shared | multiples))
        return fields | {f"sub_{name}": best[f"sub_{name}"].reshape(count, -1) for name in wanted}

    def normalise(self, fmt: Format, x: Array, fields: Fields) -> Array:
        lifted = x + self._product(fmt, fields, "offsets") if "offsets" in fields else x
        return lifted * reciprocal(self._product(fmt, fields, "scales"))

    def scale_up(self, fmt: Format, levels: Array, fields: Fields) -> Array:
        scaled = self._product(fmt, fields, "scales") * levels
        return scaled - self._product(fmt, fields, "offsets") if "offsets" in fields else scaled


@dataclass(frozen=True)
class Microexponents(Nested):
    """MX4, MX6 and MX9: a pair that lies below the block's top binade halves its step."""

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        return super().fields(fmt) | {"shifts": FieldShape(self.parts(fmt), 1)}

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        scales = exponent_code(blocks.peak, fmt.element, 2.0)
        lower = exact.to_bits(_part_peaks(blocks.values, self.part)) < exact.to_bits(E8M0.decode(scales))
        return {"scales": scales, "shifts": lower.astype(jnp.int32)}

    def _exponents(self, fields: Fields) -> Array:
        return (fields["scales"] - 127 - fields["shifts"])[..., None]

    def normalise(self, fmt: Format, x: Array, fields: Fields) -> Array:
        return exact.shift_down(x, self._exponents(fields))

    def scale_up(self, fmt: Format, levels: Array, fields: Fields) -> Array:
        return exact.shift_up(levels, self._exponents(fields))


@dataclass(frozen=True)
class HiFloat(Nested):
    """HiF4: groups of 8 and of 4 may each double the scale. The encoder works in bfloat16, as its reference does."""

    @property
    def unit(self) -> int:
        return 2 * self.part

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        parts = self.parts(fmt)
        return super().fields(fmt) | {"outer": FieldShape(parts // 2, 1), "inner": FieldShape(parts, 1)}

    def _inverse(self, fmt: Format, scales: Array) -> Array:
        return BF16.round(reciprocal(fmt.scale_type.decode(scales)))

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        ideal = BF16.round(blocks.peak * BF16.round(jnp.float32(1 / 7)))
        scales = fmt.scale_type.nearest_code(jnp.maximum(ideal, 2.0**-48))
        inner_peaks = _part_peaks(blocks.values, self.part) * self._inverse(fmt, scales)
        outer = (_part_peaks(inner_peaks, 2) >= 4).astype(jnp.int32)
        inner = (inner_peaks >= 2 << jnp.repeat(outer, 2, -1)).astype(jnp.int32)
        return {"scales": scales, "outer": outer, "inner": inner}

    def _doublings(self, fields: Fields) -> Array:
        return (jnp.repeat(fields["outer"], 2, -1) + fields["inner"])[..., None]

    def normalise(self, fmt: Format, x: Array, fields: Fields) -> Array:
        return x * (self._inverse(fmt, fields["scales"])[..., None] * exact.power_of_two(-self._doublings(fields)))

    def scale_up(self, fmt: Format, levels: Array, fields: Fields) -> Array:
        return levels * (
            fmt.scale_type.decode(fields["scales"])[..., None] * exact.power_of_two(self._doublings(fields))
        )


@dataclass(frozen=True)
class MacroBlock(Nested):
    """A factor 1 + m/256 over the block, and overflow-aware E8M0 scales within it.

    "absmax" is the static form; "mse" tries 16 evenly spaced factors.
    """

    def rules(self, fmt: Format) -> tuple[str, ...]:
        return "absmax", "mse"

    def fields(self, fmt: Format) -> dict[str, FieldShape]:
        return {"scales": FieldShape(self.parts(fmt), 8), "factors": FieldShape(1, 8)}

    def _factor(self, factors: Array) -> Array:
        return exact.from_bits(exact.constant_bits(1.0) | (factors << 15))

    def fit(self, fmt: Format, blocks: Blocks) -> Fields:
        peaks = _part_peaks(blocks.values, self.part)
        overflow = 2 - 2.0 ** -(fmt.element.precision + 1) + 2.0**-23

        def under(factors: Array) -> Fields:
            return {"scales": exponent_code(peaks * self._factor(factors), fmt.element, overflow), "factors": factors}

        if fmt.scale == "mse":
            evenly = jnp.arange(0, 256, 16, dtype=jnp.int32)[:, None, None] + jnp.zeros(blocks.peak.shape, jnp.int32)
            return search.best_candidate(fmt, blocks, under(evenly))
        return under((exact.to_bits(reciprocal(blocks.peak, fmt.element.largest)) >> 15) & 255)

    def normalise(self, fmt: Format, x: Array, fields: Fields) -> Array:
        return exact.shift_down(x, fields["scales"][..., None] - 127) * self._factor(fields["factors"])[..., None]

    def scale_up(self, fmt: Format, levels: Array, fields: Fields) -> Array:
        shrunk = divide(levels, self._factor(fields["factors"])[..., None])
        return exact.shift_up(shrunk, fields["scales"][..., None] - 127)

    def with_exact_scales(self, fmt: Format) -> Format:
        return exactly_scaled(fmt.element, self.part)
