"""How much data a cache can be counted on to keep."""

from kachel.hardware import Hardware, Level


def home_level(hardware: Hardware) -> Level:
    """The largest level that a core has to itself."""
    return [hardware.levels[0], *(level for level in hardware.levels if not level.shared)][-1]


def budget(level: Level) -> float:
    """A cache also holds what streams through it, so only a part can be counted on."""
    return (0.4 if level.shared else 0.6) * (level.capacity - level.reserved)
