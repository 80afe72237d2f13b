"""What the planner decided, as plain data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from kachel.dialect.kernel import Kernel, Store, indices_of, walk
from kachel.dsl.expr import Apply
from kachel.dsl.nodes import find
from kachel.dsl.program import Parallel, Statement
from kachel.hardware import Hardware, Level
from kachel.lowering.cost.cache_tile import Tiling
from kachel.lowering.estimate import Sizes, loop_indices, operations, trips, typical, whole_trips
from kachel.lowering.heap import most_bytes
from kachel.lowering.placement import footprint, lay_out, live_buffers
from kachel.lowering.tiler import Tiled


@dataclass(frozen=True)
class Cores:
    """The even split of the largest threaded loop, in iterations of its axes.

    A core that finishes its share early takes tasks from the others.
    """

    used: int
    main: int
    tail: int


@dataclass(frozen=True)
class BufferUse:
    bytes: int
    copies: int


@dataclass(frozen=True)
class LevelUse:
    """The buffers of one core that are alive when a level is fullest."""

    capacity: int
    reserved: int
    used: int
    buffers: dict[str, BufferUse]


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

    def rows(self) -> list[tuple[str, str]]:
        along = f"{_pairs(self.registers)}, {self.lanes} lanes along {self.vector}"
        return [
            (f"line {self.line}" if self.line else "added", _pairs(self.extents)),
            ("  tasks" if self.threaded else "  tiles", _pairs(self.tile)),
            ("  scalar", self.not_vectorised) if self.not_vectorised else ("  registers", along),
            ("  packed", ", ".join(f"{name} {how}" for name, how in self.packed.items())),
        ]


@dataclass(frozen=True)
class Plan:
    op: str
    hardware: str
    tiles: dict[str, int]
    cores: Cores
    levels: dict[str, LevelUse]
    workspace_bytes: int
    bound_bytes: int
    flops: int
    cycles: int
    """The cost model's prediction for one call. It is good for comparing plans."""
    statements: list[StatementPlan]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        cores = self.cores
        shares = f", {cores.main:,} iterations each, {cores.tail:,} on the last" * (cores.used > 1)
        rows = [("tiles", _pairs(self.tiles)), ("cores", f"{cores.used}{shares}")]
        for statement in self.statements:
            rows += statement.rows()
        for name, level in self.levels.items():
            buffers = ", ".join(f"{label} {use.bytes:,}" for label, use in level.buffers.items())
            room = level.capacity - level.reserved
            rows.append((name, buffers and f"{level.used:,} of {room:,} bytes: {buffers}"))
        rows.append(("workspace", f"{self.workspace_bytes:,} bytes"))
        rows.append(
            ("bound", f"{self.bound_bytes:,} bytes, computed once" * bool(self.bound_bytes))
        )
        yield f"plan for {self.op} on {self.hardware}"
        yield from (f"  {label:<12} {text}" for label, text in rows if text)


def _pairs(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def make_plan(
    written: Kernel, planned: Kernel, solved: Sizes, tiled: Tiled, hardware: Hardware, values: Sizes
) -> Plan:
    """`solved` has the sizes of the program's tiles, and `values` the dynamic sizes of a call."""
    statements = [_statement(tiling, values) for tiling in tiled.tilings]
    cores, memory = _cores(planned, hardware, values), lay_out(planned).memory
    largest = max(statements, key=lambda s: math.prod(s.extents.values()), default=None)
    added = {**largest.extents, **largest.tile} if largest and not solved else {}
    return Plan(
        planned.name,
        hardware.name,
        {**added, **{param.label: size for param, size in solved.items()}},
        cores,
        {level.name: _level(planned, level) for level in hardware.levels},
        memory.workspace(cores.used),
        memory.held,
        _flops(written, {**solved, **values}),
        round(tiled.cycles),
        statements,
    )


def _statement(tiling: Tiling, values: Sizes) -> StatementPlan:
    work, registers, axes = tiling.work, tiling.registers, tiling.work.main.generic.axes
    reason = work.obstacle or "no axis is long and contiguous enough to gain"
    return StatementPlan(
        max(part.generic.line for part in work.parts),
        {axis.label: typical(axis.stop, values) for axis in axes},
        {a.label: tiling.sizes[a] for a in axes if tiling.sizes[a] < work.extents[a]},
        {axis.label: registers.step(axis) for axis in axes if registers.step(axis) > 1},
        registers.vector.label if registers.vector else None,
        registers.lanes,
        {operand.access.buffer.label: str(how) for operand, how in tiling.packing.items()},
        tiling.threaded,
        None if registers.vector else reason,
    )


def _cores(kernel: Kernel, hardware: Hardware, values: Sizes) -> Cores:
    threaded: list[Statement] = [
        loop for loop, _ in walk(kernel.body) if isinstance(loop, Parallel)
    ]
    candidates = threaded or [statement for statement in kernel.body if indices_of(statement)]
    if not candidates:
        return Cores(1, 1, 1)
    indices = indices_of(max(candidates, key=lambda loop: operations([loop])))
    stops = [max(1, typical(index.stop, values)) for index in indices]
    steps = [typical(index.step, values) for index in indices]
    tasks_each = -(-trips(indices, values) // (hardware.cores if threaded else 1))
    total = math.prod(stops)
    main = min(total, tasks_each * math.prod(map(min, steps, stops)))
    used = -(-total // main)
    return Cores(used, main, total - main * (used - 1))


def _level(kernel: Kernel, level: Level) -> LevelUse:
    fullest: dict[str, BufferUse] = {}
    for alive in live_buffers(kernel.body):
        uses: dict[str, BufferUse] = {}
        for buffer in (buffer for buffer in alive if buffer.level == level.name):
            use = BufferUse(footprint(buffer, level, most_bytes(buffer)), buffer.copies)
            uses[buffer.name if buffer.label in uses else buffer.label] = use
        fullest = max(fullest, uses, key=lambda uses: sum(use.bytes for use in uses.values()))
    return LevelUse(level.capacity, level.reserved, sum(u.bytes for u in fullest.values()), fullest)


def _flops(kernel: Kernel, sizes: Sizes) -> int:
    """The arithmetic of the op as written, a multiply-add counting as two."""
    total = 0.0
    for store, around in walk(kernel.body):
        if isinstance(store, Store):
            ops = [a.op for a in find(store.value, Apply) if a.type != "index" and a.type != "bool"]
            each = sum({"fma": 2, "cast": 0, "bitcast": 0}.get(op, 1) for op in ops)
            total += each * whole_trips(loop_indices(around), sizes)
    return round(total)
