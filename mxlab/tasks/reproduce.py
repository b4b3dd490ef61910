"""The shell commands that run something again, with the definitions and plans that only Python held."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tomli_w

from mxlab.formats import closures
from mxlab.formats.catalogue import Entry
from mxlab.options import RunOptions, is_script
from mxlab.plans.files import plan_text
from mxlab.plans.rules import Plan, Rule
from mxlab.recipes.definitions import Definitions
from mxlab.recipes.own.roundings import OwnRounding
from mxlab.recipes.own.steps import OwnStep

_PLACEHOLDER = "raise NotImplementedError"


def _call(verb: str, name: str, arguments: Mapping[str, Any], sources: Mapping[str, str]) -> list[str]:
    """`sources` define the arguments that are functions, under their own names; an empty one couldn't be had."""
    missing = {key: f"The {key} function of {name} can't be written out; put it here, named {key}" for key in sources}
    listed = ", ".join(f"{key}={key if key in sources else repr(value)}" for key, value in arguments.items())
    written = [source or f"{_PLACEHOLDER}({missing[key]!r})\n" for key, source in sources.items()]
    return [*written, f"mxlab.{verb}({name!r}, {listed})\n"]


def _format_sources(entry: Entry) -> dict[str, str]:
    holders: dict[str, Any] = {"scale": entry.format.scale, "round_trip": entry.format.element}
    return {key: holders[key].function.source(key) for key, value in entry.definition.items() if callable(value)}


def _script(used: Definitions) -> str:
    pieces = ["import mxlab\n"]
    for name, entry in used.formats.items():
        pieces += _call("define_format", name, entry.definition, _format_sources(entry))
    for name, part in used.parts.items():
        functions = part.definition.functions
        sources = {key: closures.as_source(function, key) for key, function in functions.items()}
        pieces += _call("define_step" if isinstance(part, OwnStep) else "define_rounding", name, functions, sources)
    return "\n".join(pieces)


def _named_apart(rule: Rule, used: Definitions) -> Rule:
    """Adds the rule's definitions. A plan keeps what a name meant when it was made, so it may need another name."""
    recipe = rule.recipe
    name, *options = (word.strip() for word in recipe.text.split(":"))
    if recipe.entry and recipe.entry.definition:
        while used.formats.setdefault(name, recipe.entry).format != recipe.entry.format:
            name += "_"
    for part in (part for part in recipe.parts if isinstance(part, OwnStep | OwnRounding)):
        own = part.name
        while used.parts.setdefault(own, part).identity != part.identity:
            own += "_"
        options = [own if word.lower() == part.name else word for word in options]
    return replace(rule, recipe=replace(recipe, text=":".join([name, *options])))


def _named_in(options: RunOptions, defined: Definitions) -> Definitions:
    lists = (getattr(options, part.name) for part in dataclasses.fields(options) if part.metadata["kind"] == "words")
    used = Definitions()
    for name, *words in (map(str.strip, recipe.split(":")) for recipes in lists for recipe in recipes):
        if (entry := defined.entry(name)) and entry.definition:
            used.formats[name] = entry
        used.parts.update({part.name: part for word in words if (part := defined.part(word.lower()))})
    return used


def _saved(files: dict[str, str], stem: str, suffix: str, text: str) -> str:
    # A name made from the content can replace no file of the user's.
    name = f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:8]}{suffix}"
    files[name] = text
    return name


def _define(options: RunOptions, used: Definitions, files: dict[str, str]) -> str | None:
    tables = {name: entry.definition for name, entry in used.formats.items()}
    if not (used.parts or any(callable(value) for table in tables.values() for value in table.values())):
        return _saved(files, "formats", ".toml", tomli_w.dumps({"formats": tables})) if tables else None
    script = _script(used)
    if f"\n{_PLACEHOLDER}(" in script and options.define and is_script(options.define):
        return options.define
    return _saved(files, "formats", ".py", script)


def described(
    options: RunOptions, verb: str, defined: Definitions, plans: Mapping[Any, Plan] | None = None
) -> dict[str, str]:
    """The attributes `verb`, `command` and `reproduce`, which is the command after those that write its files.

    `plans` are those of the options `plan` and `base`, opened.
    """
    used, files, paths = _named_in(options, defined), dict[str, str](), {}
    for given, plan in (plans or {}).items():
        rules = [_named_apart(rule, used) for rule in plan.rules]
        path = given if isinstance(given, str) else plan.file
        paths[given] = path or _saved(files, "plan", ".toml", plan_text({"name": plan.name}, rules))
    changes: dict[str, Any] = {
        name: tuple(paths.get(given, given) for given in dict.fromkeys(getattr(options, name)))
        for name in ("plan", "base")
        if paths
    }
    command = replace(options, define=_define(options, used, files), **changes).command(verb)
    writing = [f"cat > {name} <<'END-{name}'\n{text}END-{name}" for name, text in files.items()]
    return {"verb": verb, "command": command, "reproduce": "\n".join([*writing, command])}
