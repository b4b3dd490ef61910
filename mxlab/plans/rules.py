"""Plans as ordered rules, and the places in a model that a rule matches."""

import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mxlab.errors import InputError, unknown
from mxlab.models.architecture import Architecture
from mxlab.plans.slots import OUTSIDE, Slot, heads_at, place_name, shape_at, slots
from mxlab.recipes.recipe import Recipe
from mxlab.recipes.step import Place
from mxlab.sites import HEAD_SITES, SITES
from mxlab.strings import name_matches

KINDS = ("sliding", "full", "linear")
GGUF_NAMES = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_qkv": "*qkv*",
    "attn_output": "o_proj",
    "ffn_gate": "gate_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
}


def number_set(kind: str, text: str, count: int) -> set[int]:
    """`kind` is "layers" or "heads"."""
    chosen: set[int] = set()
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"(-[0-9]{1,6})|([0-9]{1,6})(-[0-9]{0,6})?", part)
        if not match:
            raise InputError(f"{kind} = {text!r} is not a list such as '0, 4-7, 20-, -1'")
        first = count + int(match[1]) if match[1] else int(match[2])
        last = first if not match[3] else int(match[3][1:] or count - 1)
        if not 0 <= first <= last < count:
            raise InputError(f"{kind} {part} is out of range: the model has {kind} 0-{count - 1}")
        chosen.update(range(first, last + 1))
    return chosen


def layer_text(layers: list[int]) -> str:
    runs = np.split(layers, np.flatnonzero(np.diff(layers) != 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


@dataclass(frozen=True)
class Rule:
    """`recipe` at `site`, in the layers, attention kind, tensors and heads given; left out, in all of them."""

    site: str
    recipe: Recipe
    layers: str = ""
    attention: str = ""
    tensors: tuple[str, ...] = ()
    heads: str = ""

    def __post_init__(self) -> None:
        if self.site not in SITES:
            raise unknown("site", self.site, SITES)
        if self.attention and self.attention not in KINDS:
            raise unknown("attention kind", self.attention, KINDS)
        if self.heads and self.site not in HEAD_SITES:
            raise InputError(f"heads goes with the sites {', '.join(HEAD_SITES)}, and not with {self.site}")

    def __str__(self) -> str:
        where = [self.layers and f"layers {self.layers}", self.attention, ", ".join(self.tensors)]
        where.append(self.heads and f"heads {self.heads}")
        return " ".join([f"{self.site}={self.recipe}", *(f"({part})" for part in where if part)])


def _named(architecture: Architecture, candidates: list[Slot], pattern: str) -> set[Slot]:
    pattern = pattern.removesuffix(".weight")
    pattern = GGUF_NAMES.get(pattern, pattern)

    def names(slot: Slot) -> list[str]:
        own = [slot.name, *architecture.linears(slot.layer)[slot.name]] if slot.site == "activations" else [slot.name]
        return [f"model.layers.{slot.layer}.{name}" for name in own if name]

    return {slot for slot in candidates if any(name_matches(name, pattern) for name in names(slot))}


@functools.lru_cache(maxsize=4096)
def matched(architecture: Architecture, rule: Rule) -> tuple[Slot, ...]:
    found = list(slots(architecture, rule.site))
    if rule.layers:
        layers = number_set("layers", rule.layers, len(architecture.layers))
        found = [slot for slot in found if slot.layer in layers]
    if rule.attention:
        found = [s for s in found if s.layer != OUTSIDE and architecture.layers[s.layer].mixer.kind == rule.attention]
    if rule.tensors:
        named = [_named(architecture, found, pattern) for pattern in rule.tensors]
        found = [slot for slot in found if all(named) and any(slot in chosen for chosen in named)]
    if not found:
        raise InputError(f"the rule {rule} matches nothing in this model")
    return tuple(found)


def _head_by_head(architecture: Architecture, rule: Rule) -> list[Slot]:
    if rule.site not in HEAD_SITES:
        return list(matched(architecture, rule))
    return [
        slot._replace(heads=(head,))
        for slot in matched(architecture, rule)
        for head in sorted(number_set("heads", rule.heads or "0-", heads_at(architecture, slot)))
    ]


def with_heads_joined(architecture: Architecture, recipes: Mapping[Slot, Recipe]) -> dict[Slot, Recipe]:
    """One slot for the heads of a tensor that have one recipe."""
    heads: dict[tuple[Slot, Recipe], list[int]] = defaultdict(list)
    for slot, recipe in recipes.items():
        heads[slot.whole, recipe] += slot.heads
    return {
        slot._replace(heads=tuple(sorted(own)) if len(own) < heads_at(architecture, slot) else ()): recipe
        for (slot, recipe), own in heads.items()
    }


def at_slot(slot: Slot, recipe: Recipe, error: InputError) -> InputError:
    """The error, with where it arose."""
    cause = str(error).replace("the width", "the head size") if slot.site in HEAD_SITES else error
    return InputError(f"recipe {recipe.text!r} at {f'{slot.site} {slot.name}'.strip()}: {cause}")


# `text` keeps apart recipes that are equal and were typed otherwise.
@functools.lru_cache(maxsize=2**16)
def _placed(architecture: Architecture, slot: Slot, recipe: Recipe, text: str) -> Recipe:
    name, layer = place_name(architecture, slot, recipe.layout.before_rope), slot.layer
    try:
        return recipe.at(Place(slot.site, shape_at(architecture, slot), name, None if layer == OUTSIDE else layer))
    except InputError as error:
        raise at_slot(slot, recipe, error) from None


@dataclass(frozen=True, eq=False)
class Calibrated:
    """The calibration tokens that a saved plan was made with, and the tables that came of them."""

    tokens: np.ndarray
    tables: Mapping[str, np.ndarray]
    model_fingerprint: str = ""

    @functools.cached_property
    def tables_hash(self) -> str:
        """Empty if there are none."""
        return hash_of(self.tables) if self.tables else ""


def hash_of(tables: Mapping[str, Any]) -> str:
    parts = (part for name in sorted(tables) for part in (name.encode(), np.asarray(tables[name]).tobytes()))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


@dataclass(frozen=True)
class Plan:
    """Rules in order: a later one overrides an earlier one where both match. `file` is where it was read from."""

    name: str
    rules: tuple[Rule, ...]
    calibrated: Calibrated | None = None
    seed: int | None = None
    model: str = ""
    model_fingerprint: str = ""
    file: str = ""

    def __repr__(self) -> str:
        return "\n  ".join([f"Plan {self.name}:", *map(str, self.rules)])

    def check_model(self, name: str, fingerprint: str) -> None:
        """A plan may be for one model, known by its fingerprint or else by its name."""
        if self.model_fingerprint != fingerprint and (self.model_fingerprint or self.model not in ("", name)):
            raise InputError(
                f"plan {self.name} was made for another model, {self.model or 'unnamed'}, and not for {name}; "
                "give that one with --model"
            )
        if self.calibrated and self.calibrated.model_fingerprint not in ("", fingerprint):
            raise InputError(f"the tables in plan {self.name} were made for another model")

    def recipes(self, architecture: Architecture) -> dict[Slot, Recipe]:
        """Each quantized slot's recipe, as it is at that place."""
        names_heads = any(rule.heads for rule in self.rules)
        slots_of = _head_by_head if names_heads else matched
        winners = {slot: rule for rule in self.rules for slot in slots_of(architecture, rule)}
        used = set(map(id, winners.values()))
        for rule in self.rules:
            if id(rule) not in used:
                raise InputError(f"later rules override all of the rule {rule}; put general rules first")
        recipes = {slot: _placed(architecture, slot, rule.recipe, rule.recipe.text) for slot, rule in winners.items()}
        recipes = with_heads_joined(architecture, recipes) if names_heads else recipes
        # A tied table is one tensor, unless a rule gives the head a recipe of its own.
        if architecture.tied and (embedding := Slot(OUTSIDE, "embedding")) in recipes:
            recipes.setdefault(Slot(OUTSIDE, "head"), recipes[embedding])
        return recipes

    def _repr_html_(self) -> str:
        import pandas as pd

        rows = [(r.site, r.layers or "all", r.attention, ", ".join(r.tensors), r.heads, r.recipe) for r in self.rules]
        table = pd.DataFrame(rows, columns=["site", "layers", "attention", "tensors", "heads", "recipe"])
        return table.to_html(index=False, classes="tex2jax_ignore mathjax_ignore")
