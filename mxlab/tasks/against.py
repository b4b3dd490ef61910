"""Scoring an already quantized checkpoint against its original."""

from dataclasses import replace
from typing import Any

import numpy as np

from mxlab import metrics
from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError
from mxlab.models import channel_order
from mxlab.models.architecture import EMBEDDING, HEAD
from mxlab.models.model import Model, open_model, to_device
from mxlab.plans.placements import Configuration
from mxlab.results.labels import WEIGHTS_ONLY

SLAB_VALUES = 2**24


def _refitted(tensor: Tensor, original: Tensor) -> Tensor:
    """A table with the original's length. Converters drop or add rows past the last token; those are the original's."""

    def rows(start: int, stop: int) -> np.ndarray:
        middle = min(max(start, tensor.shape[0]), stop, original.shape[0])
        parts = [
            own.rows(*span)
            for own, span in ((tensor, (start, middle)), (original, (middle, stop)))
            if span[0] < span[1]
        ]
        return np.concatenate(parts, dtype=np.float32, casting="unsafe")

    same = tensor.shape == original.shape or tensor.shape[1:] != original.shape[1:]
    return tensor if same else replace(tensor, shape=original.shape, rows=rows)


def configuration(model: Model, name: str) -> Configuration:
    other, sizes = open_model(name), model.architecture.vocabulary
    ours, tokens = model.tokenizer.get_vocab(with_added_tokens=False), min(sizes, model.tokenizer.get_vocab_size())
    has_tokenizer = other.path.is_file() or (other.path / "tokenizer.json").is_file()
    theirs = other.tokenizer.get_vocab() if has_tokenizer else ours
    # A converter may respell or drop a few added tokens.
    moved = sum(theirs.get(token) != index for token, index in ours.items() if token in theirs)
    if moved or len(ours.keys() - theirs.keys()) > len(ours) / 100 or other.architecture.vocabulary < tokens - 1:
        counts = f"{other.architecture.vocabulary} and {sizes} tokens"
        raise InputError(f"{name} and {model.name} have different vocabularies ({counts}), so they can't be compared")
    for table in {EMBEDDING, HEAD} & set(other.tensors):
        other.tensors[table] = _refitted(
            other.tensors[table], model.tensors[EMBEDDING if table == EMBEDDING else model.head_name]
        )
    for key in sorted((model.tensors.keys() | other.tensors.keys()) - {HEAD}):
        if key not in model.tensors or key not in other.tensors or model.tensors[key].shape != other.tensors[key].shape:
            raise InputError(f"{name} is not a form of {model.name}: they differ in the tensor {key}")
    other.architecture = replace(other.architecture, vocabulary=sizes)
    other = channel_order.in_order(other, model.channel_order)
    label = name + WEIGHTS_ONLY if other.quantizes_more else name
    return Configuration(f"against={label}", {"weights": label}, (), {"plan": name}, other)


def compared_tensors(model: Model) -> list[str]:
    return [*(name for name, tensor in model.tensors.items() if len(tensor.shape) == 2 and name != HEAD), HEAD]


def by_tensor(model: Model, other: Model) -> dict[str, Any]:
    sqnr, bits = [], []
    for name in compared_tensors(model):
        ours, theirs = (own.tensors[own.head_name if name == HEAD else name] for own in (model, other))
        slab = max(SLAB_VALUES // ours.shape[1], 1)
        slabs = (
            [to_device(t.rows(i, min(i + slab, t.shape[0]))) for t in (ours, theirs)]
            for i in range(0, ours.shape[0], slab)
        )
        _, signal, error, *_ = np.array([metrics.tally(x, y) for x, y in slabs], np.float64).sum(0)
        sqnr.append(metrics.decibels(signal, error))
        bits.append(theirs.bits)
    return {"checkpoint_sqnr": np.array(sqnr), "checkpoint_bits": np.array(bits, float)}
