"""GGUF files for llama.cpp and its ROCmFPX fork."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from mxlab.bundle import bundled
from mxlab.checkpoints import gguf_files, safetensors_files
from mxlab.engine.quantizers import Quantizers
from mxlab.errors import InputError
from mxlab.exports import tensors
from mxlab.formats.arithmetic import CompressedTensors
from mxlab.formats.catalogue import CATALOGUE
from mxlab.formats.geometry import Geometry
from mxlab.formats.layouts import Layout
from mxlab.models import families, gguf_layout, gguf_tokenizer, rope
from mxlab.models.model import Model
from mxlab.plans.steps import Step
from mxlab.recipes.recipe import Recipe

TARGET = "llama.cpp"
_ROCM_IDS = {CATALOGUE[name].format.ggml: type_id for type_id, name in gguf_files.ROCM_TYPES.items()}
_PLAIN_IDS = {np.dtype(dtype).name: type_id for type_id, dtype in gguf_files.PLAIN_TYPES.items()}
_CASTS = {"f16": "float16", "bf16": "bfloat16"}
_FILE_TYPES = {"Q4_K": "MOSTLY_Q4_K_S", "Q5_K": "MOSTLY_Q5_K_S", "MXFP4": "MOSTLY_MXFP4_MOE", "F32": "ALL_F32"}
_ROCM_FILE_TYPES = {100: 100, 101: 103}
_MODULES = {module: name for name, module in (gguf_layout.OUTER_NAMES | gguf_layout.LAYER_NAMES).items()}


def type_id(recipe: Recipe, width: int) -> int:
    """The ggml type that stores rows of `width` values under the recipe."""
    fmt = recipe.format
    tensors.check_basis(recipe, TARGET)
    if not (fmt.fields or fmt.tensor_scale) and str(fmt.element) in _CASTS:
        return _PLAIN_IDS[_CASTS[str(fmt.element)]]
    if fmt.ggml is None or isinstance(getattr(fmt.scheme, "arithmetic", None), CompressedTensors):
        raise InputError(f"GGUF has no type for {recipe.text!r}")
    if width % (block := fmt.tile(0)[1] * fmt.ggml.blocks):
        raise InputError(
            f"GGUF's {fmt.ggml.name} needs rows of a multiple of {block} values, and this model has rows of {width}"
        )
    return _ROCM_IDS.get(fmt.ggml) or gguf.GGMLQuantizationType[fmt.ggml.name]


def _stored_name(name: str) -> str:
    module, _, kind = name.rpartition(".")
    if not module.startswith("layers."):
        return f"{_MODULES[module]}.{kind}"
    _, index, module = module.split(".", 2)
    return f"blk.{index}.{_MODULES[module]}.{kind}"


def _in_file_order(model: Model, kind: str, name: str, rows: np.ndarray) -> np.ndarray:
    size = model.architecture.attention(0).head_size
    is_paired = kind == "llama" and (".q_proj." in name or ".k_proj." in name)
    return rows[gguf_layout.paired_rows(len(rows) // size, size)] if is_paired else rows


def _add_settings(writer: gguf.GGUFWriter, model: Model) -> np.ndarray | None:
    """Returns the divisors of RoPE's frequencies, if the file needs them."""
    architecture, attention = model.architecture, model.architecture.attention(0)
    config = safetensors_files.read_json(model.path / "config.json")
    settings = families.rope_settings({**config, "max_position_embeddings": architecture.max_context})
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if architecture.activation != "silu" or any(
        layer.attention and layer.attention.window for layer in architecture.layers
    ):
        raise InputError(f"{TARGET} runs this family only with SiLU and without a sliding window")
    if architecture.family == "qwen2" and attention.heads * attention.head_size != architecture.width:
        raise InputError(f"{TARGET} runs qwen2 only with heads that add up to the model's width")
    unstored = {"mscale", "mscale_all_dim", "attention_factor", "truncate"} & set(settings)
    if unstored or (kind in ("llama3", "proportional") and architecture.family != "llama"):
        raise InputError(f"{TARGET} can't run this model's RoPE scaling ({', '.join([kind, *unstored])})")
    values = {
        "context_length": architecture.max_context,
        "embedding_length": architecture.width,
        "block_count": len(architecture.layers),
        "feed_forward_length": architecture.layers[0].mlp_width,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        **dict.fromkeys(
            ("attention.key_length", "attention.value_length", "rope.dimension_count"), attention.head_size
        ),
        "attention.layer_norm_rms_epsilon": float(architecture.epsilon),
        "rope.freq_base": float(settings["rope_theta"]),
    }
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        values |= {
            key: float(settings[name])
            for key, name in gguf_layout.ROPE_SETTINGS.items()
            if name in ("factor", "beta_fast", "beta_slow") and settings.get(name)
        }
        values["rope.scaling.original_context_length"] = int(settings["original_max_position_embeddings"])
    for key, value in values.items():
        (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(f"{writer.arch}.{key}", value)
    plain = rope.from_settings({"rope_theta": settings["rope_theta"]}, attention.head_size).frequencies
    assert attention.rope
    return (
        np.divide(plain, attention.rope.frequencies, dtype=np.float32) if kind in ("llama3", "proportional") else None
    )


def _add_tokenizer(writer: gguf.GGUFWriter, model: Model) -> None:
    sample = bundled("data/evaluation.txt").read_text("utf-8")
    metadata = gguf_tokenizer.to_metadata(model.tokenizer, model.architecture.vocabulary, sample)
    # The library reads the special tokens and the chat template, and logs each of them.
    logging.getLogger("gguf").setLevel(logging.ERROR)
    gguf.SpecialVocab(model.path, n_vocab=model.architecture.vocabulary).add_to_gguf(writer, quiet=True)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)


def _copy_metadata(writer: gguf.GGUFWriter, path: Path) -> np.ndarray | None:
    contents = gguf_files.open_gguf(path)
    prefix = contents.metadata["general.architecture"] + "."
    for key, value in contents.metadata.items():
        if (
            not key.startswith(("split.", "quantize.", "general.a", "general.file_type", "general.quantization"))
            and value != []
        ):
            renamed = f"{writer.arch}.{key.removeprefix(prefix)}" if key.startswith(prefix) else key
            writer.add_key_value(renamed, value, *map(gguf.GGUFValueType, contents.types[key]))
    return contents.tensors["rope_freqs.weight"].read() if "rope_freqs.weight" in contents.tensors else None


def _file_type(ids: list[int]) -> int:
    common = Counter(ids).most_common(1)[0][0]
    if common in gguf_files.ROCM_TYPES:
        return _ROCM_FILE_TYPES.get(common, gguf.LlamaFileType.GUESSED)
    name = gguf.GGMLQuantizationType(common).name
    return getattr(gguf.LlamaFileType, _FILE_TYPES.get(name, f"MOSTLY_{name}"), gguf.LlamaFileType.GUESSED)


def _architecture_name(model: Model, steps: Mapping[str, Step]) -> str:
    """llama.cpp (build 9222) ignores an MLP's tensor scales under "qwen2", and applies them after a bias.

    Qwen2 is Llama with biases in attention, so it can go by that name.
    """
    scaled = [name for name, step in steps.items() if step.recipe.format.tensor_scale and ".mlp." in name]
    if any(name.removesuffix("weight") + "bias" in model.tensors for name in scaled):
        raise InputError(f"{TARGET} misapplies a tensor scale beside an MLP's bias; add tensor_scale=none")
    return "llama" if scaled and model.architecture.family == "qwen2" else model.architecture.family


def prepare(quantizers: Quantizers, steps: Mapping[str, Step]) -> Callable[[Path], Iterator[None]]:
    """Check everything, and return the function that writes, yielding after each tensor."""
    model = quantizers.model
    writer = gguf.GGUFWriter(None, _architecture_name(model, steps))
    if model.path.is_file():
        divisors = _copy_metadata(writer, model.path)
    else:
        divisors = _add_settings(writer, model)
        _add_tokenizer(writer, model)
    ids = {}

    def declare(name: str, shape: tuple[int, ...], size: int, kind: Any = 0) -> None:
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)

    for name in tensors.in_layer_order(model):
        tensor, stored = model.tensors[name], _stored_name(name)
        if name not in steps:
            ids[name] = _PLAIN_IDS.get(tensor.kind, 0) * (len(tensor.shape) > 1)
            declare(stored, tensor.shape, tensor.size * np.dtype(gguf_files.PLAIN_TYPES[ids[name]]).itemsize, ids[name])
            continue
        ids[name], fmt = type_id(steps[name].recipe, tensor.shape[1]), steps[name].recipe.format
        declare(stored, tensor.shape, Geometry(fmt, tensor.shape).block_bits // 8, ids[name])
        if fmt.tensor_scale:
            if steps[name].site != "weights":
                raise InputError(f"{TARGET} has no tensor scale for the {steps[name].site}; add tensor_scale=none")
            declare(stored.removesuffix("weight") + "scale", (1,), 4)
    if divisors is not None:
        declare("rope_freqs.weight", divisors.shape, divisors.nbytes)
    writer.add_file_type(_file_type([ids[name] for name in steps]))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    def write(path: Path) -> Iterator[None]:
        writer.write_header_to_file(path)
        try:
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, kind in ids.items():
                for data in _tensor_data(quantizers, writer.arch, name, steps.get(name), kind):
                    writer.write_tensor_data(np.ascontiguousarray(data).view(np.uint8))
                yield
            if divisors is not None:
                writer.write_tensor_data(divisors)
        finally:
            writer.close()

    return write


def _tensor_data(quantizers: Quantizers, architecture: str, name: str, step: Step | None, kind: int) -> list[Any]:
    model, tensor = quantizers.model, quantizers.model.tensors[name]
    if step is None:
        return [
            _in_file_order(model, architecture, name, tensor.read().astype(gguf_files.PLAIN_TYPES[kind], copy=False))
        ]
    fmt = step.recipe.format
    packed = Layout(Geometry(fmt, tensor.shape), "ggml" if fmt.ggml else None).pack(
        tensors.codes(quantizers, name, step)
    )
    rows, scale = np.split(np.frombuffer(packed, np.uint8), [len(packed) - 4 * fmt.tensor_scale])
    return [_in_file_order(model, architecture, name, rows.reshape(tensor.shape[0], -1)), *[scale] * fmt.tensor_scale]
