"""From a plan's rules to placements: one self-contained recipe per quantized place."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mxlab.errors import InputError
from mxlab.models.architecture import Architecture
from mxlab.models.model import Model
from mxlab.plans.rules import Plan, at_slot
from mxlab.plans.sharing import with_shared_steps
from mxlab.plans.slots import OUTSIDE, Slot
from mxlab.recipes.recipe import Recipe
from mxlab.recipes.steps.orthogonal import Interleave

UNSET = "unset"


class Placement(NamedTuple):
    """`recipe` has the steps that it shares with its partner. `calibration` is a token hash, where one matters.

    `saved` is the hash of a plan's tables, where it takes its own from those.
    """

    slot: Slot
    recipe: Recipe
    seed: int = 0
    calibration: str = ""
    saved: str = ""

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
        return f"{self.slot}/{self.recipe.fingerprint}/{self.seed}/{self.calibration[:16]}"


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
    def by_layer(self) -> dict[int, list[Placement]]:
        layers: dict[int, list[Placement]] = {}
        for placed in self.placements:
            layers.setdefault(placed.layer, []).append(placed)
        return layers

    @functools.cached_property
    def _by_tensor(self) -> dict[Slot, list[Placement]]:
        tensors: dict[Slot, list[Placement]] = {}
        for placed in self.placements:
            tensors.setdefault(placed.slot.whole, []).append(placed)
        return tensors

    def at(self, layer: int, site: str, name: str = "") -> list[Placement]:
        """One tensor's placements: several if its heads differ."""
        return self._by_tensor.get(Slot(layer, site, name), [])

    def outside(self, site: str) -> Placement | None:
        return next(iter(self.at(OUTSIDE, site)), None)

    @property
    def has_one_table(self) -> bool:
        """Whether the embedding and the head are treated alike, so that a tied table stays one tensor."""
        embedding, head = (placed and placed.recipe for placed in map(self.outside, ("embedding", "head")))
        return embedding == head


BASELINE = Configuration("baseline")


@functools.lru_cache(maxsize=2**16)
def _is_calibrated(architecture: Architecture, slot: Slot, recipe: Recipe) -> bool:
    """Refuses steps that don't go together, now that partners have shared theirs."""
    try:
        recipe.check_chain()
        if Interleave() in recipe.steps and not architecture.attention(slot.layer).rope:
            raise InputError("order=interleaved undoes RoPE's pairing of channels, and this model has no RoPE")
    except InputError as error:
        raise at_slot(slot, recipe, error) from None
    return bool(recipe.needs(slot.site))


def resolve(architecture: Architecture, plan: Plan, seed: int) -> tuple[Placement, ...]:
    """The plan's placements. Those that need calibration are marked UNSET."""
    found = [
        Placement(slot, recipe, seed, UNSET if _is_calibrated(architecture, slot, recipe) else "")
        for slot, recipe in with_shared_steps(architecture, plan.recipes(architecture)).items()
    ]
    return tuple(placed for placed in found if not placed.recipe.is_none)
