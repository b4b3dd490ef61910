"""From a plan's rules to placements: one self-contained recipe per quantized place."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mxlab.errors import InputError
from mxlab.models.architecture import Architecture
from mxlab.models.model import Model
from mxlab.plans.rules import OUTSIDE, Plan, Slot, width_at
from mxlab.plans.sharing import with_shared_steps
from mxlab.recipes.recipe import Recipe
from mxlab.recipes.steps.orthogonal import Interleave
from mxlab.sites import HEAD_SITES

UNSET = "unset"


class Placement(NamedTuple):
    """`recipe` has the steps that it shares with its partner. `calibration` is a token hash, where one matters.

    `traces` is a hash of what users' functions compute at this place.
    """

    slot: Slot
    recipe: Recipe
    seed: int = 0
    calibration: str = ""
    traces: str = ""

    @property
    def layer(self) -> int:
        return self.slot.layer

    @property
    def site(self) -> str:
        return self.slot.site

    @property
    def name(self) -> str:
        return self.slot.name

    @property
    def key(self) -> str:
        return f"{self.slot}/{self.recipe.fingerprint}{self.traces}/{self.seed}/{self.calibration[:16]}"


@dataclass(frozen=True, eq=False)
class Configuration:
    """One row of the results, with its recipes' `columns` and its place on the Dataset's `axes`.

    `checkpoint` stands in for the model, and `float32` overrides the run's compute type.
    """

    label: str
    columns: dict[str, str] = field(default_factory=dict)
    placements: tuple[Placement, ...] = ()
    axes: dict[str, str] = field(default_factory=dict)
    checkpoint: Model | None = None
    float32: bool = False

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        return (
            sorted(placed.key for placed in self.placements),
            self.checkpoint and self.checkpoint.fingerprint,
            self.float32,
        )

    @functools.cached_property
    def by_layer(self) -> dict[int, dict[tuple[str, str], Placement]]:
        layers: dict[int, dict[tuple[str, str], Placement]] = {}
        for placed in self.placements:
            layers.setdefault(placed.layer, {})[placed.site, placed.name] = placed
        return layers

    def outside(self, site: str) -> Placement | None:
        return self.by_layer.get(OUTSIDE, {}).get((site, ""))

    @property
    def has_one_table(self) -> bool:
        """Whether the embedding and the head are treated alike, so that a tied table stays one tensor."""
        embedding, head = (placed and placed.recipe for placed in map(self.outside, ("embedding", "head")))
        return embedding == head


BASELINE = Configuration("baseline")


@functools.lru_cache(maxsize=2**16)
def _checked(architecture: Architecture, slot: Slot, recipe: Recipe) -> tuple[str, str]:
    """A placement's `calibration` and `traces`, if the recipe fits the place."""
    try:
        traces = recipe.check(slot.site, width_at(architecture, slot))
        if Interleave() in recipe.steps and not architecture.attention(slot.layer).rope:
            raise InputError("order=interleaved undoes RoPE's pairing of channels, and this model has no RoPE")
    except InputError as error:
        cause = str(error).replace("the width", "the head size") if slot.site in HEAD_SITES else error
        raise InputError(f"recipe {recipe.text!r} at {f'{slot.site} {slot.name}'.strip()}: {cause}") from None
    return UNSET if recipe.needs(slot.site) else "", traces


def resolve(architecture: Architecture, plan: Plan, seed: int) -> tuple[Placement, ...]:
    """The plan's placements. Those that need calibration are marked UNSET."""
    recipes = with_shared_steps(architecture, plan.recipes(architecture))
    found = [Placement(slot, recipe, seed, *_checked(architecture, slot, recipe)) for slot, recipe in recipes.items()]
    return tuple(placed for placed in found if not placed.recipe.is_none)
