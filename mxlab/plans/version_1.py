"""The names under which a plan of format version 1 holds its tables."""

import hashlib
import json
from typing import Any

from mxlab.formats.custom import describe
from mxlab.plans.placements import Placement
from mxlab.recipes.recipe import Recipe


def _fingerprint(recipe: Recipe) -> str:
    steps: dict[str, Any] = {step.name: step for step in recipe.steps}
    rotation, layout = steps.get("rotate"), recipe.layout
    basis = {
        "rotate": (rotation.size or -1) if rotation else 0,
        "signs": "signs" in steps,
        "interleaved": "order" in steps,
    }
    shaping = {
        "basis": {"kind": "Basis", **basis},
        "center": "center" in steps,
        "smooth": getattr(steps.get("smooth"), "strength", None),
        "balance": (steps["balance"].spelling.partition("=")[2] or "channel") if "balance" in steps else None,
        "awq": "awq" in steps,
        "wush": getattr(steps.get("wush"), "size", 0),
        "before_rope": layout.before_rope,
        "awq_format": describe(getattr(steps.get("awq"), "format", None)),
    }
    described = {"kind": "Recipe", "format": describe(recipe.format), "shaping": {"kind": "Shaping", **shaping}}
    gptq = recipe.rounding and (recipe.rounding.spelling.partition("=")[2] or "plain")
    described |= {"imatrix": recipe.imatrix, "gptq": gptq, "sink": layout.sink, "recent": layout.recent}
    return hashlib.sha256(json.dumps(described | {"along_tokens": layout.along_tokens}).encode()).hexdigest()[:20]


def key(placed: Placement) -> str:
    return f"{placed.slot}/{_fingerprint(placed.recipe)}/{placed.seed}/{placed.calibration[:16]}"
