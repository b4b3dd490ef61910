"""The shell commands that run something again, with the formats and plans that only Python held."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tomli_w

from mxlab.formats import scale_functions
from mxlab.formats.catalogue import Entry
from mxlab.formats.format import CustomRule
from mxlab.options import RunOptions
from mxlab.plans.files import plan_text
from mxlab.plans.rules import Plan, Rule
from mxlab.recipes.parse import find_entry


def _script(formats: Mapping[str, Entry]) -> str:
    parts = ["import mxlab\n"]
    for name, entry in formats.items():
        arguments = {key: repr(value) for key, value in entry.definition.items()}
        if isinstance(rule := entry.format.scale, CustomRule):
            missing = f"The scale function of {name} can't be written out; put it here, named scale"
            parts.append(scale_functions.checked_source(rule) or f"raise NotImplementedError({missing!r})\n")
            arguments["scale"] = "scale"
        parts.append(f"mxlab.define_format({name!r}, {', '.join(map('='.join, arguments.items()))})\n")
    return "\n".join(parts)


def _named_apart(rule: Rule, formats: dict[str, Entry]) -> Rule:
    """Adds the rule's format. A plan keeps what a name meant when it was made, so it may need another name."""
    recipe, name = rule.recipe, rule.recipe.name
    if not (recipe.entry and recipe.entry.definition):
        return rule
    while formats.setdefault(name, recipe.entry).format != recipe.entry.format:
        name += "_"
    return replace(rule, recipe=replace(recipe, text=name + recipe.text.removeprefix(recipe.name)))


def _saved(files: dict[str, str], stem: str, suffix: str, text: str) -> str:
    # A name made from the content can replace no file of the user's.
    name = f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:8]}{suffix}"
    files[name] = text
    return name


def described(
    options: RunOptions, verb: str, defined: Mapping[str, Entry], plans: Sequence[Plan] = ()
) -> dict[str, str]:
    """The attributes `verb`, `command` and `reproduce`, which is the command after those that write its files.

    `plans` are those of the option `plan`, opened.
    """
    lists = (getattr(options, part.name) for part in dataclasses.fields(options) if part.metadata["kind"] == "words")
    names = dict.fromkeys(recipe.partition(":")[0].strip() for recipes in lists for recipe in recipes)
    formats = {name: entry for name in names if (entry := find_entry(name, defined)) and entry.definition}
    files, paths = dict[str, str](), []
    for given, plan in zip(dict.fromkeys(getattr(options, "plan", ())), plans, strict=True):
        rules = [_named_apart(rule, formats) for rule in plan.rules]
        path = given if isinstance(given, str) else plan.file
        paths.append(path or _saved(files, "plan", ".toml", plan_text({"name": plan.name}, rules)))
    define = None
    if any(isinstance(entry.format.scale, CustomRule) for entry in formats.values()):
        define = _saved(files, "formats", ".py", _script(formats))
    elif formats:
        tables = {name: entry.definition for name, entry in formats.items()}
        define = _saved(files, "formats", ".toml", tomli_w.dumps({"formats": tables}))
    changes: dict[str, Any] = {"plan": tuple(paths)} if paths else {}
    command = replace(options, define=define, **changes).command(verb)
    writing = [f"cat > {name} <<'END-{name}'\n{text}END-{name}" for name, text in files.items()]
    return {"verb": verb, "command": command, "reproduce": "\n".join([*writing, command])}
