"""Builds a `Plan` from the op as written and from the target's report."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from kachel.hardware import Hardware
from kachel.ir.expr import Apply, known
from kachel.ir.kernel import Kernel, Load, Store, walk
from kachel.ir.nodes import find
from kachel.ir.program import Buffer
from kachel.lowering.analysis.footprints import reach_in_tile
from kachel.lowering.analysis.iteration_counts import (
    Sizes,
    loop_indices,
    size_of,
    typical,
    whole_trips,
)
from kachel.lowering.analysis.operands import Extents
from kachel.lowering.transforms.tile_sizes import Solution
from kachel.plan import Plan
from kachel.plan.records import (
    LaunchPlan,
    LevelUse,
    LoopPlan,
    Placement,
    Prediction,
    StatementPlan,
    TensorPlan,
    unique,
)

_MEMORY = "main memory's rate"


@dataclass(frozen=True)
class Report:
    """A target's part of a plan. The fields that `Plan` has too are described there."""

    cycles: float
    loops: list[LoopPlan]
    levels: dict[str, LevelUse] = field(default_factory=dict)
    workspace_bytes: int = 0
    bound_bytes: int = 0
    uses: Iterable[tuple[Load, Extents]] = ()
    """Accesses with the extents of their tiles, the most important first."""
    tiles: dict[str, tuple[int, str]] | None = None
    """Each size with what limits it, if not those of the solved `tiles`."""
    bottleneck: str | None = None
    streams: int = 0
    """If not 0, the time is at least what so many cores need to move the arguments."""
    matrix_peak: float = 0
    """Operations a cycle, on all matrix units that are used."""
    statements: list[StatementPlan] = field(default_factory=list)
    layout: list[Placement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    launches: list[LaunchPlan] = field(default_factory=list)


def build_plan(written: Kernel, solution: Solution, report: Report, values: Sizes) -> Plan:
    """`values` has the dynamic sizes of a call."""
    hardware, moved = solution.hardware, argument_bytes(written, values)
    tiles = solved_tiles(solution) if report.tiles is None else report.tiles
    streaming = moved / hardware.memory_rate / report.streams if report.streams else 0
    cycles, hertz = max(report.cycles, streaming), hardware.ghz * 1e9
    predicted = Prediction(
        cycles / hertz,
        report.bottleneck if report.cycles > streaming else report.bottleneck and _MEMORY,
        moved,
        max(_vector_peak(written, hardware), report.matrix_peak) * hertz,
        hardware.memory_rate * max(loop.available for loop in report.loops) * hertz,
    )
    return Plan(
        written.name,
        hardware.name,
        {name: size for name, (size, _) in tiles.items()},
        {name: limit for name, (_, limit) in tiles.items()},
        report.loops[0].cores,
        report.levels,
        report.workspace_bytes,
        report.bound_bytes,
        _flops(written, {**solution.sizes, **values}),
        round(cycles),
        predicted,
        _tensors(written, report.uses, values),
        report.loops,
        report.statements,
        report.layout,
        report.notes,
        report.launches,
    )


def solved_tiles(solution: Solution, *, per_core: bool = False) -> dict[str, tuple[int, str]]:
    tiles: dict[str, tuple[int, str]] = {}
    for param, limit in solution.limits(per_core=per_core).items():
        tiles[unique(param.label, tiles)] = solution.sizes[param], limit
    return tiles


def _flops(kernel: Kernel, sizes: Sizes) -> int:
    """The arithmetic of the op as written, a multiply-add counting as two."""
    total = 0.0
    for store, around in walk(kernel.body):
        if isinstance(store, Store):
            ops = [a.op for a in find(store.value, Apply) if a.type != "index" and a.type != "bool"]
            each = sum({"fma": 2, "cast": 0, "bitcast": 0}.get(op, 1) for op in ops)
            total += each * whole_trips(loop_indices(around), sizes)
    return round(total)


def argument_bytes(kernel: Kernel, values: Sizes) -> int:
    def own(buffer: Buffer) -> int:
        """A broadcast axis takes no room."""
        pairs = zip(buffer.shape, buffer.strides, strict=True)
        return size_of(buffer.but(shape=tuple(n for n, step in pairs if known(step) != 0)), values)

    return sum(map(own, kernel.arguments))


def _vector_peak(kernel: Kernel, hardware: Hardware) -> float:
    """In operations a cycle, on all vector cores."""
    floats = [buffer.type.wide.bytes for buffer in kernel.arguments if buffer.type.is_float]
    lanes = hardware.vector.bytes / max(floats, default=4)
    return 2 * lanes * hardware.vector.fma_units * hardware.cores


def _tensors(
    kernel: Kernel, uses: Iterable[tuple[Load, Extents]], values: Sizes
) -> dict[str, TensorPlan]:
    first: dict[str, tuple[Load, Extents]] = {}
    for use in uses:
        first.setdefault(use[0].buffer.name, use)
    result = {}
    for buffer in kernel.arguments:
        shape = [typical(extent, values) for extent in buffer.shape]
        tile, gathered = [min(1, extent) for extent in shape], []
        element, extents = first.get(buffer.name, (Load(buffer), {}))
        for axis, subscript in enumerate(element.indices):
            if (reach := reach_in_tile(subscript, extents)) is None:
                gathered.append(axis)
                reach = math.prod(n for index, n in extents.items() if index in subscript.names) - 1
            tile[axis] = min(shape[axis], reach + 1)
        result[buffer.label] = TensorPlan(str(buffer.role), str(buffer.type), shape, tile, gathered)
    return result
