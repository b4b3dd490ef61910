"""The recipes that a search chooses among."""

from mxlab.formats import trellis
from mxlab.models.architecture import Architecture
from mxlab.plans import llama_cpp, stock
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
_WEIGHTS = {
    "hardware": list(map(stock.best_recipe, ("mxfp4", "nvfp4", "mxfp6", "mxint8"))),
    "llama.cpp": list(map(stock.best_recipe, stock.WORTH_MEASURING)),
}
# A search leaves out default candidates further than this from its budget, in bits per value.
REACH = 1.75


def _rotated_weights(widths: set[int]) -> list[str]:
    """A trellis beats Lloyd-Max levels at every size, so those stand in only where rows hold no whole runs."""
    if any(width % trellis.RUN for width in widths):
        coarse = [f"turboquant{bits}:scale=mse" for bits in (2, 3, 4, 5)] + ["int6:signs:scale=mse"]
    else:
        coarse = [f"trellis{bits}" for bits in trellis.CODEBOOKS]
    fine = ["int7:signs:scale=mse", "int8:signs:scale=mse"]
    size = "row" if all(map(hadamard.has_size, widths)) else min(width & -width for width in widths)
    return [f"{name}:balance:rotate={size}:rotate_outputs:guided" for name in (*coarse, *fine)]


def candidates(architecture: Architecture, site: str, engine: str) -> list[str]:
    """Some may not fit a given model's widths."""
    if site == "weights":
        widths = {width_at(architecture, slot) for slot in slots(architecture, site)}
        return _WEIGHTS.get(engine) or _rotated_weights(widths)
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
