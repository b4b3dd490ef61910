"""A model: its architecture, its lazy tensors and its tokenizer."""

import functools
import hashlib
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from jax import Array

from mxlab import files
from mxlab.checkpoints import gguf_files, quantized, safetensors_files, source
from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError
from mxlab.models import families, gguf_layout, gguf_settings, gguf_tokenizer, naming
from mxlab.models.architecture import EMBEDDING, HEAD, Architecture
from mxlab.models.resident import Resident

# What a model keeps of its weights, unless a run gives it a budget.
RESIDENT_BYTES = 2**30
_READER = ThreadPoolExecutor(1, "mxlab-read")


def to_device(values: np.ndarray) -> Array:
    return jax.device_put(values).astype(jnp.float32)


@dataclass(eq=False)
class Model:
    """`quantizes_more` marks a checkpoint that also asks for quantized activations, which its weights don't show.

    `stamps` has each file as it was when opened. `metadata` and `header_bytes` are a GGUF file's, and
    `chosen_shards` names the shard of any tensor that stands in several. `channel_order` is as that module has it.
    """

    name: str
    path: Path
    files: list[Path]
    architecture: Architecture
    tensors: dict[str, Tensor]
    load_tokenizer: Callable[[], tokenizers.Tokenizer]
    quantizes_more: bool = False
    stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    header_bytes: int = 0
    chosen_shards: dict[str, str] = field(default_factory=dict)
    channel_order: tuple[int, ...] = ()
    resident: Resident = field(default_factory=lambda: Resident(lambda: RESIDENT_BYTES), init=False)
    _reading: dict[str, Future[np.ndarray]] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = self.load_tokenizer()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # their text is then plain text, as in llama-perplexity
        return tokenizer

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and of what the settings mean."""
        parts = [source.content_hash(self.files), self.architecture, *sorted(self.chosen_shards.items())]
        self.check_unchanged()
        return hashlib.sha256(" ".join(map(str, [*parts, *self.channel_order])).encode()).hexdigest()

    def check_unchanged(self) -> None:
        for path, stamp in self.stamps.items():
            files.check_unchanged(path, stamp)

    @functools.cached_property
    def quantized_as(self) -> list[str]:
        """The types of the tensors that the checkpoint holds quantized, the commonest first."""
        values = Counter[str]()
        for tensor in self.tensors.values():
            if tensor.is_quantized:
                values[tensor.kind] += tensor.size
        return [kind for kind, _ in values.most_common()]

    @property
    def baseline(self) -> str:
        """What other configurations are compared with, in words."""
        return f"already {', '.join(self.quantized_as)}" if self.quantized_as else "unquantized"

    @functools.cached_property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def revision(self) -> str:
        return source.revision(self.path)

    @property
    def head_name(self) -> str:
        return EMBEDDING if self.architecture.tied else HEAD

    def load(self, name: str) -> Array:
        def fetch() -> Array:
            return to_device(self._reading.pop(name).result() if name in self._reading else self.tensors[name].read())

        return self.resident.get(name, fetch)

    def read_ahead(self, layer: int) -> None:
        """Start reading a layer while the one before it computes. Experts wait until a token chooses them."""
        self._reading = {name: read for name, read in self._reading.items() if name.startswith(f"layers.{layer - 1}.")}
        if layer < len(self.architecture.layers):
            names = (
                f"layers.{layer}.{name}" for name in self.architecture.layer_tensors(layer) if ".experts." not in name
            )
            self._reading |= {n: _READER.submit(self.tensors[n].read) for n in names if n not in self.resident.entries}

    def optional(self, name: str) -> Array | None:
        return self.load(name) if name in self.tensors else None

    def load_rows(self, name: str, start: int, stop: int) -> Array:
        return self.resident.get((name, start, stop), lambda: to_device(self.tensors[name].rows(start, stop)))


def _read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise InputError(f"{path.parent} has no tokenizer.json")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a tokenizer: {error}") from None


def _read_settings(folder: Path) -> tuple[Architecture, dict[str, Any]]:
    """The architecture, and how the checkpoint is quantized if it is."""
    config, modelopt = safetensors_files.read_json(folder / "config.json"), folder / "hf_quant_config.json"
    architecture = families.from_config(config)
    quantization = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not quantization and modelopt.is_file():
        quantization = safetensors_files.read_json(modelopt).get("quantization")
    if quantization:
        quantized.check_settings(quantization)
    return architecture, quantization or {}


def _open_gguf(name: str, path: Path) -> Model:
    contents = gguf_files.open_gguf(path)
    stamps = {file: files.stamp(file) for file in contents.files}
    architecture, tensors = gguf_layout.decoder_form(contents)
    tokenizer = functools.partial(gguf_tokenizer.from_metadata, contents.metadata)
    more = quantized.quantizes_more({}, contents.tensors)
    return Model(
        name,
        path,
        contents.files,
        architecture,
        tensors,
        tokenizer,
        more,
        stamps,
        contents.metadata,
        contents.header_bytes,
        channel_order=gguf_settings.channel_order(contents.metadata),
    )


def _open_folder(name: str, path: Path) -> Model:
    stamps = {path / file: files.stamp(path / file) for file in source.SETTINGS_FILES if (path / file).exists()}
    (architecture, quantization), shards = _read_settings(path), safetensors_files.weight_files(path)
    stamps |= {shard: files.stamp(shard) for shard in shards}
    stored, chosen = safetensors_files.open_folder(path)
    tensors = naming.decoder_tensors(architecture, quantized.decoded(quantization, stored))
    config = families.text_settings(safetensors_files.read_json(path / "config.json"))
    for key in tensors:
        if key.endswith(".bias") and not families.reads_bias(config, key):
            raise InputError(f"the checkpoint has the tensor {key}, which its config.json makes transformers ignore")
    tokenizer = functools.partial(_read_tokenizer, path / "tokenizer.json")
    more = quantized.quantizes_more(quantization, stored)
    return Model(name, path, shards, architecture, tensors, tokenizer, more, stamps, chosen_shards=chosen)


def stored_tensors(folder: Path) -> dict[str, Tensor]:
    """All of a folder's tensors under their own names, with packed ones decoded."""
    return quantized.decoded(_read_settings(folder)[1], safetensors_files.open_folder(folder)[0])


def open_model(model: str | os.PathLike[str]) -> Model:
    """A hub id, a folder of safetensors, or a GGUF file. Weights stay on disk until they are used."""
    name = os.fspath(model)
    path = source.locate(name, _read_settings)
    opened = _open_gguf(name, path) if path.is_file() else _open_folder(name, path)
    architecture, tensors = opened.architecture, opened.tensors
    if architecture.tied and HEAD in tensors:
        if EMBEDDING not in tensors:
            tensors[EMBEDDING] = tensors.pop(HEAD)
        elif not _same_values(tensors[HEAD], tensors[EMBEDDING]):
            architecture = replace(architecture, tied=False)
    return replace(opened, architecture=architecture, tensors=naming.checked(architecture, tensors))


def open_architecture(model: str) -> Architecture:
    """For a hub model, from its settings alone."""
    path = source.locate_settings(model)
    return open_model(model).architecture if path == Path(model).expanduser() else _read_settings(path)[0]


def _same_values(first: Tensor, second: Tensor) -> bool:
    starts = range(0, first.shape[0], 4096)
    return all(np.array_equal(first.rows(i, i + 4096), second.rows(i, i + 4096)) for i in starts)
