"""Rotary position embeddings, pairing channel i with channel i + n/2."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.errors import InputError


@dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of channels; channels past those are left alone."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    # What they came from. Equal frequencies are the same model, however they were written.
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def apply(self, x: Array, inverse: bool = False, first: int = 0) -> Array:
        """Rotate [..., tokens, heads, channels], whose tokens start at `first`. `inverse` applies the transpose."""
        return _rotate(x, *_angles(self, first, x.shape[-3], inverse))


@functools.lru_cache(maxsize=8)
def _angles(rope: Rope, first: int, length: int, inverse: bool) -> tuple[np.ndarray, np.ndarray]:
    # The product is float32, as in the code that trained these models.
    angles = (
        np.arange(first, first + length, dtype=np.float32)[:, None, None] * np.array(rope.frequencies, np.float32)
    ).astype(np.float64)
    cos, sin = rope.gain * np.cos(angles), rope.gain * np.sin(-angles if inverse else angles)
    return cos.astype(np.float32), sin.astype(np.float32)


@jax.jit
def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(x, [pairs, 2 * pairs], -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _yarn(settings: Mapping[str, Any], plain: np.ndarray) -> tuple[np.ndarray, float]:
    factor, pairs = settings["factor"], len(plain)

    def pair_with(turns: float) -> float:
        period = settings["original_max_position_embeddings"] / (turns * 2 * math.pi)
        return pairs * math.log(period) / math.log(settings["rope_theta"])

    def gain_at(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low, high = pair_with(settings.get("beta_fast") or 32), pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    gain = gain_at(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        gain = gain_at(settings["mscale"]) / gain_at(settings["mscale_all_dim"])
    return plain * (1 - slowed + slowed / factor), settings.get("attention_factor") or gain


def from_settings(settings: Mapping[str, Any], head_size: int) -> Rope:
    """From a `rope_parameters` entry of config.json. GGUF may add `divisors`, one per pair, and a `gain`."""
    kind = settings.get("rope_type") or settings.get("type") or "default"
    share = settings.get("partial_rotary_factor") or 1.0
    size = head_size if kind == "proportional" else int(head_size * share)
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    frequencies, gain = 1 / (float(settings["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32), 1.0
    if kind in ("linear", "proportional"):
        frequencies = frequencies / settings.get("factor", 1.0)
        if kind == "proportional":
            frequencies[int(share * head_size // 2) :] = 0
    elif kind == "llama3":
        turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / settings["factor"])
    elif kind == "yarn":
        frequencies, gain = _yarn(settings, frequencies)
    elif kind != "default":
        raise InputError(f"the RoPE type {kind!r} is not implemented")
    frequencies = frequencies / np.float32(settings.get("divisors", 1))
    return Rope(tuple(frequencies.astype(np.float32).tolist()), float(gain * settings.get("gain", 1)), settings)
