"""Tile each group for registers and caches, pack its operands, and parallelise its tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from kachel.hardware import Hardware
from kachel.ir.expr import Index
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Group,
    Kernel,
    Load,
    accesses,
    groups,
    in_sequence,
    indices_of,
    is_in_range,
    map_bodies,
    written,
)
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.caches import home_level
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.footprints import Subrange, hull
from kachel.lowering.analysis.iteration_counts import (
    loop_indices,
    size_of,
    trips,
    typical,
    whole_trips,
)
from kachel.lowering.analysis.likelihood import is_unlikely
from kachel.lowering.analysis.operands import LINE, Access, Operand, is_panel
from kachel.lowering.analysis.profile import GroupProfile, describe
from kachel.lowering.cpu.collapse import collapse
from kachel.lowering.cpu.cost.cache_tile import Tiling, TilingProblem
from kachel.lowering.cpu.cost.machine import is_worth_threads, makespan
from kachel.lowering.cpu.cost.packing_model import Packing
from kachel.lowering.cpu.cost.parameters import COSTS, threshold
from kachel.lowering.cpu.elastic import threaded_when_large
from kachel.lowering.cpu.nest import Nest
from kachel.lowering.cpu.packing import pack
from kachel.lowering.cpu.prefetch import with_next_tile
from kachel.lowering.cpu.symmetry import halved
from kachel.lowering.cpu.tuning_records import TuningSpace


@dataclass
class Tiled:
    tilings: list[Tiling] = field(default_factory=list)
    """Of the program's own statements."""
    cycles: float = 0


def tile(kernel: Kernel, hardware: Hardware, tuning: TuningSpace) -> tuple[Kernel, Tiled]:
    """Packing an operand that depends on bound inputs alone counts as free.

    Before:  for m, n: (sum = 0;  sum += x[m, k] * w[k, n];  y[m, n] = sum)
    After:   parallel ms, ns: (panels = w[:, ns];  for each register tile: (sum = 0;  ...))
    """
    tiler = _Tiler(hardware, constant_buffers(kernel), tuning)
    return kernel.with_body(tiler.block(kernel.body, _Context(hardware.cores))), tiler.result


@dataclass(frozen=True)
class _Context:
    cores: int
    around: Body = ()
    """The enclosing statements, outermost first."""
    is_added: bool = False
    """Whether this pass wrote the statements here."""
    is_unlikely: bool = False
    """Whether they are in a branch that is not expected to run."""

    def loops_of(self, operand: Operand) -> list[Index]:
        return [index for index in loop_indices(self.around) if index in operand.value.names]


class _Tiler:
    def __init__(
        self, hardware: Hardware, constant: frozenset[Buffer], tuning: TuningSpace
    ) -> None:
        self.hardware, self.constant, self.tuning = hardware, constant, tuning
        self.result = Tiled()
        self.ahead: list[Statement] = []
        """Prepacking, to be placed before the current outermost statement."""
        self.numbers = count()

    def block(self, body: Body, context: _Context) -> Body:
        result: list[Statement] = []
        private = {} if context.is_added else private_buffers(body)
        shrunk = {Alloc(buffer) for buffers in private.values() for buffer in buffers}
        for item in groups(body):
            if isinstance(item, tuple):
                new = self.group(item, private.get(item, frozenset()), context)
            else:
                new = () if item in shrunk else self.statement(item, context)
            if self.ahead and not (context.around or context.is_added):
                ahead, self.ahead = tuple(self.ahead), []
                result += self.added(ahead, context)
            result += new
        return tuple(result)

    def added(self, body: Body, context: _Context) -> Body:
        """Tile statements that this pass made. Their cycles are already in a tiling's cost."""
        before = self.result.cycles
        body = self.block(body, replace(context, is_added=True))
        self.result.cycles = before
        return body

    def statement(self, statement: Statement, context: _Context) -> Body:
        """A `parallel` loop stays one only if it is outermost and worth the threads."""
        indices, before = indices_of(statement), self.result.cycles
        is_free = isinstance(statement, Parallel) and not statement.accumulated
        threaded = is_free and context.cores > 1 and trips(indices) > 1
        cores = 1 if threaded else context.cores
        inside = replace(context, cores=cores, around=(*context.around, statement))
        result: Statement
        if isinstance(statement, If) and is_unlikely(statement):
            then = self.block(statement.then, replace(inside, is_unlikely=True))
            self.result.cycles = before
            result = If(statement.test, then, self.block(statement.otherwise, inside))
        else:
            result = map_bodies(statement, lambda body: self.block(body, inside))
        if isinstance(result, Parallel):
            result = with_next_tile(result, self.hardware)
        each = self.result.cycles - before + 1
        total = each * whole_trips(indices)
        if threaded and is_worth_threads(
            total - 2 * self.recalled(statement, context), self.hardware
        ):
            loop = makespan(trips(indices), each, total, context.cores)
            self.result.cycles = before + loop + threshold("fork_cycles", self.hardware)
            return (result,)
        self.result.cycles = before + total
        return in_sequence(result, result.body) if isinstance(result, Parallel) else (result,)

    def recalled(self, loop: Statement, context: _Context) -> float:
        """The cycles lost if, between runs of a loop, one core walks down a column that it wrote.

        That core then holds a line of every row, for which the row's owner has to wait.
        """
        steps = [outer for outer in context.around[-1:] if isinstance(outer, For)]
        others = (each for step in steps for each in step.body if isinstance(each, Generic))
        columns = (
            (each, Access.of(element, each.axes, {}))
            for each in others
            for element in accesses(each.body)
            if element.buffer in written([loop]) and len(each.axes) == 1
        )
        rows = (trips(each.axes) for each, a in columns if LINE < a.stride(each.axes[0]) < math.inf)
        return max(rows, default=0) * COSTS.line_migration_cycles

    def group(self, members: Group, private: frozenset[Buffer], context: _Context) -> Body:
        problem = self.problem(collapse(members, private), private, context)
        if not problem.work.region and (
            half := halved(members, private, f"half.t{len(self.result.tilings)}")
        ):
            both = (problem, private), (self.problem(*half, context), half[1])
            problem, private = self.hardware.chooser.cheapest(both, lambda way: way[0].best.cycles)
        scalars = {alloc.buffer for alloc in find(members, Alloc)}
        is_constant = written(members) - scalars <= self.constant
        if context.is_added or is_constant:
            tiling = problem.best
        else:
            tiling = self.tuning.tiling(problem, trips(loop_indices(context.around)))
        if context.cores > 1 and not is_constant:
            tiling = threaded_when_large(tiling, self.hardware, is_repeated=bool(context.around))
        self.result.tilings += [] if context.is_added else [tiling]
        self.result.cycles += 0 if is_constant else tiling.cycles
        names, ahead = {}, {}
        for operand, packing in tiling.packing.items():
            name = f"{operand.access.buffer.label}_packed.t{next(self.numbers)}"
            if packing is Packing.EACH_TILE:
                names[operand] = name
                continue
            whole = {axis: Subrange.whole(axis) for axis in operand.axes}
            ahead[operand], copies = pack(name, operand, tiling, whole, context.loops_of(operand))
            self.ahead += copies
        plan = partial(self.added, context=replace(context, cores=1))
        nest = Nest(tiling, self.hardware, plan, lambda: f"t{next(self.numbers)}")
        return nest.build(names, ahead, private)

    def problem(
        self, members: Group, private: frozenset[Buffer], context: _Context
    ) -> TilingProblem:
        work = describe(members, private, {}, self.hardware.chooser)
        operands = (o for o in work.main.operands if not self.stays_narrow(o))
        charges = {o: self.charge(o, context) for o in operands if _may_prepack(o, context)}
        if context.is_unlikely:  # Every call would pay for prepacking, so it must be free.
            charges = {operand: charge for operand, charge in charges.items() if charge == 0}
        return TilingProblem(
            work, context.cores, charges, self.hardware, self.moving(work, context)
        )

    def stays_narrow(self, operand: Operand) -> bool:
        """Whether it unpacks a copy of bound data, which was made in order to be kept narrow."""
        buffer = operand.access.buffer
        return buffer in self.constant and is_panel(buffer)

    def moving(self, work: GroupProfile, context: _Context) -> float:
        """In bytes. Where a loop shifts a group's range, no core keeps its part of what changes."""
        loops = [loop for loop in context.around if isinstance(loop, For)]
        longest = max(work.parallel, key=work.extents.__getitem__, default=None)
        if names_in(longest).isdisjoint(loop.index for loop in loops):
            return 0
        changed = {a.buffer for o in work.operands for a in o.accesses} & written(loops)
        return min(sum(map(size_of, changed)), home_level(self.hardware).capacity)

    def charge(self, operand: Operand, context: _Context) -> float:
        """The fraction of the time to prepack an operand that one run of its group pays."""
        if {name for name in operand.value.names if isinstance(name, Buffer)} <= self.constant:
            return 0
        return trips(context.loops_of(operand)) / trips(loop_indices(context.around))


def _may_prepack(operand: Operand, context: _Context) -> bool:
    """Whether an operand can be hoisted out of all loops, into at most twice its source's size."""
    if context.is_added or not operand.coordinates or operand.has_window:
        return False
    outermost, used = context.around[:1], context.loops_of(operand)
    varying = written(outermost) | {alloc.buffer for alloc in find(outermost, Alloc)}
    ends_early = any(isinstance(s, For) and s.running and s.index in used for s in context.around)
    if ends_early or find(operand.value, Check) or not operand.value.names.isdisjoint(varying):
        return False
    # A test around the group may be all that keeps its reads in range.
    tested = names_in([outer.test for outer in context.around if isinstance(outer, If)])
    if any(names_in(x.indices) & tested and not is_in_range(x) for x in find(operand.value, Load)):
        return False
    is_box = all(loop.stop.names.isdisjoint(used) for loop in used)
    is_sized = not find([axis.stop for axis in (*used, *operand.axes)], Load)
    source = operand.access.size // operand.access.buffer.type.bytes
    # Every iteration gets as much space as the largest, such as the last row of a triangle.
    largest = {axis: max(1, typical(hull(axis.stop, used)[1])) for axis in operand.axes}
    return is_box and is_sized and trips(used) * operand.count(largest) <= 2 * source
