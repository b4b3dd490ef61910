"""Other tools' round trips. Each maker gives a function of no arguments, or None without the tool or the format."""

import ctypes
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import gguf
import jax
import numpy as np

GGML_NAMES = {"mxfp4": "mxfp4", "ggml_mxfp4": "mxfp4", "nvfp4": "nvfp4", "ggml_nvfp4": "nvfp4"}
GGML_NAMES |= {name: name for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl")}
GGML_NAMES |= {f"q{bits}_k": f"q{bits}_K" for bits in (4, 5, 6)}
_THREADS = ThreadPoolExecutor(2)


def installed(name):
    return importlib.util.find_spec(name) is not None


def torch_device():
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def qwix(name, x):
    kind, block = {"mxfp4": ("mxfp4", 32), "mxfp8_e4m3": ("mxfp8", 32), "nvfp4": ("nvfp4", 16)}.get(name, (None, 1))
    if not (kind and installed("qwix")) or x.shape[1] % block:
        return None
    from qwix._src.core import qarray

    how, held = qarray.HowToQuantize(qtype=kind, channelwise_axes=[0], tiled_axes={1: block}), jax.device_put(x)
    round_trip = jax.jit(lambda x: qarray.dequantize(qarray.quantize(x, how)))
    return lambda: round_trip(held)


def torchao_round_trip(name):
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    def two_level(x):
        scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
        return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(torch.float32)

    elements = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8_e4m3": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}
    elements |= {"mxfp6_e2m3": "fp6_e2m3", "mxfp6_e3m2": "fp6_e3m2"}
    if name not in elements:
        return two_level if name == "nvfp4" else None
    return lambda x: mx_tensor.to_dtype(
        *mx_tensor.to_mx(x, elements[name], 32)[::-1], elements[name], 32, torch.float32
    )


def torchao(name, x):
    if not installed("torchao") or x.shape[1] % 32 or not (round_trip := torchao_round_trip(name)):
        return None
    import torch

    held = torch.from_numpy(x).to(torch_device())
    if not held.is_cuda:
        return lambda: round_trip(held)
    compiled = torch.compile(round_trip)
    return lambda: (compiled(held), torch.cuda.synchronize())


def gguf_package(name, x):
    if name not in ("mxfp4", "ggml_mxfp4", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0") or x.shape[1] % 32:
        return None
    kind = gguf.GGMLQuantizationType[GGML_NAMES[name].upper()]
    return lambda: gguf.dequantize(gguf.quantize(x, kind), kind)


def ggml_c(library, name, x):
    """On two threads, into a fresh array as every other tool does."""
    if not library or name not in GGML_NAMES:
        return None
    kind, ggml = gguf.GGMLQuantizationType[GGML_NAMES[name].upper()], ctypes.CDLL(library)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    if x.shape[1] % block or len(x) % 2:
        return None
    encode, decode = ggml.ggml_quantize_chunk, ggml[f"dequantize_row_{GGML_NAMES[name]}"]
    encode.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    decode.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]

    def half(source, target):
        packed = np.empty(source.size // block * size, np.uint8)
        encode(kind, source.ctypes.data, packed.ctypes.data, 0, *source.shape, None)
        decode(packed.ctypes.data, target.ctypes.data, source.size)

    def both():
        y = np.empty_like(x)
        list(_THREADS.map(half, np.split(x, 2), np.split(y, 2)))

    return both


class Transformers:
    """The usual way to measure a configuration: transformers, with torchao rounding the cache."""

    def __init__(self, model, chunks):
        import torch
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(torch_device())
        self.chunks = torch.tensor(chunks, device=torch_device()).long()
        self.baseline = [self._log_probabilities(chunk, {}, ()) for chunk in self.chunks]

    def _log_probabilities(self, chunk, recipes, layers):
        import torch
        import transformers

        class Cache(transformers.DynamicCache):
            def update(self, k, v, layer, *arguments, **options):
                if recipes and (not layers or layer in layers):
                    k, v = (torchao_round_trip(recipes[site])(x.contiguous()) for site, x in {"k": k, "v": v}.items())
                return super().update(k, v, layer, *arguments, **options)

        with torch.inference_mode():
            cache = Cache(config=self.model.config)
            return (
                self.model(input_ids=chunk[None], cache=cache, logits_to_keep=len(chunk) // 2)
                .logits[0, :-1]
                .log_softmax(-1)
            )

    def kl(self, recipes, layers=()):
        pairs = (
            (p, self._log_probabilities(chunk, recipes, layers))
            for p, chunk in zip(self.baseline, self.chunks, strict=True)
        )
        return np.mean([float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs])
