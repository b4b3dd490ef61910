"""The formats, steps and roundings that users define, by name."""

import os
import re
import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mxlab.errors import InputError
from mxlab.formats import closures, custom
from mxlab.formats.catalogue import ALIASES, CATALOGUE, Entry
from mxlab.options import definitions_in, is_script
from mxlab.recipes.own.roundings import OwnRounding, RoundingDefinition
from mxlab.recipes.own.steps import OwnStep, StepDefinition
from mxlab.recipes.vocabulary import OPTION_SITES

BUILT_IN = CATALOGUE | {alias: CATALOGUE[target] for alias, target in ALIASES.items()}


@dataclass(frozen=True)
class Definitions:
    formats: dict[str, Entry] = field(default_factory=dict)
    parts: dict[str, OwnStep | OwnRounding] = field(default_factory=dict)

    def __or__(self, later: "Definitions") -> "Definitions":
        return Definitions(self.formats | later.formats, self.parts | later.parts)

    def entry(self, name: str) -> Entry | None:
        """These come first, then what this process has defined, then the catalogue."""
        tables = (self.formats, _defined.formats, BUILT_IN)
        return next((table[own] for own in (name, name.lower()) for table in tables if own in table), None)

    def part(self, name: str) -> OwnStep | OwnRounding | None:
        return self.parts.get(name) or _defined.parts.get(name)

    @property
    def known(self) -> "Definitions":
        """All that the names can mean."""
        return Definitions(BUILT_IN) | _defined | self


_defined = Definitions()
NO_DEFINITIONS = Definitions()


def _plain(value: Any) -> Any:
    """Arrays as lists, which a file can hold and later changes don't reach."""
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def user_entry(name: str, definition: Mapping[str, Any]) -> Entry:
    if not (isinstance(name, str) and re.fullmatch(r"[^\s:,]+", name)):
        raise InputError(f"the format name {name!r} must be one word, without ':' or ','")
    if name.lower() in BUILT_IN:
        raise InputError(f"{name!r} is a built-in format; give yours another name")
    try:
        plain = {key: _plain(value) for key, value in definition.items()}
        return Entry(custom.from_definition(plain), "your own", "", definition=plain)
    except InputError as error:
        raise InputError(f"format {name!r}: {error}") from None


def define_format(name: str, **definition: Any) -> str:
    """Name a format of your own, for use in any recipe. Returns the name.

    element: "eXmY", "intN", "uintN" (with an offset in each block), a list of levels, or a list of vectors.
    block: a length (32), a tile such as "16x16", or "row".
    scale_type: "e8m0" (the default), "f16" (a list's and uintN's default), "bf16", "f32", "eXmY" or "ueXmY".
    scale: a rule's name, or a jax.numpy function from [blocks, values] to each block's scale, which multiplies
        the levels: peak / 7 for int4.
    ties, rounding, tensor_scale: as in a recipe.

    Or, with `block` alone beside them:
    round_trip: a jax.numpy function from [blocks, values] to what they decode as.
    bits: what it stores for each value, with that value's share of any scale.
    """
    _defined.formats[name] = user_entry(name, definition)
    return name


def _part_name(name: str, functions: Mapping[str, Any]) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[^\s:,=]+", name)):
        raise InputError(f"the name {name!r} must be one word, without ':', ',' or '='")
    if name.lower() in OPTION_SITES:
        raise InputError(f"{name!r} is a built-in option; give yours another name")
    for role, function in functions.items():
        if not callable(function):
            raise InputError(f"{role} of {name} must be a function, not {function!r:.40}")
    return name.lower()


def define_step(
    name: str, enter: Callable[..., Any], leave: Callable[..., Any], fit: Callable[..., Any] | None = None
) -> str:
    """Name an invertible change of channels, for use in any recipe, as in "mxfp4:NAME". Returns the name.

    enter(x, tables), leave(y, tables): jax.numpy functions over the last axis. `leave` undoes `enter`.
    fit(statistics): the tables of one head or one tensor, as arrays in any pytree. They count in bits, by their
        types. `statistics` has mean, peak, products, covariance, hessian, width, place, site, layer, head and seed.
    """
    own = _part_name(name, {"enter": enter, "leave": leave} | ({} if fit is None else {"fit": fit}))
    _defined.parts[own] = OwnStep(StepDefinition(own, *closures.frozen((enter, leave, fit))))
    return name


def define_rounding(name: str, choose: Callable[..., Any]) -> str:
    """Name a way to choose codes, for use in any recipe, as in "q4_0:NAME". Returns the name.

    choose(x, context): a jax.numpy function from [rows, channels] to the values to round in their place, under x's
        own scales. `context` has nearest(values, column=None), hessian, group and key.
    """
    own = _part_name(name, {"choose": choose})
    _defined.parts[own] = OwnRounding(RoundingDefinition(own, closures.frozen(choose)))
    return name


def _defined_by_script(script: Path) -> Definitions:
    """What the user's script defines. Those names don't outlast the run that asked for them."""
    global _defined
    if not script.is_file():
        raise InputError(f"there is no file {script}")
    before, _defined = _defined, Definitions()
    try:
        runpy.run_path(str(script))
    except Exception as error:  # the script is the user's, and may raise anything
        raise InputError(f"can't run {script}: {type(error).__name__}: {error}") from error
    finally:
        found, _defined = _defined, before
    if not (found.formats or found.parts):
        raise InputError(
            f"{script} defines nothing; it must call mxlab.define_format, define_step or define_rounding when imported"
        )
    return found


def given_by(formats: Any = None, define: str | os.PathLike[str] | None = None) -> Definitions:
    """Those of a `define` option, which is a script or a TOML file, and those of a `formats` option."""
    found = NO_DEFINITIONS
    if define:
        path = Path(define).expanduser()
        found = _defined_by_script(path) if is_script(path) else given_by(definitions_in(path))
    return found | Definitions({name: user_entry(name, own) for name, own in custom.definitions(formats or {}).items()})
