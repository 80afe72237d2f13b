"""What the planner decided, as plain data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from kachel.dialect.kernel import Kernel, Store, walk
from kachel.dsl.expr import Apply, Param
from kachel.dsl.nodes import find
from kachel.dsl.program import Parallel
from kachel.hardware import Hardware, Level
from kachel.lowering.estimate import loop_indices, trips, typical, whole_trips
from kachel.lowering.heap import most_bytes
from kachel.lowering.placement import footprint, lay_out, live_buffers
from kachel.lowering.register_tile import obstacle
from kachel.lowering.tiler import Decision, Tiled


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
        yield f"plan for {self.op} on {self.hardware}"
        if self.tiles:
            yield f"  tiles      {_pairs(self.tiles)}"
        cores = self.cores
        shares = f", {cores.main:,} iterations each, {cores.tail:,} on the last" * (cores.used > 1)
        yield f"  cores      {cores.used}{shares}"
        for statement in self.statements:
            yield f"  {f'line {statement.line}' if statement.line else 'added':<10} {_pairs(statement.extents)}"
            if statement.tile:
                yield f"    {'tasks' if statement.threaded else 'tiles':<10} {_pairs(statement.tile)}"
            if statement.vector:
                along = f"{statement.lanes} lanes along {statement.vector}"
                yield f"    registers  {_pairs(statement.registers)}, {along}"
            else:
                yield f"    scalar     {statement.not_vectorised}"
            if statement.packed:
                yield "    packed     " + ", ".join(f"{k} {v}" for k, v in statement.packed.items())
        for name, level in self.levels.items():
            if level.buffers:
                buffers = ", ".join(f"{k} {use.bytes:,}" for k, use in level.buffers.items())
                yield f"  {name:<10} {level.used:,} of {level.capacity - level.reserved:,} bytes: {buffers}"
        yield f"  workspace  {self.workspace_bytes:,} bytes"
        if self.bound_bytes:
            yield f"  bound      {self.bound_bytes:,} bytes, computed once"


def _pairs(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def make_plan(
    written: Kernel,
    planned: Kernel,
    sizes: Mapping[Param, int],
    tiled: Tiled,
    hardware: Hardware,
) -> Plan:
    statements = list(map(_statement, tiled.decisions))
    cores, memory = _cores(planned, hardware), lay_out(planned).memory
    largest = max(statements, key=lambda s: math.prod(s.extents.values()), default=None)
    added = {**largest.extents, **largest.tile} if largest and not sizes else {}
    return Plan(
        planned.name,
        hardware.name,
        {**added, **{param.label: size for param, size in sizes.items()}},
        cores,
        {level.name: _level(planned, level) for level in hardware.levels},
        memory.workspace(cores.used),
        memory.held,
        _flops(written),
        round(tiled.cycles),
        statements,
    )


def _statement(decision: Decision) -> StatementPlan:
    work, tiling = decision.work, decision.tiling
    registers, axes = tiling.registers, work.main.generic.axes
    return StatementPlan(
        max(part.generic.line for part in work.parts),
        {axis.label: work.extents[axis] for axis in axes},
        {a.label: tiling.sizes[a] for a in axes if tiling.sizes[a] < work.extents[a]},
        {axis.label: registers.step(axis) for axis in axes if registers.step(axis) > 1},
        registers.vector and registers.vector.label,
        registers.lanes,
        {o.accesses[0].buffer.label: str(how) for o, how in tiling.packing.items()},
        tiling.threaded,
        None
        if registers.vector
        else obstacle(work) or "no axis is long and contiguous enough to gain",
    )


def _cores(kernel: Kernel, hardware: Hardware) -> Cores:
    threaded = [loop.indices for loop, _ in walk(kernel.body) if isinstance(loop, Parallel)]
    if not threaded:
        loops = [loop_indices(around[:1]) for _, around in walk(kernel.body)]
        total = max((math.prod(typical(i.stop) for i in indices) for indices in loops), default=1)
        return Cores(1, total, total)
    indices = threaded[-1]
    tasks, total = trips(indices), math.prod(typical(index.stop) for index in indices)
    used = min(hardware.cores, tasks)
    main = -(-tasks // used) * math.prod(min(typical(i.step), typical(i.stop)) for i in indices)
    main = min(main, total)
    used = min(used, -(-total // max(1, main)))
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


def _flops(kernel: Kernel) -> int:
    """The arithmetic of the op as written, a multiply-add counting as two."""
    total = 0.0
    for store, around in walk(kernel.body):
        if isinstance(store, Store):
            ops = [a.op for a in find(store.value, Apply) if a.type != "index" and a.type != "bool"]
            each = sum({"fma": 2, "cast": 0, "bitcast": 0}.get(op, 1) for op in ops)
            total += each * whole_trips(loop_indices(around))
    return round(total)
