"""What each of several formats would cost one weight under guided rounding, without rounding it that way.

Error feedback leaves the cost Σ rᵢ·cⱼ·ηᵢⱼ², for weights r of rows and c of columns, and a format's own rounding
errors η. A sample of rows, rounded once in each format, stands in for η.
"""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from mxlab.checkpoints.tensor import Tensor
from mxlab.engine.calibration import Calibration
from mxlab.formats import codec
from mxlab.formats.catalogue import CATALOGUE
from mxlab.formats.format import Format
from mxlab.models.decoder import VOCABULARY_SLICE
from mxlab.plans.slots import Slot, tensor_name
from mxlab.recipes import two_sided
from mxlab.recipes.roundings import damped_factor

# One shape for every weight, so that each format compiles once. Its rows hold whole blocks of any stock type.
SAMPLE = (256, 256)
# The share of a text that is taken to be spread evenly over the vocabulary.
UNSEEN = 0.3
# Measured over predicted KL is about 1.45 for linear layers and 0.8 for the vocabulary's tables.
OF_A_TABLE = 0.55


@functools.partial(jax.jit, static_argnums=0)
def _relative_error(fmt: Format, x: Array, weights: Array) -> Array:
    y = codec.round_trip(fmt, x, codec.Guide(importance=weights if fmt.searches else None))
    return (weights * (x - y) ** 2).sum() / (weights * x * x).sum()


def token_shares(chunks: np.ndarray, vocabulary: int) -> np.ndarray:
    return (1 - UNSEEN) * np.bincount(chunks.reshape(-1), minlength=vocabulary) / chunks.size + UNSEEN / vocabulary


def _slab(tensor: Tensor, start: int) -> np.ndarray:
    return tensor.rows(start, min(start + VOCABULARY_SLICE, tensor.shape[0])).astype(np.float32)


def sampled_rows(tensor: Tensor, shares: np.ndarray, count: int) -> np.ndarray:
    """Picked evenly by their shares."""
    starts = range(0, tensor.shape[0], VOCABULARY_SLICE)
    picks = np.searchsorted(np.cumsum(shares), (np.arange(count) + 0.5) / count)
    parts = [(start, picks[picks // VOCABULARY_SLICE == index]) for index, start in enumerate(starts)]
    return np.concatenate([_slab(tensor, start)[own - start] for start, own in parts if len(own)])


def _sample(tensor: Tensor, shares: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows, and weights under which each of them counts alike."""
    rows = sampled_rows(tensor, shares, -(-math.prod(SAMPLE) // tensor.shape[1]))
    return np.resize(rows, SAMPLE), np.resize(columns / ((rows * rows) @ columns)[:, None], SAMPLE)


def predicted(calibration: Calibration, slot: Slot, formats: Sequence[Format]) -> np.ndarray:
    """KL in each format, up to a factor that all weights share."""
    model, (nats, inputs, outputs) = calibration.setup.model, calibration.curvatures.at(slot)
    tensor = model.tensors[tensor_name(model.architecture, slot)]
    guide = two_sided.guidance(CATALOGUE["q8_0"].format, damped_factor(inputs), outputs and damped_factor(outputs))
    rows = guide.row_weights if outputs else token_shares(calibration.chunks, tensor.shape[0])
    columns, starts = guide.column_weights[: tensor.shape[1]], range(0, tensor.shape[0], VOCABULARY_SLICE)
    energies = np.float64(rows) * np.concatenate([_slab(tensor, start) ** 2 @ columns for start in starts])
    if not energies.sum() > 0:
        return np.zeros(len(formats))
    sample = jax.device_put(_sample(tensor, energies / energies.sum(), columns))
    return (
        nats
        * (1 if outputs else OF_A_TABLE)
        * energies.sum()
        * np.array([_relative_error(fmt, *sample) for fmt in formats])
    )
