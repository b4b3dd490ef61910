"""What a search says of its plan: how it compares, and what can run it."""

import contextlib
import shlex
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from mxlab import files
from mxlab.checkpoints.gguf_files import ROCM_TYPES
from mxlab.errors import InputError
from mxlab.exports import compressed_folder, gguf_file, tensors
from mxlab.plans import llama_cpp
from mxlab.plans.needs import needs
from mxlab.plans.placements import Configuration, Placement
from mxlab.plans.slots import width_at
from mxlab.results.display import HEADINGS, figure, size_text
from mxlab.sites import CACHE_SITES
from mxlab.tasks.experiment import Experiment

# Below this, ggml's best types aren't in the catalogue.
LEAST_STOCK_BITS = 4.4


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
    if "weight_bits" in sizes and rows["weight_bits"][planned.label] < LEAST_STOCK_BITS:
        lines.append(
            "llama-quantize also has IQ4_XS, Q3_K and Q2_K, which mxlab can't write. Score its file with --against."
        )
    return lines


def _weight_target(experiment: Experiment, placements: Sequence[Placement]) -> tuple[str, str] | None:
    """A stock engine that runs these weights, and a name for their export."""
    with contextlib.suppress(InputError):
        types = {
            gguf_file.type_id(placed.recipe, width_at(experiment.architecture, placed.slot)) for placed in placements
        }
        if not types & set(ROCM_TYPES):
            return "llama.cpp", "model.gguf"
    with contextlib.suppress(InputError):
        by_tensor = tensors.by_tensor(experiment.model, Configuration("", placements=tuple(placements)), "vLLM")
        compressed_folder.checked_settings(
            experiment.model, {name: placed for name, placed in by_tensor.items() if placed}
        )
        return "vLLM", "model-folder"
    return None


def _export_command(experiment: Experiment, engine: str, out: str) -> str:
    if experiment.out is None:
        return f"{engine} runs these weights. Give out, so that the plan is saved for mxlab export."
    words = ["mxlab", "export", "--model", experiment.options.model, "--plan", str(experiment.out / files.PLAN)]
    words += ["--define", experiment.options.define] if experiment.options.define else []
    return f"Write the weights for {engine} with: {shlex.join([*words, '--out', out])}"


def engines(experiment: Experiment, planned: Configuration) -> list[str]:
    cache = [placed for placed in planned.placements if placed.site in CACHE_SITES]
    weights = [placed for placed in planned.placements if placed.site == "weights"]
    cache_type = llama_cpp.type_of(experiment.architecture, cache) if cache else None
    target = _weight_target(experiment, weights) if weights else None
    if (weights and not target) or (cache and not (cache_type and (not target or target[0] == "llama.cpp"))):
        return ["No stock engine runs this plan.", *needs(planned.placements)]
    lines = [f"The cache runs in {llama_cpp.flags(experiment.architecture, cache_type)}."] if cache_type else []
    return [*lines, _export_command(experiment, *target)] if target else lines
