"""The effective capacity of caches."""

from kachel.hardware import Hardware, Level

_USABLE_PRIVATE, _USABLE_SHARED = 0.6, 0.4
"""The fraction of a cache that keeps reused data. Fitted on AMD's Zen 3 and Zen 5."""


def home_level(hardware: Hardware) -> Level:
    """The largest level that a core has to itself."""
    return [hardware.levels[0], *(level for level in hardware.levels if not level.shared)][-1]


def budget(level: Level) -> float:
    """The bytes that a plan may count on, as a cache also holds what streams through it."""
    return (_USABLE_SHARED if level.shared else _USABLE_PRIVATE) * level.free
