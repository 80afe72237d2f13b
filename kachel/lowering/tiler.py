"""Cut each group into tiles, pack its operands, and share the tiles among the cores."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count

from kachel.dialect.kernel import (
    REGISTERS,
    Alloc,
    Check,
    Generic,
    Kernel,
    Load,
    groups,
    indices_of,
    join,
    loops,
    map_bodies,
    redirect,
    written,
)
from kachel.dsl.expr import ZERO, Expr, Index, index, maximum
from kachel.dsl.nodes import Node, find, names_in, rewrite, substitute
from kachel.dsl.program import Body, Buffer, For, Parallel, Statement
from kachel.hardware import Hardware
from kachel.lowering.cache_tile import (
    FORK_CYCLES,
    Packing,
    Setting,
    Tiling,
    choose,
    makespan,
)
from kachel.lowering.collapse import collapse
from kachel.lowering.estimate import loop_indices, size_of, trips, whole_trips
from kachel.lowering.packing import Packed, Range, has_panels, layout, pack
from kachel.lowering.prefetch import Prefetcher
from kachel.lowering.private import private_buffers
from kachel.lowering.simplify import runs_once, simplified
from kachel.lowering.work import Operand, Work, describe


@dataclass(frozen=True)
class Decision:
    work: Work
    tiling: Tiling


@dataclass
class Tiled:
    decisions: list[Decision] = field(default_factory=list)
    cycles: float = 0


def tile(kernel: Kernel, hardware: Hardware, constant: frozenset[Buffer]) -> tuple[Kernel, Tiled]:
    """`constant` buffers depend on bound inputs alone, so packing them ahead is free.

    Before:  for m, n: (sum = 0;  sum += x[m, k] * w[k, n];  y[m, n] = sum)
    After:   parallel ms, ns: (panels = w[:, ns];  for each register tile: (sum = 0;  ...))
    """
    tiler = _Tiler(hardware, constant)
    body = tiler.block(kernel.body, _Place(hardware.cores))
    return kernel.with_body(body), Tiled(tiler.decisions, tiler.cycles)


@dataclass(frozen=True)
class _Place:
    cores: int
    around: tuple[Statement, ...] = ()
    """The enclosing statements, outermost first."""

    def inside(self, statement: Statement, cores: int | None = None) -> _Place:
        return _Place(cores or self.cores, (*self.around, statement))


@dataclass
class _Tiler:
    hardware: Hardware
    constant: frozenset[Buffer]
    decisions: list[Decision] = field(default_factory=list)
    ahead: list[Statement] = field(default_factory=list)
    """Packing that is to go before the current outermost statement."""
    cycles: float = 0
    numbers: count[int] = field(default_factory=count)

    def block(self, body: Body, place: _Place, record: bool = True) -> Body:
        result: list[Statement] = []
        private = private_buffers(body) if record else {}
        shrunk = {Alloc(buffer) for buffers in private.values() for buffer in buffers}
        for item in groups(body):
            if isinstance(item, tuple):
                new = self.group(item, private.get(item, frozenset()), place, record)
            else:
                new = () if item in shrunk else self.statement(item, place, record)
            if not place.around:
                ahead, self.ahead = tuple(self.ahead), []
                before = self.cycles  # Those who use the copies have counted them.
                result += self.block(ahead, place, record=False)
                self.cycles = before
            result += new
        return tuple(result)

    def statement(self, statement: Statement, place: _Place, record: bool) -> Body:
        indices, before = indices_of(statement), self.cycles
        shares = isinstance(statement, Parallel) and not statement.accumulated
        shares = shares and place.cores > 1 and trips(indices) > 1
        inside = place.inside(statement, 1 if shares else None)
        result = map_bodies(statement, lambda body: self.block(body, inside, record))
        each = self.cycles - before + 1
        spent = each * whole_trips(indices)
        if shares and spent > 2 * FORK_CYCLES:
            self.cycles = before + makespan(trips(indices), each, spent, place.cores) + FORK_CYCLES
            return (result,)
        self.cycles = before + spent
        return loops(indices, result.body) if isinstance(result, Parallel) else (result,)

    def group(
        self, members: tuple[Generic, ...], private: frozenset[Buffer], place: _Place, record: bool
    ) -> Body:
        members = collapse(members, private)
        work = describe(members, private, {})
        shares = {
            o: share
            for o in work.main.operands
            if (share := self.share_ahead(o, work, place)) is not None
        }
        tiling = choose(work, Setting(place.cores, shares), self.hardware)
        before, body = self.cycles, _Nest(self, work, tiling, private, place).build()
        self.cycles = before  # The tiling's own cycles include those of the statements it adds.
        if record:
            self.decisions.append(Decision(work, tiling))
        self.cycles += tiling.cycles * (not written(members) <= self.constant)
        return body

    def share_ahead(self, operand: Operand, work: Work, place: _Place) -> float | None:
        """How much of packing an operand before all loops falls on one run. None if it cannot be."""
        value, outermost = operand.value, place.around[:1]
        if operand.coordinates is None or operand.has_window or find(value, Check):
            return None
        declared = {alloc.buffer for alloc in find(outermost, Alloc)}
        if not value.names.isdisjoint(written(outermost) | declared):
            return None
        used = _loops_of(value, place)
        ends_early = any(isinstance(s, For) and s.running and s.index in used for s in place.around)
        source = sum(size_of(a.buffer) // a.buffer.type.bytes for a in operand.accesses[:1])
        if ends_early or trips(used) * operand.count(work.extents) > 2 * source:
            return None
        if any(not loop.stop.names.isdisjoint(used) for loop in used):
            return None
        if find([axis.stop for axis in (*used, *operand.axes)], Load):
            return None
        if {name for name in value.names if isinstance(name, Buffer)} <= self.constant:
            return 0.0
        return trips(used) / trips(loop_indices(place.around))


def _loops_of(value: Expr, place: _Place) -> list[Index]:
    return [index for index in loop_indices(place.around) if index in value.names]


class _Nest:
    """The loops of one group."""

    def __init__(
        self, tiler: _Tiler, work: Work, tiling: Tiling, private: frozenset[Buffer], place: _Place
    ) -> None:
        self.tiler, self.work, self.tiling, self.place = tiler, work, tiling, place
        self.private, self.registers = private, tiling.registers
        self.name = f"t{next(tiler.numbers)}"
        self.parallel, self.serial = tiling.parallel, tiling.serial
        cut = [axis for axis in (*self.parallel, *self.serial) if self.is_cut(axis)]
        self.tiles = {a: Index(f"{a.name}.tile", a.stop, index(tiling.sizes[a])) for a in cut}
        self.ranges = {
            axis: Range(tile, tile.length)
            if (tile := self.tiles.get(axis))
            else Range(ZERO, axis.stop)
            for axis in work.extents
        }

    def is_cut(self, axis: Index) -> bool:
        """A dynamic axis is cut even if its typical extent is one tile, where size matters."""
        size = self.tiling.sizes[axis]
        if size < self.work.extents[axis]:
            return True
        grows = axis.stop.interval[1] > 2 * size and size % self.registers.step(axis) == 0
        uses_tiles = self.tiling.threaded or Packing.EACH_TILE in self.tiling.packing.values()
        return grows and uses_tiles and axis in self.parallel

    def build(self) -> Body:
        work = self.work
        members = [part.generic for part in work.parts]
        at = work.parts.index(work.main)
        packed, copies = self.pack()
        main = rewrite(members[at], packed.get)
        prefetcher = Prefetcher(work, self.tiling, self.tiles, self.tiler.hardware)
        members[at] = main.but(body=(*prefetcher.operands(packed), *main.body))
        blocks = [self.tiles[axis] for axis in self.serial if axis in self.tiles]
        is_split = bool(blocks) or self.registers.vector in self.serial
        if at and not is_split and not members[0].serial:
            members[0] = members[0].but(body=(*prefetcher.results(), *members[0].body))
        segments = (
            [members[:at], members[at : at + 1], members[at + 1 :]]
            if is_split
            else [[], members, []]
        )
        allocs, (before, main, after) = self.shrink(segments)
        inside = _Place(1, (*self.place.around, *allocs, Parallel(tuple(self.tiles.values()), ())))
        steps = (*self.tiler.block(copies, inside, record=False), *self.register_tiles(main))
        body = (
            *allocs,
            *self.edge(before, inside),
            *loops(blocks, steps),
            *self.edge(after, inside),
        )
        tasks = tuple(self.tiles[axis] for axis in self.parallel if axis in self.tiles)
        return (Parallel(tasks, body),) if self.tiling.threaded and tasks else loops(tasks, body)

    def pack(self) -> tuple[dict[Node, Load], Body]:
        """Where each packed operand now is, and the copies that each tile makes."""
        elements: dict[Node, Load] = {}
        copies: list[Statement] = []
        for number, (operand, packing) in enumerate(self.tiling.packing.items()):
            packed = self.pack_operand(operand, packing, number)
            (copies if packing is Packing.EACH_TILE else self.tiler.ahead).extend(
                simplified(packed.statements)
            )
            elements[operand.value] = packed.element
        return elements, tuple(copies)

    def pack_operand(self, operand: Operand, packing: Packing, number: int) -> Packed:
        registers = self.registers
        coordinates = layout(operand, self.parallel + self.serial, registers)
        name = f"{operand.accesses[0].buffer.label}_packed.{self.name}.{number}"
        is_cut, lanes = has_panels(operand, self.parallel, registers), registers.lanes
        width = registers.step(registers.vector) if registers.vector and is_cut else None
        if packing is Packing.EACH_TILE:
            return pack(name, operand.value, coordinates, self.ranges, width, lanes)
        whole = {axis: Range(ZERO, axis.stop) for axis in operand.axes}
        return pack(
            name,
            operand.value,
            coordinates,
            whole,
            width,
            lanes,
            _loops_of(operand.value, self.place),
        )

    def shrink(self, segments: list[list[Generic]]) -> tuple[Body, list[list[Generic]]]:
        """Cut private buffers down to a tile, or to registers if one segment has all their uses."""
        axes = sorted(self.parallel, key=lambda axis: axis is self.registers.vector)
        shape = tuple(maximum(self.ranges[axis].length, 0) for axis in axes)
        position = tuple(axis - self.ranges[axis].start for axis in axes)
        elements = {}
        for buffer in sorted(self.private, key=lambda buffer: buffer.name):
            is_confined = sum(buffer in names_in(segment) for segment in segments) == 1
            level = REGISTERS if is_confined and buffer in names_in(segments[1]) else None
            elements[buffer] = Load(buffer.but(shape=shape, level=level), position)
        moves = {buffer: lambda _, element=element: element for buffer, element in elements.items()}
        allocs = tuple(Alloc(element.buffer) for element in elements.values())
        return allocs, [list(redirect(tuple(segment), moves)) for segment in segments]

    def edge(self, members: list[Generic], inside: _Place) -> Body:
        """What comes before or after a split main part is planned by itself, on one tile."""
        ranges = {axis: self.ranges[axis] for axis in self.parallel}
        body = simplified(tuple(_restricted(member, ranges) for member in join(members)))
        return self.tiler.block(body, inside, record=False)

    def register_tiles(self, members: list[Generic]) -> Body:
        """Panels are only affine within one register tile, so they need its loops spelled out."""
        registers, ranges = self.registers, dict(self.ranges)
        indices = []
        if any(has_panels(operand, self.parallel, registers) for operand in self.tiling.packing):
            for axis in self.parallel:
                step = Index(f"{axis.name}.step", ranges[axis].length, index(registers.step(axis)))
                if not runs_once(step):
                    ranges[axis] = Range(ranges[axis].start + step, step.length)
                    indices.append(step)
        result = []
        for member in members:
            serial = self.serial if set(member.serial) == set(self.serial) else member.serial
            in_place = self.work.accumulates or len(self.work.parts) > 1 or not serial
            order = self.parallel + serial if in_place else serial + self.parallel
            ordered = member.but(
                axes=order, kinds=tuple(member.kinds[member.axes.index(a)] for a in order)
            )
            result.append(_restricted(ordered.but(schedule=registers.schedule(ordered)), ranges))
        return loops(indices, join(result))


def _restricted(generic: Generic, ranges: dict[Index, Range]) -> Generic:
    parts = {axis: ranges.get(axis, Range(ZERO, axis.stop)) for axis in generic.axes}
    axes = {axis: Index(axis.name, part.length) for axis, part in parts.items()}
    body = substitute(generic.body, {axis: parts[axis].start + new for axis, new in axes.items()})
    return generic.but(axes=tuple(axes.values()), body=body)
