"""Quantized weights: the blocks' linear layers, and the embedding and head in slices of the vocabulary."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab import metrics
from mxlab.engine.fitting import Fitter
from mxlab.formats import codec, exact
from mxlab.models import decoder
from mxlab.models.architecture import EMBEDDING
from mxlab.models.model import Resident
from mxlab.plans.placements import Placement
from mxlab.recipes.quantizer import Quantizer
from mxlab.recipes.roundings import Inputs, damped_products

INPUT_BYTES = 2**28
# Codes that took a search or a rounding stay in memory until they fill this.
SLOW_CODE_BYTES = 3 * 2**29
_finite_peak = jax.jit(exact.finite_peak)


class Quantized(NamedTuple):
    values: Array
    tally: Array


def _peak(quantizer: Quantizer, parts: Iterable[Array]) -> Array:
    return jnp.stack([_finite_peak(quantizer.basis.enter(part)) for part in parts]).max()


class LinearWeights:
    def __init__(self, fitter: Fitter, decoded: Resident) -> None:
        self.fitter, self.model, self._decoded = fitter, fitter.setup.model, decoded
        self._inputs, self._codes = Resident(INPUT_BYTES), Resident(SLOW_CODE_BYTES, evicts=False)
        self._peaks: dict[Placement, Array] = {}

    def exact(self, placed: Placement, name: str = "") -> Array:
        return self.model.load(f"layers.{placed.layer}.{name or placed.name}.weight")

    def _fused_peak(self, placed: Placement, quantizer: Quantizer) -> Array | None:
        """An engine runs fused weights under one tensor scale, so that scale covers them all."""
        fused = self.model.architecture.fused_with(placed.layer, placed.name)
        if not placed.recipe.format.tensor_scale or placed.recipe.separate_scales or len(fused) == 1:
            return None
        first = placed._replace(slot=placed.slot._replace(name=fused[0]))
        if first not in self._peaks:
            self._peaks[first] = _peak(quantizer, (self.exact(placed, name) for name in fused))
        return self._peaks[first]

    def _inputs_of(self, placed: Placement, quantizer: Quantizer) -> Inputs:
        recipe = placed.recipe
        rounding = recipe.rounding if recipe.rounding and recipe.rounding.needs(placed.site) else None
        if not (recipe.imatrix or rounding):
            return Inputs()
        statistics = self.fitter.statistics(placed)

        def make() -> Inputs:
            if not (recipe.steps or rounding):
                square = statistics.moments().square
                return Inputs(jnp.asarray(square if square.any() else square + 1, jnp.float32))
            products = damped_products(statistics, quantizer.basis)
            return Inputs(jnp.asarray(np.diag(products)), rounding and rounding.prepare(recipe.format, products))

        key = (
            statistics.place,
            recipe.steps,
            rounding,
            recipe.format.group,
            placed.seed,
            placed.calibration,
            placed.saved,
        )
        return self._inputs.get(key, make)

    def quantizer(self, placed: Placement) -> Quantizer:
        quantizer = self.fitter.quantizer(placed)
        inputs = self._inputs_of(placed, quantizer)
        importance = inputs.importance if placed.recipe.format.searches else None
        guide = quantizer.guide._replace(tensor_peak=self._fused_peak(placed, quantizer), importance=importance)
        return quantizer._replace(guide=guide, model=inputs.model)

    def encoded(self, placed: Placement) -> tuple[codec.Encoded, Array]:
        """The codes, in the recipe's basis, and the codec's losses."""

        def encode() -> tuple[codec.Encoded, Array]:
            return self.quantizer(placed).encode(self.exact(placed))

        return self._codes.get(placed, encode) if placed.recipe.rounding or placed.recipe.format.searches else encode()

    def decoded(self, placed: Placement) -> tuple[Array, Array]:
        """The weight in the model's basis, and the codec's losses."""
        encoded, losses = self.encoded(placed)
        shape = self.model.architecture.linear_shape(placed.layer, placed.name)
        return self.fitter.quantizer(placed).decode(encoded, shape), losses

    def __call__(self, placed: Placement) -> Quantized:
        def make() -> Quantized:
            values, losses = self.decoded(placed)
            return Quantized(values, metrics.tally(self.exact(placed), values, losses))

        return self._decoded.get(placed, make)


class VocabularyWeights:
    def __init__(self, fitter: Fitter, decoded: Resident) -> None:
        self.fitter, self.model, self._decoded = fitter, fitter.setup.model, decoded
        self._peaks: dict[Placement, Array] = {}

    def exact(self, placed: Placement, start: int, stop: int) -> Array:
        return self.model.load_rows(EMBEDDING if placed.site == "embedding" else self.model.head_name, start, stop)

    def quantizer(self, placed: Placement, start: int) -> Quantizer:
        """For the rows from `start`. A tensor scale covers all rows."""
        quantizer = self.fitter.quantizer(placed, start)
        if placed.recipe.format.tensor_scale and placed not in self._peaks:
            parts = (self.exact(placed, *span) for span in decoder.vocabulary_slices(self.model))
            self._peaks[placed] = _peak(quantizer, parts)
        return quantizer._replace(guide=quantizer.guide._replace(tensor_peak=self._peaks.get(placed)))

    def __call__(self, placed: Placement, start: int, stop: int) -> Quantized:
        def make() -> Quantized:
            tall, rows = placed.recipe.format.tile(1)[0], self.model.architecture.vocabulary
            first = start // tall * tall
            x, own = self.exact(placed, first, min(-(-stop // tall) * tall, rows)), slice(start - first, stop - first)
            y, losses = self.quantizer(placed, first).round_trip(x, counted=True)
            assert losses is not None
            # A tile that reaches into the next slice counts there.
            return Quantized(
                y[own], metrics.tally(x[own], y[own], losses if stop == rows else losses[:, : own.stop // tall])
            )

        return self._decoded.get((placed, start), make)
