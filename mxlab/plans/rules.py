"""Plans as ordered rules, and the places in a model that a rule matches."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mxlab.errors import InputError, unknown
from mxlab.models.architecture import Architecture
from mxlab.recipes.recipe import Recipe
from mxlab.sites import CACHE_SITES, HEAD_SITES, SITE, SITES
from mxlab.strings import name_matches

OUTSIDE = -1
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


class Slot(NamedTuple):
    """A place for one recipe. `name` is a weight's linear layer or an activation's group of them."""

    layer: int
    site: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.layer}/{self.site}/{self.name}"


@functools.lru_cache(maxsize=64)
def slots(architecture: Architecture, site: str) -> tuple[Slot, ...]:
    if SITE[site].scope == "model":
        return (Slot(OUTSIDE, site),)
    found = []
    for index, layer in enumerate(architecture.layers):
        groups = architecture.linears(index)
        names = {
            "linear": [name for group in groups.values() for name in group],
            "input": list(groups),
            "attention": [""] if layer.attention else [],
            "cache": [""] if layer.cache else [],
        }
        found += [Slot(index, site, name) for name in names[SITE[site].scope]]
    return tuple(found)


def input_of(architecture: Architecture, slot: Slot) -> str:
    """The group of linear layers that a weight or an activation belongs to."""
    return architecture.group_of(slot.layer, slot.name) if SITE[slot.site].scope == "linear" else slot.name


@functools.lru_cache(maxsize=2**16)
def width_at(architecture: Architecture, slot: Slot) -> int:
    """The length of the rows that are quantized."""
    if slot.layer == OUTSIDE:
        return architecture.width
    if slot.site in HEAD_SITES:
        return architecture.attention(slot.layer).head_size
    return next(iter(architecture.linears(slot.layer)[input_of(architecture, slot)].values()))[1]


def heads_at(architecture: Architecture, slot: Slot) -> int:
    if slot.site not in HEAD_SITES:
        return 1
    attention = architecture.attention(slot.layer)
    return attention.kv_heads if slot.site in CACHE_SITES else attention.heads


def layer_set(text: str, count: int) -> set[int]:
    chosen: set[int] = set()
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"(-[0-9]{1,6})|([0-9]{1,6})(-[0-9]{0,6})?", part)
        if not match:
            raise InputError(f"layers = {text!r} is not a list such as '0, 4-7, 20-, -1'")
        first = count + int(match[1]) if match[1] else int(match[2])
        last = first if not match[3] else int(match[3][1:] or count - 1)
        if not 0 <= first <= last < count:
            raise InputError(f"layers {part} is out of range: the model has layers 0-{count - 1}")
        chosen.update(range(first, last + 1))
    return chosen


def layer_text(layers: list[int]) -> str:
    runs = np.split(layers, np.flatnonzero(np.diff(layers) != 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


@dataclass(frozen=True)
class Rule:
    """`recipe` at `site`, in the layers, attention kind and tensors given; left out, in all of them."""

    site: str
    recipe: Recipe
    layers: str = ""
    attention: str = ""
    tensors: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.site not in SITES:
            raise unknown("site", self.site, SITES)
        if self.attention and self.attention not in KINDS:
            raise unknown("attention kind", self.attention, KINDS)

    def __str__(self) -> str:
        where = [self.layers and f"layers {self.layers}", self.attention, ", ".join(self.tensors)]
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
        layers = layer_set(rule.layers, len(architecture.layers))
        found = [slot for slot in found if slot.layer in layers]
    if rule.attention:
        found = [s for s in found if s.layer != OUTSIDE and architecture.layers[s.layer].mixer.kind == rule.attention]
    if rule.tensors:
        named = [_named(architecture, found, pattern) for pattern in rule.tensors]
        found = [slot for slot in found if all(named) and any(slot in chosen for chosen in named)]
    if not found:
        raise InputError(f"the rule {rule} matches nothing in this model")
    return tuple(found)


@dataclass(frozen=True, eq=False)
class Calibrated:
    """The calibration tokens that a saved plan was made with, and the tables that came of them."""

    tokens: np.ndarray
    tables: Mapping[str, np.ndarray]
    model_fingerprint: str = ""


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
        winners = {slot: rule for rule in self.rules for slot in matched(architecture, rule)}
        used = set(map(id, winners.values()))
        for rule in self.rules:
            if id(rule) not in used:
                raise InputError(f"later rules override all of the rule {rule}; put general rules first")
        recipes = {slot: rule.recipe for slot, rule in winners.items()}
        # A tied table is one tensor, unless a rule gives the head a recipe of its own.
        if architecture.tied and (embedding := Slot(OUTSIDE, "embedding")) in recipes:
            recipes.setdefault(Slot(OUTSIDE, "head"), recipes[embedding])
        return recipes

    def _repr_html_(self) -> str:
        import pandas as pd

        rows = [(r.site, r.layers or "all", r.attention, ", ".join(r.tensors), r.recipe.text) for r in self.rules]
        table = pd.DataFrame(rows, columns=["site", "layers", "attention", "tensors", "recipe"])
        return table.to_html(index=False, classes="tex2jax_ignore mathjax_ignore")
