"""What the planner knows about a machine. Sizes are bytes; rates are bytes a cycle a core."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

FORMAT = 1


class HardwareError(ValueError):
    """A description that is missing or malformed."""


@dataclass(frozen=True)
class Isa:
    arch: str
    cpu: str
    """LLVM's name for the CPU to tune for. It selects no instructions."""
    features: tuple[str, ...]
    """LLVM's names for the instruction sets, with all that they imply, and never empty."""


@dataclass(frozen=True)
class VectorUnit:
    bytes: int
    registers: int
    fma_units: int
    fma_latency: int
    loads: int
    """Vector loads a cycle."""


@dataclass(frozen=True)
class Level:
    name: str
    capacity: int
    reserved: int
    alignment: int
    rate: float
    """At which a core reads from this level."""
    shared: bool
    """Whether all cores divide `capacity` among them."""


@dataclass(frozen=True)
class Hardware:
    name: str
    cores: int
    ghz: float
    isa: Isa
    vector: VectorUnit
    levels: tuple[Level, ...]
    """Nearest first."""
    memory_rate: float

    def to_dict(self) -> dict[str, Any]:
        """The description under the keys of its TOML file."""
        return {
            "format": FORMAT,
            "name": self.name,
            "ghz": self.ghz,
            "isa": {**asdict(self.isa), "features": list(self.isa.features)},
            "cores": {"vector": {"count": self.cores, **asdict(self.vector)}},
            "levels": [asdict(level) for level in self.levels],
            "memory": {"rate": self.memory_rate},
        }

    def __str__(self) -> str:
        """TOML that loads back equal."""
        return "\n\n".join(_sections(self.to_dict()))


def _sections(table: dict[str, Any], path: str = "", header: str = "") -> Iterator[str]:
    lines: list[str] = []
    inner: list[str] = []
    for key, value in table.items():
        if isinstance(value, dict):
            inner += _sections(value, f"{path}{key}.", f"[{path}{key}]\n")
        elif value and isinstance(value, list) and isinstance(value[0], dict):
            for item in value:
                inner += _sections(item, f"{path}{key}.", f"[[{path}{key}]]\n")
        else:
            lines.append(f"{key} = {json.dumps(value)}")
    if lines:
        yield header + "\n".join(lines)
    yield from inner
