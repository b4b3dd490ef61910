"""Tensors that meet in a product are quantized in bases that keep it: Q in K's, and an input in its weights'.

A recipe with a step that isn't linear is decoded before the product, and shares nothing.
"""

import contextlib
import functools
import graphlib
from collections import defaultdict
from dataclasses import replace

from mxlab.errors import InputError
from mxlab.models.architecture import Architecture
from mxlab.plans.rules import with_heads_joined
from mxlab.plans.slots import Slot, heads_at
from mxlab.recipes.parse import ordered
from mxlab.recipes.recipe import UNQUANTIZED, Recipe
from mxlab.recipes.step import Step

# Some heads of K, or all if none is listed, and their recipe.
Keys = tuple[tuple[int, ...], Recipe]


def _united(recipes: tuple[Recipe, ...]) -> tuple[Step, ...]:
    """All their steps, in an order that each of them agrees with."""
    earlier: dict[Step, list[Step]] = defaultdict(list)
    for recipe in recipes:
        for index, step in enumerate(recipe.steps):
            earlier[step] += recipe.steps[:index]
    with contextlib.suppress(InputError, graphlib.CycleError):
        if len(united := ordered(graphlib.TopologicalSorter(earlier).static_order())) == len(earlier):
            return united
    listed = " and ".join(dict.fromkeys(repr(recipe.text) for recipe in recipes))
    raise InputError(f"{listed} meet in one product, so they need the same rotation and channel scales, in one order")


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


def _shared_with_keys(architecture: Architecture, slot: Slot, recipe: Recipe, keys: list[Keys]) -> dict[Slot, Recipe]:
    """Where K's heads differ, each query head follows the one that it reads."""

    def following(own: Recipe) -> Recipe:
        is_apart = own.layout.before_rope or not (own.is_linear and recipe.is_linear)
        return recipe if is_apart else _of_queries((recipe.text, own.text), recipe, own)

    by_head = {head: own for heads, own in keys for head in heads}
    if not by_head:
        return {slot: following(keys[0][1] if keys else UNQUANTIZED)}
    heads = range(heads_at(architecture, slot.whole))
    times = len(heads) // architecture.attention(slot.layer).kv_heads
    found = {slot._replace(heads=(h,)): following(by_head.get(h // times, UNQUANTIZED)) for h in slot.heads or heads}
    return with_heads_joined(architecture, found)


def with_shared_steps(architecture: Architecture, given: dict[Slot, Recipe]) -> dict[Slot, Recipe]:
    recipes, keys = dict(given), defaultdict[int, list[Keys]](list)
    for slot, recipe in given.items():
        if slot.site == "weights" and recipe.steps:
            recipes[slot] = _of_a_linear_layer((recipe.text,), UNQUANTIZED, (recipe,))[1]
        elif slot.site == "k":
            keys[slot.layer].append((slot.heads, recipe))
    for slot, recipe in given.items():
        if slot.site == "q":
            shared = _shared_with_keys(architecture, slot, recipe, keys[architecture.cache_layer(slot.layer)])
            if slot not in shared:
                del recipes[slot]
            recipes |= shared
        elif slot.site == "activations" and recipe != UNQUANTIZED:
            partners = (Slot(slot.layer, "weights", name) for name in architecture.linears(slot.layer)[slot.name])
            weights = [own for own in partners if own in given and given[own].is_linear and recipe.is_linear]
            others = tuple(given[weight] for weight in weights)
            found = _of_a_linear_layer(tuple(map(str, (recipe, *others))), recipe, others)
            recipes.update(zip((slot, *weights), found, strict=True))
    return recipes
