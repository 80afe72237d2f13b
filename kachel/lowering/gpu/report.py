"""The plan for a GPU."""

from __future__ import annotations

from collections.abc import Callable

from kachel.hardware import Gpu, Hardware
from kachel.ir.expr import Index, ceil_div
from kachel.ir.kernel import Alloc, Kernel, accesses
from kachel.ir.nodes import find
from kachel.lowering.analysis.iteration_counts import Sizes, operations, size_of, trips, typical
from kachel.lowering.gpu.grids import Launch, global_buffers, launches_in, map_to_grid
from kachel.lowering.gpu.placement import shared_bytes
from kachel.lowering.gpu.tiler import TiledGroup
from kachel.lowering.report import Report
from kachel.plan.records import (
    BufferUse,
    Cores,
    LaunchPlan,
    LevelUse,
    LoopPlan,
    StatementPlan,
    unique,
)


def report(
    planned: Kernel,
    mapped: list[TiledGroup],
    cycles: Callable[[Sizes], float],
    gpu: Gpu,
    hardware: Hardware,
    values: Sizes,
) -> Report:
    grid = map_to_grid(planned, gpu, hardware)
    launches = launches_in(grid)

    def blocks(launch: Launch) -> int:
        return trips(launch.indices[:1], values)

    busiest = max(launches, key=lambda each: blocks(each) * operations(each.body), default=None)
    tasks = blocks(busiest) if busiest else 1
    cores = Cores.sharing(tasks, ceil_div(tasks, hardware.cores))
    fullest = max(launches, key=lambda launch: launch.shared_bytes, default=None)
    uses = (
        (element, _tile(each))
        for each in sorted(mapped, key=lambda each: -operations(each.group))
        for element in accesses(each.group)
    )
    return Report(
        cycles(values),
        [LoopPlan(busiest.line if busiest else 0, "GPU", hardware.cores, cores, {})],
        {hardware.levels[0].name: _shared_memory(fullest, hardware)},
        sum(size_of(buffer, values) for buffer in global_buffers(grid)),
        uses=uses,
        streams=hardware.cores,
        statements=[_statement(each, gpu, values) for each in mapped if each.contraction],
        launches=[
            LaunchPlan(each.line, blocks(each), trips(each.indices[1:]), each.shared_bytes)
            for each in launches
        ],
    )


def _shared_memory(launch: Launch | None, hardware: Hardware) -> LevelUse:
    level, uses = hardware.levels[0], dict[str, BufferUse]()
    for alloc in find(launch.body, Alloc) if launch else ():
        if alloc.buffer.level == level.name:
            uses[unique(alloc.buffer.label, uses)] = BufferUse(shared_bytes(alloc.buffer, level), 1)
    return LevelUse(level.capacity, level.reserved, sum(use.bytes for use in uses.values()), uses)


def _tile(mapped: TiledGroup) -> dict[Index, int]:
    """The tile of some linearised axes, approximated by a box at their origin."""
    if not mapped.contraction:
        return {}
    contraction, shape = mapped.contraction
    box, dimensions = {}, (*contraction.sides, contraction.terms)
    for axes, size in zip(dimensions, (*shape.sides, shape.depth), strict=True):
        left = size
        for axis in reversed(axes):
            box[axis] = min(left, trips([axis]))
            left = ceil_div(left, box[axis])
    return box


def _statement(mapped: TiledGroup, gpu: Gpu, values: Sizes) -> StatementPlan:
    assert mapped.contraction
    contraction, shape = mapped.contraction
    *sides, terms = (
        "*".join(a.label for a in axes) for axes in (*contraction.sides, contraction.terms)
    )
    return StatementPlan(
        contraction.main.line,
        {axis.label: typical(axis.stop, values) for axis in contraction.main.axes},
        {**dict(zip(sides, shape.sides, strict=True)), terms: shape.depth},
        dict(zip(sides, shape.steps, strict=True)),
        sides[1],
        min(gpu.warp, shape.threads[1]),
        {factor.access.buffer.label: "for each tile" for factor in contraction.factors},
        mapped.is_launch,
        None,
    )
