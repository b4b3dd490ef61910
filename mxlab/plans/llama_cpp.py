"""llama.cpp's K/V caches: what `-ctk` and `-ctv` do to a model, and which back ends have a kernel for them."""

from collections.abc import Iterable

from mxlab.models.architecture import Architecture
from mxlab.plans.placements import Placement
from mxlab.plans.slots import Slot, slots, width_at
from mxlab.recipes.parse import parse_recipe
from mxlab.sites import CACHE_SITES

# Its converter interleaves K's channels for these families alone.
INTERLEAVED_FAMILIES = ("llama", "mistral")
CACHE_TYPES = ("q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1", "q8_0")
# A default CUDA build has fast attention only for K and V both of one of these.
FAST_CACHE_TYPES = ("q4_0", "q8_0", "f16")
_CUDA_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 256, 512)
_METAL_HEAD_SIZES = (32, 48, 192, *_CUDA_HEAD_SIZES)


def key_order(architecture: Architecture) -> str:
    return ":order=interleaved" if architecture.family in INTERLEAVED_FAMILIES else ""


def _recipe(architecture: Architecture, slot: Slot, cache_type: str) -> str:
    """Sliding and full layers have a cache each. One is rotated if its heads are of one size, a multiple of 64."""
    if cache_type == "f16":
        return cache_type
    kind, size, caches = architecture.attention(slot.layer).kind, width_at(architecture, slot), slots(architecture, "k")
    sizes = {width_at(architecture, other) for other in caches if architecture.attention(other.layer).kind == kind}
    # llama.cpp asks the first layer's size for both caches.
    is_rotated = sizes == {size} and size % 64 == 0 and width_at(architecture, caches[0]) % 64 == 0
    if slot.site == "v":
        return f"{cache_type}:rotate=64" if is_rotated else cache_type
    return (f"{cache_type}:rotate={size & -size}" if is_rotated else cache_type) + key_order(architecture)


def cache(architecture: Architecture, cache_type: str) -> dict[Slot, str]:
    """The recipes of `-ctk TYPE -ctv TYPE`."""
    return {slot: _recipe(architecture, slot, cache_type) for site in "kv" for slot in slots(architecture, site)}


def back_ends(architecture: Architecture, cache_type: str) -> list[str]:
    """Those whose default build has an attention kernel made for K and V of this type."""
    heads = [layer.attention for layer in architecture.layers if layer.attention]
    on_cuda = cache_type in FAST_CACHE_TYPES and all(
        own.head_size in _CUDA_HEAD_SIZES and (own.head_size < 512 or own.heads > own.kv_heads) for own in heads
    )
    on_metal = cache_type != "iq4_nl" and all(own.head_size in _METAL_HEAD_SIZES for own in heads)
    on_vulkan = all(own.head_size % 8 == 0 for own in heads)
    return [
        name for name, runs in {"CUDA": on_cuda, "Metal": on_metal, "Vulkan": on_vulkan, "CPU": True}.items() if runs
    ]


def flags(architecture: Architecture, cache_type: str) -> str:
    where = ", ".join(back_ends(architecture, cache_type))
    return f"llama.cpp with -fa on -ctk {cache_type} -ctv {cache_type}, on {where}"


def type_of(architecture: Architecture, placements: Iterable[Placement]) -> str | None:
    """The cache type whose recipes these placements' K and V have, if there is one."""
    given = {placed.slot: placed.recipe for placed in placements if placed.site in CACHE_SITES}
    for name in (*CACHE_TYPES, "f16"):
        if given == {slot: parse_recipe(text, slot.site) for slot, text in cache(architecture, name).items()}:
            return name
    return None
