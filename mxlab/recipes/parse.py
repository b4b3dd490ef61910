"""The text form of a recipe, `name:option=value:flag`, and the names that users define."""

import functools
import os
import re
import runpy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mxlab.errors import InputError, unknown
from mxlab.formats import custom
from mxlab.formats.catalogue import ALIASES, CATALOGUE, Entry
from mxlab.options import SITES, definitions_in, is_script
from mxlab.recipes.basis import WHOLE, Basis
from mxlab.recipes.recipe import CACHE_SITES, TOKEN_SITES, Recipe, Shaping

ARRAY = "array"
_EVERYWHERE = (*SITES, ARRAY)
_LINEAR = ("weights", "activations")
# Where each step may stand. `order` and `rope` describe K and leave V alone, so one recipe can serve both.
STEPS = {
    "rotate": _EVERYWHERE,
    "signs": _EVERYWHERE,
    "order": (*CACHE_SITES, "q", ARRAY),
    "center": CACHE_SITES,
    "smooth": (*CACHE_SITES, *_LINEAR),
    "balance": CACHE_SITES,
    "imatrix": (*CACHE_SITES, "weights", ARRAY),
    "gptq": ("weights",),
    "awq": _LINEAR,
    "wush": _LINEAR,
    "sink": CACHE_SITES,
    "recent": CACHE_SITES,
    "rope": CACHE_SITES,
    "axis": CACHE_SITES,
}
FLAGS = ("signs", "center", "imatrix", "awq")
OPTIONAL_VALUES = ("smooth", "balance", "gptq", "wush")
WEIGHT_SITES = ("weights", "embedding", "head")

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


def _split(text: str) -> dict[str, str | None]:
    options: dict[str, str | None] = {}
    known = (*custom.OPTIONS, "variant", *STEPS)
    for part in filter(None, text.split(":")):
        name, equals, value = (piece.strip().lower() for piece in part.partition("="))
        if name not in known:
            raise unknown("option", name, known)
        if name in options:
            raise InputError(f"{name} is given twice")
        if equals and name in FLAGS:
            raise InputError(f"{name} is a flag and takes no value")
        if not value and (equals or name not in FLAGS + OPTIONAL_VALUES):
            raise InputError(f"{name} needs a value, as in {name}=...")
        options[name] = value or None
    return options


def _count(options: Mapping[str, str | None], name: str) -> int:
    value = options.get(name) or "0"
    if not re.fullmatch(r"[0-9]{1,9}", value):
        raise InputError(f"{name}={value} is not a whole number")
    return int(value)


def _choice(options: Mapping[str, str | None], name: str, *choices: str) -> str | None:
    """The option's value; its first choice if it stands bare."""
    if name not in options:
        return None
    value = options[name] or choices[0]
    if value not in choices:
        raise unknown(f"value of {name}", value, choices)
    return value


def _smoothing(options: Mapping[str, str | None], site: str) -> float | None:
    if "smooth" not in options:
        return None
    value = options["smooth"] or ("1" if site in CACHE_SITES else "0.5")
    if not re.fullmatch(r"[01]|0?\.[0-9]+|1\.0+", value):
        raise InputError(f"smooth={value} is not a strength from 0 to 1")
    return float(value)


def _shaping(options: Mapping[str, str | None], site: str, block: int) -> Shaping:
    named_sizes = {"head": WHOLE, "row": WHOLE, "none": 0}
    rotate = named_sizes[options["rotate"] or ""] if options.get("rotate") in named_sizes else _count(options, "rotate")
    wush = (_count(options, "wush") or block) if "wush" in options else 0
    if wush and rotate not in (0, wush):
        raise InputError("wush brings its own rotation; leave out rotate")
    if options.get("gptq") == "mr" and "rotate" not in options:
        rotate = block
    if options.get("balance") == "matrix" and "rotate" not in options:
        rotate = WHOLE
    if "signs" in options and not (rotate or wush):
        raise InputError("signs needs a rotation: add rotate=N")
    if sum(name in options for name in ("smooth", "balance", "awq", "wush")) > 1:
        raise InputError("smooth, balance, awq and wush each set the channels' scales; choose one")
    interleaved = _choice(options, "order", "interleaved", "halves") == "interleaved" and site != "v"
    return Shaping(
        Basis(wush or rotate, "signs" in options, interleaved),
        center="center" in options,
        smooth=_smoothing(options, site),
        balance=_choice(options, "balance", "channel", "matrix"),
        awq="awq" in options,
        wush=wush,
        before_rope=_choice(options, "rope", "before", "after") == "before" and site != "v",
    )


def _build(entry: Entry, options: dict[str, str | None], site: str) -> Recipe:
    for name in options:
        if site not in STEPS.get(name, _EVERYWHERE):
            places = ", ".join(place for place in STEPS[name] if place != ARRAY)
            raise InputError(
                f"{name} is a step of a sweep's {places}, not of {'a lone array' if site == ARRAY else site}"
            )
    variant = options.get("variant") or (entry.weight_variant if site in WEIGHT_SITES else None)
    if variant and variant not in entry.variants:
        raise unknown("variant", variant, entry.variants) if entry.variants else InputError("it has no variants")
    fmt = entry.variants[variant] if variant else entry.format
    separate = options.get("tensor_scale") == "separate"
    if separate:
        options = options | {"tensor_scale": "absmax"}
    fmt = custom.altered(fmt, {name: options[name] for name in custom.OPTIONS if name in options})
    gptq = _choice(options, "gptq", "plain", "mr")
    if "imatrix" in options:
        if "scale" in options and not fmt.searches:
            raise InputError(f"scale={fmt.scale} doesn't search, so importance weights can't guide it")
        fmt = fmt.searching()
    if gptq and fmt.stochastic:
        raise InputError("gptq rounds to nearest; leave out rounding=stochastic")
    along_tokens = _choice(options, "axis", "tokens", "channels") == "tokens"
    if along_tokens and fmt.block is None:
        raise InputError("axis=tokens needs blocks of a fixed length")
    if site in TOKEN_SITES and isinstance(fmt.block, tuple) and not along_tokens:
        raise InputError(
            f"a tile at {site} would read later tokens; use block={fmt.block[1]}, or axis=tokens in a cache"
        )
    shaping = _shaping(options, site, fmt.tile(32)[1])
    counts = _count(options, "sink"), _count(options, "recent")
    return Recipe(fmt, shaping, "imatrix" in options, gptq, *counts, along_tokens, separate and site == "weights")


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
    if entry is None and name.partition("=")[0].lower() in (*STEPS, *custom.OPTIONS):
        raise InputError(f"{name!r} is an option, and joins its format with a colon, as in mxfp4:{name}")
    if entry is None:
        raise unknown("format", name.lower(), {**_BUILT_IN, **_defined, **(formats or {})})
    return _parse(entry, text, site)


@functools.lru_cache(maxsize=4096)
def _parse(entry: Entry, text: str, site: str) -> Recipe:
    try:
        options = _split(text.partition(":")[2])
        defaults = {} if options.get("rotate") in ("none", "0") else _split(entry.steps)
        return replace(_build(entry, defaults | options, site), text=text, entry=entry)
    except InputError as error:
        raise InputError(f"recipe {text!r}: {error}") from None
