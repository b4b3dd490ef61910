"""What a plan needs from an inference engine, in words."""

from collections.abc import Callable, Sequence

from mxlab.plans.steps import Step
from mxlab.recipes.recipe import CACHE_SITES, Recipe

_OF_CACHES: dict[str, Callable[[Recipe], object]] = {
    "subtract a calibrated mean before writing, and add it back on reading": lambda r: r.shaping.center,
    "scale each channel by a calibrated gain": lambda r: r.shaping.smooth is not None or r.shaping.balance == "channel",
    "multiply each head by a calibrated matrix, and undo it on reading": lambda r: r.shaping.balance == "matrix",
    "apply a Hadamard rotation within each head": lambda r: r.shaping.basis.rotate,
    "interleave K's channels": lambda r: r.shaping.basis.interleaved,
    "flip channels by seeded signs": lambda r: r.shaping.basis.signs,
    "store K before RoPE, and apply RoPE on reading": lambda r: r.shaping.before_rope,
    "search for each block's scale on writing": lambda r: r.format.searches,
    "weight that search by a calibrated importance": lambda r: r.imatrix,
    "round stochastically": lambda r: r.format.stochastic,
    "hold a calibrated tensor scale for each layer": lambda r: r.format.tensor_scale,
    "keep the first tokens at 16 bits": lambda r: r.sink,
    "keep the latest tokens at 16 bits": lambda r: r.recent,
    "quantize groups of tokens as they fill": lambda r: r.along_tokens,
}
_OF_WEIGHTS: dict[str, Callable[[Recipe], object]] = {
    "scale each layer's input by a calibrated gain": lambda r: r.shaping.smooth is not None or r.shaping.awq,
    "multiply each layer's input by calibrated block matrices": lambda r: r.shaping.wush,
    "flip each layer's input by seeded signs": lambda r: r.shaping.basis.signs,
    "apply a Hadamard rotation to each layer's input": lambda r: r.shaping.basis.rotate,
}


def needs(steps: Sequence[Step]) -> list[str]:
    lines = []
    for title, sites, abilities in (("cache", CACHE_SITES, _OF_CACHES), ("weights", ("weights",), _OF_WEIGHTS)):
        # One text can mean two things: `rope` and `order` leave V alone.
        recipes = {(step.site, step.recipe.text): step.recipe for step in steps if step.site in sites}
        if recipes:
            formats = sorted({recipe.name for recipe in recipes.values()})
            lines += [f"For the {title}, an engine must:", f"  - decode {', '.join(formats)}"]
            if len(recipes) > len({site for site, _ in recipes}):
                lines.append("  - let the recipe differ between layers or tensors")
            lines += [f"  - {ability}" for ability, is_used in abilities.items() if any(map(is_used, recipes.values()))]
    return lines
