"""What a step is, and a chain of them with their tables: the basis in which a tensor is quantized."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats.format import Format
from mxlab.recipes import values
from mxlab.recipes.statistics import Statistics

# A step's calibrated arrays, as a pytree. In attention each has heads on its first axis.
Tables = Any
TABLE_BITS = 16
# Steps act in this order, however they are written. A recipe has at most one that is FITTED. A user's are OWN.
CENTRE, FITTED, OWN, ORDER, SIGNS, ROTATION = range(6)


class Place(NamedTuple):
    """Where a recipe acts. `shape` is a weight's or an array's, and elsewhere one token's in one head."""

    site: str
    shape: tuple[int, int]
    name: str
    layer: int | None = None


@dataclass(frozen=True)
class Part:
    """A step or a rounding: frozen settings, named by an option of a recipe."""

    name: ClassVar[str]
    sites: ClassVar[tuple[str, ...]]
    # None says that a stock file can hold the result. Export refuses anything else.
    asks_of_engine: ClassVar[str | None] = "undo a change of basis that it doesn't know"
    # Two of a user's definitions can have one spelling. This tells them apart, within a process and its workers.
    identity: ClassVar[str] = ""

    @classmethod
    def parse(cls, value: str | None, site: str, fmt: Format) -> "Self | None":
        """From the option's value. None leaves the part out."""
        values.flag(cls.name, value)
        return cls()

    def implies(self, fmt: Format) -> Mapping[str, str | None]:
        """Options that come with it, unless the recipe sets them."""
        return {}

    @property
    def spelling(self) -> str:
        """Its one canonical text, which stored keys hash."""
        return self.name

    def needs(self, site: str) -> set[str]:
        """The kinds of statistics to gather beforehand: "moments", "products", "gradients" or "curvature"."""
        return set()

    def at(self, place: Place, fmt: Format) -> Self:
        """The part as it is at a place, if it fits there."""
        return self

    def check_chain(self, earlier: tuple["Step", ...]) -> None:
        """Refuse steps that it can't follow."""


@dataclass(frozen=True)
class Step(Part):
    """An invertible change of a tensor's channels. `mirrored` marks the form that its partner in a product takes."""

    mirrored: bool = field(default=False, kw_only=True)
    rank: ClassVar[int]
    # Whether the tables are the weights', even where the step is written on activations.
    belongs_to_weights: ClassVar[bool] = True
    # Up to a shift. Only such a step has a mirror, and lets second moments follow it.
    is_linear: ClassVar[bool] = True
    # Whether its tables depend on the built-in steps that follow it.
    looks_ahead: ClassVar[bool] = False

    @property
    def unmirrored(self) -> Self:
        return replace(self, mirrored=False)

    def beside(self, weights: Format | None, has_activations: bool) -> Self:
        """The step in a linear layer with these quantized weights."""
        return self

    def span(self, width: int) -> int:
        """It acts alike on each run of this many channels."""
        return width

    def blank(self, width: int) -> Tables:
        """Tables of the right structure; None if it has none."""
        return None

    def bits(self, width: int) -> int:
        """The stored size of one head's tables."""
        return 0

    def fit(self, statistics: Statistics, recipe_steps: tuple["Step", ...], earlier: "Basis") -> Tables:
        """`statistics` are of the tensor as it is before the `earlier` steps."""
        return None

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        raise NotImplementedError

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        raise NotImplementedError

    def importance(self, by_channel: Array, tables: Tables) -> Array:
        """A weight for each channel, as it is after the step."""
        raise InputError(f"an array's imatrix can't follow its columns through the step {self.name}")

    def output_products(self, products: Array, seed: int) -> Array:
        """Second moments over a weight's rows, as they are after the step."""
        return products

    def mirror(self) -> Self:
        """The partner's step, which keeps dot products. An orthogonal step is its own."""
        return replace(self, mirrored=not self.mirrored)

    def dual(self, tables: Tables) -> Tables:
        """The mirror's tables."""
        return tables


@functools.partial(jax.jit, static_argnums=(0, 1))
def _enter(steps: tuple[Step, ...], seed: int, x: Array, tables: tuple[Tables, ...]) -> Array:
    for step, own in zip(steps, tables, strict=True):
        x = step.enter(x, own, seed)
    return x


@functools.partial(jax.jit, static_argnums=(0, 1))
def _leave(steps: tuple[Step, ...], seed: int, y: Array, tables: tuple[Tables, ...]) -> Array:
    for step, own in zip(steps[::-1], tables[::-1], strict=True):
        y = step.leave(y, own, seed)
    return y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _output_products(steps: tuple[Step, ...], seed: int, products: Array) -> Array:
    for step in steps:
        products = step.output_products(products, seed)
    return products


def fitted_among(steps: tuple[Step, ...], step: Step) -> tuple[Step, ...]:
    """The steps that decide one step's tables, itself included."""
    so_far = steps[: steps.index(step) + 1]
    later = steps[len(so_far) :] if any(own.looks_ahead for own in so_far) else ()
    return (*so_far, *(own for own in later if own.rank != OWN))


def require_linear(steps: tuple[Step, ...], reader: str) -> None:
    for step in steps:
        if not step.is_linear:
            raise InputError(f"{reader} reads second moments, which can't follow {step.name}: that step isn't linear")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Basis:
    steps: tuple[Step, ...] = field(default=(), metadata={"static": True})
    tables: tuple[Tables, ...] = ()
    seed: int = field(default=0, metadata={"static": True})

    @classmethod
    def without_tables(cls, steps: tuple[Step, ...], seed: int) -> "Basis":
        return cls(steps, (None,) * len(steps), seed)

    def enter(self, x: Array) -> Array:
        return _enter(self.steps, self.seed, x, self.tables) if self.steps else x

    def leave(self, y: Array) -> Array:
        return _leave(self.steps, self.seed, y, self.tables) if self.steps else y

    def dual(self) -> "Basis":
        """The basis that keeps dot products: Q's for K's, or an input's for its weight's."""
        tables = tuple(step.dual(own) for step, own in zip(self.steps, self.tables, strict=True))
        return Basis(tuple(step.mirror() for step in self.steps), tables, self.seed)

    def output_products(self, products: np.ndarray) -> np.ndarray:
        """The second moments at a weight's output, as it is once the weight has entered."""
        return np.asarray(_output_products(self.steps, self.seed, products)) if self.steps else products

    def partner_products(self, products: Any) -> Array:
        """The second moments [..., n, n] of a partner, as it is once this tensor has entered."""
        dual, rows = self.dual(), jnp.moveaxis(jnp.asarray(products, "float32"), -2, 0)
        shift = dual.enter(jnp.zeros_like(rows[:1]))
        return jnp.moveaxis(dual.enter((dual.enter(rows) - shift).swapaxes(0, -1)) - shift, 0, -2)
