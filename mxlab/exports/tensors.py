"""What both targets share: which steps a file can hold, and each tensor's codes."""

import re

import jax
import numpy as np

from mxlab.checkpoints.tensor import Tensor
from mxlab.engine.quantizers import Quantizers
from mxlab.errors import InputError
from mxlab.formats import codec
from mxlab.models import decoder
from mxlab.models.architecture import EMBEDDING, HEAD
from mxlab.models.model import Model
from mxlab.plans.steps import Configuration, Step
from mxlab.recipes.recipe import Recipe

FAMILIES = ("llama", "qwen2", "qwen3")


def check_basis(recipe: Recipe, target: str) -> None:
    shaping = recipe.shaping
    used = {
        "wush": shaping.wush,
        "rotate": shaping.basis.rotate,
        "smooth": shaping.smooth is not None,
        "awq": shaping.awq,
    }
    for name in (name for name, is_used in used.items() if is_used):
        raise InputError(
            f"{target} can't run the step {name} of {recipe.text!r}: it needs the layer's input transformed"
        )


def by_tensor(model: Model, configuration: Configuration, target: str) -> dict[str, Step | None]:
    """The file's tensors with their steps, those that share calibration together.

    A tied head is its embedding, unless their recipes differ.
    """
    if model.architecture.family not in FAMILIES:
        raise InputError(
            f"export covers the families {', '.join(FAMILIES)}, and this model is {model.architecture.family}"
        )
    places = {name.removesuffix(".weight"): index for index, name in enumerate(model.architecture.tensors())}
    found: dict[str, Step | None] = dict.fromkeys(sorted(model.tensors, key=lambda n: places[n.rpartition(".")[0]]))
    found.setdefault(HEAD)
    for step in configuration.steps:
        if step.site not in ("weights", "embedding", "head"):
            raise InputError(f"{target} can't store the step {step.site}={step.recipe}: a file holds only weights")
        check_basis(step.recipe, target)
        found[{"embedding": EMBEDDING, "head": HEAD}.get(step.site, f"layers.{step.layer}.{step.name}.weight")] = step
    if model.architecture.tied and configuration.has_one_table:
        del found[HEAD]
    for name in found:
        if found[name] is None and (tensor := source(model, name)).is_quantized and model.path.is_dir():
            raise InputError(f"export can't carry over {name}, which is packed as {tensor.kind}; give it a recipe")
    return found


def source(model: Model, name: str) -> Tensor:
    return model.tensors[model.head_name if name == HEAD else name]


def check_biases(model: Model, target: str) -> None:
    """Both engines give the Qwen families biases on Q, K and V alone."""
    for name in model.tensors:
        if name.endswith(".bias") and model.architecture.family != "llama" and not re.search(r"\.[qkv]_proj\.", name):
            raise InputError(f"{target} has no place for the tensor {name} in a {model.architecture.family} model")


def codes(quantizers: Quantizers, name: str, step: Step) -> codec.Encoded:
    """The very codes that a sweep measures."""
    fmt = step.recipe.format
    if step.site == "weights":
        encoded = quantizers.encoded(step)[0]
        finite = np.isfinite(codec.decode(fmt, encoded, quantizers.model.tensors[name].shape)).all()
    else:
        spans = list(decoder.vocabulary_slices(quantizers.model))
        parts = [
            codec.encode(fmt, quantizers.table_rows(step)(*span), quantizers.table_guide(step, span[0]))
            for span in spans
        ]
        encoded = jax.tree.map(lambda *pieces: np.concatenate(pieces) if pieces[0].ndim else pieces[0], *parts)
        finite = all(np.isfinite(quantizers.table_slice(step, *span).values).all() for span in spans)
    if not finite:
        raise InputError(f"{name} holds NaN or Inf under {step.recipe.text!r}, so nothing was written")
    return encoded
