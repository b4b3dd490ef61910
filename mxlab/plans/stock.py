"""The types that a GGUF file's tensors may take, and how long llama.cpp takes to multiply by each."""

from typing import NamedTuple


class Times(NamedTuple):
    """Picoseconds a weight while generating on one x86 machine, by the instructions that llama.cpp was built with."""

    avx2: int
    sse3: int


GGML = {
    "q2_k": Times(49, 482),
    "q3_k": Times(78, 423),
    "ggml_mxfp4": Times(60, 449),
    "iq4_xs": Times(59, 441),
    "iq4_nl": Times(57, 437),
    "q4_0": Times(57, 456),
    "q4_k": Times(54, 400),
    "q4_1": Times(71, 383),
    "q5_0": Times(79, 719),
    "q5_k": Times(67, 411),
    "q5_1": Times(83, 668),
    "q6_k": Times(66, 405),
    "q8_0": Times(70, 95),
    "f16": Times(90, 436),
}
# iq4_nl beats q4_0 at the same size.
WORTH_MEASURING = [name for name in GGML if name not in ("q4_0", "f16")]
ROCM = ("rocmfp4_fast", "rocmfp4", "rocmfp6", "rocmfp8", "f16")
# How much longer than the plain mix a choice of types may take.
SLOWEST = 1.1


def best_recipe(name: str) -> str:
    return name if name == "f16" else f"{name}:scale=mse:guided"
