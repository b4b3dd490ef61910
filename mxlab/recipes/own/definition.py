"""What a user's step and a user's rounding have in common."""

import dataclasses
import uuid
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Definition:
    """Each is unlike any other, even under the same name. A subclass adds the user's functions as fields."""

    name: str
    identity: str = field(default_factory=lambda: uuid.uuid4().hex, kw_only=True)

    @property
    def functions(self) -> dict[str, Any]:
        return {part.name: own for part in dataclasses.fields(self) if callable(own := getattr(self, part.name))}


class Defined:
    """A part that goes by its definition's name."""

    definition: Definition

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def identity(self) -> str:
        return self.definition.identity
