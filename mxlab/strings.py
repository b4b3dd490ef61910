"""Matching tensor names, and lining up columns. Neither needs a heavy import."""

import fnmatch
import functools
import re
from collections.abc import Iterable


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(r"(.*\.)?" + fnmatch.translate(pattern))


def name_matches(name: str, pattern: str) -> bool:
    """Whether the shell-style pattern covers the dotted name, or its last parts."""
    return name == pattern or bool(_compiled(pattern).match(name))


def aligned(rows: Iterable[Iterable[object]]) -> str:
    """A table for a terminal. Control characters become spaces."""
    lines = [[re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
