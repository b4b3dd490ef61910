"""Known schemes, by name, as plans for a given model."""

import functools
from collections.abc import Callable

from mxlab.models.architecture import Architecture
from mxlab.plans.files import compact_rules
from mxlab.plans.rules import Plan, Slot, slots
from mxlab.plans.steps import width_at
from mxlab.recipes.parse import parse_recipe

Choices = dict[Slot, str]
# llama.cpp's converter interleaves K's channels for these families alone.
INTERLEAVED_FAMILIES = ("llama", "mistral")
LLAMA_CPP_CACHE_TYPES = ("q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1", "q8_0")
_FORK_TIES = {"mxfp4": "away", "mxfp6_e2m3": "away", "mxfp6_e3m2": "even", "mxfp8_e4m3": "even", "mxfp8_e5m2": "even"}
_K_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def _order(architecture: Architecture) -> str:
    return ":order=interleaved" * (architecture.family in INTERLEAVED_FAMILIES)


def llama_cpp_cache_recipe(architecture: Architecture, site: str, cache_type: str) -> str:
    """What llama.cpp does with `-ctk` or `-ctv` of this type: it rotates heads whose one size is a multiple of 64."""
    size, *others = {width_at(architecture, slot) for slot in slots(architecture, site)} or {1}
    rotation = f":rotate={size & -size if site == 'k' else 64}" * (size % 64 == 0 and not others)
    return cache_type + rotation + _order(architecture) * (site == "k")


def _cache(architecture: Architecture, k: str, v: str) -> Choices:
    return dict.fromkeys(slots(architecture, "k"), k) | dict.fromkeys(slots(architecture, "v"), v)


def _llama_cpp(cache_type: str, architecture: Architecture) -> Choices:
    return _cache(architecture, *(llama_cpp_cache_recipe(architecture, site, cache_type) for site in "kv"))


def _mxfp_kv(name: str, architecture: Architecture) -> Choices:
    recipe = f"{name}:scale=round:ties={_FORK_TIES[name]}"
    return _cache(architecture, f"{recipe}:rotate=32{_order(architecture)}", recipe)


def _kivi(name: str, architecture: Architecture) -> Choices:
    return _cache(architecture, f"{name}:axis=tokens:recent=32", f"{name}:recent=32")


def _rocm(most: str, attention: str, embedding: str, architecture: Architecture) -> Choices:
    embedding = _K_FALLBACKS[embedding] if architecture.width % 256 else embedding
    cached = ("k_proj", "v_proj", "qkv_proj", "in_proj_qkv")
    choices = {slot: attention if slot.name.endswith(cached) else most for slot in slots(architecture, "weights")}
    (first,), (last,) = slots(architecture, "embedding"), slots(architecture, "head")
    return choices | {first: embedding, last: embedding if architecture.tied else most}


_PRESETS: dict[str, tuple[Callable[..., Choices], *tuple[str, ...]]] = {
    "llama_cpp": (_llama_cpp, "q4_0"),
    **{f"llama_cpp_{name}": (_llama_cpp, name) for name in LLAMA_CPP_CACHE_TYPES},
    "mxfp_kv": (_mxfp_kv, "mxfp4"),
    **{f"mxfp_kv_{name[6:]}": (_mxfp_kv, name) for name in _FORK_TIES if name != "mxfp4"},
    "kivi": (_kivi, "kivi2"),
    "kivi4": (_kivi, "kivi4"),
    "strix": (_rocm, "rocmfp4_fast", "rocmfp4", "q6_k"),
    "strix_lean": (_rocm, "rocmfp4_fast", "rocmfp4", "q5_k"),
    "coherent": (_rocm, "rocmfp4", "rocmfp4", "q6_k"),
}
PRESETS = tuple(_PRESETS)


def preset(name: str, architecture: Architecture) -> Plan:
    choose, *arguments = _PRESETS[name.lower()]
    parse = functools.cache(parse_recipe)
    chosen = {slot: parse(text, slot.site) for slot, text in choose(*arguments, architecture).items()}
    return Plan(name, compact_rules(architecture, chosen))
