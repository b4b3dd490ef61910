"""From a plan's rules to steps: one self-contained recipe per quantized place."""

import dataclasses
import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mxlab.errors import InputError
from mxlab.models.architecture import Architecture
from mxlab.models.model import Model
from mxlab.plans.rules import OUTSIDE, Plan, Slot
from mxlab.recipes import tables
from mxlab.recipes.recipe import NONE, Recipe, Shaping


class Step(NamedTuple):
    """`recipe` has the basis that it shares with its partner. `calibration` is a token hash, where one matters."""

    layer: int
    site: str
    name: str
    recipe: Recipe
    seed: int = 0
    calibration: str = ""

    @property
    def slot(self) -> Slot:
        return Slot(self.layer, self.site, self.name)

    @property
    def key(self) -> str:
        return f"{self.layer}/{self.site}/{self.name}/{self.recipe.fingerprint}/{self.seed}/{self.calibration[:16]}"


@dataclass(frozen=True, eq=False)
class Configuration:
    """One row of the results, with its recipes' `columns` and its place on the Dataset's `axes`.

    `checkpoint` stands in for the model, and `float32` overrides the run's compute type.
    """

    label: str
    columns: dict[str, str] = field(default_factory=dict)
    steps: tuple[Step, ...] = ()
    axes: dict[str, str] = field(default_factory=dict)
    checkpoint: Model | None = None
    float32: bool = False

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        return sorted(step.key for step in self.steps), self.checkpoint and self.checkpoint.fingerprint, self.float32

    @functools.cached_property
    def by_layer(self) -> dict[int, dict[tuple[str, str], Step]]:
        layers: dict[int, dict[tuple[str, str], Step]] = {}
        for step in self.steps:
            layers.setdefault(step.layer, {})[step.site, step.name] = step
        return layers

    def outside(self, site: str) -> Step | None:
        return self.by_layer.get(OUTSIDE, {}).get((site, ""))

    @property
    def has_one_table(self) -> bool:
        """Whether the embedding and the head are treated alike, so that a tied table stays one tensor."""
        embedding, head = (step and step.recipe for step in map(self.outside, ("embedding", "head")))
        return embedding == head


BASELINE = Configuration("baseline")


def _united(first: Any, second: Any, default: Any) -> Any:
    if first == second or second == default:
        return first
    if first == default:
        return second
    if not isinstance(first, Shaping):
        raise InputError("conflict")
    names = [part.name for part in dataclasses.fields(first)]
    return Shaping(**{name: _united(*(getattr(x, name) for x in (first, second, default))) for name in names})


@functools.lru_cache(maxsize=4096)
def _sharing(
    texts: tuple[str, ...], recipes: tuple[Recipe, ...], weight: Recipe, has_activations: bool
) -> list[Recipe]:
    """The recipes in the one basis that they must share. `texts` keeps differently spelt recipes apart."""
    try:
        shaping = functools.reduce(lambda a, b: _united(a, b, Shaping()), (recipe.shaping for recipe in recipes))
        if sum(map(bool, (shaping.smooth is not None, shaping.balance, shaping.awq, shaping.wush))) > 1:
            raise InputError("conflict")
    except InputError:
        listed = " and ".join(repr(text) for text in dict.fromkeys(texts))
        raise InputError(f"{listed} meet in one product, so they need the same rotation and channel scales") from None
    if shaping.awq:
        if weight.is_none:
            raise InputError("awq chooses its strength by the weights' error, so it needs quantized weights")
        shaping = replace(shaping, awq_format=weight.format)
    if shaping.smooth is not None and has_activations:
        shaping = replace(shaping, serves_activations=True)
    donor = next((recipe for recipe in recipes if recipe.shaping != Shaping()), NONE)
    return [
        replace(recipe, shaping=shaping, text=recipe.text + f" in the basis of {donor}" * _differs(recipe, shaping))
        for recipe in recipes
    ]


def _differs(recipe: Recipe, shaping: Shaping) -> bool:
    return recipe.shaping != replace(shaping, awq_format=None, serves_activations=False)


def _shared(recipes: list[Recipe], weight: Recipe = NONE, has_activations: bool = False) -> list[Recipe]:
    return _sharing(tuple(recipe.text for recipe in recipes), tuple(recipes), weight, has_activations)


def _with_shared_bases(architecture: Architecture, given: dict[Slot, Recipe]) -> dict[Slot, Recipe]:
    recipes = dict(given)
    for slot, recipe in given.items():
        if slot.site == "weights" and recipe.shaping.awq:
            (recipes[slot],) = _shared([recipe], recipe)
    for slot, recipe in given.items():
        if slot.site == "q":
            keys = given.get(Slot(architecture.cache_layer(slot.layer), "k"), NONE)
            recipes[slot] = recipe if keys.shaping.before_rope else _shared([recipe, keys])[0]
        elif slot.site == "activations" and recipe != NONE:
            weights = [Slot(slot.layer, "weights", name) for name in architecture.linears(slot.layer)[slot.name]]
            group = [slot, *(weight for weight in weights if weight in given)]
            quantized = next((given[weight] for weight in group[1:] if not given[weight].is_none), NONE)
            recipes.update(
                zip(group, _shared([given[member] for member in group], quantized, not recipe.is_none), strict=True)
            )
    return recipes


@functools.lru_cache(maxsize=2**16)
def width_at(architecture: Architecture, slot: Slot) -> int:
    """The length of the rows that are quantized."""
    if slot.layer == OUTSIDE:
        return architecture.width
    if slot.site in ("weights", "activations"):
        group = architecture.group_of(slot.layer, slot.name) if slot.site == "weights" else slot.name
        return next(iter(architecture.linears(slot.layer)[group].values()))[1]
    return architecture.attention(slot.layer).head_size


@functools.lru_cache(maxsize=2**16)
def _is_calibrated(architecture: Architecture, slot: Slot, recipe: Recipe) -> bool:
    """Also checks that the recipe fits the place."""
    try:
        recipe.shaping.basis.check(width_at(architecture, slot))
        if recipe.shaping.basis.interleaved and not architecture.attention(slot.layer).rope:
            raise InputError("order=interleaved undoes RoPE's pairing of channels, and this model has no RoPE")
    except InputError as error:
        place = f"{slot.site} {slot.name}".strip()
        raise InputError(
            f"recipe {recipe.text!r} at {place}: {error}".replace("the width", _WIDTHS.get(slot.site, "the width"))
        ) from None
    return bool(tables.needs(recipe, slot.site))


_WIDTHS = dict.fromkeys(("k", "v", "q"), "the head size")
UNSET = "unset"


def resolve(architecture: Architecture, plan: Plan, seed: int) -> tuple[Step, ...]:
    """The plan's steps. Those that need calibration are marked UNSET."""
    steps = []
    for slot, recipe in _with_shared_bases(architecture, plan.recipes(architecture)).items():
        calibrated = _is_calibrated(architecture, slot, recipe)
        if not recipe.is_none:
            steps.append(Step(*slot, recipe, seed, UNSET * calibrated))
    return tuple(steps)
