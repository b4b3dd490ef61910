"""Exporting a quantized model."""

import os
from pathlib import Path
from typing import Any

from mxlab import files
from mxlab.engine import memory
from mxlab.errors import InputError
from mxlab.exports import compressed_folder, gguf_file, gguf_keys, tensors
from mxlab.models import special_tokens
from mxlab.models.model import Model
from mxlab.options import ExportOptions
from mxlab.plans import llama_cpp
from mxlab.plans.placements import Configuration, Placement
from mxlab.plans.rules import Plan
from mxlab.sites import CACHE_SITES
from mxlab.tasks.experiment import Experiment


def _without_llama_cpp_cache(model: Model, placements: tuple[Placement, ...]) -> tuple[Placement, ...]:
    """llama.cpp's own caches are chosen by its flags, and need no place in the file."""
    caches = [llama_cpp.cache(model.architecture, name) for name in (*llama_cpp.CACHE_TYPES, "f16")]
    by_flag = set()
    for site in CACHE_SITES:
        given = {placed.slot: placed.recipe.text for placed in placements if placed.site == site}
        if any(given == {slot: text for slot, text in cache.items() if slot.site == site} for cache in caches):
            by_flag.add(site)
    others = tuple(placed for placed in placements if placed.site not in by_flag)
    has_keys = any(placed.site == "k" and placed.recipe.text != "f16" for placed in set(placements) - set(others))
    if has_keys and gguf_file.architecture_name(model, others) != model.architecture.family:
        raise InputError("a Qwen2 file with tensor scales runs as Llama, whose K has another order than this plan's")
    return others


def export(model: str | os.PathLike[str] | None = None, /, **given: Any) -> Path:
    """Write the model under `weights` or a `plan` to `out`: a .gguf file, or else a compressed-tensors folder.

    The options are those of `mxlab export`. `text` only keeps calibration apart from what a sweep would score.
    """
    options = ExportOptions.parse({"model": model, **given})
    recipes = {site: getattr(options, site) for site in ("weights", "embedding", "head") if getattr(options, site)}
    if not options.out or not (recipes or options.plan):
        raise InputError("export needs out, and weights or a plan")
    if any(len(several) > 1 for several in (*recipes.values(), options.plan)) or (options.plan and options.weights):
        raise InputError("a file holds one configuration: give one plan, or one recipe for each site")
    target = gguf_file if options.out.lower().endswith(".gguf") else compressed_folder
    experiment = Experiment(options, with_text=options.text is not None)
    plan = experiment.plan(options.plan[0]) if options.plan else Plan("export", ())
    placements = experiment.placements(experiment.overridden(plan, {site: own for site, (own,) in recipes.items()}))
    if target is gguf_file:
        placements = _without_llama_cpp_cache(experiment.model, placements)
    if not placements:
        raise InputError("these recipes quantize no weights")
    by_tensor = tensors.by_tensor(experiment.model, Configuration("export", placements=placements), target.TARGET)
    if target is gguf_file:
        write = gguf_file.prepare(
            experiment.quantizers, by_tensor, {} if options.bos is None else gguf_keys.bos(experiment.bos)
        )
    elif options.bos is not None and experiment.bos != special_tokens.bos(experiment.model):
        raise InputError("vLLM adds BOS as the folder's tokenizer does, so it would ignore this choice of bos")
    else:
        write = compressed_folder.prepare(experiment.quantizers, by_tensor)
    memory.require(
        experiment.setup, memory.extra_bytes(experiment.setup, (1, 1), placements), "use a recipe without gptq"
    )
    out = Path(options.out).expanduser()
    path = out if target is compressed_folder and out.is_dir() and not any(out.iterdir()) else files.new_file(out)
    experiment.quantizers.fitter.calibrate(placements)
    with (
        experiment.setup.working("exporting", len(by_tensor)) as bar,
        files.replacing(path.absolute()) as temporary,
    ):
        for _ in write(temporary):
            bar.update()
        experiment.model.check_unchanged()
    return path
