"""The recipes that a search chooses among, and the uniform baselines that it is measured against."""

from mxlab.models.architecture import Architecture
from mxlab.plans.presets import LLAMA_CPP_CACHE_TYPES, llama_cpp_cache_recipe

_BALANCED = "center:balance=matrix:sink=1"
_CACHE_FORMATS = {
    "any": [*(f"turboquant{bits}:scale=mse" for bits in (2, 3, 4, 5)), "mxfp6:block=head:scale_type=f16", "q8_0"],
    "hardware": ["mxfp4:scale=mse", "nvfp4:scale=mse", "mxfp6:scale=mse", "mxint8:scale=mse"],
}
_WEIGHTS = {
    "any": [*(f"turboquant{bits}:gptq" for bits in (2, 3, 4, 5)), "q8_0"],
    "hardware": ["mxfp4:scale=mse:gptq", "nvfp4:scale=mse:gptq", "mxfp6:scale=mse:gptq", "mxint8:scale=mse"],
    "llama.cpp": [
        *(f"{name}:scale=mse:gptq" for name in ("ggml_mxfp4", "q4_0", "iq4_nl", "q4_1", "q5_0", "q4_k", "q6_k")),
        "q8_0",
    ],
}
BASELINES = {
    "kv": [
        "kivi2",
        "turboquant3",
        "mxfp4",
        "nvfp4",
        "llama.cpp q4_0",
        "llama.cpp q5_0",
        "mxfp6",
        "mxfp8",
        "llama.cpp q8_0",
    ],
    "weights": ["kivi2", "rocmfp3", "mxfp4", "rocmfp4", "nvfp4", "q4_0", "q5_0", "mxfp6", "mxfp8", "q8_0"],
}


def candidates(architecture: Architecture, site: str, engine: str) -> list[str]:
    """Some may not fit a given model's widths."""
    if site == "weights":
        return _WEIGHTS[engine]
    if engine == "llama.cpp":
        return [*(llama_cpp_cache_recipe(architecture, site, name) for name in LLAMA_CPP_CACHE_TYPES), "f16"]
    has_rope = any(layer.cache and layer.cache.rope for layer in architecture.layers)
    steps = _BALANCED + ":rope=before" * (site == "k" and has_rope)
    return [f"{name}:{steps}{recent}" for name in _CACHE_FORMATS[engine] for recent in ("", ":recent=4", ":recent=16")]


def baseline_recipes(architecture: Architecture, budget: str, name: str) -> dict[str, str]:
    if budget == "weights":
        return {"weights": name}
    engine, _, cache_type = name.rpartition(" ")
    return {site: llama_cpp_cache_recipe(architecture, site, cache_type) if engine else name for site in "kv"}
