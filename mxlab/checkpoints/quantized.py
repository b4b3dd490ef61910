"""Quantized safetensors: gpt-oss's MXFP4, and NVFP4, MXFP4 and FP8 from ModelOpt and compressed-tensors."""

import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.checkpoints.tensor import Tensor
from mxlab.errors import InputError
from mxlab.formats import exact
from mxlab.formats.grids import E2M1, E4M3, E5M2, E8M0

METHODS = ("mxfp4", "modelopt", "compressed-tensors", "fp8")
_ELEMENTS = {"float8_e4m3fn": E4M3, "float8_e5m2": E5M2, "uint8": E2M1}
_RUN_TIME_SCALES = re.compile(r"\.(input_scale|input_global_scale|output_scale|[kvq]_scale|prob_scale)$")


def check_settings(settings: Mapping[str, Any]) -> None:
    """`settings` is config.json's quantization_config, or hf_quant_config.json's quantization."""
    method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)
    if method not in METHODS:
        raise InputError(f"the quantization method {method!r} is not implemented; mxlab reads {', '.join(METHODS)}")
    algorithm = str(settings.get("quant_algo") or settings.get("format") or "")
    if re.search("awq|int[48]|^pack-quantized|^int-|marlin|svd", algorithm.lower()):
        raise InputError(f"the quantization {algorithm!r} is not implemented; mxlab reads MXFP4, NVFP4 and FP8")
    for key in ("transform_config", "sparsity_config"):
        if settings.get(key) and settings[key].get("format") != "dense":
            raise InputError(f"the quantization setting {key} is not implemented")


def quantizes_more(settings: Mapping[str, Any], stored: Mapping[str, Tensor]) -> bool:
    """Whether the checkpoint also asks an engine to quantize activations or the cache."""
    declared = r'"(input_activations|kv_cache_scheme|kv_cache_quant_algo|activation_scheme)": (?!null)'
    return bool(re.search(declared, json.dumps(settings))) or any(map(_RUN_TIME_SCALES.search, stored))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _values(
    kind: str, exponents: bool, run: int, codes: Array, scales: Array, multiplier: Array, divisor: Array
) -> Array:
    codes = codes.astype(jnp.int32)
    if kind == "uint8":
        codes = jnp.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    steps = exact.divide((E8M0.decode(scales.astype(jnp.int32)) if exponents else scales) * multiplier, divisor)
    return _ELEMENTS[kind].decode(codes) * steps.repeat(run, -1)[..., : codes.shape[-1]]


def _scaled(name: str, codes: Tensor, scales: Tensor, factors: list[Tensor | None], tile: Any) -> Tensor:
    """Codes [..., rows, columns] under scales for the tensor, each row, each run in a row, or each tile."""
    paired, exponents = codes.kind == "uint8", scales.kind in ("uint8", "float8_e8m0fnu")
    shape = (*codes.shape[:-1], codes.shape[-1] * (1 + paired))
    grid = scales.shape + (1,) * (len(shape) - len(scales.shape))
    spans = [length // count if length % count == 0 else 0 for length, count in zip(shape, grid, strict=False)]
    if tile and len(shape) == 2 and grid == tuple(-(-length // span) for length, span in zip(shape, tile, strict=True)):
        spans = list(tile)
    if (
        codes.kind not in _ELEMENTS
        or len(grid) != len(shape)
        or not all(spans)
        or any(f and f.size != 1 for f in factors)
    ):
        raise InputError(
            f"the quantized tensor {name}, {codes.kind} {codes.shape} with scales {scales.shape}, is not implemented"
        )

    def rows(start: int, stop: int) -> np.ndarray:
        own = np.arange(start, min(stop, shape[0])) // spans[0]
        table = (scales.rows(own[0], own[-1] + 1) if scales.shape else scales.read()).reshape(-1, *grid[1:])[
            own - own[0]
        ]
        table = table.repeat(spans[1], 1) if len(shape) == 3 else table
        table = table.view(np.uint8) if exponents else table.astype(np.float32)
        numbers = [np.float32(factor.read().item() if factor else 1) for factor in factors]
        return np.asarray(
            _values(codes.kind, exponents, spans[-1], codes.rows(start, stop).view(np.uint8), table, *numbers)
        )

    bits = sum(part.size * part.bits for part in (codes, scales, *factors) if part) / np.prod(shape)
    return Tensor(shape, rows, float(bits), ("mxfp4" if exponents else "nvfp4") if paired else "fp8")


def _tile(settings: Mapping[str, Any]) -> Any:
    groups = (settings.get("config_groups") or {}).values()
    tiles = [
        settings.get("weight_block_size"),
        *((group.get("weights") or {}).get("block_structure") for group in groups),
    ]
    return next(filter(None, tiles), None)


def decoded(settings: Mapping[str, Any], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The checkpoint's tensors, with each weight's codes and scales joined into one."""
    if not settings:
        return dict(stored)
    tensors = {name: tensor for name, tensor in stored.items() if not _RUN_TIME_SCALES.search(name)}
    for name in list(tensors):
        if name.endswith("_blocks") and (stem := name.removesuffix("_blocks")) + "_scales" in tensors:
            blocks = tensors.pop(name)
            tensors[stem] = _scaled(
                stem,
                blocks.reshaped((*blocks.shape[:-2], math.prod(blocks.shape[-2:]))),
                tensors.pop(f"{stem}_scales"),
                [None, None],
                None,
            )
        elif match := re.fullmatch(r"(.*(?:weight|_proj))_scale(_inv)?", name):
            stem = match[1]
            codes = tensors.pop(f"{stem}_packed", None) or tensors.pop(stem, None)
            if codes is None:
                raise InputError(f"the checkpoint has {name} but not its weight")
            # ModelOpt's tensor scale multiplies, and compressed-tensors' divides.
            factors = [tensors.pop(f"{stem}_{part}", None) for part in ("scale_2", "global_scale")]
            if codes.kind == "uint8" and tensors[name].kind == "float8_e4m3fn" and not any(factors):
                raise InputError(f"the NVFP4 weight {stem} lacks its tensor scale")
            tensors[stem] = _scaled(stem, codes, tensors.pop(name), factors, _tile(settings))
    return tensors
