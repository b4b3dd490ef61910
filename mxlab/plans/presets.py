"""Known schemes, by name, as plans for a given model."""

import functools
import re
from collections.abc import Callable

from mxlab.errors import unknown
from mxlab.models.architecture import Architecture
from mxlab.plans import llama_cpp, mixes
from mxlab.plans.files import compact_rules
from mxlab.plans.rules import Plan
from mxlab.plans.slots import Slot, slots, width_at
from mxlab.recipes.parse import parse_recipe
from mxlab.sites import VOCABULARY_SITES

Choices = dict[Slot, str]
_FORK_TIES = {"mxfp4": "away", "mxfp6_e2m3": "away", "mxfp6_e3m2": "even", "mxfp8_e4m3": "even", "mxfp8_e5m2": "even"}


def _cache(architecture: Architecture, k: str, v: str) -> Choices:
    return dict.fromkeys(slots(architecture, "k"), k) | dict.fromkeys(slots(architecture, "v"), v)


def _llama_cpp(cache_type: str, architecture: Architecture) -> Choices:
    return llama_cpp.cache(architecture, cache_type)


def _mxfp_kv(name: str, architecture: Architecture) -> Choices:
    recipe = f"{name}:scale=round:ties={_FORK_TIES[name]}"
    return _cache(architecture, f"{recipe}:rotate=32{llama_cpp.key_order(architecture)}", recipe)


def _kivi(name: str, architecture: Architecture) -> Choices:
    return _cache(architecture, f"{name}:axis=tokens:recent=32", f"{name}:recent=32")


def _rocm(most: str, attention: str, embedding: str, architecture: Architecture) -> Choices:
    cached = ("k_proj", *mixes.VALUE_WEIGHTS)
    choices = {slot: attention if slot.name.endswith(cached) else most for slot in slots(architecture, "weights")}
    for slot in (slot for site in VOCABULARY_SITES for slot in slots(architecture, site)):
        is_apart = slot.site == "head" and not architecture.tied
        choices[slot] = most if is_apart else mixes.fallen_back(embedding, width_at(architecture, slot))
    return choices


ROCM_MIXES = {
    "strix": ("rocmfp4_fast", "rocmfp4", "q6_k"),
    "strix_lean": ("rocmfp4_fast", "rocmfp4", "q5_k"),
    "coherent": ("rocmfp4", "rocmfp4", "q6_k"),
}
_PRESETS: dict[str, tuple[Callable[..., Choices], *tuple[str, ...]]] = {
    "llama_cpp": (_llama_cpp, "q4_0"),
    **{f"llama_cpp_{name}": (_llama_cpp, name) for name in llama_cpp.CACHE_TYPES},
    "mxfp_kv": (_mxfp_kv, "mxfp4"),
    **{f"mxfp_kv_{name[6:]}": (_mxfp_kv, name) for name in _FORK_TIES if name != "mxfp4"},
    "kivi": (_kivi, "kivi2"),
    "kivi4": (_kivi, "kivi4"),
    **{name: (mixes.recipes, name) for name in mixes.USUAL},
    **{name: (_rocm, *types) for name, types in ROCM_MIXES.items()},
}
PRESETS = tuple(_PRESETS)


def plan_for(name: str, architecture: Architecture, choices: Choices) -> Plan:
    parse = functools.cache(parse_recipe)
    return Plan(name, compact_rules(architecture, {slot: parse(text, slot.site) for slot, text in choices.items()}))


def canonical(name: str) -> str:
    return re.sub(r"[-.]", "_", name.lower())


def known(name: str) -> str:
    if canonical(name) not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return name


def preset(name: str, architecture: Architecture) -> Plan:
    choose, *arguments = _PRESETS[canonical(known(name))]
    return plan_for(name, architecture, choose(*arguments, architecture))
