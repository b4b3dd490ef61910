"""The best plan for a budget: chosen by prediction on calibration text, then measured on the evaluation text."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from mxlab import files, text
from mxlab.engine import estimate, memory
from mxlab.engine.predict import Predictor
from mxlab.engine.store import Piece
from mxlab.errors import InputError
from mxlab.options import OptimizeOptions
from mxlab.plans import allocation
from mxlab.plans.files import compact_rules, write_plan
from mxlab.plans.placements import Placement
from mxlab.plans.rules import Calibrated, Plan
from mxlab.results import rows, schema
from mxlab.results.display import figure
from mxlab.tasks import advice, evaluate, reproduce
from mxlab.tasks.choices import Choices, options_by_site
from mxlab.tasks.experiment import Experiment
from mxlab.tasks.publish import publish
from mxlab.tasks.rivals import SIZE_COLUMNS, rivals

CHOICE_TOKENS, LONGEST_CHOICE_CONTEXT = 4096, 2048
TRIES = 3
PLAN_NAME = "optimized"


def _budgets(options: OptimizeOptions) -> dict[str, float]:
    """Bits by budget; infinite under max_kl."""
    given = {name: bits for name, bits in {"kv": options.kv_bits, "weights": options.weight_bits}.items() if bits}
    if bool(given) == bool(options.max_kl):
        raise InputError("give kv_bits, weight_bits or both; or else max_kl")
    if given and options.target != "kv":
        raise InputError("target goes with max_kl; a budget in bits names its own")
    return given or dict.fromkeys(SIZE_COLUMNS if options.target == "both" else [options.target], math.inf)


def _choice_chunks(experiment: Experiment, holds_out: bool) -> np.ndarray:
    """Calibration text at the run's context. A limit on KL needs it unseen by the tables, or it would flatter them."""
    context = min(experiment.options.context, LONGEST_CHOICE_CONTEXT)
    tokens = min(CHOICE_TOKENS, experiment.calibration_chunks.size // (3 if holds_out else 1))
    chunks = experiment.calibration_text(context, max(tokens // context, 1))
    if holds_out:
        experiment.calibration_chunks = experiment.calibration_chunks[
            ~text.overlaps(experiment.calibration_chunks, chunks)
        ]
        if not len(experiment.calibration_chunks):
            raise InputError(
                "max_kl needs at least two chunks of calibration text: one for tables, and one to choose on"
            )
    return chunks


def _within_kl(
    choices: Choices, terms: Mapping[Placement, Piece], tokens: int, limit: float, insists: bool = True
) -> list[int]:
    """The smallest plan for which the top of the prediction's interval is within the limit."""
    parts, aim = choices.parts(terms), limit

    def top(picks: list[int]) -> float:
        return estimate.combined([terms[placed] for placed in choices.picked(picks)], tokens).high

    finest = [int(np.argmin(np.nan_to_num(part.kl, nan=math.inf))) for part in parts]
    if insists and not top(finest) <= limit:
        raise InputError(
            f"max_kl {limit:g} is out of reach: the least that these candidates can promise is {top(finest):.3g}"
        )
    while (picks := allocation.within_kl(parts, aim)) is not None and top(picks) > limit:
        aim *= min(limit / top(picks), 0.98)
    return picks or finest


def _limit_notes(max_kl: float | None, kl: float, tightened: bool) -> list[str]:
    lines = []
    if tightened:
        lines.append("The first choice broke the limit on the evaluation text, so this plan was tightened to it.")
    if max_kl and not kl <= max_kl:
        lines.append(
            f"On the evaluation text KL is {figure(kl)}, over the limit: calibrate on text that is more like it."
        )
    return lines


def run(options: OptimizeOptions) -> xr.Dataset:
    budgets = _budgets(options)
    experiment = Experiment(options)
    chunks = _choice_chunks(experiment, holds_out=bool(options.max_kl))
    choices = Choices(experiment, options_by_site(experiment, budgets, options), options)
    for budget, bits in budgets.items():
        if bits * (1 + 1e-12) < (least := allocation.least_bits(choices.parts(), budget)):
            least = math.ceil(least * 1e4 - 1e-7) / 1e4
            raise InputError(f"{SIZE_COLUMNS[budget]} {bits:g} is out of reach: the least possible here is {least:g}")
    needed = max(
        memory.needed_bytes(experiment.setup, chunks.shape, choices.by_site),
        memory.needed_bytes(experiment.setup, experiment.chunks.shape, None),
    )
    memory.require(
        experiment.setup,
        needed + memory.extra_bytes(experiment.setup, chunks.shape, choices.placements),
        "lower context",
    )
    experiment.calibration_name()
    experiment.claim_out((files.PLAN, files.PLAN_TABLES))

    terms = Predictor(experiment.quantizers, chunks, experiment.seed).terms(choices.placements)
    parts, tokens = choices.parts(terms), chunks[:, text.scored_positions(chunks.shape[1])].size
    picks = (
        _within_kl(choices, terms, tokens, options.max_kl) if options.max_kl else allocation.within_bits(parts, budgets)
    )
    if picks is None:
        raise InputError("every plan within the budget gives NaN or Inf; allow other candidates")
    first_picks, aim = picks, options.max_kl or math.inf
    for tries_left in reversed(range(TRIES)):
        plan = Plan(PLAN_NAME, compact_rules(experiment.architecture, choices.recipes(picks)), seed=experiment.seed)
        planned = experiment.planned(plan)
        kl = (
            float(next(experiment.measurer.measure([planned], experiment.chunks))["kl"].mean())
            if options.max_kl
            else 0.0
        )
        if not (options.max_kl and kl > options.max_kl and tries_left):
            break
        # The evaluation text is harder than the calibration text, so aim lower by as much.
        aim *= 0.9 * options.max_kl / kl
        picks = _within_kl(choices, terms, tokens, aim, insists=False)

    known, sizes = rivals(experiment, budgets, planned), [SIZE_COLUMNS[budget] for budget in budgets]
    attrs = reproduce.described(options, "optimize", experiment.defined)
    results = evaluate.evaluate(experiment, [*known, planned], "measure", attrs)
    results.attrs["calibration_kl_predicted"] = sum(
        float(part.kl[pick]) for part, pick in zip(parts, picks, strict=True)
    )
    lines = advice.comparison(rows.table(results), sizes, planned, known) + advice.engines(experiment, planned)
    results.attrs["needs"] = "\n".join(lines + _limit_notes(options.max_kl, kl, picks != first_picks))
    results.attrs["plan_rules"] = "\n".join(map(str, plan.rules))
    curves = np.array([allocation.trade_off([part for part in parts if part.budget == budget]) for budget in budgets])
    for index, name in enumerate(("search_bits", "search_kl")):
        results[name] = schema.described(name, schema.DETAILS[name][0], curves[:, index])
    results.coords["search_size"] = np.array(sizes, object)
    if out := experiment.out:
        if tables := experiment.quantizers.fitter.saved_tables(planned.placements):
            plan = replace(plan, calibrated=Calibrated(experiment.calibration_chunks, tables))
        publish(out, results, lambda folder: write_plan(folder, plan, experiment.model))
    return results


def optimize(model: str | os.PathLike[str] | None = None, /, **options: Any) -> xr.Dataset:
    """The best plan for `kv_bits`, `weight_bits` or `max_kl`, measured last, beside the strongest known choices.

    The options are those of `mxlab optimize`. With `out`, the plan is written there as plan.toml.
    """
    return run(OptimizeOptions.parse({"model": model, **options}))
