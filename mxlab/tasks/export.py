"""Exporting a quantized model."""

import os
from dataclasses import replace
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
from mxlab.plans.rules import Plan, Rule
from mxlab.plans.steps import Configuration, Step
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.recipe import CACHE_SITES
from mxlab.tasks.bench import Bench


def _without_llama_cpp_cache(model: Model, steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """llama.cpp's own caches are chosen by its flags, and need no place in the file."""
    caches = [llama_cpp.cache(model.architecture, name) for name in (*llama_cpp.CACHE_TYPES, "f16")]
    by_flag = set()
    for site in CACHE_SITES:
        given = {step.slot: step.recipe.text for step in steps if step.site == site}
        if any(given == {slot: text for slot, text in cache.items() if slot.site == site} for cache in caches):
            by_flag.add(site)
    others = tuple(step for step in steps if step.site not in by_flag)
    has_keys = any(step.site == "k" and step.recipe.text != "f16" for step in set(steps) - set(others))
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
    bench = Bench(options, with_text=options.text is not None)
    plan = bench.plan(options.plan[0]) if options.plan else Plan("export", ())
    rules = [Rule(site, parse_recipe(recipe, site, bench.formats)) for site, (recipe,) in recipes.items()]
    replaced = {*recipes, *["head"] * ("embedding" in recipes and bench.architecture.tied)}
    steps = bench.steps(replace(plan, rules=(*(rule for rule in plan.rules if rule.site not in replaced), *rules)))
    if target is gguf_file:
        steps = _without_llama_cpp_cache(bench.model, steps)
    if not steps:
        raise InputError("these recipes quantize no weights")
    by_tensor = tensors.by_tensor(bench.model, Configuration("export", steps=steps), target.TARGET)
    if target is gguf_file:
        write = gguf_file.prepare(bench.quantizers, by_tensor, {} if options.bos is None else gguf_keys.bos(bench.bos))
    elif options.bos is not None and bench.bos != special_tokens.bos(bench.model):
        raise InputError("vLLM adds BOS as the folder's tokenizer does, so it would ignore this choice of bos")
    else:
        write = compressed_folder.prepare(bench.quantizers, by_tensor)
    memory.require(bench.setup, memory.step_bytes(bench.setup, (1, 1), steps), "use a recipe without gptq")
    out = Path(options.out).expanduser()
    path = out if target is compressed_folder and out.is_dir() and not any(out.iterdir()) else files.new_file(out)
    bench.quantizers.calibrate(steps)
    with (
        bench.setup.working("exporting", len(by_tensor)) as bar,
        files.replacing(path.absolute()) as temporary,
    ):
        for _ in write(temporary):
            bar.update()
        bench.model.check_unchanged()
    return path
