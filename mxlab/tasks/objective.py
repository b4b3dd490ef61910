"""One configuration's KL as a function of the tables and levels that its user defined, for an optimizer to lower."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.engine import head
from mxlab.engine.fitting import fitted_by_a_user
from mxlab.engine.learning import Evaluation, Key, Variables
from mxlab.errors import InputError, unknown
from mxlab.formats import custom
from mxlab.formats.grids import Codebook
from mxlab.formats.vectors import Vectors
from mxlab.plans.placements import Configuration
from mxlab.plans.rules import Plan, Rule
from mxlab.recipes.own import observed
from mxlab.recipes.own.steps import OwnStep
from mxlab.recipes.own.tables import TableLayout
from mxlab.recipes.recipe import Recipe
from mxlab.tasks.experiment import Experiment

Parameters = Mapping[str, Any]


def _own_levels(recipe: Recipe) -> Array | None:
    element, entry = recipe.format.element, recipe.entry
    if entry and entry.definition and isinstance(element, Codebook | Vectors) and element == entry.format.element:
        return jnp.asarray(element.levels, jnp.float32)
    return None


def _with_levels(rule: Rule, variables: Variables) -> Rule:
    recipe = rule.recipe
    if _own_levels(recipe) is None:
        return rule
    element = custom.parse_element(variables[recipe.name, ""]["levels"])
    return replace(rule, recipe=replace(recipe, format=replace(recipe.format, element=element)))


def _floats(variables: Variables) -> Variables:
    return {key: {n: x for n, x in own.items() if x.dtype == np.float32} for key, own in variables.items()}


class Objective:
    """`predicted` and `measured` map `parameters` to KL, and `jax.grad` differentiates them.

    `parameters` has a format's levels under its name, and a step's tables under its name and then `statistics.place`.
    A name that is left out keeps its first value.
    """

    def __init__(self, experiment: Experiment, plan: Plan) -> None:
        self._experiment, self._plan, self._fitter = experiment, plan, experiment.quantizers.fitter
        self._layouts: dict[Key, tuple[TableLayout, list[str]]] = {}
        self._first: dict[str, Any] = {}
        placements = experiment.placements(plan)
        self._fitter.calibrate(placements)
        for placed in placements:
            for step in fitted_by_a_user(placed):
                assert isinstance(step, OwnStep)
                owner, layout = self._fitter.owner(placed, step), step.form.layout
                statistics, tables = self._fitter.statistics(owner), self._fitter.owners_tables(owner, step.unmirrored)
                places = [observed.place_of(statistics.place, head) for head in observed.heads_of(statistics)]
                self._layouts[step.name, statistics.place] = layout, places
                for index, place in enumerate(places):
                    own = {name: jnp.asarray(table[index]) for name, table in tables.items()}
                    self._first.setdefault(step.name, {})[place] = layout.as_given(own)
        levels = {rule.recipe.name: found for rule in plan.rules if (found := _own_levels(rule.recipe)) is not None}
        if both := levels.keys() & self._first.keys():
            raise InputError(f"a format and a step are both named {min(both)}; rename one")
        self._first |= levels
        self._formats = list(levels)
        if not self._first:
            raise InputError(
                "there is nothing to learn: use a step of yours with fit, or a format of yours with levels"
            )

    def __repr__(self) -> str:
        return f"Objective({', '.join(map(str, self._plan.rules))})"

    @property
    def parameters(self) -> dict[str, Any]:
        """As they were defined and fitted."""
        return jax.tree.map(lambda x: x, self._first)

    def _configuration(self, plan: Plan) -> Configuration:
        """Without saved tables, as what follows from the parameters must be derived again."""
        return Configuration("", placements=tuple(p._replace(saved="") for p in self._experiment.placements(plan)))

    def _variables(self, parameters: Parameters) -> Variables:
        if not isinstance(parameters, Mapping):
            raise InputError(f"parameters is a dict with some of the keys {', '.join(self._first)}")
        for name, given in parameters.items():
            if name not in self._first:
                raise unknown("parameter", name, self._first)
            if jax.tree.map(np.shape, given) != jax.tree.map(np.shape, self._first[name]):
                raise InputError(f"parameters[{name!r}] must have the structure and shapes that it first had")
        merged = self._first | dict(parameters)
        variables = {(name, ""): {"levels": jnp.asarray(merged[name], jnp.float32)} for name in self._formats}
        for (name, place), (layout, places) in self._layouts.items():
            variables[name, place] = layout.stacked([merged[name][own] for own in places]) or {}
        return variables

    def _kl(self, method: Callable[[Evaluation], float], parameters: Parameters) -> Array:
        variables = self._variables(parameters)

        def evaluated(floats: Variables, wants_gradient: bool) -> tuple[Array, Variables]:
            given = {key: own | floats[key] for key, own in variables.items()}
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given)):
                raise InputError("an objective compiles its own parts: use jax.grad on it, without jit or vmap")
            plan = replace(self._plan, rules=tuple(_with_levels(rule, given) for rule in self._plan.rules))
            wanted = {key: own for key, own in floats.items() if wants_gradient and key[0] in parameters}
            self._experiment.model.check_unchanged()
            with self._experiment.setup.working("", 0):
                evaluation = Evaluation(self._fitter, self._configuration(plan), given, wanted)
                return jnp.float32(method(evaluation)), jax.tree.map(jnp.zeros_like, floats) | evaluation.gradient

        kl = jax.custom_vjp(lambda floats: evaluated(floats, False)[0])
        kl.defvjp(
            lambda floats: evaluated(floats, True),
            lambda gradient, weight: (jax.tree.map(lambda part: weight * part, gradient),),
        )
        return kl(_floats(variables))

    def predicted(self, parameters: Parameters) -> Array:
        """What `Study.predict` would give. It takes no pass of the model."""
        return self._kl(lambda evaluation: evaluation.predicted(self._experiment.predictor), parameters)

    @functools.cached_property
    def _baselines(self) -> list[Array]:
        return head.unquantized_outputs(self._experiment.setup, self._experiment.chunks)

    def measured(self, parameters: Parameters) -> Array:
        """What `Study.measure` would give. With its gradient, it takes about four passes."""
        return self._kl(lambda evaluation: evaluation.measured(self._experiment.chunks, self._baselines), parameters)
