"""A recipe with all that it was calibrated to: the one round trip of arrays, sweeps, predictions and exports."""

from typing import Any, NamedTuple

from jax import Array, lax

from mxlab.formats import codec
from mxlab.recipes import gradients, roundings
from mxlab.recipes.recipe import Recipe
from mxlab.recipes.step import Basis


class Quantizer(NamedTuple):
    """`guide` is in the basis, and `model` is what the rounding prepared.

    The round trip is differentiable in x, in the basis's tables, and in `levels`, which repeats a codebook's own.
    """

    recipe: Recipe
    basis: Basis
    guide: codec.Guide = codec.Guide()
    model: Any = None
    levels: Array | None = None

    def encode(self, x: Array) -> tuple[codec.Encoded, Array]:
        """The codes, and the codec's losses."""
        return self.encode_entered(self.basis.enter(x))

    def encode_entered(self, entered: Array) -> tuple[codec.Encoded, Array]:
        return roundings.encode(self.recipe.format, self.recipe.rounding, entered, self.guide, self.model)

    def decode(self, encoded: codec.Encoded, shape: tuple[int, ...]) -> Array:
        return self.basis.leave(codec.decode(self.recipe.format, encoded, shape))

    def _rounded(self, entered: Array, counted: bool) -> tuple[Array, Array | None]:
        fmt = self.recipe.format
        if self.recipe.rounding:
            encoded, losses = self.encode_entered(entered)
            return codec.decode(fmt, encoded, entered.shape), losses
        return (
            codec.inspect(fmt, entered, self.guide) if counted else (codec.round_trip(fmt, entered, self.guide), None)
        )

    def _differentiably(self, entered: Array, counted: bool) -> tuple[Array, Array | None]:
        fmt, held = self.recipe.format, lax.stop_gradient(entered)
        if self.levels is None:
            rounded, losses = self._rounded(held, counted)
            return gradients.straight_through(fmt, entered, rounded), losses
        encoded, losses = self.encode_entered(held)
        rounded = gradients.straight_through(fmt, entered, codec.decode(fmt, encoded, held.shape))
        return rounded + gradients.of_levels(fmt, self.levels, encoded, held.shape), losses

    def round_trip(self, x: Array, counted: bool = False) -> tuple[Array, Array | None]:
        """x as it is read back; and, if `counted`, the codec's losses."""
        layout = self.recipe.layout
        y, losses = self._differentiably(layout.arranged(self.basis.enter(x)), counted)
        if losses is not None and layout.sink and not layout.along_tokens:
            losses = losses[:, :, layout.sink :]
        return layout.with_sink(x, self.basis.leave(layout.restored(y))), losses
