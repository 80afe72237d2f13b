"""What the planner decided, as plain data."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import count

from kachel.ir.expr import ceil_div


@dataclass(frozen=True)
class Cores:
    """The even split of the largest threaded loop, in iterations of its axes.

    On a CPU, a core that finishes early steals tasks from the others.
    """

    used: int
    main: int
    tail: int

    @classmethod
    def sharing(cls, total: int, main: int) -> Cores:
        used = ceil_div(total, main)
        return cls(used, main, total - main * (used - 1))


@dataclass(frozen=True)
class AxisShare:
    extent: int
    share: int
    count: int


@dataclass(frozen=True)
class LoopPlan:
    """How a loop is split. Cores are numbered over the grid of shares, the last axis fastest."""

    line: int
    unit: str
    """`CPU`, `GPU`, `vector` or `cube`."""
    available: int
    cores: Cores
    axes: dict[str, AxisShare]


@dataclass(frozen=True)
class BufferUse:
    bytes: int
    copies: int


@dataclass(frozen=True)
class LevelUse:
    """The buffers of one core: all in a scratchpad, or those live at a cache's peak."""

    capacity: int
    reserved: int
    used: int
    buffers: dict[str, BufferUse]

    @property
    def usable(self) -> int:
        return self.capacity - self.reserved


@dataclass(frozen=True)
class Placement:
    """A buffer in a scratchpad. Its copies lie one after another, from `offset`."""

    level: str
    buffer: str
    offset: int
    bytes: int
    copies: int
    shape: list[int]
    type: str
    line: int
    first: int
    last: int
    """With `first`, its live range. The starts and ends of statements are numbered in order."""


@dataclass(frozen=True)
class TensorPlan:
    role: str
    type: str
    shape: list[int]
    tile: list[int]
    """The footprint of one tile of the statement that accesses it most."""
    gathered: list[int]
    """The axes that are indexed by data."""


@dataclass(frozen=True)
class Prediction:
    """From the cost model and the description. Nothing here was measured."""

    seconds: float
    limit: str | None
    """The bottleneck."""
    memory_bytes: int
    """The compulsory traffic: the bytes of the arguments."""
    peak_flops: float
    peak_bytes: float
    """With `peak_flops`, the roofline of all cores of the kind used, per second."""


@dataclass(frozen=True)
class StatementPlan:
    line: int
    extents: dict[str, int]
    tile: dict[str, int]
    registers: dict[str, int]
    vector: str | None
    lanes: int
    packed: dict[str, str]
    threaded: bool
    not_vectorised: str | None


@dataclass(frozen=True)
class LaunchPlan:
    line: int
    blocks: int
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class PlanRecord:
    op: str
    hardware: str
    tiles: dict[str, int]
    limits: dict[str, str]
    """What keeps each tile from being larger."""
    cores: Cores
    levels: dict[str, LevelUse]
    workspace_bytes: int
    bound_bytes: int
    flops: int
    cycles: int
    """The cost model's prediction for one call. It is good for comparing plans."""
    predicted: Prediction
    tensors: dict[str, TensorPlan]
    loops: list[LoopPlan]
    """The largest first."""
    statements: list[StatementPlan] = field(default_factory=list)
    """The register tiles and packing on a CPU, and of the contractions on a GPU."""
    layout: list[Placement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    launches: list[LaunchPlan] = field(default_factory=list)
    """On a GPU, in order."""
    attributes: dict[str, float] = field(default_factory=dict)
    """The elements of an `int[n]` are `name_0`, `name_1` and so on."""


def unique(label: str, taken: Container[str]) -> str:
    """A label, numbered if it is taken."""
    names = (f"{label}_{number}" if number > 1 else label for number in count(1))
    return next(name for name in names if name not in taken)
