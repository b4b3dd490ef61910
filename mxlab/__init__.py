"""mxlab: a numerical-accuracy workbench for microscaling formats."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from mxlab import plots as plots
    from mxlab.bundle import bundled as bundled
    from mxlab.errors import InputError as InputError
    from mxlab.formats.listing import format_table as format_table
    from mxlab.formats.theory import crossover as crossover
    from mxlab.plans.files import open_plan as open_plan
    from mxlab.recipes.arrays import Packed as Packed
    from mxlab.recipes.arrays import dequantize as dequantize
    from mxlab.recipes.arrays import fake_quantize as fake_quantize
    from mxlab.recipes.arrays import from_bytes as from_bytes
    from mxlab.recipes.arrays import hadamard as hadamard
    from mxlab.recipes.arrays import quantize as quantize
    from mxlab.recipes.definitions import define_format as define_format
    from mxlab.recipes.definitions import define_rounding as define_rounding
    from mxlab.recipes.definitions import define_step as define_step
    from mxlab.results.display import summary as summary
    from mxlab.results.display import table as table
    from mxlab.results.folder import open_results as open_results
    from mxlab.tasks.capture import capture as capture
    from mxlab.tasks.compare import compare as compare
    from mxlab.tasks.compare import load_tensors as load_tensors
    from mxlab.tasks.export import export as export
    from mxlab.tasks.optimize import optimize as optimize
    from mxlab.tasks.study import Study as Study
    from mxlab.tasks.sweep import plan as plan
    from mxlab.tasks.sweep import sweep as sweep

# Names load on first use, so that `mxlab --help` doesn't wait for JAX.
_HOMES = {
    "bundle": ["bundled"],
    "errors": ["InputError"],
    "formats.listing": ["format_table"],
    "formats.theory": ["crossover"],
    "recipes.arrays": ["Packed", "dequantize", "fake_quantize", "from_bytes", "hadamard", "quantize"],
    "recipes.definitions": ["define_format", "define_rounding", "define_step"],
    "results.display": ["summary", "table"],
    "plans.files": ["open_plan"],
    "results.folder": ["open_results"],
    "tasks.capture": ["capture"],
    "tasks.compare": ["compare", "load_tensors"],
    "tasks.export": ["export"],
    "tasks.optimize": ["optimize"],
    "tasks.study": ["Study"],
    "tasks.sweep": ["plan", "sweep"],
}
__all__ = ["plots", *(name for names in _HOMES.values() for name in names)]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module("mxlab.plots")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"mxlab.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'mxlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
