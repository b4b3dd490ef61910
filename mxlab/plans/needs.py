"""What a plan needs from an inference engine, in words."""

from collections.abc import Sequence

from mxlab.plans.placements import Placement
from mxlab.recipes.recipe import Recipe
from mxlab.sites import CACHE_SITES


def _on_writing(recipe: Recipe) -> list[str]:
    """What a cache asks beyond its steps. Weights are encoded beforehand."""
    abilities = {
        "search for each block's scale on writing": recipe.format.searches,
        "weight that search by a calibrated importance": recipe.imatrix,
        "round stochastically": recipe.format.stochastic,
        "choose codes by a rounding of yours": recipe.rounding,
        "hold a calibrated tensor scale for each layer": recipe.format.tensor_scale,
    }
    return [ability for ability, is_used in abilities.items() if is_used] + recipe.layout.asks_of_engine


def needs(placements: Sequence[Placement]) -> list[str]:
    lines = []
    for title, sites in (("cache", CACHE_SITES), ("weights and their inputs", ("weights",))):
        recipes = dict.fromkeys((placed.site, placed.recipe) for placed in placements if placed.site in sites)
        if recipes:
            abilities = [f"decode {', '.join(sorted({recipe.name for _, recipe in recipes}))}"]
            if len(recipes) > len({site for site, _ in recipes}):
                abilities.append("let the recipe differ between layers or tensors")
            for site, recipe in recipes:
                abilities += filter(None, (part.asks_of_engine for part in recipe.parts))
                abilities += _on_writing(recipe) if site in CACHE_SITES else []
            lines += [f"For the {title}, an engine must:", *(f"  - {own}" for own in dict.fromkeys(abilities))]
    return lines
