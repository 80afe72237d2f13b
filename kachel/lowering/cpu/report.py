"""The CPU's part of a plan."""

from __future__ import annotations

import math

from kachel.hardware import Hardware, Level
from kachel.ir.expr import ceil_div
from kachel.ir.kernel import Kernel, indices_of, walk
from kachel.ir.program import Body, Parallel
from kachel.lowering.analysis.allocation import allocated_bytes, max_bytes
from kachel.lowering.analysis.iteration_counts import Sizes, operations, trips, typical
from kachel.lowering.analysis.liveness import live_buffers
from kachel.lowering.codegen.arena import lay_out
from kachel.lowering.cpu.cost.cache_tile import Tiling
from kachel.lowering.cpu.tiler import Tiled
from kachel.lowering.report import Report, solved_tiles
from kachel.lowering.transforms.tile_sizes import PREDICTED, WHOLE_AXIS, Solution
from kachel.plan.records import BufferUse, Cores, LevelUse, LoopPlan, StatementPlan


def report(planned: Kernel, solution: Solution, tiled: Tiled, values: Sizes) -> Report:
    hardware, tiles = solution.hardware, solved_tiles(solution)
    statements = [_statement(tiling, values) for tiling in tiled.tilings]
    cores, memory = _cores(planned, hardware, values), lay_out(planned, (), hardware.chooser).memory
    largest = max(statements, key=lambda s: math.prod(s.extents.values()), default=None)
    if largest and not tiles:
        tiles = {name: (size, WHOLE_AXIS) for name, size in largest.extents.items()}
        tiles |= {name: (size, PREDICTED) for name, size in largest.tile.items()}
    uses = (
        (access.element, {**tiling.work.extents, **tiling.sizes})
        for tiling in sorted(tiled.tilings, key=lambda tiling: -tiling.cycles)
        for operand in tiling.work.operands
        for access in operand.accesses
    )
    return Report(
        tiled.cycles,
        [LoopPlan(largest.line if largest else 0, "CPU", hardware.cores, cores, {})],
        {level.name: _level(planned, level) for level in hardware.levels},
        memory.workspace(cores.used),
        memory.held,
        uses,
        tiles,
        statements=statements,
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
    threaded: Body = tuple(loop for loop, _ in walk(kernel.body) if isinstance(loop, Parallel))
    candidates = threaded or [statement for statement in kernel.body if indices_of(statement)]
    if not candidates:
        return Cores(1, 1, 1)
    indices = indices_of(max(candidates, key=lambda loop: operations([loop])))
    stops = [max(1, typical(index.stop, values)) for index in indices]
    steps = [typical(index.step, values) for index in indices]
    tasks_each = ceil_div(trips(indices, values), hardware.cores if threaded else 1)
    total = math.prod(stops)
    return Cores.sharing(total, min(total, tasks_each * math.prod(map(min, steps, stops))))


def _level(kernel: Kernel, level: Level) -> LevelUse:
    fullest: dict[str, BufferUse] = {}
    for alive in live_buffers(kernel.body):
        uses: dict[str, BufferUse] = {}
        for buffer in (buffer for buffer in alive if buffer.level == level.name):
            use = BufferUse(allocated_bytes(buffer, level, max_bytes(buffer)), buffer.copies)
            uses[buffer.name if buffer.label in uses else buffer.label] = use
        fullest = max(fullest, uses, key=lambda uses: sum(use.bytes for use in uses.values()))
    return LevelUse(level.capacity, level.reserved, sum(u.bytes for u in fullest.values()), fullest)
