"""An order of channels in which a tied table rounds with less KL.

No rotation can be folded into such a model, since its last norm's gain stands between the stream and the table. An
order and signs can. A block costs about the variance of its values times its channels' importance to the head. So
channels that move together in the text's tokens should share a block, and large ones should avoid important ones.
"""

import numpy as np
import scipy.optimize

from mxlab.engine import costs, head
from mxlab.engine.setup import Setup, require_finite
from mxlab.formats import codec
from mxlab.models import channel_order
from mxlab.models.architecture import EMBEDDING
from mxlab.models.model import Model
from mxlab.recipes import roundings, two_sided
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.statistics import Factor
from mxlab.text import token_hash

BLOCK = 32
SAMPLED_ROWS, SAMPLED_CHUNKS, ROUNDS = 4096, 4, 12
# A smaller share of the weights has too little of the KL to be worth a file that adapters don't fit.
LEAST_SHARE = 0.1
# A new order can double the cost, so it is tried on sampled rows, and must bring theirs down to this share.
TRIAL_RECIPE, WORTHWHILE = "q4_1:scale=mse:guided", 0.8


def may_pay(model: Model) -> bool:
    architecture, share = model.architecture, model.tensors[EMBEDDING].size / model.parameters
    is_plain = not (model.quantized_as or model.channel_order or architecture.width % BLOCK)
    return is_plain and architecture.tied and architecture.family in channel_order.FAMILIES and share >= LEAST_SHARE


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


def _cost(rows: np.ndarray, inputs: Factor, order: np.ndarray) -> float:
    """Of rounding the rows in this order."""
    recipe, places, signs = parse_recipe(TRIAL_RECIPE, "head"), np.abs(order) - 1, np.sign(order).astype(np.float32)
    rows, products = rows[:, places] * signs, inputs.products[np.ix_(places, places)] * np.outer(signs, signs)
    guide = two_sided.guidance(recipe.format, roundings.damped_factor(Factor(products, inputs.tokens)), None)
    encoded, _ = roundings.encode(recipe.format, recipe.rounding, rows, codec.Guide(), guide)
    errors = np.asarray(codec.decode(recipe.format, encoded, rows.shape)) - rows
    return float((errors @ products * errors).sum())


def best_order(rows: np.ndarray, inputs: Factor, flips: bool) -> np.ndarray:
    """For sampled rows of the table and the head's inputs. It is empty where no new order is worthwhile."""
    order = grouped(rows.T.astype(np.float64) @ rows, np.diag(inputs.products), flips)
    usual = np.arange(1, len(order) + 1)
    return order if _cost(rows, inputs, order) < WORTHWHILE * _cost(rows, inputs, usual) else order[:0]


def reordered(setup: Setup, chunks: np.ndarray) -> Model:
    """The model in a better order, or else itself."""
    model, key = setup.model, setup.key("table order", token_hash(chunks))
    if (piece := setup.store.get(key)) is None:
        table = model.tensors[EMBEDDING]
        rows = costs.sampled_rows(table, costs.token_shares(chunks, table.shape[0]), SAMPLED_ROWS)
        with setup.working("", 0):
            hidden = np.concatenate(head.unquantized_outputs(setup, chunks[:SAMPLED_CHUNKS]))
            require_finite([np.isfinite(rows).all(), np.isfinite(hidden).all()], "its table or its last layer")
            # LayerNorm subtracts the channels' mean, which a flipped sign would move.
            flips = not model.architecture.layer_norm
            piece = {"order": best_order(rows, Factor(hidden.T @ hidden, chunks.size), flips)}
        setup.store.put(key, piece)
    return channel_order.in_order(model, tuple(piece["order"].tolist()))
