"""The command line. Each command imports its work late, so that help and listings don't wait for JAX."""

import csv
import ctypes
import dataclasses
import hashlib
import inspect
import platform
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import mxlab
from mxlab import files, options
from mxlab.bundle import bundled
from mxlab.errors import InputError
from mxlab.strings import aligned

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_TYPES: dict[str, Any] = {
    "words": list[str],
    "paths": list[str],
    "wholes": list[str],
    "whole": int,
    "number": float,
    "flag": bool,
    "switch": bool,
}
SHOWN_ROWS = 60


def _with_options(kind: type[options.ModelOptions]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a command whose `**given` are the options of `kind` that the user typed; the rest are None."""

    def register(command: Callable[..., None]) -> Callable[..., None]:
        parameters = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        for part in sorted(dataclasses.fields(kind), key=lambda part: hasattr(options.RunOptions, part.name)):
            if part.metadata["kind"] != "object":
                shown = part.default[0] if part.default and isinstance(part.default, tuple) else part.default
                default = f"  [default: {shown}]" if shown else ""
                name = part.name.replace("_", "-")
                forms = f"--{name}/--no-{name}" if part.metadata["kind"] == "switch" else f"--{name}"
                flag = typer.Option(forms, help=part.metadata["help"] + default, show_default=False)
                annotation: Any = Annotated[_TYPES.get(part.metadata["kind"], str) | None, flag]
                parameters.append(
                    inspect.Parameter(part.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                )
        command.__dict__["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return app.command()(command)

    return register


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mxlab {mxlab.__version__}")
        raise typer.Exit


@app.callback()
def about(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """What low-bit formats cost a language model's weights and K/V cache."""


def _with_default_out(parsed: Any, verb: str, *models: str) -> Any:
    if parsed.out:
        return parsed
    name = re.sub(r"[^\w.-]", "_", "_and_".join(Path(model).name for model in models))[:60]
    return dataclasses.replace(
        parsed, out=f"runs/{name}-{hashlib.sha256(parsed.command(verb).encode()).hexdigest()[:6]}"
    )


def _show(results: Any, out: str | Path | None) -> None:
    from mxlab.results import display, runs

    table = display.summary(results)
    shown = table.head(SHOWN_ROWS) if out else table
    print(display.as_text(shown))
    if len(table) > len(shown):
        print(f"… and {len(table) - len(shown)} more rows")
    for run in runs.split(results):
        of_run = f" ({run})" if run.keys else ""
        if "proxy_spearman" in run.results:
            ranks = run.results["proxy_spearman"].to_series().dropna()
            listed = ", ".join(f"{name} {value:.3f}" for name, value in ranks.items())
            print(f"\nSpearman with measured KL{of_run}:", listed or "too few rows")
        if (floor := run.results.attrs.get("noise_floor_kl")) is not None:
            print(f"\nNoise floor of {results.attrs['dtype']}{of_run}: KL {display.figure(float(floor))}")
    for text in filter(None, map(results.attrs.get, ("notes", "needs"))):
        print(f"\n{text}")
    if out:
        print(f"\nResults are in {out}")


@_with_options(options.SweepOptions)
def sweep(
    file: Annotated[str | None, typer.Argument(help="A .toml file of these options.")] = None, **given: Any
) -> None:
    """Measure or predict what recipes cost. With no recipes, run a default study."""
    if file is not None and not file.lower().endswith(".toml"):
        raise InputError(
            f"{file} is not a .toml sweep file; separate recipes with commas, and put a model after --model"
        )
    parsed = options.SweepOptions.parse(options.with_file(file, given))
    parsed = _with_default_out(parsed, "sweep", *parsed.model)
    from mxlab.tasks import sweep as task

    _show(task.run(parsed), parsed.out)


@_with_options(options.OptimizeOptions)
def optimize(**given: Any) -> None:
    """Find the best plan for a budget, then measure it."""
    parsed = options.OptimizeOptions.parse(given)
    parsed = _with_default_out(parsed, "optimize", parsed.model)
    from mxlab.tasks import optimize as task

    _show(task.run(parsed), parsed.out)


@_with_options(options.ExportOptions)
def export(**given: Any) -> None:
    """Write a quantized model as GGUF or compressed-tensors: the best of a size, or with your own recipes."""
    parsed = options.ExportOptions.parse(given)
    from mxlab.tasks import export as task

    print(task.run(parsed))


@_with_options(options.CaptureOptions)
def capture(**given: Any) -> None:
    """Save a model's real Q, K, V and layer inputs for `compare`."""
    given["out"] = given["out"] or "capture.safetensors"
    print(f"Wrote {len(mxlab.capture(**given))} tensors to {given['out']}")


@app.command()
def compare(
    paths: Annotated[list[str], typer.Argument(help=".npy, .npz, .safetensors or .gguf files.")],
    formats: Annotated[list[str] | None, typer.Option(help="Recipes, separated by commas.")] = None,
    tensors: Annotated[list[str] | None, typer.Option(help="Only tensors whose names match, as in '*.k'.")] = None,
    axis: Annotated[int, typer.Option(help="The axis that blocks run along.")] = -1,
    seed: Annotated[int, typer.Option(help="For random signs and stochastic rounding.")] = 0,
    define: Annotated[str | None, typer.Option(help=options.DEFINE_HELP)] = None,
    out: Annotated[str | None, typer.Option(help="A folder for the results and plots.")] = None,
) -> None:
    """Compare formats on your own tensors."""
    _show(mxlab.compare(paths, formats, axis=axis, tensors=tensors, seed=seed, define=define, out=out), out)


@app.command()
def plot(
    results: Annotated[list[str], typer.Argument(help="Results folders or files. Several share their plots.")],
    out: Annotated[str | None, typer.Option(help="The folder to write. By default, plots/ in the results.")] = None,
) -> None:
    """Export plots as PNG, SVG and PDF, and the table as Markdown and LaTeX."""
    from mxlab.plots import gallery

    runs, first = [mxlab.open_results(path) for path in results], Path(results[0]).expanduser()
    own = (first if first.is_dir() else first.parent) / "plots"
    folder = Path(out).expanduser() if out else own if len(runs) == 1 else own / "shared"
    print(f"Wrote {', '.join(gallery.write_plots(runs, folder))} and table to {folder}")


@app.command()
def formats() -> None:
    """List the built-in formats."""
    with bundled("data/formats.csv").open(encoding="utf-8") as file:
        print(aligned(line[:-1] for line in csv.reader(file)))


@app.command()
def rules(
    preset: Annotated[str | None, typer.Argument(help="Left out, the presets are listed.")] = None,
    model: Annotated[str, typer.Option(help="The model that the rules are for.")] = options.DEFAULT_MODEL,
) -> None:
    """Print a preset's rules, as a plan file to edit."""
    from mxlab.models.model import open_architecture
    from mxlab.plans import presets
    from mxlab.plans.files import plan_text

    if preset is None:
        print("\n".join(presets.PRESETS))
    else:
        name = presets.known(preset)
        print(plan_text({}, presets.preset(name, open_architecture(model)).rules).strip())


@app.command()
def notebooks(folder: Annotated[Path, typer.Argument(help="Where to put them.")]) -> None:
    """Copy the notebooks into a folder. Files that are already there stay as they are."""
    files.writable_folder(folder.expanduser())
    for source in sorted(bundled("notebooks").glob("*.ipynb")):
        target = folder.expanduser() / source.name
        try:
            with source.open("rb") as original, target.open("xb") as copy:
                shutil.copyfileobj(original, copy)
            print(f"Wrote {target}")
        except FileExistsError:
            print(f"Kept {target}, which exists")


@app.command()
def check(
    device: Annotated[str | None, typer.Option(help="cpu, gpu or tpu. By default, JAX's choice.")] = None,
    formats: Annotated[list[str] | None, typer.Option(help="Only these recipes, separated by commas.")] = None,
) -> None:
    """Run every format, the rotations and a small model on this device against the CPU. Needs no network."""
    from mxlab.results import display
    from mxlab.tasks import check as task

    table = task.check(device, formats)
    print(display.as_text(table))
    if failed := list(table["check"][table["parity"].str.startswith("FAILED")]):
        raise InputError(f"this device disagrees with the CPU on {', '.join(failed)}")


def reuse_freed_memory() -> None:
    """glibc returns large freed buffers to the system at once, and faulting them in again costs a seventh of a pass."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for setting, size in {mmap_threshold: 2**25, trim_threshold: 2**28, top_pad: 2**26}.items():
            ctypes.CDLL(None).mallopt(setting, size)


def main() -> None:
    reuse_freed_memory()
    try:
        app(prog_name="mxlab")
    except (InputError, OSError) as error:
        sys.exit("mxlab: " + " ".join(str(error).split()))
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))):
            raise
        sys.exit(f"mxlab: out of memory; finished work is kept. {str(error).partition(chr(10))[0]}")
