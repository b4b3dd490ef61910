"""Plan files: TOML rules, with the calibration tokens and tables in a safetensors file beside them."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from mxlab import files
from mxlab.checkpoints import safetensors_files
from mxlab.errors import InputError, unknown
from mxlab.models.architecture import Architecture, for_any_expert
from mxlab.models.model import Model
from mxlab.options import MAX_SEED, checked
from mxlab.plans.rules import Calibrated, Plan, Rule, layer_text
from mxlab.plans.slots import Slot, slots
from mxlab.recipes.definitions import NO_DEFINITIONS, Definitions, given_by
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.recipe import Recipe
from mxlab.sites import SITES

FORMAT_VERSION, TABLES_VERSION = 1, "2"
TOKENS = "calibration_tokens"
_KEYS = ("version", "name", "model", "model_fingerprint", "seed", "tables", "tables_sha256", "formats", "rule")
_RULE_KEYS = ("site", "recipe", "layers", "attention", "tensors", "heads")
_HEADER = "# A later rule overrides an earlier one. Run with: mxlab sweep --model MODEL --plan FILE\n"


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple | range | np.ndarray) else [value]
    words = [word.strip() for item in items for word in str(item).split(",") if word.strip()]
    if not words:
        raise InputError("a rule's site, layers, tensors or heads is empty; leave it out to mean all")
    return words


def _rules(given: Any, defined: Definitions) -> list[Rule]:
    if not isinstance(given, Mapping):
        raise InputError("each rule is a [[rule]] table")
    for key in given:
        if key not in _RULE_KEYS:
            raise unknown("rule key", key, _RULE_KEYS)
    if "site" not in given or "recipe" not in given:
        raise InputError("each rule needs a site and a recipe")
    sites = [site for word in _words(given["site"]) for site in {"kv": "kv"}.get(word.lower(), [word.lower()])]
    layers, heads = (", ".join(_words(given.get(key, "all"))) for key in ("layers", "heads"))
    layers, heads = ("" if numbers == "all" else numbers for numbers in (layers, heads))
    tensors = tuple(_words(given["tensors"])) if "tensors" in given else ()
    for site in sites:
        if site not in SITES:
            raise unknown("site", site, (*SITES, "kv"))
    where = layers, str(given.get("attention", "")).lower(), tensors, heads
    return [Rule(site, parse_recipe(given["recipe"], site, defined), *where) for site in sites]


def plan_of(name: str, rules: Any, defined: Definitions = NO_DEFINITIONS) -> Plan:
    """A plan from rules such as {"site": "k", "recipe": "q8_0", "layers": "0-3"}; later rules override earlier ones."""
    listed = rules if isinstance(rules, list | tuple) else [rules]
    return Plan(name, tuple(rule for given in listed for rule in _rules(given, defined)))


def _calibrated(path: Path, content: Mapping[str, Any]) -> Calibrated:
    if not path.is_file():
        raise InputError(f"its tables file {path} is missing")
    tables = {name: tensor.read() for name, tensor in safetensors_files.open_file(path).items()}
    notes = safetensors_files.metadata(path)
    made_for, version = notes.get("model_fingerprint"), notes.get("format_version", "1")
    if version not in ("1", TABLES_VERSION):
        raise InputError(f"{path} has format version {version}; upgrade mxlab")
    if not made_for or TOKENS not in tables:
        raise InputError(f"{path} doesn't hold a plan's tables")
    if "tables_sha256" in content and content["tables_sha256"] != files.sha256(path):
        raise InputError(f"{path} is damaged, or belongs to another plan")
    return Calibrated(tables.pop(TOKENS), tables, made_for)


def open_plan(file: str | os.PathLike[str], defined: Definitions = NO_DEFINITIONS) -> Plan:
    """The plan in a file, or in the folder that `optimize` wrote."""
    path = Path(file).expanduser()
    path = path / files.PLAN if path.is_dir() else path
    content = files.read_toml(path)
    try:
        if str(content.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise InputError(f"it has format version {content['version']!r}, and this mxlab reads {FORMAT_VERSION}")
        for key in content:
            if key not in _KEYS:
                raise unknown("key", key, _KEYS)
        if not content.get("rule"):
            raise InputError("it has no [[rule]]")
        seed = checked("seed", content["seed"], "whole", most=MAX_SEED) if "seed" in content else None
        rules = plan_of(str(path), content["rule"], defined | given_by(content.get("formats"))).rules
        calibrated = _calibrated(path.parent / str(content["tables"]), content) if "tables" in content else None
    except InputError as error:
        raise InputError(f"plan {path}: {error}") from None
    name, model, fingerprint = (str(content.get(key, "")) for key in ("name", "model", "model_fingerprint"))
    return Plan(name or os.fspath(file), rules, calibrated, seed, model, fingerprint, os.fspath(file))


def _with_experts_joined(places: Sequence[Slot], chosen: Mapping[Slot, Recipe]) -> dict[tuple[int, str], Recipe]:
    """By layer and name. A wildcard names a layer's experts where they all agree."""
    fellows: dict[tuple[int, str], list[Slot]] = defaultdict(list)
    for slot in places:
        fellows[slot.layer, for_any_expert(slot.name)].append(slot)
    found = {}
    for place, own in fellows.items():
        if own[0] in chosen and len(set(map(chosen.get, own))) == 1:
            found[place] = chosen[own[0]]
        else:
            found |= {(slot.layer, slot.name): chosen[slot] for slot in own if slot in chosen}
    return found


def compact_rules(architecture: Architecture, chosen: Mapping[Slot, Recipe]) -> tuple[Rule, ...]:
    """Few rules that give each slot its recipe."""
    rules = []
    for site in SITES:
        layers: dict[tuple[str, Recipe], list[int]] = defaultdict(list)
        own = [slot for slot in slots(architecture, site) if slot in chosen]
        for (layer, name), recipe in _with_experts_joined(slots(architecture, site), chosen).items():
            layers[name, recipe].append(layer)
        if len(own) == len(slots(architecture, site)) and len({recipe for _, recipe in layers}) == 1:
            rules.append(Rule(site, chosen[own[0]]))
            continue
        names: dict[tuple[Recipe, str], list[str]] = defaultdict(list)
        for (name, recipe), indices in sorted(layers.items(), key=lambda item: item[0][0]):
            names[recipe, layer_text(indices)].append(name)
        rules += [Rule(site, recipe, text, "", tuple(filter(None, own))) for (recipe, text), own in names.items()]
    return tuple(rules)


def plan_text(settings: Mapping[str, Any], rules: Sequence[Rule]) -> str:
    parts = [settings]
    for rule in rules:
        where = {
            "layers": rule.layers,
            "attention": rule.attention,
            "tensors": ", ".join(rule.tensors),
            "heads": rule.heads,
        }
        parts.append(
            {"site": rule.site, **{key: text for key, text in where.items() if text}, "recipe": rule.recipe.text}
        )
    return "\n[[rule]]\n".join(map(tomli_w.dumps, parts))


def write_plan(folder: Path, plan: Plan, model: Model) -> None:
    content: dict[str, Any] = {"version": FORMAT_VERSION, "model": model.name, "model_fingerprint": model.fingerprint}
    content["seed"] = plan.seed or 0
    if plan.calibrated:
        tables = folder / files.PLAN_TABLES
        with files.replacing(tables) as temporary:
            arrays = {TOKENS: plan.calibrated.tokens, **plan.calibrated.tables}
            safetensors_files.write_file(
                temporary, arrays, {"model_fingerprint": model.fingerprint, "format_version": TABLES_VERSION}
            )
        content |= {"tables": tables.name, "tables_sha256": files.sha256(tables)}
    entries = {rule.recipe.name: rule.recipe.entry for rule in plan.rules}
    # A function can't be stored, so such a format has to be defined wherever the plan runs.
    storable = {
        name: entry.definition
        for name, entry in sorted(entries.items())
        if entry and entry.definition and not any(map(callable, entry.definition.values()))
    }
    with files.replacing(folder / files.PLAN) as temporary:
        text = plan_text(content | ({"formats": storable} if storable else {}), plan.rules)
        temporary.write_text(_HEADER + text, "utf-8")
