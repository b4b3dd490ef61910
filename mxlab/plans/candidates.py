"""The recipes that a search chooses among, and the uniform baselines that it is measured against."""

from mxlab.models.architecture import Architecture
from mxlab.plans.presets import LLAMA_CPP_CACHE_TYPES, llama_cpp_cache_recipe
from mxlab.plans.rules import slots
from mxlab.plans.steps import width_at
from mxlab.recipes import rotation

_BALANCED = "center:balance=matrix:sink=1"
_CACHE_FORMATS = {
    "any": [
        *(f"turboquant{bits}:scale=mse" for bits in (2, 3, 4, 5)),
        *(f"int{bits}:scale=mse" for bits in (6, 7, 8)),
    ],
    "hardware": ["mxfp4:scale=mse", "nvfp4:scale=mse", "mxfp6:scale=mse", "mxint8:scale=mse"],
}
_GGML_TYPES = ("ggml_mxfp4", "q4_0", "iq4_nl", "q4_k", "q4_1", "q5_0", "q5_k", "q6_k")
_WEIGHTS = {
    "any": [
        *(f"turboquant{bits}:scale=mse:gptq" for bits in (2, 3, 4, 5)),
        *(f"int{bits}:rotate=row:signs:scale=mse:gptq" for bits in (6, 7, 8)),
    ],
    "hardware": ["mxfp4:scale=mse:gptq", "nvfp4:scale=mse:gptq", "mxfp6:scale=mse:gptq", "mxint8:scale=mse:gptq"],
    "llama.cpp": [*(f"{name}:scale=mse:gptq" for name in _GGML_TYPES), "q8_0"],
}
# A search leaves out default candidates further than this from its budget, in bits per value.
REACH = 1.75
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
        widths = [width_at(architecture, slot) for slot in slots(architecture, site)]
        if engine != "any" or all(map(rotation.has_size, set(widths))):
            return _WEIGHTS[engine]
        size = min(width & -width for width in widths)
        return [f"{recipe.replace(':rotate=row', '')}:rotate={size}" for recipe in _WEIGHTS[engine]]
    if engine == "llama.cpp":
        return [*(llama_cpp_cache_recipe(architecture, site, name) for name in LLAMA_CPP_CACHE_TYPES), "f16"]
    has_rope = any(layer.cache and layer.cache.rope for layer in architecture.layers)
    steps = _BALANCED + ":rope=before" * (site == "k" and has_rope)
    return [f"{name}:{steps}{recent}" for name in _CACHE_FORMATS[engine] for recent in ("", ":recent=4")]


def baseline_recipes(architecture: Architecture, budget: str, name: str) -> dict[str, str]:
    if budget == "weights":
        return {"weights": name}
    engine, _, cache_type = name.rpartition(" ")
    return {site: llama_cpp_cache_recipe(architecture, site, cache_type) if engine else name for site in "kv"}
