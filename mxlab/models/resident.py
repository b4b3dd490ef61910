"""Arrays that are kept for reuse."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax


class Resident:
    """Up to `limit()` bytes. Past that the least recently used go, or no more are kept."""

    def __init__(self, limit: Callable[[], float], evicts: bool = True) -> None:
        self.limit, self.evicts, self.used = limit, evicts, 0
        self.entries: OrderedDict[Any, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.entries:
            value = make()
            size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(value))
            if not self.evicts and self.used + size > self.limit():
                return value
            while self.entries and self.used + size > self.limit():
                self.used -= self.entries.popitem(last=False)[1][1]
            self.entries[key], self.used = (value, size), self.used + size
        self.entries.move_to_end(key)
        return self.entries[key][0]
