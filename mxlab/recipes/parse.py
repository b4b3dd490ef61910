"""The text form of a recipe, `name:option=value:flag`."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from mxlab.errors import InputError, unknown
from mxlab.formats import custom
from mxlab.formats.catalogue import Entry
from mxlab.formats.format import Format
from mxlab.recipes import values
from mxlab.recipes.definitions import NO_DEFINITIONS, Definitions
from mxlab.recipes.layout import CacheLayout
from mxlab.recipes.recipe import Recipe
from mxlab.recipes.roundings import Rounding
from mxlab.recipes.step import FITTED, Part, Step
from mxlab.recipes.steps.matrices import Wush
from mxlab.recipes.steps.orthogonal import Rotate
from mxlab.recipes.vocabulary import FORMAT_OPTIONS, OPTION_SITES, PARTS
from mxlab.sites import ARRAY, TOKEN_SITES, WEIGHT_SITES

Options = dict[str, str | None]


def _split(text: str) -> Options:
    options: Options = {}
    for piece in filter(None, text.split(":")):
        name, equals, value = (word.strip().lower() for word in piece.partition("="))
        if name in options:
            raise InputError(f"{name} is given twice")
        options[name] = values.given(name, value or None) if equals else None
    return options


def _format(entry: Entry, options: Options, site: str) -> Format:
    given = {name: values.given(name, options[name]) for name in FORMAT_OPTIONS if name in options}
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


def _rounding(parts: Iterable[Part], fmt: Format, layout: CacheLayout) -> Rounding | None:
    roundings = [part for part in parts if isinstance(part, Rounding)]
    if not roundings:
        return None
    first, *others = roundings
    if others:
        raise InputError(f"{first.name} and {others[0].name} each choose the codes; choose one")
    if fmt.stochastic:
        raise InputError(f"{first.name} rounds to nearest; leave out rounding=stochastic")
    if layout.along_tokens:
        raise InputError(f"with axis=tokens, the rounding {first.name} could read later tokens")
    return first


def _build(entry: Entry, options: Options, site: str, own: Mapping[str, Part]) -> Recipe:
    for name in options:
        if name in own:
            values.flag(name, options[name])
        elif site not in OPTION_SITES[name]:
            places = ", ".join(place for place in OPTION_SITES[name] if place != ARRAY)
            raise InputError(
                f"{name} is a step of a sweep's {places}, not of {'a lone array' if site == ARRAY else site}"
            )
    fmt = _format(entry, options, site)

    def parsed(given: Mapping[str, str | None]) -> list[Part]:
        return [part for name in given if name in PARTS and (part := PARTS[name].parse(given[name], site, fmt))]

    parts = [*parsed(options), *own.values()]
    parts += parsed({name: value for part in parts for name, value in part.implies(fmt).items() if name not in options})
    steps, layout = ordered(part for part in parts if isinstance(part, Step)), _layout(options, site, fmt)
    separate = options.get("tensor_scale") == "separate" and site == "weights"
    return Recipe(fmt, steps, _rounding(parts, fmt, layout), layout, "imatrix" in options, separate)


@functools.lru_cache(maxsize=4096)
def _parse(entry: Entry, own: tuple[Part, ...], text: str, site: str) -> Recipe:
    options = _split(text.partition(":")[2])
    defaults = {} if options.get("rotate") in ("none", "0") else _split(entry.steps)
    if "wush" in options and options.get("rotate") in ("none", "0"):
        del options["rotate"]
    return replace(_build(entry, defaults | options, site, {part.name: part for part in own}), text=text, entry=entry)


@functools.lru_cache(maxsize=4096)
def _other_words(options: str) -> list[str]:
    return [name for name in _split(options) if name not in OPTION_SITES]


def own_parts(text: str, defined: Definitions) -> tuple[Part, ...]:
    """The user's steps and roundings that a recipe names, as written."""
    found = []
    for name in _other_words(text.partition(":")[2]):
        if (part := defined.part(name)) is None:
            raise unknown("option", name, (*OPTION_SITES, *defined.known.parts))
        found.append(part)
    return tuple(found)


def parse_recipe(text: str, site: str = ARRAY, defined: Definitions = NO_DEFINITIONS) -> Recipe:
    """The recipe that `text` means at `site`. `defined` adds names beyond those that this process has defined."""
    if not isinstance(text, str):
        raise InputError(f"a recipe is text such as 'mxfp4:rotate=32', not {text!r}")
    text = text.strip()
    name = text.partition(":")[0].strip()
    entry = defined.entry(name)
    if entry is None and name.partition("=")[0].lower() in (*OPTION_SITES, *defined.known.parts):
        raise InputError(f"{name!r} is an option, and joins its format with a colon, as in mxfp4:{name}")
    if entry is None:
        raise unknown("format", name.lower(), defined.known.formats)
    try:
        return _parse(entry, own_parts(text, defined), text, site)
    except InputError as error:
        raise InputError(f"recipe {text!r}: {error}") from None
