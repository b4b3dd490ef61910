"""Quantized weights: the blocks' linear layers, and the embedding and head in slices of the vocabulary."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab import metrics
from mxlab.engine.fitting import Fitter
from mxlab.formats import codec, exact
from mxlab.formats.trellis import Trellis
from mxlab.models import decoder
from mxlab.models.resident import Resident
from mxlab.plans.placements import Placement
from mxlab.plans.slots import OUTSIDE, Slot, tensor_name
from mxlab.recipes.quantizer import Quantizer
from mxlab.recipes.roundings import Inputs, damped_products

_finite_peak = jax.jit(exact.finite_peak)


class Quantized(NamedTuple):
    values: Array
    tally: Array


Codes = tuple[codec.Encoded, Array]


def _peak(quantizer: Quantizer, parts: Iterable[Array]) -> Array:
    return jnp.stack([_finite_peak(quantizer.basis.enter(part)) for part in parts]).max()


def _has_own_statistics(placed: Placement) -> bool:
    return "curvature" in placed.recipe.needs(placed.site)


def _is_slow(placed: Placement) -> bool:
    """Whether its codes take long enough to be worth a piece."""
    return bool(placed.recipe.rounding) or isinstance(placed.recipe.format.element, Trellis)


class _Weights:
    def __init__(self, fitter: Fitter, decoded: Resident) -> None:
        self.fitter, self.model, self._decoded = fitter, fitter.setup.model, decoded
        self._inputs, self._peaks = fitter.setup.room.cache("rounding inputs"), dict[Placement, Array]()

    def _inputs_of(self, placed: Placement, quantizer: Quantizer) -> Inputs:
        recipe = placed.recipe
        rounding = recipe.rounding if recipe.rounding and recipe.rounding.needs(placed.site) else None
        if not (recipe.imatrix or rounding):
            return Inputs()
        statistics = self.fitter.statistics(placed)

        def make() -> Inputs:
            if rounding:
                return jax.device_put(rounding.inputs(recipe.format, statistics, quantizer.basis))
            if recipe.steps:
                return Inputs(jnp.asarray(np.diag(damped_products(statistics, quantizer.basis))))
            square = statistics.moments().square
            return Inputs(jnp.asarray(square if square.any() else square + 1, jnp.float32))

        shared = statistics.place, recipe.steps, rounding, recipe.format.group
        return self._inputs.get(
            placed if _has_own_statistics(placed) else (*shared, placed.seed, placed.calibration, placed.saved), make
        )

    def _completed(self, placed: Placement, quantizer: Quantizer, tensor_peak: Array | None) -> Quantizer:
        inputs = self._inputs_of(placed, quantizer)
        importance = inputs.importance if placed.recipe.format.searches else None
        guide = quantizer.guide._replace(tensor_peak=tensor_peak, importance=importance)
        return quantizer._replace(guide=guide, model=inputs.model)

    def _stored(self, placed: Placement, rows: tuple[int, ...], encode: Callable[[], Codes]) -> Codes:
        setup = self.fitter.setup
        key = setup.key("codes", placed.key, self.fitter.table_hashes([placed]), rows)
        piece: Any = setup.store.get(key)
        if piece is None:
            (codes, fields, tensor_scale), losses = jax.device_get(encode())
            piece = {"codes": codes, "losses": losses.astype(np.min_scalar_type(losses.max())), **fields}
            piece |= {} if tensor_scale is None else {"tensor scale": tensor_scale}
            setup.store.put(key, piece)
        fields = {name: piece[name] for name in placed.recipe.format.fields}
        return jax.device_put(
            (codec.Encoded(piece["codes"], fields, piece.get("tensor scale")), piece["losses"].astype(np.int32))
        )


class LinearWeights(_Weights):
    def __init__(self, fitter: Fitter, decoded: Resident) -> None:
        super().__init__(fitter, decoded)
        self._codes = fitter.setup.room.cache("searched codes", evicts=False)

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

    def quantizer(self, placed: Placement) -> Quantizer:
        quantizer = self.fitter.quantizer(placed)
        return self._completed(placed, quantizer, self._fused_peak(placed, quantizer))

    def encoded(self, placed: Placement) -> Codes:
        """The codes, in the recipe's basis, and the codec's losses."""

        def encode() -> Codes:
            return self.quantizer(placed).encode(self.exact(placed))

        if _is_slow(placed):
            return self._stored(placed, (), encode)
        return self._codes.get(placed, encode) if placed.recipe.format.searches else encode()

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


class VocabularyWeights(_Weights):
    def exact(self, placed: Placement, start: int, stop: int) -> Array:
        return self.model.load_rows(tensor_name(self.model.architecture, placed.slot), start, stop)

    def quantizer(self, placed: Placement, start: int) -> Quantizer:
        """For the rows from `start`. A tensor scale covers all rows."""
        quantizer = self.fitter.quantizer(placed, start)
        if placed.recipe.format.tensor_scale and placed not in self._peaks:
            parts = (self.exact(placed, *span) for span in decoder.vocabulary_slices(self.model))
            self._peaks[placed] = _peak(quantizer, parts)
        return self._completed(placed, quantizer, self._peaks.get(placed))

    def encoded(self, placed: Placement, start: int, stop: int) -> Codes:
        if placed.site == "head" and self.model.architecture.tied:
            placed = placed._replace(slot=Slot(OUTSIDE, "embedding"))

        def encode() -> Codes:
            return self.quantizer(placed, start).encode(self.exact(placed, start, stop))

        return self._stored(placed, (start, stop), encode) if _is_slow(placed) else encode()

    def __call__(self, placed: Placement, start: int, stop: int) -> Quantized:
        def make() -> Quantized:
            tall, rows = placed.recipe.format.tile(1)[0], self.model.architecture.vocabulary
            span = start // tall * tall, min(-(-stop // tall) * tall, rows)
            x, own = self.exact(placed, *span), slice(start - span[0], stop - span[0])
            encoded, losses = self.encoded(placed, *span)
            y = self.fitter.quantizer(placed).decode(encoded, x.shape)
            # A tile that reaches into the next slice counts there.
            return Quantized(
                y[own], metrics.tally(x[own], y[own], losses if stop == rows else losses[:, : own.stop // tall])
            )

        return self._decoded.get((placed, start), make)
