"""Exporting a quantized model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mxlab import files
from mxlab.errors import InputError
from mxlab.exports import compressed_folder, gguf_file, tensors
from mxlab.options import ExportOptions
from mxlab.plans.candidates import candidates
from mxlab.plans.rules import Plan, Rule
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.recipe import CACHE_SITES
from mxlab.tasks.bench import Bench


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
        # llama.cpp's own caches are chosen by its flags, and need no place in the file.
        own = {site: candidates(bench.architecture, site, "llama.cpp") for site in CACHE_SITES}
        steps = tuple(step for step in steps if step.recipe.text not in own.get(step.site, ()))
    if not steps:
        raise InputError("these recipes quantize no weights")
    write = target.prepare(bench.quantizers, tensors.by_tensor(bench.model, steps, target.TARGET))
    out = Path(options.out).expanduser()
    path = out if target is compressed_folder and out.is_dir() and not any(out.iterdir()) else files.new_file(out)
    bench.quantizers.calibrate(steps)
    with (
        bench.setup.working("exporting", len(bench.model.tensors)) as bar,
        files.replacing(path.absolute()) as temporary,
    ):
        for _ in write(temporary):
            bar.update()
    return path
