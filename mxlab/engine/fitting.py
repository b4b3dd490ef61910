"""From placements to quantizers: their tables, fitted on calibration text or taken from a saved plan."""

import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.engine.calibration import Calibration, SiteStatistics
from mxlab.engine.setup import Setup
from mxlab.formats import codec
from mxlab.models.model import Resident
from mxlab.plans import version_1
from mxlab.plans.placements import Placement
from mxlab.plans.rules import Calibrated, Slot, heads_at, input_of, width_at
from mxlab.recipes.quantizer import Quantizer
from mxlab.recipes.statistics import diagonal, floored
from mxlab.recipes.step import Basis, Step, Tables
from mxlab.recipes.steps.gains import stored
from mxlab.sites import SITE, TOKEN_SITES
from mxlab.text import token_hash

TABLE_BYTES = 2**29
# A tensor scale leaves room for values this much larger than calibration saw.
HEADROOM = 2.0
# The steps' tables, and the importance and tensor peak of what flows.
Fitted = tuple[tuple[Tables, ...], dict[str, Any]]


def _leaf_names(fitted: Fitted) -> list[str]:
    """A built-in step's tables go by their own names, and no two of a recipe's share one."""
    return [
        jax.tree_util.keystr(path[2:] or path[1:], simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(fitted)
    ]


class Fitter:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.architecture = setup, setup.model.architecture
        self.calibrated: list[Calibrated] = []
        self._calibrations: dict[str, Calibration] = {}
        self._saved: dict[str, np.ndarray] = {}
        self._tables = Resident(TABLE_BYTES)

    def add(self, calibrated: Calibrated) -> str:
        """Make a calibration text known. Returns the name by which placements refer to it."""
        name = token_hash(calibrated.tokens)
        if name not in self._calibrations or not calibrated.tables.keys() <= self._saved.keys():
            self.calibrated.append(calibrated)
        self._calibrations.setdefault(name, Calibration(self.setup, calibrated.tokens))
        self._saved |= calibrated.tables
        return name

    def _saved_under(self, placed: Placement) -> str | None:
        keys = (placed.key, version_1.key(placed)) if self._saved and not placed.traces else (placed.key,)
        return next((key for key in keys if f"{key}/saved" in self._saved), None)

    def calibrate(self, placements: Iterable[Placement]) -> None:
        """Gather what they will read, in as few passes as possible. A plan saves no weight's second moments."""
        unsaved = (p for p in set(placements) if p.calibration and (p.site == "weights" or not self._saved_under(p)))
        wanted = {(placed.calibration, placed.site, placed.recipe) for placed in unsaved}
        for name, calibration in self._calibrations.items():
            calibration.gather({kind for own, site, recipe in wanted if own == name for kind in recipe.needs(site)})

    def statistics(self, placed: Placement, of_partner: bool = False) -> SiteStatistics:
        slot, before_rope = placed.slot, placed.recipe.layout.before_rope
        if of_partner and SITE[slot.site].scope == "attention":
            slot = Slot(self.architecture.cache_layer(slot.layer), SITE[slot.site].partner)
        elif of_partner:
            group = input_of(self.architecture, slot)
            first = next(iter(self.architecture.linears(slot.layer)[group]))
            slot = (
                Slot(slot.layer, "activations", group) if slot.site == "weights" else Slot(slot.layer, "weights", first)
            )
        return SiteStatistics(self._calibrations[placed.calibration], slot, before_rope)

    def step_tables(self, placed: Placement, step: Step) -> Tables:
        """They are fitted once, for the tensor whose step it is; a mirror takes their dual."""
        if not step.needs(placed.site):
            return None
        statistics, written = self.statistics(placed, step.mirrored), step.unmirrored
        steps = tuple(own.unmirrored for own in placed.recipe.steps)
        key = statistics.site, statistics.place, written, steps, placed.seed, placed.calibration
        tables = self._tables.get(key, lambda: written.fit(statistics, steps, placed.seed))
        return self.as_placed(placed, step, tables)

    def as_placed(self, placed: Placement, step: Step, tables: Tables) -> Tables:
        if not step.mirrored:
            return tables
        if SITE[placed.site].scope != "attention":
            return step.dual(tables)
        times = heads_at(self.architecture, placed.slot) // self.architecture.attention(placed.layer).kv_heads
        return jax.tree.map(lambda table: jnp.repeat(table, times, 0), step.dual(tables))

    def _fit(self, placed: Placement) -> Fitted:
        recipe, hints = placed.recipe, dict[str, Any]()
        basis = Basis(recipe.steps, tuple(self.step_tables(placed, step) for step in recipe.steps), placed.seed)
        if placed.site in TOKEN_SITES and recipe.imatrix:
            importance = floored(
                diagonal(np.asarray(basis.partner_products(self.statistics(placed).gradient_products())))
            )
            hints["importance"] = stored(importance / importance.mean(-1, keepdims=True))
        if placed.site in TOKEN_SITES and recipe.format.tensor_scale:
            peak = np.abs(basis.enter(jnp.asarray(self.statistics(placed).extremes()))).max(initial=0)
            hints["tensor_peak"] = np.float32(HEADROOM * peak)
        return basis.tables, hints

    def _load(self, placed: Placement, key: str) -> Fitted:
        hints = {name: 0 for name in ("importance", "tensor_peak") if f"{key}/{name}" in self._saved}
        blank = tuple(step.blank(width_at(self.architecture, placed.slot)) for step in placed.recipe.steps), hints
        return jax.tree.unflatten(jax.tree.structure(blank), [self._saved[f"{key}/{n}"] for n in _leaf_names(blank)])

    def _fitted(self, placed: Placement) -> Fitted:
        def make() -> Fitted:
            key = self._saved_under(placed)
            return jax.device_put(self._load(placed, key) if key else self._fit(placed))

        return self._tables.get(placed, make) if placed.calibration else ((None,) * len(placed.recipe.steps), {})

    def saved_tables(self, placements: Iterable[Placement]) -> dict[str, np.ndarray]:
        """The placements' tables, named so that `add` finds them again."""
        saved: dict[str, np.ndarray] = {}
        for placed in (placed for placed in placements if placed.calibration):
            fitted = self._fitted(placed)
            own = dict(zip(_leaf_names(fitted), jax.tree.leaves(fitted), strict=True)) | {"saved": np.ones(1, np.uint8)}
            saved |= {f"{placed.key}/{name}": np.array(table, order="C") for name, table in own.items()}
        return saved

    def quantizer(self, placed: Placement, first: int = 0) -> Quantizer:
        """`first` is the chunk or row at which the tensor starts, so that each part draws its own noise."""
        (tables, hints), recipe = self._fitted(placed), placed.recipe
        importance = hints.get("importance")
        if importance is not None and recipe.layout.along_tokens:
            importance = importance[..., None]
        guide = codec.Guide(hints.get("tensor_peak"), importance, _noise_key(placed, first))
        return Quantizer(recipe, Basis(recipe.steps, tables, placed.seed), guide)


def _noise_key(placed: Placement, first: int) -> Array | None:
    if not placed.recipe.format.stochastic:
        return None
    # A tied table is one tensor, so both of its uses draw the same noise.
    place = placed.layer, "embedding" if placed.site == "head" else placed.site, placed.name
    return jax.random.fold_in(jax.random.key(placed.seed), zlib.crc32(f"{place} {first}".encode()))
