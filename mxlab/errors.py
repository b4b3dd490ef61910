"""The one exception for input that mxlab refuses."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Input that mxlab can't use. The message is one line that names the cause."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that isn't one of `known`, with the nearest match."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.55)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return InputError(f"unknown {kind} {name!r}; {hint}")
