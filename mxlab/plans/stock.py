"""The types that a GGUF file's tensors may take, and how long llama.cpp takes to multiply by each."""

GGML = (
    "q2_k",
    "q3_k",
    "ggml_mxfp4",
    "iq4_xs",
    "iq4_nl",
    "q4_0",
    "q4_k",
    "q4_1",
    "q5_0",
    "q5_k",
    "q5_1",
    "q6_k",
    "q8_0",
    "f16",
)
ROCM = ("rocmfp4_fast", "rocmfp4", "rocmfp6", "rocmfp8", "f16")
# Picoseconds a weight while generating, as llama-bench gave them.
TIMES = {
    "scalar": dict(zip(GGML, (482, 423, 449, 441, 437, 456, 400, 383, 719, 411, 668, 405, 95, 436), strict=True)),
    "avx2": dict(zip(GGML, (49, 78, 60, 59, 57, 57, 54, 71, 79, 67, 83, 66, 70, 90), strict=True)),
}
SLOWEST = 1.08


def best_recipe(name: str) -> str:
    return name if name == "f16" else f"{name}:scale=mse:guided"
