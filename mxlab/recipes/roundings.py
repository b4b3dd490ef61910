"""Roundings: how codes are chosen, where that isn't each value's nearest level."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import codec, exact
from mxlab.formats.format import Blocks, Fields, Format
from mxlab.formats.geometry import Geometry
from mxlab.recipes import feedback, two_sided, values
from mxlab.recipes.columns import Columns
from mxlab.recipes.statistics import Factor, Statistics, with_damping
from mxlab.recipes.step import Basis, Part, Place, Step, require_linear
from mxlab.sites import END_SITES

DAMPING = 0.01
# Gradients are noisier than inputs. A third of these, or twice them, each cost a few percent on unseen text.
FACTOR_DAMPING, FACTOR_CHANCE = 0.1, 2.0
# MR-GPTQ's scale search: shrink factors, and the power of the error.
SHRINKS = np.linspace(1, 0.2, 100, endpoint=False, dtype=np.float32)
ERROR_POWER = 2.4


class Inputs(NamedTuple):
    """What an encoder knows of a weight's input, in the weight's basis. `model` is the rounding's own."""

    importance: Array | None = None
    model: Any = None


def damped_products(statistics: Statistics, basis: Basis) -> np.ndarray:
    """E[x xᵀ] with a heavier diagonal: more so with few tokens a channel, where correlations are mostly chance."""
    chance = 0.5 * statistics.width / max(float(statistics.moments().tokens), 1)
    return np.asarray(basis.partner_products(with_damping(statistics.products(), DAMPING, chance)))


def damped_factor(factor: Factor) -> np.ndarray:
    """The same for a factor of the curvature, with its trace kept."""
    products = with_damping(factor.products, FACTOR_DAMPING, FACTOR_CHANCE * len(factor.products) / factor.tokens)
    return products * np.float32(np.trace(factor.products) / np.trace(products) or 1)


def damped(hessian: Any) -> Array:
    """With a little more on the diagonal of each [n, n], so that it can be inverted."""
    typical = jnp.einsum("...ii->...i", hessian).mean(-1)[..., None, None]
    return hessian + DAMPING * jnp.where(typical > 0, typical, 1) * jnp.eye(hessian.shape[-1])


@dataclass(frozen=True)
class Rounding(Part):
    """Chooses a format's fields and the values to round under them. Any decoder of the format reads the result."""

    asks_of_engine: ClassVar[str | None] = None
    is_random: ClassVar[bool] = False

    def prepare(self, fmt: Format, products: Any) -> Any:
        """What `choose` wants of the damped hessian, if it `needs` anything."""

    def inputs(self, fmt: Format, statistics: Statistics, basis: Basis) -> Inputs:
        """The same for a weight, from its statistics."""
        if statistics.site in END_SITES:
            products = np.asarray(basis.partner_products(damped_factor(statistics.curvature().inputs)))
        else:
            products = damped_products(statistics, basis)
        return Inputs(jnp.asarray(np.diag(products)), self.prepare(fmt, products))

    def choose(self, fmt: Format, x: Array, blocks: Blocks, model: Any, key: Array | None) -> tuple[Array, Fields]:
        raise NotImplementedError


def _shrunk_fields(fmt: Format, blocks: Blocks) -> Fields:
    def consider(best: tuple[Array, Fields], shrink: Array) -> tuple[tuple[Array, Fields], None]:
        fields = fmt.scheme.fit(fmt, blocks._replace(values=blocks.values * shrink, peak=blocks.peak * shrink))
        misses = jnp.abs(fmt.scheme.requantize(fmt, blocks, fields) - blocks.values) / blocks.peak
        misses = misses if blocks.padding is None else jnp.where(blocks.padding.real, misses, 0)
        error = (misses**ERROR_POWER).sum(-1, keepdims=True)
        wins = error < best[0]
        return (jnp.where(wins, error, best[0]), exact.choose(wins, fields, best[1])), None

    start = jnp.full_like(blocks.peak, jnp.inf), fmt.scheme.fit(fmt, blocks)
    return fmt.spoil(blocks, jax.lax.scan(consider, start, jnp.asarray(SHRINKS))[0][1])


@dataclass(frozen=True)
class Gptq(Rounding):
    """Ŵ = Q(W + (W − Ŵ) A), column by column, where E[x xᵀ] = (I + A) D (I + A)ᵀ. As in IST-DASLab/gptq.

    `shrinks` is MR-GPTQ (arXiv 2509.23202): a rotation of each block, and its own search for the scales.

    >>> plain, fed_back = mxlab.sweep(model, weights="q4_0,q4_0:gptq", **small)["kl"].values[1:]
    >>> bool(fed_back < plain)
    True
    """

    shrinks: bool = False
    name, sites = "gptq", ("weights", *END_SITES)

    @classmethod
    def parse(cls, value: str | None, site: str, fmt: Format) -> Self:
        return cls(values.choice(cls.name, value or "plain", "plain", "mr") == "mr")

    @property
    def spelling(self) -> str:
        return "gptq=mr" if self.shrinks else "gptq"

    def implies(self, fmt: Format) -> Mapping[str, str]:
        return {"rotate": str(fmt.tile(32)[1])} if self.shrinks else {}

    def check_chain(self, earlier: tuple[Step, ...]) -> None:
        require_linear(earlier, self.name)

    def needs(self, site: str) -> set[str]:
        return {"curvature"} if site in END_SITES else {"moments", "products"}

    def prepare(self, fmt: Format, products: np.ndarray) -> feedback.Feedback:
        return feedback.feedback(products, fmt.group)

    def choose(self, fmt: Format, x: Array, blocks: Blocks, model: Any, key: Array | None) -> tuple[Array, Fields]:
        fields = _shrunk_fields(fmt, blocks) if self.shrinks and not fmt.searches else codec.fit(fmt, blocks)[1]
        return feedback.compensated(x, Columns.of(fmt, x.shape, fields, blocks.tensor_scale), model)[0], fields


@dataclass(frozen=True)
class Guided(Rounding):
    """Ŵ = Q(W + BᵀEA + BᵀE + EA) for E = W − Ŵ, where A and B factor how KL curves along inputs and along outputs.

    As in YAQA (arXiv 2505.22988), with rows in groups and each block's scales fitted in its turn. With only `columns`,
    B is zero: that is GPTQ with tokens weighted by their gradients, as in GuidedQuant (arXiv 2505.07004).

    >>> plain, guided = mxlab.sweep(model, weights="q4_0,q4_0:guided", **small)["kl"].values[1:]
    >>> bool(guided < plain)
    True
    """

    columns: bool = False
    name, sites = "guided", ("weights", *END_SITES)

    @classmethod
    def parse(cls, value: str | None, site: str, fmt: Format) -> Self:
        return cls(values.choice(cls.name, value or "both", "both", "columns") == "columns")

    @property
    def spelling(self) -> str:
        return "guided=columns" if self.columns else "guided"

    def at(self, place: Place, fmt: Format) -> Self:
        if isinstance(fmt.block, tuple):
            raise InputError("guided needs blocks that lie along a row, and not tiles; use gptq")
        return self

    def check_chain(self, earlier: tuple[Step, ...]) -> None:
        require_linear(earlier, self.name)

    def needs(self, site: str) -> set[str]:
        return {"curvature"}

    def inputs(self, fmt: Format, statistics: Statistics, basis: Basis) -> Inputs:
        _, inputs, outputs = statistics.curvature()
        products = np.asarray(basis.partner_products(damped_factor(inputs)) if basis.steps else damped_factor(inputs))
        rows = basis.output_products(damped_factor(outputs)) if outputs and not self.columns else None
        return Inputs(model=two_sided.guidance(fmt, products, rows))

    def choose(self, fmt: Format, x: Array, blocks: Blocks, model: Any, key: Array | None) -> tuple[Array, Fields]:
        return two_sided.compensated(fmt, x, blocks, model)


ROUNDINGS: tuple[type[Rounding], ...] = (Gptq, Guided)


def chosen(
    fmt: Format, rounding: Rounding | None, x: Array, blocks: Blocks, model: Any, key: Array | None
) -> tuple[Blocks, Array, Fields]:
    """The blocks that were rounded in place of x's, their levels and their fields."""
    if rounding is None:
        return blocks, *codec.fit(fmt, blocks)
    moved, fields = rounding.choose(fmt, x, blocks, model, key)
    blocks = blocks._replace(values=Geometry(fmt, x.shape).to_blocks(moved))
    return blocks, fmt.scheme.round(fmt, blocks, fields), fields


@functools.partial(jax.jit, static_argnums=(0, 1))
def encode(
    fmt: Format, rounding: Rounding | None, x: Array, guide: codec.Guide, model: Any
) -> tuple[codec.Encoded, Array]:
    """The codes, and the codec's losses."""
    blocks, levels, fields = chosen(fmt, rounding, x, codec.to_blocks(fmt, x, guide), model, guide.key)
    losses = codec.losses(fmt, x.shape, blocks, fields, fmt.scheme.restore(fmt, levels, fields, blocks.tensor_scale))
    return codec.to_encoded(fmt, levels, fields, blocks.tensor_scale), losses
