"""What both targets share: which recipes a file can hold, and each tensor's codes."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from mxlab.checkpoints.tensor import Tensor
from mxlab.engine.quantizers import Quantizers
from mxlab.errors import InputError
from mxlab.formats import codec
from mxlab.models import decoder
from mxlab.models.architecture import HEAD
from mxlab.models.model import Model
from mxlab.plans.placements import Configuration, Placement
from mxlab.plans.slots import tensor_name
from mxlab.recipes.recipe import Recipe
from mxlab.sites import WEIGHT_SITES


class Prepared(NamedTuple):
    """An export that has been checked. `write` yields how many of the decoder's tensors each step has finished."""

    byte_count: Callable[[], int]
    write: Callable[[Path], Iterator[int]]


def check_stock(recipe: Recipe, target: str) -> None:
    """Only a part that says that a stock file can hold its result may be written."""
    for part in recipe.parts:
        if part.asks_of_engine is not None:
            raise InputError(
                f"{target} can't run the step {part.name} of {recipe.text!r}: it must {part.asks_of_engine}"
            )


def by_tensor(model: Model, configuration: Configuration, target: str) -> dict[str, Placement | None]:
    """The file's tensors with their placements, those that share calibration together.

    A tied head is its embedding, unless their recipes differ.
    """
    places = {name: index for index, name in enumerate(model.architecture.tensors())}
    found: dict[str, Placement | None] = dict.fromkeys(
        sorted(model.tensors, key=lambda name: places[name if name in places else name.removesuffix("bias") + "weight"])
    )
    found.setdefault(HEAD)
    for placed in configuration.placements:
        if placed.site not in WEIGHT_SITES:
            raise InputError(f"{target} can't store {placed.site}={placed.recipe}: a file holds only weights")
        check_stock(placed.recipe, target)
        found[HEAD if placed.site == "head" else tensor_name(model.architecture, placed.slot)] = placed
    if model.architecture.tied and configuration.has_one_table:
        del found[HEAD]
    for name in found:
        if found[name] is None and model.path.is_dir():
            check_unpacked(name, source(model, name))
    return found


def check_unpacked(name: str, tensor: Tensor) -> None:
    if tensor.is_quantized and len(tensor.shape) > 1:
        raise InputError(f"export can't carry over {name}, which is packed as {tensor.kind}; give it a recipe")


def source(model: Model, name: str) -> Tensor:
    return model.tensors[model.head_name if name == HEAD else name]


def check_biases(model: Model, target: str) -> None:
    """Both engines give most families biases on Q, K and V alone."""
    for name in model.tensors if model.architecture.family not in ("llama", "gpt2", "gpt_oss") else ():
        if name.endswith(".bias") and not re.search(r"\.[qkv]_proj\.", name):
            raise InputError(f"{target} has no place for the tensor {name} in a {model.architecture.family} model")


def codes(quantizers: Quantizers, name: str, placed: Placement) -> codec.Encoded:
    """The very codes that a sweep measures."""
    fmt = placed.recipe.format
    if placed.site == "weights":
        encoded = quantizers.linear.encoded(placed)[0]
        finite = np.isfinite(codec.decode(fmt, encoded, quantizers.model.tensors[name].shape)).all()
    else:
        rows, spans = quantizers.vocabulary, list(decoder.vocabulary_slices(quantizers.model))
        parts = [rows.encoded(placed, *span)[0] for span in spans]
        encoded = jax.tree.map(lambda *pieces: np.concatenate(pieces) if pieces[0].ndim else pieces[0], *parts)
        finite = all(np.isfinite(rows(placed, *span).values).all() for span in spans)
    if not finite:
        raise InputError(f"{name} holds NaN or Inf under {placed.recipe.text!r}, so nothing was written")
    return encoded
