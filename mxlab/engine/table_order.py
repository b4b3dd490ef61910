"""An order of channels in which a tied table rounds with less KL.

No rotation can be folded into such a model, since its last norm's gain stands between the stream and the table. An
order and signs can. A block costs about the variance of its values times its channels' importance to the head. So
channels that move together in the text's tokens should share a block, and large ones should avoid important ones.
"""

import numpy as np
import scipy.optimize

from mxlab.engine import costs, head
from mxlab.engine.setup import Setup, require_finite
from mxlab.models import channel_order, decoder
from mxlab.models.architecture import EMBEDDING
from mxlab.models.model import Model
from mxlab.text import token_hash

BLOCK = 32
SAMPLED_ROWS, SAMPLED_CHUNKS, ROUNDS = 4096, 4, 12
# A smaller share of the weights has too little of the KL to be worth a file that adapters don't fit.
LEAST_SHARE = 0.1


def pays(model: Model) -> bool:
    architecture, share = model.architecture, model.tensors[EMBEDDING].size / model.parameters
    is_plain = not (model.quantized_as or model.channel_order or architecture.width % BLOCK)
    return is_plain and architecture.tied and architecture.family in channel_order.FAMILIES and share >= LEAST_SHARE


def _importance(setup: Setup, chunks: np.ndarray) -> np.ndarray:
    """Each channel's mean square at the head's input."""
    state = decoder.embed(setup.model, chunks[:SAMPLED_CHUNKS])
    for layer in range(len(setup.model.architecture.layers)):
        state = decoder.Block(setup.model, layer, setup.dtype)(state)
    return np.square(head.scored_hidden(setup.model, state.hidden), dtype=np.float64).mean(0)


def _row_products(model: Model, chunks: np.ndarray) -> np.ndarray:
    table = model.tensors[EMBEDDING]
    rows = costs.sampled_rows(table, costs.token_shares(chunks, table.shape[0]), SAMPLED_ROWS).astype(np.float64)
    return np.asarray(rows.T @ rows)


def grouped(products: np.ndarray, importance: np.ndarray, flips: bool) -> np.ndarray:
    """k-means with blocks of one size, from the channels' order along the rows' commonest direction."""
    channels, direction = np.arange(len(products)), np.linalg.eigh(products)[1][:, -1]
    signs = np.where(flips & (direction < 0), -1, 1)
    blocks = np.argsort(np.argsort(signs * direction)) // BLOCK
    for _ in range(ROUNDS):
        averaging = np.eye(len(products) // BLOCK)[blocks] / BLOCK
        with_means = products @ (averaging * signs[:, None])
        closeness = np.abs(with_means) if flips else with_means
        distances = np.diag(products)[:, None] - 2 * closeness + signs @ (averaging * with_means)
        # What a channel adds to a block's cost, through its distance from the mean and through its own importance.
        added = distances * (importance @ averaging) + importance[:, None] * (distances * averaging).sum(0)
        blocks = scipy.optimize.linear_sum_assignment(added.repeat(BLOCK, 1))[1] // BLOCK
        signs = np.where(flips & (with_means[channels, blocks] < 0), -1, 1)
    return np.asarray(((channels + 1) * signs)[np.argsort(blocks, kind="stable")])


def reordered(setup: Setup, chunks: np.ndarray) -> Model:
    model, key = setup.model, setup.key("table order", token_hash(chunks))
    if (piece := setup.store.get(key)) is None:
        # LayerNorm subtracts the channels' mean, which a flipped sign would move.
        flips = not model.architecture.layer_norm
        with setup.working("", 0):
            products, importance = _row_products(model, chunks), _importance(setup, chunks)
        require_finite([np.isfinite(products).all(), np.isfinite(importance).all()], "its table or its last layer")
        piece = {"order": grouped(products, importance, flips)}
        setup.store.put(key, piece)
    return channel_order.in_order(model, tuple(piece["order"].tolist()))
