"""All that turns a run's placements into tensors."""

from jax import Array

from mxlab.engine.fitting import Fitter
from mxlab.engine.setup import Setup
from mxlab.engine.weights import LinearWeights, VocabularyWeights
from mxlab.models.model import Resident
from mxlab.plans.placements import Placement

DECODED_BYTES = 2**29


class Quantizers:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.model, self.fitter, decoded = setup, setup.model, Fitter(setup), Resident(DECODED_BYTES)
        self.linear, self.vocabulary = LinearWeights(self.fitter, decoded), VocabularyWeights(self.fitter, decoded)

    def flowing(
        self, placed: Placement, first_chunk: int, x: Array, counted: bool = False
    ) -> tuple[Array, Array | None]:
        """K, V, Q or an input as it is read back."""
        return self.fitter.quantizer(placed, first_chunk).round_trip(x, counted)
