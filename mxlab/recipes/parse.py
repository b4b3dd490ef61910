"""The text form of a recipe, `name:option=value:flag`, and the names that users define."""

import functools
import os
import re
import runpy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mxlab.errors import InputError, unknown
from mxlab.formats import custom
from mxlab.formats.catalogue import ALIASES, CATALOGUE, Entry
from mxlab.formats.format import Format
from mxlab.options import definitions_in, is_script
from mxlab.recipes import values
from mxlab.recipes.layout import CacheLayout
from mxlab.recipes.recipe import Recipe
from mxlab.recipes.roundings import ROUNDINGS, Rounding
from mxlab.recipes.step import FITTED, Part, Step
from mxlab.recipes.steps import STEPS
from mxlab.recipes.steps.matrices import Wush
from mxlab.recipes.steps.orthogonal import Rotate
from mxlab.sites import ARRAY, CACHE_SITES, TOKEN_SITES, WEIGHT_SITES

_PARTS: dict[str, type[Part]] = {kind.name: kind for kind in (*STEPS, *ROUNDINGS)}
# The other options beyond a format's, and where they may stand. `rope` leaves V alone, so one recipe can serve both.
_SETTINGS = {"imatrix": (*CACHE_SITES, "weights", ARRAY)} | dict.fromkeys(
    ("sink", "recent", "rope", "axis"), CACHE_SITES
)
_FORMAT_OPTIONS = (*custom.OPTIONS, "variant")
Options = dict[str, str | None]

_BUILT_IN = CATALOGUE | {alias: CATALOGUE[target] for alias, target in ALIASES.items()}
_defined: dict[str, Entry] = {}


def user_entry(name: str, definition: Mapping[str, Any]) -> Entry:
    if not (isinstance(name, str) and re.fullmatch(r"[^\s:,]+", name)):
        raise InputError(f"the format name {name!r} must be one word, without ':' or ','")
    if name.lower() in _BUILT_IN:
        raise InputError(f"{name!r} is a built-in format; give yours another name")
    try:
        plain = {
            key: np.asarray(value).tolist() if np.ndim(value) or isinstance(value, np.generic) else value
            for key, value in definition.items()
        }
        return Entry(custom.from_definition(plain), "your own", "", definition=plain)
    except InputError as error:
        raise InputError(f"format {name!r}: {error}") from None


def define_format(name: str, **definition: Any) -> str:
    """Name a format of your own, for use in any recipe. Returns the name.

    element: "eXmY", "intN" or a list of levels.
    block: a length (32), a tile such as "16x16", or "row".
    scale_type: "e8m0" (the default), "f16" (a list's default), "bf16", "f32", "eXmY" or "ueXmY".
    scale: a rule's name, or a jax.numpy function from [blocks, values] to each block's scale, which multiplies
        the levels: peak / 7 for int4.
    ties, rounding, tensor_scale: as in a recipe.
    """
    _defined[name] = user_entry(name, definition)
    return name


def _defined_by_script(script: Path) -> dict[str, Entry]:
    """What the user's script gives to define_format. Those names don't outlast the run that asked for them."""
    before = dict(_defined)
    if not script.is_file():
        raise InputError(f"there is no file {script}")
    try:
        runpy.run_path(str(script))
        found = {name: entry for name, entry in _defined.items() if entry is not before.get(name)}
    except Exception as error:  # the script is the user's, and may raise anything
        raise InputError(f"can't run {script}: {type(error).__name__}: {error}") from error
    finally:
        _defined.clear()
        _defined.update(before)
    if not found:
        raise InputError(f"{script} defines nothing; it must call mxlab.define_format when imported")
    return found


def user_entries(formats: Any = None, define: str | os.PathLike[str] | None = None) -> dict[str, Entry]:
    """The formats of a `define` option, which is a script or a TOML file, and those of a `formats` option."""
    entries = {}
    if define:
        path = Path(define).expanduser()
        entries = _defined_by_script(path) if is_script(path) else user_entries(definitions_in(path))
    return entries | {name: user_entry(name, own) for name, own in custom.definitions(formats or {}).items()}


def _split(text: str) -> Options:
    options: Options = {}
    for piece in filter(None, text.split(":")):
        name, equals, value = (word.strip().lower() for word in piece.partition("="))
        if name in options:
            raise InputError(f"{name} is given twice")
        options[name] = values.given(name, value or None) if equals else None
    return options


def _format(entry: Entry, options: Options, site: str) -> Format:
    given = {name: values.given(name, options[name]) for name in _FORMAT_OPTIONS if name in options}
    variant = given.pop("variant", entry.weight_variant if site in WEIGHT_SITES else None)
    if variant and variant not in entry.variants:
        raise unknown("variant", variant, entry.variants) if entry.variants else InputError("it has no variants")
    if given.get("tensor_scale") == "separate":
        given["tensor_scale"] = "absmax"
    fmt = custom.altered(entry.variants[variant] if variant else entry.format, given)
    if "imatrix" not in options:
        return fmt
    values.flag("imatrix", options["imatrix"])
    if "scale" in options and not fmt.searches:
        raise InputError(f"scale={fmt.scale} doesn't search, so importance weights can't guide it")
    return fmt.searching()


def _layout(options: Options, site: str, fmt: Format) -> CacheLayout:
    along_tokens = values.choice("axis", options.get("axis", "channels"), "tokens", "channels") == "tokens"
    if along_tokens and fmt.block is None:
        raise InputError("axis=tokens needs blocks of a fixed length")
    if site in TOKEN_SITES and isinstance(fmt.block, tuple) and not along_tokens:
        raise InputError(
            f"a tile at {site} would read later tokens; use block={fmt.block[1]}, or axis=tokens in a cache"
        )
    before_rope = values.choice("rope", options.get("rope", "after"), "before", "after") == "before" and site == "k"
    sink, recent = (values.count(name, options.get(name, "0")) for name in ("sink", "recent"))
    return CacheLayout(sink, recent, along_tokens, before_rope)


def ordered(steps: Iterable[Step]) -> tuple[Step, ...]:
    """The steps in the order in which they act, if they go together."""
    by_name = {step.name: step for step in sorted(steps, key=lambda step: step.rank)}
    if len(fitted := [name for name, step in by_name.items() if step.rank == FITTED]) > 1:
        raise InputError(f"{' and '.join(fitted)} are each fitted to the same channels; choose one")
    if "signs" in by_name and "rotate" not in by_name:
        raise InputError("signs needs a rotation: add rotate=N")
    if isinstance(wush := by_name.get("wush"), Wush) and by_name.get("rotate") != Rotate(wush.size):
        raise InputError("wush brings its own rotation; leave out rotate")
    return tuple(by_name.values())


def _build(entry: Entry, options: Options, site: str) -> Recipe:
    sites = _SETTINGS | {name: kind.sites for name, kind in _PARTS.items()}
    for name in options:
        if name not in sites and name not in _FORMAT_OPTIONS:
            raise unknown("option", name, (*_FORMAT_OPTIONS, *sites))
        if site not in sites.get(name, [site]):
            places = ", ".join(place for place in sites[name] if place != ARRAY)
            raise InputError(
                f"{name} is a step of a sweep's {places}, not of {'a lone array' if site == ARRAY else site}"
            )
    fmt = _format(entry, options, site)

    def parsed(given: Mapping[str, str | None]) -> list[Part]:
        return [part for name in given if name in _PARTS and (part := _PARTS[name].parse(given[name], site, fmt))]

    parts = parsed(options)
    parts += parsed({name: own for part in parts for name, own in part.implies(fmt).items() if name not in options})
    rounding = next((part for part in parts if isinstance(part, Rounding)), None)
    steps, separate = ordered(p for p in parts if isinstance(p, Step)), options.get("tensor_scale") == "separate"
    return Recipe(
        fmt, steps, rounding, _layout(options, site, fmt), "imatrix" in options, separate and site == "weights"
    )


def find_entry(name: str, formats: Mapping[str, Entry]) -> Entry | None:
    tables = (formats, _defined, _BUILT_IN)
    return next((table[own] for own in (name, name.lower()) for table in tables if own in table), None)


def parse_recipe(text: str, site: str = ARRAY, formats: Mapping[str, Entry] | None = None) -> Recipe:
    """The recipe that `text` means at `site`. `formats` adds names beyond the catalogue's and define_format's."""
    if not isinstance(text, str):
        raise InputError(f"a recipe is text such as 'mxfp4:rotate=32', not {text!r}")
    text = text.strip()
    name = text.partition(":")[0].strip()
    entry = find_entry(name, formats or {})
    if entry is None and name.partition("=")[0].lower() in (*_PARTS, *_SETTINGS, *custom.OPTIONS):
        raise InputError(f"{name!r} is an option, and joins its format with a colon, as in mxfp4:{name}")
    if entry is None:
        raise unknown("format", name.lower(), {**_BUILT_IN, **_defined, **(formats or {})})
    return _parse(entry, text, site)


@functools.lru_cache(maxsize=4096)
def _parse(entry: Entry, text: str, site: str) -> Recipe:
    try:
        options = _split(text.partition(":")[2])
        defaults = {} if options.get("rotate") in ("none", "0") else _split(entry.steps)
        if "wush" in options and options.get("rotate") in ("none", "0"):
            del options["rotate"]
        return replace(_build(entry, defaults | options, site), text=text, entry=entry)
    except InputError as error:
        raise InputError(f"recipe {text!r}: {error}") from None
