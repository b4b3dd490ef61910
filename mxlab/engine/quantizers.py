"""All that turns a run's placements into tensors."""

from jax import Array

from mxlab.engine.fitting import Fitter
from mxlab.engine.weights import LinearWeights, Quantized, VocabularyWeights
from mxlab.plans.placements import Placement


class Quantizers:
    def __init__(self, fitter: Fitter) -> None:
        self.setup, self.model, self.fitter = fitter.setup, fitter.setup.model, fitter
        decoded = self.setup.room.cache("decoded weights")
        self.linear, self.vocabulary = LinearWeights(self.fitter, decoded), VocabularyWeights(self.fitter, decoded)

    def flowing(
        self, placed: Placement, first_chunk: int, x: Array, counted: bool = False
    ) -> tuple[Array, Array | None]:
        """An input, or a slot's own heads of K, V or Q, as it is read back."""
        return self.fitter.quantizer(placed, first_chunk).round_trip(x, counted)

    def weight(self, placed: Placement) -> Array:
        """A linear layer's, as it is read back."""
        return self.linear.decoded(placed)[0]

    def tallied_weight(self, placed: Placement) -> Quantized:
        return self.linear(placed)
