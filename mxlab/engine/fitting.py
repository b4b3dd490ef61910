"""From placements to quantizers: their tables, fitted on calibration text or taken from a saved plan."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.engine.calibration import Calibration, SiteStatistics
from mxlab.engine.setup import Setup
from mxlab.formats import codec
from mxlab.plans import version_1
from mxlab.plans.placements import Configuration, Placement
from mxlab.plans.rules import Calibrated, hash_of
from mxlab.plans.slots import OUTSIDE, Slot, input_of, width_at
from mxlab.recipes.quantizer import Quantizer
from mxlab.recipes.roundings import damped
from mxlab.recipes.statistics import diagonal, floored
from mxlab.recipes.step import Basis, Step, Tables, fitted_among
from mxlab.recipes.steps.gains import stored
from mxlab.sites import SITE, TOKEN_SITES, WEIGHT_SITES
from mxlab.text import token_hash

# A tensor scale leaves room for values this much larger than calibration saw.
HEADROOM = 2.0
# The steps' tables, and the importance, tensor peak and hessian of what flows.
Fitted = tuple[tuple[Tables, ...], dict[str, Any]]


def _leaf_names(fitted: Fitted) -> list[str]:
    """Tables go by their own names, and no two of a recipe's share one."""
    return [
        jax.tree_util.keystr(path[2:] or path[1:], simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(fitted)
    ]


def fitted_by_a_user(placed: Placement) -> list[Step]:
    return [step for step in placed.recipe.steps if step.identity and step.needs(placed.site)]


def _built_in(placed: Placement, tables: Iterable[Tables]) -> tuple[Tables, ...]:
    return tuple(None if step.identity else own for step, own in zip(placed.recipe.steps, tables, strict=True))


class Fitter:
    """`own_tables` has what users' `fit` functions gave. Those are called once: they may draw lots, or read a file."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.architecture = setup, setup.model.architecture
        self.calibrated: list[Calibrated] = []
        self.own_tables: dict[tuple[Any, ...], Tables] = {}
        self._calibrations: dict[str, Calibration] = {}
        self._saved: dict[str, Mapping[str, np.ndarray]] = {"": {}}
        self._tables = setup.room.cache("tables")
        self._hashes: dict[Placement, str] = {}

    def add(self, calibrated: Calibrated) -> str:
        """Make a calibration text known. Returns the name by which placements refer to it."""
        name = token_hash(calibrated.tokens)
        if name not in self._calibrations or calibrated.tables_hash not in self._saved:
            self.calibrated.append(calibrated)
        self._calibrations.setdefault(name, Calibration(self.setup, calibrated.tokens))
        self._saved[calibrated.tables_hash] = calibrated.tables
        return name

    def _saved_under(self, placed: Placement) -> str | None:
        keys = (placed.key, version_1.key(placed)) if placed.saved and not placed.recipe.identities else (placed.key,)
        return next((key for key in keys if f"{key}/saved" in self._saved[placed.saved]), None)

    def calibrate(self, placements: Iterable[Placement]) -> None:
        """Gather what they will read, in as few passes as possible. A plan saves no weight's second moments."""
        unsaved = (p for p in set(placements) if p.calibration and (p.site in WEIGHT_SITES or not self._saved_under(p)))
        wanted = {(placed.calibration, placed.site, placed.recipe) for placed in unsaved}
        for name, calibration in self._calibrations.items():
            calibration.gather(
                {(kind, site) for own, site, recipe in wanted if own == name for kind in recipe.needs(site)}
            )

    def calibrate_for_keys(self, placements: Iterable[Placement]) -> None:
        self.calibrate(placed for placed in placements if placed.recipe.identities)

    def _hash(self, placed: Placement) -> str:
        own = (self.step_tables(placed, step) for step in fitted_by_a_user(placed))
        return placed.saved + "".join(map(hash_of, own))

    def table_hashes(self, placements: Iterable[Placement]) -> list[str]:
        """What a stored key needs beyond theirs: tables from a plan or from a user's `fit` don't follow from those."""
        marked = [placed for placed in placements if placed.saved or placed.recipe.identities]
        self._hashes |= {placed: self._hash(placed) for placed in marked if placed not in self._hashes}
        return [f"{placed.key} {self._hashes[placed]}" for placed in marked]

    def key_of(self, configuration: Configuration) -> tuple[Any, ...]:
        return (*configuration.key, *sorted(self.table_hashes(configuration.placements)))

    def calibration(self, name: str) -> Calibration:
        return self._calibrations[name]

    def statistics(self, placed: Placement) -> SiteStatistics:
        return SiteStatistics(self._calibrations[placed.calibration], placed.slot, placed.recipe.layout.before_rope)

    def owner(self, placed: Placement, step: Step) -> Placement:
        """The whole tensor that a step is fitted to, with the steps as that takes them. A mirror's is its partner."""
        slot, steps = placed.slot.whole, placed.recipe.steps
        if step.mirrored and SITE[slot.site].scope == "attention":
            slot = Slot(self.architecture.cache_layer(slot.layer), SITE[slot.site].partner)
            steps = tuple(own.unmirrored for own in steps if own.mirrored)
        elif step.mirrored:
            group = input_of(self.architecture, slot)
            first = next(iter(self.architecture.linears(slot.layer)[group]))
            slot = (
                Slot(slot.layer, "activations", group) if slot.site == "weights" else Slot(slot.layer, "weights", first)
            )
            steps = tuple(own.mirror() for own in steps)
        elif slot.site == "head" and self.architecture.tied:
            slot = Slot(OUTSIDE, "embedding")
        return placed._replace(slot=slot, recipe=replace(placed.recipe, steps=steps))

    def _own_name(self, owner: Placement, step: Step) -> str:
        """What a plan calls a user's tables. They are saved for their owner, so that any partner finds them."""
        chain = ":".join(own.spelling for own in fitted_among(owner.recipe.steps, step))
        where = f"{owner.site}/{self.statistics(owner).place}"
        return f"own/{where}/{hashlib.sha256(chain.encode()).hexdigest()[:20]}/{owner.seed}"

    def owners_tables(self, owner: Placement, step: Step) -> Tables:
        statistics, steps = self.statistics(owner), owner.recipe.steps
        key = statistics.site, statistics.place, fitted_among(steps, step), step, owner.seed, owner.calibration

        def fit() -> Tables:
            earlier = steps[: steps.index(step)]
            basis = Basis(earlier, tuple(self.step_tables(owner, own) for own in earlier), owner.seed)
            return step.fit(statistics, steps, basis)

        if not step.identity:
            return self._tables.get((key, owner.saved), fit)
        names = {leaf: f"{self._own_name(owner, step)}/{leaf}" for leaf in step.blank(statistics.width)}
        if set(names.values()) <= (saved := self._saved[owner.saved]).keys():
            return {leaf: saved[name] for leaf, name in names.items()}
        if (key, owner.saved) not in self.own_tables:
            self.own_tables[key, owner.saved] = jax.device_get(fit())
        return self.own_tables[key, owner.saved]

    def step_tables(self, placed: Placement, step: Step) -> Tables:
        if not step.needs(placed.site):
            return None
        return self.as_placed(placed, step, self.owners_tables(self.owner(placed, step), step.unmirrored))

    def as_placed(self, placed: Placement, step: Step, tables: Tables) -> Tables:
        """From the owner's. A mirror takes their dual, once for each of its heads."""
        if step.mirrored:
            tables = step.dual(tables)
        if step.mirrored and SITE[placed.site].scope == "attention":
            attention = self.architecture.attention(placed.layer)
            tables = jax.tree.map(lambda table: jnp.repeat(table, attention.heads // attention.kv_heads, 0), tables)
        return jax.tree.map(lambda table: placed.slot.take(table, 0), tables)

    def _hints(self, placed: Placement, basis: Basis) -> dict[str, Any]:
        """For K, V, Q or an input."""
        recipe, statistics, hints, take = placed.recipe, self.statistics(placed), dict[str, Any](), placed.slot.take
        if recipe.imatrix:
            importance = floored(diagonal(np.asarray(basis.partner_products(take(statistics.hessian(), 0)))))
            hints["importance"] = stored(importance / importance.mean(-1, keepdims=True))
        if recipe.format.tensor_scale:
            peak = np.abs(basis.enter(jnp.asarray(take(statistics.extremes(), 1)))).max(initial=0)
            hints["tensor_peak"] = np.float32(HEADROOM * peak)
        if recipe.rounding and recipe.rounding.needs(placed.site):
            hessian = basis.partner_products(damped(take(statistics.hessian(), 0)))
            hints["hessian"] = recipe.rounding.prepare(recipe.format, hessian)
        return hints

    def _fit(self, placed: Placement) -> Fitted:
        steps = placed.recipe.steps
        basis = Basis(steps, tuple(self.step_tables(placed, step) for step in steps), placed.seed)
        return basis.tables, self._hints(placed, basis) if placed.site in TOKEN_SITES else {}

    def _load(self, placed: Placement, key: str) -> Fitted:
        saved = self._saved[placed.saved]
        hints = {name: 0 for name in ("importance", "tensor_peak", "hessian") if f"{key}/{name}" in saved}
        steps, width = placed.recipe.steps, width_at(self.architecture, placed.slot)
        blank = _built_in(placed, (step.blank(width) for step in steps)), hints
        tables, hints = jax.tree.unflatten(jax.tree.structure(blank), [saved[f"{key}/{n}"] for n in _leaf_names(blank)])
        pairs = zip(steps, tables, strict=True)
        return tuple(self.step_tables(placed, step) if step.identity else own for step, own in pairs), hints

    def _fitted(self, placed: Placement) -> Fitted:
        def make() -> Fitted:
            key = self._saved_under(placed)
            return jax.device_put(self._load(placed, key) if key else self._fit(placed))

        return self._tables.get(placed, make) if placed.calibration else ((None,) * len(placed.recipe.steps), {})

    def saved_tables(self, placements: Iterable[Placement]) -> dict[str, np.ndarray]:
        """The placements' tables, named so that `add` finds them again."""
        saved: dict[str, np.ndarray] = {}
        for placed in (placed for placed in placements if placed.calibration):
            tables, hints = self._fitted(placed)
            fitted = _built_in(placed, tables), hints
            own = dict(zip(_leaf_names(fitted), jax.tree.leaves(fitted), strict=True)) | {"saved": np.ones(1, np.uint8)}
            saved |= {f"{placed.key}/{name}": table for name, table in own.items()}
            for step in fitted_by_a_user(placed):
                owner = self.owner(placed, step), step.unmirrored
                saved |= {f"{self._own_name(*owner)}/{leaf}": x for leaf, x in self.owners_tables(*owner).items()}
        return {name: np.array(table, order="C") for name, table in saved.items()}

    def quantizer(self, placed: Placement, first: int = 0) -> Quantizer:
        """`first` is the chunk or row at which the tensor starts, so that each part draws its own noise."""
        (tables, hints), recipe = self._fitted(placed), placed.recipe
        importance = hints.get("importance")
        if importance is not None and recipe.layout.along_tokens:
            importance = importance[..., None]
        guide = codec.Guide(hints.get("tensor_peak"), importance, _noise_key(placed, first))
        return Quantizer(recipe, Basis(recipe.steps, tables, placed.seed), guide, hints.get("hessian"))


def _noise_key(placed: Placement, first: int) -> Array | None:
    if not placed.recipe.is_random:
        return None
    # A tied table is one tensor, so both of its uses draw the same noise.
    place = placed.layer, "embedding" if placed.site == "head" else placed.site, placed.name, *placed.slot.heads
    return jax.random.fold_in(jax.random.key(placed.seed), zlib.crc32(f"{place} {first}".encode()))
