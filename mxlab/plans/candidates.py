"""The recipes that a search chooses among."""

from mxlab.models.architecture import Architecture
from mxlab.plans import llama_cpp
from mxlab.plans.slots import slots, width_at
from mxlab.recipes import hadamard

# A matrix takes as many values as 64 or more tokens of its head, so it pays only in a long cache.
_CACHE_STEPS = ("center:balance:rotate=head", "center:balance=matrix")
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


def candidates(architecture: Architecture, site: str, engine: str) -> list[str]:
    """Some may not fit a given model's widths."""
    if site == "weights":
        widths = [width_at(architecture, slot) for slot in slots(architecture, site)]
        if engine != "any" or all(map(hadamard.has_size, set(widths))):
            return _WEIGHTS[engine]
        size = min(width & -width for width in widths)
        return [f"{recipe.replace(':rotate=row', '')}:rotate={size}" for recipe in _WEIGHTS[engine]]
    if engine == "llama.cpp":
        return list(llama_cpp.FAST_CACHE_TYPES)
    has_rope = any(layer.cache and layer.cache.rope for layer in architecture.layers)
    place = ":rope=before" if site == "k" and has_rope else ""
    return [
        f"{name}:{steps}:sink=1{place}{recent}"
        for name in _CACHE_FORMATS[engine]
        for steps in _CACHE_STEPS
        for recent in ("", ":recent=4")
    ]
