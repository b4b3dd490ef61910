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
from mxlab.plans import allocation, candidates, sizes
from mxlab.plans.files import compact_rules, write_plan
from mxlab.plans.needs import needs
from mxlab.plans.rules import Calibrated, Plan
from mxlab.plans.steps import Configuration, Step
from mxlab.results import schema
from mxlab.results.display import figure
from mxlab.tasks import evaluate
from mxlab.tasks.bench import Bench
from mxlab.tasks.choices import Choices, options_by_site
from mxlab.tasks.publish import publish

CHOICE_TOKENS, LONGEST_CHOICE_CONTEXT = 4096, 2048
BASELINE_COUNT, TRIES = 3, 3
SIZE_COLUMNS = {"kv": "kv_bits", "weights": "weight_bits"}
PLAN_NAME = "optimized"


def _budgets(options: OptimizeOptions) -> dict[str, float]:
    """Bits by budget; infinite under max_kl."""
    given = {name: bits for name, bits in {"kv": options.kv_bits, "weights": options.weight_bits}.items() if bits}
    if bool(given) == bool(options.max_kl):
        raise InputError("give kv_bits, weight_bits or both; or else max_kl")
    if given and options.target != "kv":
        raise InputError("target goes with max_kl; a budget in bits names its own")
    return given or dict.fromkeys(SIZE_COLUMNS if options.target == "both" else [options.target], math.inf)


def _choice_chunks(bench: Bench, holds_out: bool) -> np.ndarray:
    """Calibration text at the run's context. A limit on KL needs it unseen by the tables, or it would flatter them."""
    options, context = bench.options, min(bench.options.context, LONGEST_CHOICE_CONTEXT)
    tokens = min(CHOICE_TOKENS, bench.calibration_chunks.size // (3 if holds_out else 1))
    chunks = text.calibration_chunks(bench.model, options.calibration, bench.chunks, context, max(tokens // context, 1))
    if holds_out:
        bench.calibration_chunks = bench.calibration_chunks[~text.overlaps(bench.calibration_chunks, chunks)]
        if not len(bench.calibration_chunks):
            raise InputError(
                "max_kl needs at least two chunks of calibration text: one for tables, and one to choose on"
            )
    return chunks


def _within_kl(choices: Choices, terms: Mapping[Step, Piece], limit: float, insists: bool = True) -> list[int]:
    """The smallest plan for which the top of the prediction's interval is within the limit."""
    parts, aim = choices.parts(terms), limit

    def top(picks: list[int]) -> float:
        pairs = zip(choices.groups, picks, strict=True)
        steps = [choices.by_site[slot.site][pick].steps.get(slot) for group, pick in pairs for slot in group]
        return estimate.combined([terms[step] for step in steps if step]).high

    finest = [int(np.argmin(np.nan_to_num(part.kl, nan=math.inf))) for part in parts]
    if insists and not top(finest) <= limit:
        raise InputError(
            f"max_kl {limit:g} is out of reach: the least that these candidates can promise is {top(finest):.3g}"
        )
    while (picks := allocation.within_kl(parts, aim)) is not None and top(picks) > limit:
        aim *= min(limit / top(picks), 0.98)
    return picks or finest


def _size(bench: Bench, configuration: Configuration, budget: str) -> float:
    return sizes.sizes(bench.architecture, 0, configuration, bench.options.context)[SIZE_COLUMNS[budget]]


def _baselines(bench: Bench, budgets: Mapping[str, float], planned: Configuration) -> list[Configuration]:
    """The shipped formats nearest to the plan's size."""
    nearest = []
    for budget in budgets:
        found = []
        for name in candidates.BASELINES[budget]:
            try:
                recipes = candidates.baseline_recipes(bench.architecture, budget, name)
                found.append(
                    (abs(_size(bench, bench.uniform(recipes), budget) - _size(bench, planned, budget)), recipes)
                )
            except InputError:
                continue  # a rotation that this model's heads don't allow
        nearest.append([recipes for _, recipes in sorted(found, key=lambda pair: pair[0])[:BASELINE_COUNT]])
    return [
        bench.uniform({s: r for recipes in together for s, r in recipes.items()})
        for together in zip(*nearest, strict=False)
    ]


def _advice(options: OptimizeOptions, planned: Configuration, kl: float, tightened: bool) -> str:
    lines = needs(planned.steps)
    if options.engine == "llama.cpp":
        types = {site: planned.columns[site].partition(":")[0] for site in "kv" if site in planned.columns}
        lines = [f"llama.cpp flags: -fa on -ctk {types['k']} -ctv {types['v']}"] if types else []
        if "weights" in planned.columns:
            lines.append(f"Write the weights with: mxlab export --model {options.model} --plan PLAN --out model.gguf")
    if tightened:
        lines.append("The first choice broke the limit on the evaluation text, so this plan was tightened to it.")
    if options.max_kl and not kl <= options.max_kl:
        lines.append(
            f"On the evaluation text KL is {figure(kl)}, over the limit: calibrate on text that is more like it."
        )
    return "\n".join(lines)


def run(options: OptimizeOptions) -> xr.Dataset:
    budgets = _budgets(options)
    bench = Bench(options)
    chunks = _choice_chunks(bench, holds_out=bool(options.max_kl))
    choices = Choices(bench, options_by_site(bench, budgets, options), options)
    for budget, bits in budgets.items():
        if bits * (1 + 1e-12) < (least := allocation.least_bits(choices.parts(), budget)):
            least = math.ceil(least * 1e4 - 1e-7) / 1e4
            raise InputError(f"{SIZE_COLUMNS[budget]} {bits:g} is out of reach: the least possible here is {least:g}")
    needed = max(
        memory.needed_bytes(bench.setup, chunks.shape, choices.by_site),
        memory.needed_bytes(bench.setup, bench.chunks.shape, None),
    )
    memory.require(bench.setup, needed + memory.calibration_bytes(bench.setup, choices.steps), "lower context")
    bench.calibration_name()
    bench.claim_out((files.PLAN, files.PLAN_TABLES))

    terms = Predictor(bench.quantizers, chunks, options.seed).terms(choices.steps)
    parts = choices.parts(terms)
    picks = _within_kl(choices, terms, options.max_kl) if options.max_kl else allocation.within_bits(parts, budgets)
    if picks is None:
        raise InputError("every plan within the budget gives NaN or Inf; allow other candidates")
    first_picks, aim = picks, options.max_kl or math.inf
    for tries_left in reversed(range(TRIES)):
        plan = Plan(PLAN_NAME, compact_rules(bench.architecture, choices.recipes(picks)), seed=options.seed)
        planned = bench.planned(plan)
        kl = float(next(bench.measurer.measure([planned], bench.chunks))["kl"].mean()) if options.max_kl else 0.0
        if not (options.max_kl and kl > options.max_kl and tries_left):
            break
        # The evaluation text is harder than the calibration text, so aim lower by as much.
        aim *= 0.9 * options.max_kl / kl
        picks = _within_kl(choices, terms, aim, insists=False)

    attrs = {"verb": "optimize", "command": options.command("optimize")}
    results = evaluate.evaluate(bench, [*_baselines(bench, budgets, planned), planned], "measure", attrs)
    results.attrs["calibration_kl_predicted"] = sum(
        float(part.kl[pick]) for part, pick in zip(parts, picks, strict=True)
    )
    results.attrs["needs"] = _advice(options, planned, kl, picks != first_picks)
    results.attrs["plan_rules"] = "\n".join(map(str, plan.rules))
    curves = np.array([allocation.trade_off([part for part in parts if part.budget == budget]) for budget in budgets])
    for index, name in enumerate(("search_bits", "search_kl")):
        results[name] = schema.described(name, schema.DETAILS[name][0], curves[:, index])
    results.coords["search_size"] = np.array([SIZE_COLUMNS[budget] for budget in budgets], object)
    if out := bench.out:
        if tables := bench.quantizers.saved_tables(planned.steps):
            plan = replace(plan, calibrated=Calibrated(bench.calibration_chunks, tables))
        publish(out, results, lambda: write_plan(out, plan, bench.model, bench.formats))
    return results


def optimize(model: str | os.PathLike[str] | None = None, /, **options: Any) -> xr.Dataset:
    """The best plan for `kv_bits`, `weight_bits` or `max_kl`, measured last, beside uniform baselines of its size.

    The options are those of `mxlab optimize`. With `out`, the plan is written there as plan.toml.
    """
    return run(OptimizeOptions.parse({"model": model, **options}))
