"""The bounded table that holds compiled variants, and the calls that can be replayed."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_REPLAYS = 1024


class BoundedTable(OrderedDict[K, V]):
    """Evicts its oldest entry. A reader that calls `move_to_end` on a hit makes it an LRU cache."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def add(self, key: K, value: V) -> None:
        self[key] = value
        if len(self) > self.limit:
            self.popitem(last=False)
