"""A parsed recipe: a format, a chain of steps, a rounding and a cache layout."""

import functools
import hashlib
from dataclasses import dataclass, replace
from typing import Any

from mxlab.formats.catalogue import CATALOGUE, Entry
from mxlab.formats.custom import describe
from mxlab.formats.format import Format
from mxlab.formats.geometry import Geometry
from mxlab.recipes.layout import CacheLayout
from mxlab.recipes.roundings import Rounding
from mxlab.recipes.step import Part, Place, Step, require_linear
from mxlab.sites import CACHE_SITES, TOKEN_SITES

# Unquantized values are float32 in the simulation, and counted as engines hold them.
KEPT_BITS = 16


@dataclass(frozen=True, eq=False)
class Recipe:
    """Recipes are equal if their spellings and users' definitions are.

    `text` is as typed, and `entry` is what its first word stood for.
    """

    format: Format
    steps: tuple[Step, ...] = ()
    rounding: Rounding | None = None
    layout: CacheLayout = CacheLayout()
    imatrix: bool = False
    separate_scales: bool = False
    text: str = ""
    entry: Entry | None = None

    def __str__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.spelling)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and (self.spelling, self.identities) == (other.spelling, other.identities)

    @functools.cached_property
    def spelling(self) -> str:
        """The one canonical text. An option that isn't set takes no part, so a new one changes no stored key."""
        words = [self.format.spelling, *(f"mirrored {s.spelling}" if s.mirrored else s.spelling for s in self.steps)]
        flags = {"imatrix": self.imatrix, "tensor_scale=separate": self.separate_scales}
        words += [word for word, is_set in flags.items() if is_set] + self.layout.spelling
        return ":".join([*words, self.rounding.spelling] if self.rounding else words)

    @functools.cached_property
    def identities(self) -> tuple[str, ...]:
        return tuple(part.identity for part in self.parts if part.identity)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.spelling.encode()).hexdigest()[:20]

    @property
    def name(self) -> str:
        """The format's name, as typed."""
        return self.text.partition(":")[0].partition(" in the basis of ")[0].strip()

    @property
    def parts(self) -> tuple[Part, ...]:
        return (*self.steps, self.rounding) if self.rounding else self.steps

    @functools.cached_property
    def is_none(self) -> bool:
        return self.format == UNQUANTIZED.format

    def needs(self, site: str) -> set[str]:
        """The kinds of statistics that it reads at a site."""
        kinds = {kind for part in self.parts for kind in part.needs(site)}
        if self.format.tensor_scale and site in TOKEN_SITES:
            kinds.add("extremes")
        if self.imatrix:
            kinds |= {"gradients"} if site in CACHE_SITES else {"moments", "products"} if self.steps else {"moments"}
        return kinds

    def at(self, place: Place) -> "Recipe":
        """The recipe as it is at a place, if it fits there. Only users' parts change with that."""
        steps = tuple(step.at(place, self.format) for step in self.steps)
        rounding = self.rounding and self.rounding.at(place, self.format)
        return replace(self, steps=steps, rounding=rounding) if self.identities else self

    def check_chain(self) -> None:
        """Refuse placed parts that can't follow one another."""
        for index, part in enumerate(self.parts):
            part.check_chain(self.steps[:index])
        if self.imatrix:
            require_linear(self.steps, "imatrix")

    @property
    def is_linear(self) -> bool:
        return all(step.is_linear for step in self.steps)

    @property
    def is_random(self) -> bool:
        return self.format.stochastic or bool(self.rounding and self.rounding.is_random)

    def table_bits(self, width: int) -> int:
        """Its steps' tables, for one head or one input."""
        return sum(step.bits(width) for step in self.steps)

    @property
    def token_group(self) -> int:
        """How many tokens of a cache are quantized together."""
        if not self.layout.along_tokens:
            return 1
        struct = self.format.ggml if self.format.layout == "ggml" else None
        return self.format.tile(0)[1] * (struct.blocks if struct else 1)

    @property
    def selection(self) -> tuple[int, int, int]:
        """What decides which tokens a query sees unquantized: sink, recent and the group."""
        return self.layout.sink, self.layout.recent, self.token_group

    def token_geometry(self, width: int) -> Geometry:
        """The blocks of one token, or of one group of tokens."""
        return Geometry(self.format, (width, self.token_group) if self.layout.along_tokens else (1, width))

    def token_bits(self, context: int, held: int, width: int) -> float:
        """Bits in one head, or one input, that holds the latest `held` of `context` tokens."""
        sink, group = self.layout.sink, self.token_group
        completed = max(context - sink - self.layout.recent, 0) // group * group
        quantized = 0 if self.is_none else max(sink + completed - max(sink, context - held), 0)
        return quantized * self.token_geometry(width).block_bits / group + (held - quantized) * width * KEPT_BITS


UNQUANTIZED = Recipe(CATALOGUE["none"].format, text="none")


def described(recipe: Recipe) -> dict[str, Any]:
    """For a reader of the results, as JSON values."""
    return {"spelling": recipe.spelling, "format": describe(recipe.format)}
