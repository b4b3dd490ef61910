"""Formats that users define or alter, from plain values such as "e3m0", 16 or a list of levels."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mxlab.errors import InputError, unknown
from mxlab.formats import block_functions, grids
from mxlab.formats.format import Format
from mxlab.formats.grids import E8M0, Codebook, Grid, Integers, Minifloat
from mxlab.formats.schemes import round_trip
from mxlab.formats.schemes.ggml import Asymmetric
from mxlab.formats.schemes.scaled import Scaled
from mxlab.formats.vectors import Vectors

OPTIONS = ("element", "block", "scale_type", "scale", "ties", "rounding", "tensor_scale")
_STANDARD: dict[str, Grid] = {"e4m3": grids.E4M3, "e5m2": grids.E5M2, "f16": grids.F16, "bf16": grids.BF16}
_SCALE_TYPES = _STANDARD | {"e8m0": E8M0, "ue8m0": E8M0, "f32": grids.F32}
_WHOLE_ROW = ("row", "head")


def _minifloat(name: str) -> Minifloat | None:
    match = re.fullmatch(r"(u?)e([0-9]{1,2})m([0-9]{1,2})", name)
    if not match:
        return None
    exponent, mantissa = int(match[2]), int(match[3])
    if not (1 <= exponent <= 6 and exponent + mantissa <= 15):
        raise InputError(f"{name} is out of range: use 1 to 6 exponent bits and at most 16 bits in all")
    return Minifloat(exponent, mantissa, 2 ** (exponent - 1) - 1, signed=not match[1])


def _codebook(levels: Any) -> Grid:
    try:
        array = np.asarray(levels, np.float64)
    except (TypeError, ValueError):
        array = np.zeros(())
    if array.ndim not in (1, 2):
        raise InputError(
            "an element is a name such as 'e2m1' or 'int4', a list of levels, or a list of vectors of one length, "
            f"not {levels!r:.60}"
        )
    codebook = Codebook(tuple(array.tolist())) if array.ndim == 1 else Vectors.of(array)
    if not 2.0**-20 <= codebook.largest <= 2.0**20:
        raise InputError("a codebook's largest level must lie between 2^-20 and 2^20")
    return codebook


def parse_element(spec: Any) -> Grid:
    if not isinstance(spec, str):
        return _codebook(spec)
    name = spec.lower()
    if match := re.fullmatch(r"int([0-9]{1,3})", name):
        if not 2 <= int(match[1]) <= 16:
            raise InputError(f"{name} is out of range: integers have 2 to 16 bits")
        return grids.symmetric_integers(int(match[1]))
    if match := re.fullmatch(r"uint([0-9]{1,3})", name):
        if not 1 <= int(match[1]) <= 16:
            raise InputError(f"{name} is out of range: asymmetric integers have 1 to 16 bits")
        return Integers(0, 2 ** int(match[1]) - 1, coding="offset")
    if name in ("e4m3", "e5m2"):
        return _STANDARD[name]
    if element := _minifloat(name):
        return element
    raise InputError(f"unknown element {spec!r}; use eXmY, intN, uintN or a list of levels")


def parse_scale_type(spec: Any) -> Grid:
    name = str(spec).lower()
    if name in _SCALE_TYPES:
        return _SCALE_TYPES[name]
    scale_type = _minifloat(name)
    if scale_type is None or scale_type.exponent_bits < 2:
        raise InputError(f"unknown scale type {spec!r}; use e8m0, f16, bf16, f32, or eXmY or ueXmY with X of 2 or more")
    return dataclasses.replace(scale_type, specials="nan")


def parse_block(spec: Any) -> int | tuple[int, int] | None:
    text = "x".join(map(str, spec)) if isinstance(spec, list | tuple) else str(spec).lower()
    if text in _WHOLE_ROW:
        return None
    match = re.fullmatch(r"(?:([0-9]{1,9})x)?([0-9]{1,9})", text)
    if not match:
        raise InputError(f"block={spec} is not a length, a tile such as 16x16, or 'row'")
    return int(match[2]) if match[1] in (None, "1") else (int(match[1]), int(match[2]))


def _switch(name: str, value: Any, off: str, on: str) -> bool:
    if not isinstance(value, bool) and value not in (off, on):
        raise unknown(f"value of {name}", value, (off, on))
    return value is True or value == on


def _is_asymmetric(element: Grid) -> bool:
    return isinstance(element, Integers) and element.low == 0


def _following(base: Format, element: Grid, scale_type: Grid) -> dict[str, Any]:
    """What else changes with a new element or scale type."""
    is_plain = isinstance(base.scheme, Scaled) and base.scheme in (Scaled(), Scaled(base.scheme.arithmetic))
    if not (is_plain or base.scheme == Asymmetric()):
        raise InputError("this format's element and scale type are fixed; start from mxfp4 or nvfp4")
    if _is_asymmetric(element):
        return {"scale": "minmax", "tensor_scale": False, "scheme": Asymmetric()} if is_plain else {}
    if not is_plain or (scale_type == E8M0) != (base.scale_type == E8M0):
        return {"scale": "floor" if scale_type == E8M0 else "absmax", "tensor_scale": False, "scheme": Scaled()}
    return {"tensor_scale": False} if scale_type.largest > 2.0**64 else {}


def altered(base: Format, options: Mapping[str, Any]) -> Format:
    """`base` with some of OPTIONS replaced."""
    for name in options:
        if name not in OPTIONS:
            raise unknown("format option", name, OPTIONS)
    parsers: dict[str, Callable[[Any], Any]] = {
        "element": parse_element,
        "scale_type": parse_scale_type,
        "block": parse_block,
    }
    changes = {name: parse(options[name]) for name, parse in parsers.items() if name in options}
    changes = {name: value for name, value in changes.items() if value != getattr(base, name)}
    if changes:
        changes |= {"ggml": None, "layout": "pairs"}
    if {"element", "scale_type"} & set(changes):
        changes |= _following(base, changes.get("element", base.element), changes.get("scale_type", base.scale_type))
    if "scale" in options:
        rule, block = options["scale"], changes.get("block", base.block)
        if rule == "function":
            raise InputError("a scale function is given to mxlab.define_format")
        changes["scale"] = block_functions.custom_rule(rule, int(np.prod(block or 64))) if callable(rule) else str(rule)
    if "ties" in options:
        changes["ties"] = options["ties"]
    if "rounding" in options:
        if options["rounding"] in grids.TIES:
            changes["ties"] = options["rounding"]
        else:
            changes["stochastic"] = _switch("rounding", options["rounding"], "nearest", "stochastic")
    if "tensor_scale" in options:
        changes["tensor_scale"] = _switch("tensor_scale", options["tensor_scale"], "none", "absmax")
    return dataclasses.replace(base, **changes)


def from_definition(definition: Mapping[str, Any]) -> Format:
    """A new format. What is left out follows OCP's MX, except where that would clip much of most blocks."""
    if "round_trip" in definition:
        return round_trip.from_definition(definition)
    if "bits" in definition:
        raise InputError("bits goes with round_trip; any other format's size follows from its element and scales")
    if "element" not in definition:
        raise InputError("a format needs an element (eXmY, intN, uintN, a list of levels or of vectors) or round_trip")
    element = parse_element(definition["element"])
    # Under floor a block's peak may reach the next power of two, so a grid must come near that.
    rule = "floor" if element.largest >= 1.5 * 2.0**element.top_exponent else "rceil"
    defaults = {"scale_type": "f16"} if isinstance(element, Codebook | Vectors) or _is_asymmetric(element) else {}
    return altered(Format(grids.E2M1, 32, E8M0, rule, Scaled()), defaults | dict(definition))


def definitions(given: Any) -> dict[str, dict[str, Any]]:
    if not (isinstance(given, Mapping) and all(isinstance(definition, Mapping) for definition in given.values())):
        raise InputError("formats holds a table for each name, as in [formats.mine]")
    for name, definition in given.items():
        if isinstance(rule := definition.get("scale"), str) and ".py:" in rule:
            raise InputError(
                f"format {name!r} names the script {rule.rpartition(':')[0]}, and a file never runs code; "
                "call mxlab.define_format in that script, and give it after --define"
            )
    return {name: {key.replace("-", "_"): value for key, value in own.items()} for name, own in given.items()}


def describe(value: Any) -> Any:
    """Everything that defines a format or recipe, as JSON values."""
    if dataclasses.is_dataclass(value):
        parts = {part.name: describe(getattr(value, part.name)) for part in dataclasses.fields(value) if part.repr}
        return {"kind": type(value).__name__, **parts}
    return [describe(part) for part in value] if isinstance(value, tuple) else value
