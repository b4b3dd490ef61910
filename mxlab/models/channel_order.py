"""The same model with its residual stream's channels in another order.

An order lists the original's channels, counted from 1, and negative where the sign is flipped.
"""

import re
from dataclasses import replace

import numpy as np

from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError
from mxlab.models.model import Model

# The other families' towers for images and sound write into the stream, from a file of their own.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")
_NORM = re.compile(r"(.*layer)?norm\.(weight|bias)")
_WRITER = re.compile(r".*\.(o|down)_proj\.(weight|bias)")


def _moved(name: str, tensor: Tensor, places: np.ndarray, flipped: np.ndarray) -> Tensor:
    def along_rows(values: np.ndarray) -> np.ndarray:
        return np.negative(moved := values.take(places, -1), out=moved, where=flipped)

    if _NORM.fullmatch(name):
        return tensor.take(places)
    if _WRITER.fullmatch(name):
        return tensor.derived(tensor.shape, lambda values: np.ascontiguousarray(along_rows(values.T).T))
    return tensor.by_row(along_rows) if len(tensor.shape) == 2 else tensor


def in_order(model: Model, order: tuple[int, ...]) -> Model:
    """An empty order is the original's."""
    if order == model.channel_order:
        return model
    usual = np.arange(1, model.architecture.width + 1)
    present, wanted = (np.array(own or usual) for own in (model.channel_order, order))
    if model.architecture.family not in FAMILIES or not np.array_equal(np.sort(np.abs(present)), usual):
        raise InputError(f"{model.name} names an order of channels that doesn't fit it")
    places = np.argsort(np.abs(present))[np.abs(wanted) - 1]
    tensors = {name: _moved(name, own, places, present[places] != wanted) for name, own in model.tensors.items()}
    return replace(model, tensors=tensors, channel_order=order)
