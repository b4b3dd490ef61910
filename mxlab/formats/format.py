"""What a format is: a grid, a block, a scale type, a scale rule and a scheme that ties them together."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError, unknown
from mxlab.formats import exact
from mxlab.formats.grids import F32, TIES, Codebook, Grid, Integers, Minifloat

MAX_BLOCK = 2**20
SEARCH_RULES = ("mse", "four_six", "search")

# Per-block codes by name, each int32 [blocks, count]. "scales" is the one that can hold NaN.
Fields = dict[str, Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Padding:
    """`real` marks the values of [blocks, size] that are no padding. `patterns` lists their places in a cut block."""

    real: Array
    patterns: tuple[tuple[int, ...], ...] = field(default=(), metadata={"static": True})


class Blocks(NamedTuple):
    """Values to encode, one block a row, and what else the encoder may look at."""

    values: Array
    peak: Array
    tensor_scale: Array | None = None
    weights: Array | None = None
    noise: Array | None = None
    padding: Padding | None = None

    @property
    def real_count(self) -> Array | int:
        """How many real values each block holds."""
        if self.padding is None:
            return self.values.shape[-1]
        return jnp.maximum(self.padding.real.sum(-1, keepdims=True), 1)

    def bounds(self) -> tuple[Array, Array]:
        """Each block's least and greatest real value. Padding follows a block's first value, or fills all of it."""
        x = self.values if self.padding is None else jnp.where(self.padding.real, self.values, self.values[:, :1])
        return x.min(-1, keepdims=True), x.max(-1, keepdims=True)

    def split(self, size: int) -> "Blocks":
        """The same values as sub-blocks of `size`."""
        values = self.values.reshape(-1, size)
        weights, noise = (None if x is None else x.reshape(-1, size) for x in (self.weights, self.noise))
        padding = self.padding and Padding(self.padding.real.reshape(-1, size))
        return Blocks(values, exact.peak(values), self.tensor_scale, weights, noise, padding)


class FieldShape(NamedTuple):
    length: int
    bits: int


class Item(NamedTuple):
    """`width` bits of a stored struct: those of field[column] from bit `shift` up."""

    field: str
    column: int
    shift: int
    width: int


@dataclass(frozen=True)
class Struct:
    """A C struct of `blocks` blocks, as its bits from the first byte's lowest."""

    name: str
    items: tuple[Item, ...] = field(repr=False, compare=False)
    blocks: int = 1


@dataclass(frozen=True)
class CustomRule:
    """A user's scale rule. `fingerprint` covers its traced computation, so that edits count as a new format."""

    function: Callable[[Array], Array] = field(compare=False, repr=False)
    fingerprint: str
    source: str = field(compare=False, default="")

    def __str__(self) -> str:
        return "function"

    def scales(self, blocks: Blocks) -> Array:
        """[blocks, 1]. The function never sees padding."""
        scales = self.function(blocks.values)
        if blocks.padding is None:
            return scales
        for places in blocks.padding.patterns:
            chosen = np.isin(np.arange(blocks.values.shape[-1]), places)
            is_cut_so = (blocks.padding.real == chosen).all(-1, keepdims=True)
            scales = jnp.where(is_cut_so, self.function(blocks.values[:, chosen]), scales)
        return scales


class Scheme(abc.ABC):
    """How a block's fields are chosen, and how they turn levels into values."""

    # Whether the fields treat a value by its place in the block, and whether blocks have sub-blocks.
    positional = nested = False

    def rules(self, fmt: "Format") -> tuple[str, ...]:
        """The scale rules on offer; "function" stands for a user's own."""
        return (str(fmt.scale),)

    def check(self, fmt: "Format") -> None:  # noqa: B027
        """Refuse a format that this scheme can't store."""

    def fields(self, fmt: "Format") -> dict[str, FieldShape]:
        return {"scales": FieldShape(1, fmt.scale_type.bits)}

    def tensor_span(self, fmt: "Format") -> float:
        """The peak of a tensor whose tensor scale is 1."""
        raise NotImplementedError

    def tensor_scale(self, fmt: "Format", tensor_peak: Array) -> Array:
        raise NotImplementedError

    def weigh(self, rows: Array, importance: Array) -> Array:
        """Each value's weight in a search, from its column's importance."""
        return importance

    @abc.abstractmethod
    def fit(self, fmt: "Format", blocks: Blocks) -> Fields: ...

    @abc.abstractmethod
    def round(self, fmt: "Format", blocks: Blocks, fields: Fields) -> Array:
        """The best levels under fields that are already fixed."""

    @abc.abstractmethod
    def restore(self, fmt: "Format", levels: Array, fields: Fields, tensor_scale: Array | None) -> Array: ...

    def encode(self, fmt: "Format", blocks: Blocks) -> tuple[Array, Fields]:
        fields = self.fit(fmt, blocks)
        return self.round(fmt, blocks, fields), fields

    def to_codes(self, fmt: "Format", levels: Array, fields: Fields) -> Array:
        return fmt.element.encode(levels)

    def to_levels(self, fmt: "Format", codes: Array, fields: Fields) -> Array:
        return fmt.element.decode(codes)

    def requantize(self, fmt: "Format", blocks: Blocks, fields: Fields) -> Array:
        return self.restore(fmt, self.round(fmt, blocks, fields), fields, blocks.tensor_scale)

    def flattened(self, fmt: "Format", fields: Fields) -> tuple["Format", Fields]:
        """The same rounding as smaller blocks whose values are all treated alike, if there are such."""
        return fmt, fields

    def without_extremes(self, fmt: "Format") -> "Format | None":
        """A quicker form that is the same for blocks whose peak is 0 or within 2^±32, if there is one."""
        return None

    def with_exact_scales(self, fmt: "Format") -> "Format":
        """The same grid under float32 scales: its error is the grid's alone."""
        return replace(fmt, scale_type=F32)


@dataclass(frozen=True)
class Format:
    """A block format. `block` is a length, a (rows, columns) tile, or None for a whole row or head.

    `origin` is the catalogue's name for the format that this one is, or was altered from.
    """

    element: Grid
    block: int | tuple[int, int] | None
    scale_type: Grid
    scale: str | CustomRule
    scheme: Scheme
    ties: str = "even"
    stochastic: bool = False
    tensor_scale: bool = False
    ggml: Struct | None = None
    layout: str = "pairs"
    origin: str = field(default="own", compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.block is not None and not (min(self.tile(1)) >= 1 and math.prod(self.tile(1)) <= MAX_BLOCK):
            raise InputError(f"a block must hold 1 to {MAX_BLOCK} values")
        ties = [rule for rule in TIES if rule != "up" or isinstance(self.element, Integers | Codebook)]
        if self.ties not in ties:
            raise unknown("tie rule", self.ties, ties)
        if str(self.scale) not in (rules := self.scheme.rules(self)):
            raise InputError(f"scale={self.scale} doesn't apply to this format; it takes {', '.join(rules)}")
        if self.tensor_scale and type(self.scheme).tensor_scale is Scheme.tensor_scale:
            raise InputError("this format has no place for a tensor scale")
        if isinstance(self.element, Minifloat) and not self.element.signed:
            raise InputError("an element type needs a sign")
        self.scheme.check(self)
        if self.group > 1 and (self.stochastic or self.ties != "even"):
            raise InputError("a format that codes several values together has no tie rule or stochastic rounding")
        if self.group > 1 and (self.tile(1)[0] > 1 or self.tile(1)[1] % self.group):
            raise InputError(f"a block must be a run of whole vectors, each of {self.group} values")

    @property
    def spelling(self) -> str:
        """Its one canonical text, in the words of a recipe. Stored keys hash it."""
        scale = self.scale.fingerprint if isinstance(self.scale, CustomRule) else self.scale
        return (
            f"{self.origin}:element={self.element.spelling}:block={self.block}:scale_type={self.scale_type}"
            f":scale={scale}:ties={self.ties}:stochastic={self.stochastic}:tensor_scale={self.tensor_scale}"
        )

    def tile(self, row_length: int) -> tuple[int, int]:
        """The block as (rows, columns)."""
        if isinstance(self.block, tuple):
            return self.block
        return 1, -(-max(row_length, 1) // self.group) * self.group if self.block is None else self.block

    @property
    def group(self) -> int:
        """How many neighbouring values are coded together."""
        return self.element.group

    @property
    def positional(self) -> bool:
        """Whether a value's rounding depends on its place in the block."""
        return self.scheme.positional or self.group > 1

    @property
    def fields(self) -> dict[str, FieldShape]:
        return self.scheme.fields(self)

    @property
    def field_bits(self) -> int:
        return sum(shape.length * shape.bits for shape in self.fields.values())

    @property
    def searches(self) -> bool:
        return self.scale in SEARCH_RULES

    @property
    def minimises_error(self) -> bool:
        """Whether the encoder picks among candidates by their plain squared error."""
        return self.scale in ("mse", "four_six") or "grids" in self.fields

    @property
    def rereads(self) -> bool:
        """Whether the encoder makes many passes over its values."""
        return self.searches or self.scale == "refit" or "grids" in self.fields or self.scheme.nested

    def searching(self) -> "Format":
        """This format with a scale search, which importance weights need."""
        if self.searches:
            return self
        for rule in ("search", "mse"):
            if rule in self.scheme.rules(self):
                return replace(self, scale=rule)
        raise InputError("this format has no scale search for importance weights to guide")

    def round(self, u: Array, blocks: Blocks) -> Array:
        """Elements' levels for the scaled values `u` of `blocks`."""
        return self.element.round(u, self.ties, blocks.noise)

    def spoil(self, blocks: Blocks, fields: Fields) -> Fields:
        """Give a NaN scale to each block that holds a NaN or an Inf."""
        if not fields:
            return fields
        sound = exact.to_bits(blocks.peak) < exact.INFINITY
        return {**fields, "scales": jnp.where(sound, fields["scales"], self.scale_type.nan_code or 0)}
