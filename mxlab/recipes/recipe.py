"""A parsed recipe."""

import functools
import hashlib
import json
from dataclasses import dataclass, field

from mxlab.formats.catalogue import CATALOGUE, Entry
from mxlab.formats.custom import describe
from mxlab.formats.format import Format
from mxlab.recipes.basis import Basis

CACHE_SITES = ("k", "v")
TOKEN_SITES = ("k", "v", "q", "activations")
# Unquantized values are float32 in the simulation, and counted as engines hold them.
KEPT_BITS = 16


@dataclass(frozen=True)
class Shaping:
    """The steps that change the basis. A weight shares them with its input, and K with Q."""

    basis: Basis = field(default_factory=Basis)
    center: bool = False
    smooth: float | None = None
    balance: str | None = None
    awq: bool = False
    wush: int = 0
    before_rope: bool = False
    awq_format: Format | None = None
    serves_activations: bool = field(default=False, repr=False)

    @property
    def calibrated(self) -> bool:
        return bool(self.center or self.smooth is not None or self.balance or self.awq or self.wush)


@dataclass(frozen=True)
class Recipe:
    """`separate_scales` gives each weight a tensor scale of its own. `entry` is what the format's name stood for."""

    format: Format
    shaping: Shaping = field(default_factory=Shaping)
    imatrix: bool = False
    gptq: str | None = None
    sink: int = 0
    recent: int = 0
    along_tokens: bool = False
    separate_scales: bool = field(default=False, repr=False)
    text: str = field(default="", compare=False, repr=False)
    entry: Entry | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the full definition, however it was spelt."""
        # Stored plans name their tables by this, so a later field counts only where it is set.
        later = {"separate_scales": self.separate_scales, "serves_activations": self.shaping.serves_activations}
        described = describe(self) | {name: True for name, is_set in later.items() if is_set}
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:20]

    @property
    def name(self) -> str:
        """The format's name, as typed."""
        return self.text.partition(":")[0].partition(" in the basis of ")[0].strip()

    @functools.cached_property
    def is_none(self) -> bool:
        return self.format == NONE.format

    @property
    def token_group(self) -> int:
        """How many tokens of a cache are quantized together."""
        if not self.along_tokens:
            return 1
        struct = self.format.ggml if self.format.layout == "ggml" else None
        return self.format.tile(0)[1] * (struct.blocks if struct else 1)


NONE = Recipe(CATALOGUE["none"].format, text="none")
