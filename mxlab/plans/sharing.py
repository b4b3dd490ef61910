"""Tensors that meet in a product are quantized in bases that keep it: Q in K's, and an input in its weights'."""

import functools
from dataclasses import replace

from mxlab.errors import InputError
from mxlab.models.architecture import Architecture
from mxlab.plans.rules import Slot
from mxlab.recipes.parse import ordered
from mxlab.recipes.recipe import UNQUANTIZED, Recipe
from mxlab.recipes.step import Step


def _united(recipes: tuple[Recipe, ...]) -> tuple[Step, ...]:
    steps = dict.fromkeys(step for recipe in recipes for step in recipe.steps)
    try:
        if len(united := ordered(steps)) == len(steps):
            return united
    except InputError:
        pass
    listed = " and ".join(dict.fromkeys(repr(recipe.text) for recipe in recipes))
    raise InputError(f"{listed} meet in one product, so they need the same rotation and channel scales")


def _with_steps(recipe: Recipe, steps: list[Step], group: tuple[Recipe, ...]) -> Recipe:
    donors = [other for other in group if not set(other.steps) <= set(recipe.steps)]
    text = f"{recipe.text} in the basis of {donors[0]}" if donors else recipe.text
    return replace(recipe, steps=tuple(steps), text=text)


# In these, `texts` keeps apart recipes that are equal and were typed otherwise.
@functools.lru_cache(maxsize=4096)
def _of_queries(texts: tuple[str, ...], queries: Recipe, keys: Recipe) -> Recipe:
    steps = [step.mirror() if step in keys.steps else step for step in _united((queries, keys))]
    return _with_steps(queries, steps, (keys,))


@functools.lru_cache(maxsize=4096)
def _of_a_linear_layer(texts: tuple[str, ...], inputs: Recipe, weights: tuple[Recipe, ...]) -> list[Recipe]:
    """The input's recipe, then the weights'."""
    group, fmt = (inputs, *weights), next((weight.format for weight in weights if not weight.is_none), None)
    of_weights, of_inputs = list[Step](), list[Step]()
    for written in _united(group):
        step = written.beside(fmt, not inputs.is_none)
        is_the_weights = step.belongs_to_weights or any(written in weight.steps for weight in weights)
        of_weights.append(step if is_the_weights else step.mirror())
        of_inputs.append(step.mirror() if is_the_weights else step)
    return [_with_steps(inputs, of_inputs, group), *(_with_steps(weight, of_weights, group) for weight in weights)]


def with_shared_steps(architecture: Architecture, given: dict[Slot, Recipe]) -> dict[Slot, Recipe]:
    recipes = dict(given)
    for slot, recipe in given.items():
        if slot.site == "weights" and recipe.steps:
            recipes[slot] = _of_a_linear_layer((recipe.text,), UNQUANTIZED, (recipe,))[1]
    for slot, recipe in given.items():
        if slot.site == "q":
            keys = given.get(Slot(architecture.cache_layer(slot.layer), "k"), UNQUANTIZED)
            if not keys.layout.before_rope:
                recipes[slot] = _of_queries((recipe.text, keys.text), recipe, keys)
        elif slot.site == "activations" and recipe != UNQUANTIZED:
            names = architecture.linears(slot.layer)[slot.name]
            weights = [own for name in names if (own := Slot(slot.layer, "weights", name)) in given]
            others = tuple(given[weight] for weight in weights)
            shared = _of_a_linear_layer(tuple(map(str, (recipe, *others))), recipe, others)
            recipes.update(zip((slot, *weights), shared, strict=True))
    return recipes
