"""What the planner knows about a machine. Sizes are bytes; rates are bytes a cycle a core."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from typing import Any

from kachel.hardware.chooser import Chooser
from kachel.hardware.tuned import Tuned

FORMAT = 1

CPU_ONLY = {"registers": 32, "fma_latency": 4, "loads": 2}
"""The figures of a vector unit that only a CPU needs to give, and their defaults."""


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
class Loader:
    """The limits of the im2col unit, which expands convolution windows for a cube."""

    padding: int
    stride: int
    dilation: int
    side: int
    width: int
    """A tile spans several rows of the output only if their width is a multiple of this."""
    one_image: bool = True
    """A tile holds one image of the batch."""
    whole_windows: bool = True
    """`FACTORS` holds every tap of a window at once."""
    even_steps: bool = True
    """The part of the sum in `LEFT` and `RIGHT` divides that in `FACTORS`: channels times taps."""


@dataclass(frozen=True)
class Cube:
    """Cores that multiply an `m` by `k` matrix with a `k` by `n` one in each cycle."""

    count: int
    m: int
    n: int
    k_bytes: int
    types: tuple[str, ...]
    """Of the factors."""
    finishes: tuple[str, ...]
    """The epilogue operations that the cube applies to its sums, with no vector core."""
    loader: Loader | None = None
    blocked: bool = True
    """`FACTORS` holds whole blocks: of `k_bytes` along the sum, and of `n` columns."""
    stages_bias: bool = True
    """A bias passes through `FACTORS` on its way to `BIAS`."""


@dataclass(frozen=True)
class Gpu:
    """A core is a multiprocessor, and the first level is its shared memory."""

    arch: str
    warp: int
    block: int
    """The threads that the planner gives a block."""
    threads: int
    registers: int
    """The 32-bit registers of one multiprocessor. `threads` is the most that it keeps resident."""
    transaction: int
    """The fewest bytes that move to or from global memory."""
    widest_load: int
    """The most bytes that a thread reads with one instruction."""
    latency: int
    """Of global memory, in cycles."""
    launch: int
    """The cycles to launch a kernel."""


class Holds(StrEnum):
    """What a scratchpad is for. All but the first belong to a cube core."""

    VECTORS = "vectors"
    FACTORS = "factors"
    """A contraction's operands, staged between memory and `LEFT` and `RIGHT`."""
    LEFT = "left"
    RIGHT = "right"
    SUMS = "sums"
    BIAS = "bias"


@dataclass(frozen=True)
class Level:
    name: str
    capacity: int
    reserved: int
    alignment: int
    rate: float
    """The bandwidth at which a core reads a cache, or fills a scratchpad."""
    shared: bool
    """Whether all cores divide `capacity` among them."""
    holds: Holds | None = None
    """None for a cache."""
    write_rate: float | None = None

    @property
    def free(self) -> int:
        return self.capacity - self.reserved


@dataclass(frozen=True)
class Hardware:
    name: str
    cores: int
    """The vector cores."""
    ghz: float
    isa: Isa
    """For a chip with scratchpads, that of the host, which runs its plans."""
    vector: VectorUnit
    levels: tuple[Level, ...]
    """Nearest first."""
    memory_rate: float
    memory_capacity: int | None = None
    cube: Cube | None = None
    tuned: tuple[Tuned, ...] = ()
    gpu: Gpu | None = None
    named_target: str | None = None
    chooser: Chooser = Chooser()  # noqa: RUF009 (It is immutable.)
    """Like `tuned`, it steers the planner. Unlike that, it is in no file and no cache key."""

    @property
    def target(self) -> str:
        """The folder of `kachel.lowering` that compiles for it."""
        return self.named_target or ("gpu" if self.gpu else "ascend" if self.scratchpads else "cpu")

    def with_records(self, *records: Tuned) -> Hardware:
        """Add tuning records, which replace any for the same op and arguments."""
        kept = (old for old in self.tuned if not any(new.replaces(old) for new in records))
        return replace(self, tuned=(*kept, *records))

    @property
    def scratchpads(self) -> dict[str, Level]:
        return {level.name: level for level in self.levels if level.holds}

    def holder(self, what: Holds) -> Level | None:
        return next((level for level in self.levels if level.holds == what), None)

    def to_dict(self) -> dict[str, Any]:
        """The description under the keys of its TOML file."""
        isa = {**asdict(self.isa), "features": list(self.isa.features)}
        is_cpu = not (self.scratchpads or self.gpu)
        implied = () if is_cpu else CPU_ONLY.items()
        vector = dict(item for item in asdict(self.vector).items() if item not in implied)
        table = {
            "format": FORMAT,
            "name": self.name,
            "target": self.named_target,
            "ghz": self.ghz,
            "isa": isa if is_cpu else None,
            "gpu": self.gpu and asdict(self.gpu),
            "cores": {
                "vector": {"count": self.cores, **vector},
                "cube": self.cube and asdict(self.cube),
            },
            "levels": [asdict(level) for level in self.levels],
            "memory": {"rate": self.memory_rate, "capacity": self.memory_capacity},
            "tuned": [record.to_dict() for record in self.tuned] or None,
        }
        return dict(_plain(table))

    def __str__(self) -> str:
        """TOML that loads back equal."""
        return toml_of(self.to_dict())


def toml_of(table: dict[str, Any]) -> str:
    return "\n\n".join(_sections(table))


def _plain(value: Any) -> Any:
    """As TOML would give it, with no key for what is absent or has no limit."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item not in (None, math.inf)}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.value if isinstance(value, Holds) else value


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)  # TOML has no escapes for surrogate pairs.


def _sections(table: dict[str, Any], path: str = "", header: str = "") -> Iterator[str]:
    lines: list[str] = []
    inner: list[str] = []
    for key, value in table.items():
        if isinstance(value, dict) and path.startswith("tuned."):
            pairs = ", ".join(f"{_literal(k)} = {_literal(v)}" for k, v in value.items())
            lines.append(f"{key} = {{{pairs}}}")
        elif isinstance(value, dict):
            inner += _sections(value, f"{path}{key}.", f"[{path}{key}]\n")
        elif value and isinstance(value, list) and isinstance(value[0], dict):
            for item in value:
                inner += _sections(item, f"{path}{key}.", f"[[{path}{key}]]\n")
        else:
            lines.append(f"{key} = {_literal(value)}")
    if lines:
        yield header + "\n".join(lines)
    yield from inner
