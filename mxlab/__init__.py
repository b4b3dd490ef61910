"""mxlab: a numerical-accuracy workbench for microscaling formats."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from mxlab.errors import InputError
    from mxlab.recipes.arrays import Packed, dequantize, fake_quantize, from_bytes, hadamard, quantize
    from mxlab.recipes.parse import define_format

# Names load on first use, so that `mxlab --help` doesn't wait for JAX.
_HOMES = {
    "errors": ["InputError"],
    "recipes.arrays": ["Packed", "dequantize", "fake_quantize", "from_bytes", "hadamard", "quantize"],
    "recipes.parse": ["define_format"],
}
__all__ = ["InputError", "Packed", "define_format", "dequantize", "fake_quantize", "from_bytes", "hadamard", "quantize"]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"mxlab.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'mxlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
