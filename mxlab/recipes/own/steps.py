"""A user's step. Its functions see one head's rows and that head's tables, and run on each row alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError
from mxlab.formats import traces
from mxlab.formats.format import Format
from mxlab.formats.traces import Trace
from mxlab.recipes.own import observed, step_checks
from mxlab.recipes.own.definition import Defined, Definition
from mxlab.recipes.own.tables import TableLayout
from mxlab.recipes.statistics import Statistics
from mxlab.recipes.step import OWN, Basis, Place, Step, Tables
from mxlab.sites import ARRAY, SITES


@dataclass(frozen=True)
class Form:
    """What the step's first use at a width showed. `read` has the statistics that its `fit` asked for."""

    width: int
    layout: TableLayout
    fingerprint: str
    is_linear: bool
    read: frozenset[str] = field(compare=False)


@dataclass(frozen=True)
class StepDefinition(Definition):
    enter: Callable[..., Any] = field(compare=False, repr=False)
    leave: Callable[..., Any] = field(compare=False, repr=False)
    fit: Callable[..., Any] | None = field(compare=False, repr=False)
    forms: dict[tuple[str, int], Form] = field(default_factory=dict, compare=False, repr=False)

    def fitted(self, statistics: observed.Observed) -> Any:
        with traces.blamed_on(f"fit of the step {self.name} failed at {statistics.place}"):
            return self.fit(statistics) if self.fit else None


@functools.lru_cache(maxsize=1024)
def _traces(definition: StepDefinition, rows: int, width: int, layout: TableLayout) -> tuple[Trace, Trace]:
    def traced(name: str) -> Trace:
        role = f"{name} of the step {definition.name}"
        trace = Trace(role, getattr(definition, name), traces.floats(rows, width), layout.traced_shapes)
        trace.require_shape(role)
        return trace

    return traced("enter"), traced("leave")


def _first_use(definition: StepDefinition, place: Place) -> Form:
    seen, name, width = observed.trial(place), definition.name, place.shape[1]
    given = definition.fitted(next(seen.by_head()))
    layout = TableLayout.of(name, given)
    stacked = layout.stacked([given])
    tables = jax.tree.map(lambda table: table[0], layout.as_given(stacked))
    enter, leave = _traces(definition, step_checks.ROWS, width, layout)
    step_checks.check_rows_alone(f"enter of the step {name}", enter, tables, width)
    step_checks.check_rows_alone(f"leave of the step {name}", leave, tables, width)
    fingerprint = traces.joint_fingerprint(*_traces(definition, 1, width, layout))
    form = Form(width, layout, fingerprint, step_checks.is_linear(enter, tables, width), frozenset(seen.read))
    OwnStep(definition, form).check_inverse(stacked, 1)
    return form


def _transposed(function: Trace) -> Callable[[Array, Any], Array]:
    return lambda row, tables: jax.vjp(lambda x: function(x, tables).astype(row.dtype), jnp.zeros_like(row))[1](row)[0]


@dataclass(frozen=True)
class OwnStep(Defined, Step):  # type: ignore[misc, override]
    """`bound` is None until the step has a place. If enter is y = x A + b, the mirror is y = x A⁻ᵀ."""

    definition: StepDefinition
    bound: Form | None = None
    rank, sites, belongs_to_weights = OWN, (*SITES, ARRAY), False
    asks_of_engine = "apply a step of yours, and undo it"

    @property
    def form(self) -> Form:
        assert self.bound, "the step has no place yet"
        return self.bound

    @property
    def is_linear(self) -> bool:  # type: ignore[override]
        return self.form.is_linear

    @property
    def spelling(self) -> str:
        return f"{self.name} {self.bound.fingerprint} with tables {self.bound.layout}" if self.bound else self.name

    def at(self, place: Place, fmt: Format) -> Self:
        forms, key = self.definition.forms, (place.site, place.shape[1])
        if key not in forms:
            # The checks need real numbers, also inside a caller's `jit`.
            with jax.core.eval_context():
                forms[key] = _first_use(self.definition, place)
        return replace(self, bound=forms[key])

    def check_chain(self, earlier: tuple[Step, ...]) -> None:
        if not self.mirrored:
            observed.check_can_follow(f"the step {self.name}", self.form.read, earlier)

    def needs(self, site: str) -> set[str]:
        owner = {"weights": "activations", "activations": "weights"}.get(site, site) if self.mirrored else site
        return {observed.TABLES, *observed.kinds_for(self.form.read, owner)} if self.form.layout.shapes else set()

    def blank(self, width: int) -> Tables:
        return dict.fromkeys(self.form.layout.keys, 0) or None

    def bits(self, width: int) -> int:
        return self.form.layout.bits

    def fit(self, statistics: Statistics, recipe_steps: tuple[Step, ...], earlier: Basis) -> Tables:
        found, layout, seen = [], self.form.layout, observed.Seen(statistics, earlier)
        for own in seen.by_head():
            found.append(self.definition.fitted(own))
            observed.check_can_follow(f"the step {self.name}", seen.read, earlier.steps)
            if (other := TableLayout.of(self.name, found[-1])) != layout:
                raise InputError(
                    f"fit of the step {self.name} must give tables of one shape and type at each width: "
                    f"it gave {layout} at first, and {other} at {own.place}"
                )
        tables = layout.stacked(found)
        if not any(isinstance(table, jax.core.Tracer) for table in jax.tree.leaves(tables)):
            self.check_inverse(tables, len(found), f" at {statistics.place}")
        return tables

    def check_inverse(self, tables: Tables, heads: int, where: str = "") -> None:
        basis = Basis((self,), (tables,))
        step_checks.check_inverse(self.name + where, lambda x: basis.leave(basis.enter(x)), heads, self.form.width)

    def _over_rows(self, function: Callable[[Array, Any], Array], x: Array, tables: Tables) -> Array:
        heads = len(next(iter(tables.values()))) if tables else 1
        by_head = jax.vmap(jax.vmap(function, (0, None)), (1, 0), 1)
        rows = x.reshape(-1, heads, 1, self.form.width).astype(np.float32)
        return by_head(rows, self.form.layout.as_given(tables)).reshape(x.shape).astype(np.float32)

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        enter, leave = _traces(self.definition, 1, self.form.width, self.form.layout)
        return self._over_rows(_transposed(leave) if self.mirrored else enter, x, tables)

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        enter, leave = _traces(self.definition, 1, self.form.width, self.form.layout)
        return self._over_rows(_transposed(enter) if self.mirrored else leave, y, tables)

    def importance(self, by_channel: Array, tables: Tables) -> Array:
        return jnp.diag(Basis((self,), (tables,)).partner_products(jnp.diag(by_channel)))
