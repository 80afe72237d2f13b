"""Ascend's part of the plan: cores, scratchpad layouts, workspace and predicted time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, reduce

from kachel.hardware import Hardware, Holds
from kachel.ir.expr import ONE, ceil_div, round_up
from kachel.ir.kernel import Generic, Kernel, Load, Store, accesses, walk, written
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.lowering.analysis.allocation import bytes_at
from kachel.lowering.analysis.extents import upper_bound
from kachel.lowering.analysis.iteration_counts import (
    Sizes,
    loop_indices,
    size_of,
    trips,
    typical,
    whole_trips,
)
from kachel.lowering.analysis.liveness import Declaration, live_declarations
from kachel.lowering.analysis.operands import Extents
from kachel.lowering.analysis.symbolic import least, most, select
from kachel.lowering.ascend.cost_model import CoreMapping, Pipe, PipeModel
from kachel.lowering.ascend.patterns import holds
from kachel.lowering.codegen.frame import ALIGNMENT
from kachel.lowering.report import Report, solved_tiles
from kachel.lowering.transforms.tile_sizes import Solution, nests
from kachel.plan.records import AxisShare, BufferUse, Cores, LevelUse, LoopPlan, Placement, unique

_GUESSED = "data decide how long some loops run, so the predicted time rests on a guess"


def report(
    solution: Solution,
    cores: CoreMapping,
    notes: list[str],
    values: Sizes,
    loops: list[Statement] | None = None,
) -> Report:
    """`loops` has `ranked_loops` at other sizes, if their order must not depend on these."""
    kernel, hardware, sizes = solution.kernel, solution.hardware, {**solution.sizes, **values}
    pipes, cycles = dict.fromkeys(Pipe, 0.0), 0.0
    for nest in (*nests(kernel.body), *(s for s in kernel.body if isinstance(s, Store))):
        model = PipeModel(nest, sizes, cores)
        cycles += model.cycles(sizes)
        pipes = {pipe: pipes[pipe] + time for pipe, time in model.pipes(sizes).items()}
    ranked = loop_plans(loops or ranked_loops(kernel, cores, sizes), cores, sizes)
    layout = layout_of(solution)
    return Report(
        cycles,
        ranked,
        _levels(layout, hardware),
        workspace_of(kernel.body, hardware, sizes),
        uses=_uses(kernel, sizes),
        tiles=solved_tiles(solution, per_core=True),
        bottleneck=str(max(pipes, key=pipes.__getitem__)),
        streams=max([1, *(loop.cores.used for loop in ranked)]),
        matrix_peak=_cube_peak(kernel, hardware),
        layout=layout,
        notes=notes + [_GUESSED] * _has_loops_over_data(kernel),
    )


def ranked_loops(kernel: Kernel, cores: CoreMapping, sizes: Sizes) -> list[Statement]:
    """The loops that cores share, and the nests that have none, the longest first."""
    loops = {
        loop: whole_trips(loop_indices(around), sizes)
        for nest in nests(kernel.body)
        for loop, around in walk([nest])
        if isinstance(loop, Parallel) or (loop is nest and not find(nest, Parallel))
    }
    if len(loops) < 2:
        return list(loops)
    return sorted(loops, key=lambda x: -loops[x] * PipeModel(x, sizes, cores).cycles(sizes))


def loop_plans(loops: list[Statement], cores: CoreMapping, sizes: Sizes) -> list[LoopPlan]:
    hardware = cores.hardware
    plans = [_loop(loop, hardware, sizes, on_cube=cores.on_cube(loop)) for loop in loops]
    return plans or [LoopPlan(0, "vector", hardware.cores, Cores(1, 1, 1), {})]


def _has_loops_over_data(kernel: Kernel) -> bool:
    stops = [index.stop for index in loop_indices(find(kernel.body, Statement))]
    return any(find(stops, Load)) or any(loop.running for loop in find(kernel.body, For))


def _loop(loop: Statement, hardware: Hardware, sizes: Sizes, *, on_cube: bool) -> LoopPlan:
    axes: dict[str, AxisShare] = {}
    for index in loop.indices if isinstance(loop, Parallel) else ():
        extent = most(0, typical(index.stop, sizes))
        share = most(1, least(extent, typical(index.step, sizes)))
        count = most(1, ceil_div(extent, share))
        axes[unique(index.label, axes)] = AxisShare(extent, share, count)
    shares = axes.values()
    cores = Cores(
        math.prod(axis.count for axis in shares),
        math.prod(axis.share for axis in shares),
        math.prod(axis.extent - (axis.count - 1) * axis.share for axis in shares),
    )
    if not axes:
        whole = trips([i.but(step=ONE) for i in loop_indices([loop])], sizes)
        cores = Cores(1, whole, whole)
    line = next((generic.line for generic in find(loop, Generic) if generic.line), 0)
    line = loop.line or line if isinstance(loop, Parallel) else line
    if hardware.cube and on_cube:
        return LoopPlan(line, "cube", hardware.cube.count, cores, axes)
    return LoopPlan(line, "vector", hardware.cores, cores, axes)


def _cube_peak(kernel: Kernel, hardware: Hardware) -> float:
    widths = [b.type.bytes for b in find(kernel.body, Buffer) if holds(b, hardware) is Holds.LEFT]
    cube = hardware.cube
    return 2 * cube.count * cube.m * cube.n * cube.k_bytes / min(widths) if cube and widths else 0


def layout_of(solution: Solution) -> list[Placement]:
    lines = {
        buffer: generic.line
        for generic in reversed(find(solution.kernel.body, Generic))
        for buffer in written([generic])
    }
    layout = []
    for level, allocations in solution.allocations():
        names: list[str] = []
        for live, offset, size in allocations:
            buffer, place = live.buffer, solution.places.get(live.buffer.name)
            names.append(unique(buffer.label, names))
            shape = [most(1, upper_bound(extent, solution.sizes)) for extent in buffer.shape]
            line = place.line if place else lines.get(buffer, 0)
            facts = buffer.copies, shape, str(buffer.type), line, live.first, live.last
            layout.append(Placement(level.name, names[-1], offset, size, *facts))
    return layout


def _levels(layout: Sequence[Placement], hardware: Hardware) -> dict[str, LevelUse]:
    levels = {}
    for level in hardware.scratchpads.values():
        own = [place for place in layout if place.level == level.name]
        used = max((place.offset + place.bytes for place in own), default=0)
        buffers = {place.buffer: BufferUse(place.bytes, place.copies) for place in own}
        levels[level.name] = LevelUse(level.capacity, level.reserved, used, buffers)
    return levels


def workspace_of(body: Body, hardware: Hardware, sizes: Sizes) -> int:
    """The peak bytes in main memory. Each core has a copy of a parallel loop's buffers."""

    @cache
    def size(each: Declaration) -> int:
        loops = (loop for loop in each.around if isinstance(loop, Parallel))
        copies = math.prod(_loop(loop, hardware, sizes, on_cube=False).cores.used for loop in loops)
        is_in_memory = not holds(each.buffer, hardware)
        return copies * round_up(_bytes(each.buffer, sizes), ALIGNMENT) if is_in_memory else 0

    return reduce(most, (sum(map(size, live)) for live in live_declarations(body)), 0)


def _bytes(buffer: Buffer, sizes: Sizes) -> int:
    """A data-dependent extent has no useful bound, so it counts as a typical one."""
    bound = bytes_at(buffer, sizes)
    return (
        select(bound > 2**31, size_of(buffer, sizes), bound) if find(buffer.shape, Load) else bound
    )


def _uses(kernel: Kernel, sizes: Sizes) -> Iterator[tuple[Load, Extents]]:
    weighed = [
        (whole_trips(loop_indices((*around, statement)), sizes), statement)
        for statement, around in walk(kernel.body)
        if isinstance(statement, Generic)
    ]
    for _, generic in sorted(weighed, key=lambda item: -item[0]):
        extents = {axis: min(upper_bound(axis.stop, sizes), 2**40) or 1 for axis in generic.axes}
        yield from ((element, extents) for element in accesses(generic.body))
