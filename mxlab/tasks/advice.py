"""What a search says of its plan: how it compares, and what can run it."""

import shlex
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from mxlab import files
from mxlab.checkpoints.gguf_files import ROCM_TYPES
from mxlab.errors import InputError
from mxlab.exports import gguf_file, tensors
from mxlab.plans import llama_cpp
from mxlab.plans.needs import needs
from mxlab.plans.steps import Configuration, Step, width_at
from mxlab.recipes.recipe import CACHE_SITES
from mxlab.results.display import HEADINGS, figure, size_text
from mxlab.tasks.bench import Bench


def comparison(
    rows: pd.DataFrame, sizes: Iterable[str], planned: Configuration, rivals: Mapping[Configuration, str]
) -> list[str]:
    def described(configuration: Configuration) -> str:
        row = rows.loc[configuration.label]
        bits = " and ".join(f"{size_text(size, row[size])} {HEADINGS[size]}" for size in sizes)
        return f"KL {figure(row['kl'])} at {bits}"

    lines = [f"The plan has {described(planned)}."]
    ranked = sorted(rivals, key=lambda rival: rows["kl"].fillna(float("inf"))[rival.label])
    if ranked:
        lines.append("The strongest known choices near that size, and what gives them:")
        lines += [f"  - {rival.label}: {described(rival)} ({rivals[rival]})" for rival in ranked]
        if rows["kl"][ranked[0].label] < rows["kl"][planned.label]:
            lines.append("The first of those has a lower KL than the plan.")
    return lines


def _fits_stock_gguf(bench: Bench, steps: Sequence[Step]) -> bool:
    try:
        types = [gguf_file.type_id(step.recipe, width_at(bench.architecture, step.slot)) for step in steps]
    except InputError:
        return False
    return not set(types) & set(ROCM_TYPES)


def _export_command(bench: Bench) -> str:
    if bench.architecture.family not in tensors.FAMILIES:
        return f"llama.cpp has these weights' types, but export doesn't cover {bench.architecture.family} models."
    if bench.out is None:
        return "llama.cpp runs these weights. Give out, so that the plan is saved for mxlab export."
    words = ["mxlab", "export", "--model", bench.options.model, "--plan", str(bench.out / files.PLAN)]
    words += ["--define", bench.options.define] if bench.options.define else []
    return f"Write the weights for llama.cpp with: {shlex.join([*words, '--out', 'model.gguf'])}"


def engines(bench: Bench, planned: Configuration) -> list[str]:
    cache = [step for step in planned.steps if step.site in CACHE_SITES]
    weights = [step for step in planned.steps if step.site == "weights"]
    lines, beyond_stock = [], []
    if cache and (cache_type := llama_cpp.type_of(bench.architecture, cache)):
        lines.append(f"The cache runs in {llama_cpp.flags(bench.architecture, cache_type)}.")
    else:
        beyond_stock += cache
    if weights and _fits_stock_gguf(bench, weights):
        lines.append(_export_command(bench))
    else:
        beyond_stock += weights
    return [*lines, "No stock engine runs this plan.", *needs(beyond_stock)] if beyond_stock else lines
