"""Cut each group into tiles, pack its operands, and share the tiles among the cores."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from kachel.hardware import Hardware
from kachel.ir.expr import Index
from kachel.ir.kernel import (
    Alloc,
    Check,
    Group,
    Kernel,
    Load,
    groups,
    in_sequence,
    indices_of,
    map_bodies,
    written,
)
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.footprints import Range, hull
from kachel.lowering.analysis.iteration_counts import loop_indices, trips, typical, whole_trips
from kachel.lowering.analysis.likelihood import is_unlikely
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.analysis.profile import describe
from kachel.lowering.cpu.collapse import collapse
from kachel.lowering.cpu.cost.cache_tile import Tiling, TilingProblem
from kachel.lowering.cpu.cost.machine import FORK_CYCLES, makespan
from kachel.lowering.cpu.cost.packing_model import Packing
from kachel.lowering.cpu.nest import Nest
from kachel.lowering.cpu.packing import pack
from kachel.lowering.cpu.tuning_records import Choices


@dataclass
class Tiled:
    tilings: list[Tiling] = field(default_factory=list)
    """Of the program's own statements."""
    cycles: float = 0


def tile(
    kernel: Kernel, hardware: Hardware, choices: Choices | None = None
) -> tuple[Kernel, Tiled]:
    """Packing an operand that depends on bound inputs alone counts as free.

    Before:  for m, n: (sum = 0;  sum += x[m, k] * w[k, n];  y[m, n] = sum)
    After:   parallel ms, ns: (panels = w[:, ns];  for each register tile: (sum = 0;  ...))
    """
    tiler = _Tiler(hardware, constant_buffers(kernel), choices)
    return kernel.with_body(tiler.block(kernel.body, _Place(hardware.cores))), tiler.result


@dataclass(frozen=True)
class _Place:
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
        self, hardware: Hardware, constant: frozenset[Buffer], choices: Choices | None
    ) -> None:
        self.hardware, self.constant, self.choices = hardware, constant, choices
        self.result = Tiled()
        self.ahead: list[Statement] = []
        """Packing that is to go before the current outermost statement."""
        self.numbers = count()

    def block(self, body: Body, place: _Place) -> Body:
        result: list[Statement] = []
        private = {} if place.is_added else private_buffers(body)
        shrunk = {Alloc(buffer) for buffers in private.values() for buffer in buffers}
        for item in groups(body):
            if isinstance(item, tuple):
                new = self.group(item, private.get(item, frozenset()), place)
            else:
                new = () if item in shrunk else self.statement(item, place)
            if self.ahead and not (place.around or place.is_added):
                ahead, self.ahead = tuple(self.ahead), []
                result += self.added(ahead, place)
            result += new
        return tuple(result)

    def added(self, body: Body, place: _Place) -> Body:
        """Schedule copies and the like. Their cycles were counted in the choice to make them."""
        before = self.result.cycles
        body = self.block(body, replace(place, is_added=True))
        self.result.cycles = before
        return body

    def statement(self, statement: Statement, place: _Place) -> Body:
        """A `parallel` loop stays one only if it is outermost and worth the threads."""
        indices, before = indices_of(statement), self.result.cycles
        is_free = isinstance(statement, Parallel) and not statement.accumulated
        shares = is_free and place.cores > 1 and trips(indices) > 1
        inside = replace(
            place, cores=1 if shares else place.cores, around=(*place.around, statement)
        )
        result: Statement
        if isinstance(statement, If) and is_unlikely(statement):
            then = self.block(statement.then, replace(inside, is_unlikely=True))
            self.result.cycles = before
            result = If(statement.test, then, self.block(statement.otherwise, inside))
        else:
            result = map_bodies(statement, lambda body: self.block(body, inside))
        each = self.result.cycles - before + 1
        total = each * whole_trips(indices)
        if shares and total > 2 * FORK_CYCLES:
            self.result.cycles = (
                before + makespan(trips(indices), each, total, place.cores) + FORK_CYCLES
            )
            return (result,)
        self.result.cycles = before + total
        return in_sequence(result, result.body) if isinstance(result, Parallel) else (result,)

    def group(self, members: Group, private: frozenset[Buffer], place: _Place) -> Body:
        work = describe(collapse(members, private), private, {})
        movable = [operand for operand in work.main.operands if _may_go_ahead(operand, place)]
        shares = {operand: self.share(operand, place) for operand in movable}
        if place.is_unlikely:  # Every call would pay for packing ahead, so it must be free.
            shares = {operand: share for operand, share in shares.items() if share == 0}
        problem = TilingProblem(work, place.cores, shares, self.hardware)
        scalars = {alloc.buffer for alloc in find(members, Alloc)}
        is_constant = written(members) - scalars <= self.constant
        if place.is_added or is_constant or not self.choices:
            tiling = problem.best()
        else:
            tiling = self.choices.tiling(problem, trips(loop_indices(place.around)))
        self.result.tilings += [] if place.is_added else [tiling]
        self.result.cycles += 0 if is_constant else tiling.cycles
        names, ahead = {}, {}
        for operand, packing in tiling.packing.items():
            name = f"{operand.access.buffer.label}_packed.t{next(self.numbers)}"
            if packing is Packing.EACH_TILE:
                names[operand] = name
                continue
            whole = {axis: Range.whole(axis) for axis in operand.axes}
            ahead[operand], copies = pack(name, operand, tiling, whole, place.loops_of(operand))
            self.ahead += copies
        plan = partial(self.added, place=replace(place, cores=1))
        nest = Nest(tiling, self.hardware, plan, lambda: f"t{next(self.numbers)}")
        return nest.build(names, ahead, private)

    def share(self, operand: Operand, place: _Place) -> float:
        """How much of packing an operand before all loops falls on one run of its group."""
        if {name for name in operand.value.names if isinstance(name, Buffer)} <= self.constant:
            return 0
        return trips(place.loops_of(operand)) / trips(loop_indices(place.around))


def _may_go_ahead(operand: Operand, place: _Place) -> bool:
    """Whether an operand can be computed before all loops, in about the room of its source."""
    outermost, used = place.around[:1], place.loops_of(operand)
    if (
        place.is_added
        or not operand.coordinates
        or operand.has_window
        or find(operand.value, Check)
    ):
        return False
    unsettled = written(outermost) | {alloc.buffer for alloc in find(outermost, Alloc)}
    ends_early = any(isinstance(s, For) and s.running and s.index in used for s in place.around)
    is_box = all(loop.stop.names.isdisjoint(used) for loop in used)
    is_sized = not find([axis.stop for axis in (*used, *operand.axes)], Load)
    source = operand.access.size // operand.access.buffer.type.bytes
    # The copy gives every iteration the room of the largest, such as the last row of a triangle.
    largest = {axis: max(1, typical(hull(axis.stop, used)[1])) for axis in operand.axes}
    is_small = trips(used) * operand.count(largest) <= 2 * source
    is_settled = operand.value.names.isdisjoint(unsettled) and not ends_early
    return is_settled and is_box and is_sized and is_small
