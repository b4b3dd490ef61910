"""Capturing a model's real tensors, in the form that `compare` takes."""

import os
from typing import Any

import ml_dtypes
import numpy as np
from jax import Array

from mxlab import files, text
from mxlab.checkpoints import safetensors_files
from mxlab.engine import memory
from mxlab.engine.setup import Setup, find_devices
from mxlab.errors import InputError
from mxlab.models import decoder, special_tokens
from mxlab.models.architecture import Architecture
from mxlab.models.model import open_model
from mxlab.options import CaptureOptions
from mxlab.plans.rules import number_set
from mxlab.strings import name_matches

FORMAT_VERSION = 1


class _Recording(decoder.Block):
    def __init__(self, setup: Setup, index: int, parts: dict[str, list[np.ndarray]], dtype: Any) -> None:
        super().__init__(setup.model, index)
        self.parts, self.stored_type = parts, dtype

    def tap(self, site: str, name: str, x: Array, tokens: np.ndarray | None = None) -> Array:
        if (key := f"layers.{self.index}.{decoder.tensor_name(site, name)}") in self.parts:
            self.parts[key].append(np.asarray(x if tokens is None else x[: len(tokens)]).astype(self.stored_type))
        return x


def _on_offer(architecture: Architecture, index: int, tokens: int) -> dict[str, int]:
    """A layer's tensors, and at most how many values each holds."""
    layer, sizes = architecture.layers[index], {}
    if layer.attention:
        sizes["q"] = tokens * layer.attention.heads * layer.attention.head_size
    if layer.cache:
        sizes |= dict.fromkeys(("k", "v", "k_before_rope"), tokens * layer.cache.kv_heads * layer.cache.head_size)
    for group, shapes in architecture.linears(index).items():
        share = layer.experts.active / layer.experts.count if layer.experts and ".experts." in group else 1
        sizes[group] = round(share * tokens * next(iter(shapes.values()))[1])
        sizes |= {f"{name}.weight": rows * columns for name, (rows, columns) in shapes.items()}
    return {f"layers.{index}.{name}": size for name, size in sizes.items()}


def _wanted(architecture: Architecture, options: CaptureOptions) -> dict[str, int]:
    count, tokens = len(architecture.layers), options.chunks * options.context
    layers = sorted(number_set("layers", options.layers, count)) if options.layers else range(count)
    offered = {name: size for index in layers for name, size in _on_offer(architecture, index, tokens).items()}
    chosen = set() if options.tensors else {name for name in offered if not name.endswith((".weight", "_rope"))}
    for pattern in options.tensors:
        if not (matching := {name for name in offered if name_matches(name, pattern)}):
            names = dict.fromkeys(name.split(".", 2)[2] for name in offered if ".experts." not in name)
            raise InputError(f"no tensor matches {pattern!r}; choose from {', '.join(names)}")
        chosen |= matching
    return {name: size for name, size in offered.items() if name in chosen}


def capture(model: str | os.PathLike[str] | None = None, /, **given: Any) -> dict[str, np.ndarray]:
    """Q and K after RoPE and V, as [chunks, tokens, heads, channels], and the linear layers' inputs, by name.

    The options are those of `mxlab capture`. With `out`, the tensors are also saved as safetensors.
    """
    options = CaptureOptions.parse({"model": model, **given})
    if options.out and not options.out.endswith(".safetensors"):
        raise InputError(f"a capture is a .safetensors file, and {options.out} isn't named so")
    setup = Setup(open_model(options.model), devices=find_devices(options.device), quiet=options.quiet)
    bos = special_tokens.bos(setup.model, options.bos)
    chunks = text.evaluation_chunks(setup.model, options.text, options.context, options.chunks, bos)
    sizes, dtype = _wanted(setup.model.architecture, options), np.dtype(getattr(ml_dtypes, options.store, np.float32))
    needed = memory.Need(host=2 * dtype.itemsize * sum(sizes.values())) + memory.needed_bytes(setup, chunks.shape, None)
    memory.require(setup, needed, "lower chunks or context, or choose fewer layers or tensors")
    path = files.new_file(options.out) if options.out else None
    parts = {
        name: [setup.model.tensors[name].read().astype(dtype)] if name.endswith(".weight") else [] for name in sizes
    }
    depth = max((int(name.split(".")[1]) + 1 for name in sizes if not parts[name]), default=0)
    with setup.working("capturing", depth * len(setup.batches(chunks))) as bar:
        for _, batch in setup.batches(chunks):
            state = decoder.embed(setup.model, batch)
            for index in range(depth):
                state = _Recording(setup, index, parts, dtype)(state)
                bar.update()
    tensors = {name: np.ascontiguousarray(np.concatenate(own)) for name in sizes if (own := parts.pop(name))}
    setup.model.check_unchanged()
    if path:
        provenance = {"command": options.command("capture"), "model_revision": setup.model.revision}
        provenance |= {"baseline": setup.model.baseline}
        provenance |= {"token_hash": text.token_hash(chunks), "format_version": str(FORMAT_VERSION)}
        with files.replacing(path) as temporary:
            safetensors_files.write_file(temporary, tensors, provenance)
    return tensors
