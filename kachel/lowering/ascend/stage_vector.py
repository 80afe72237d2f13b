"""Stages statements on a vector core: a tile at a time, on copies in its scratchpad."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kachel.hardware import Holds
from kachel.ir.expr import ONE, Cond, Expr, Index, cast
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kind,
    Load,
    Store,
    accesses,
    always_evaluated,
    written,
)
from kachel.ir.nodes import Node, find, names_in
from kachel.ir.program import Body, Buffer, For, Statement
from kachel.lowering.analysis.contractions import Axes, fill_of, unwidened
from kachel.lowering.analysis.extents import upper_bound
from kachel.lowering.analysis.operands import Access, is_array
from kachel.lowering.ascend.boxes import TensorBox, merged
from kachel.lowering.ascend.cost_model import COSTS
from kachel.lowering.ascend.patterns import copy_source, element_of
from kachel.lowering.ascend.staging import (
    Stager,
    TileLoops,
    Transfer,
    copy,
    replaced,
    with_transfers,
)
from kachel.lowering.transforms.subranges import restricted

Members = Sequence[Generic]


def on_vector_core(
    group: Members, private: frozenset[Buffer], stager: Stager, across_cores: bool
) -> Body:
    """With `across_cores`, the loops over tiles are parallel.

    Before:  y[p, c] = 2 * x[rows[p], c]
    After:   parallel ps, cs: (r = rows[ps];  a = x[r, cs];  b = 2 * a;  y[ps, cs] = b)
    """
    remote = _in_memory(group, private, stager)
    if not (remote or private or across_cores):
        return tuple(member.but(joined=False) for member in group)
    parallel = _outermost_first(group, private, stager)
    tiled = parallel if across_cores else stager.axes_to_tile(parallel, COSTS.max_untiled_points)
    # The axes of a fill have no names in the source.
    fill = fill_of(group[0]) if len(group) == 1 else None
    prefix = f"{fill.buffer.label}_" if fill else ""
    outer = TileLoops({axis: stager.tile(axis, label=prefix + axis.label) for axis in tiled})
    untiled = [axis for axis in parallel if axis not in tiled]
    inner = [_reduction_tiles(m, untiled, stager) if remote else TileLoops() for m in group]
    members = [
        restricted(member, outer.ranges | tiling.ranges).but(joined=False)
        for member, tiling in zip(group, inner, strict=True)
    ]
    members, results = shrink_to_tile(members, private, {}, stager)
    copies = _OperandCopies(members, list(outer.tiles.values()) * across_cores, stager)
    if remote:
        copies.stage(_in_memory(members, private, stager))
    transfers = [*results, *copies.transfers]
    body: list[Statement] = []
    for whole, member, tiling in zip(group, members, inner, strict=True):
        own = [t for t in transfers if not names_in(t.before).isdisjoint(tiling.tiles.values())]
        transfers = [transfer for transfer in transfers if transfer not in own]
        body += tiling.around(with_transfers(own, [replaced(member, copies.moves)]), whole)
    return outer.around(with_transfers(transfers, body), group[-1], across_cores)


def shrink_to_tile(
    members: Members, private: frozenset[Buffer], sums: dict[Buffer, Axes], stager: Stager
) -> tuple[list[Generic], list[Transfer]]:
    """Array contraction: each private buffer shrinks to a tile. `sums` go to the cube's."""
    moves: dict[Node, Expr] = {}
    buffers = []
    for element in (e for e in accesses([m.body for m in members]) if e.buffer in private):
        old = element.buffer
        what = Holds.SUMS if old in sums else Holds.VECTORS
        new = stager.temporary(old.label, old.type, sums.get(old, members[0].parallel), what)
        buffer = new.buffer.but(copies=old.copies)
        buffers.append(buffer if old in sums or stager.reserve(buffer) else buffer.but(level=None))
        moves[element] = Load(buffers[-1], new.indices)
    return list(replaced(tuple(members), moves)), list(map(Transfer, buffers))


def _in_memory(members: Members, private: frozenset[Buffer], stager: Stager) -> list[Load]:
    """The elements in main memory that need a copy in the scratchpad.

    A plain copy needs none. Nor does a statement with a pinned buffer, which its author stages.
    """
    elements = [e for e in accesses([m.body for m in members]) if is_array(e)]
    if any(element.buffer.name in stager.pinned for element in elements):
        return []
    local = private | {alloc.buffer for alloc in find(members, Alloc)}
    direct = set()
    if len(members) == 1 and (source := copy_source(members[0])):
        target = find(members, Store)[0].target
        direct = {target, source} if stager.holds(target.buffer) else {target}
    return [e for e in elements if not (e.buffer in local or stager.holds(e.buffer) or e in direct)]


def _outermost_first(group: Members, private: frozenset[Buffer], stager: Stager) -> list[Index]:
    """The parallel axes, by their strides in the last tensor that is written."""
    axes = group[0].parallel
    for store in reversed(find(group, Store)):
        if store.indices and store.buffer not in private:
            return _by_stride(axes, store.target, stager)
    return list(axes)


def _by_stride(axes: Axes, element: Load, stager: Stager) -> list[Index]:
    return sorted(axes, key=Access.of(element, axes, stager.smallest).stride, reverse=True)


def _reduction_tiles(member: Generic, untiled: list[Index], stager: Stager) -> TileLoops:
    """Updates stay in input order if no axis but the outermost is tiled."""
    points = math.prod(max(1, upper_bound(axis.stop, stager.smallest)) for axis in untiled)
    axes = stager.axes_to_tile(member.serial, max(1, COSTS.max_untiled_points // points))
    if Kind.ORDERED in member.kinds and axes:
        *slower, last = member.serial[: member.serial.index(axes[-1]) + 1]
        return TileLoops({a: stager.unit_tile(a) for a in slower} | {last: stager.tile(last)})
    return TileLoops({axis: stager.tile(axis) for axis in axes})


class _OperandCopies:
    """Plans a copy of each operand in the scratchpad. One that does not fit stays in memory.

    `tiles` are the variables of the enclosing parallel loop.
    """

    def __init__(self, members: Members, tiles: list[Index], stager: Stager) -> None:
        self.members, self.tiles, self.stager = members, tiles, stager
        self.changed = written(members) | {alloc.buffer for alloc in find(members, Alloc)}
        self.axes = list(dict.fromkeys(axis for member in members for axis in member.axes))
        self.loops = [loop.index for loop in find(members, For)]
        self.moving = self.axes + [i for i in self.loops if i.step is ONE and not i.stop.names]
        self.moves: dict[Node, Expr] = {}
        self.transfers: list[Transfer] = []

    def stage(self, remote: list[Load]) -> None:
        """Affine reads go first, as the subscripts of gathers are read from their copies."""
        unknown: set[Node] = {*self.changed, *self.loops}
        moving = [e for e in remote if not e.names.isdisjoint(self.axes)]
        boxes = [
            TensorBox.of(e, self.moving, unknown) for e in moving if e.buffer not in self.changed
        ]
        for box in merged([box for box in boxes if box.is_tight]):
            self.add(box)
        loose = [box for box in boxes if not box.is_tight]
        for member in self.members:
            self.gather(member, {box.elements[0] for box in loose}, unknown)
        left = find(replaced(tuple(self.members), self.moves), Buffer) if loose else []
        for box in merged([box for box in loose if box.source in left]):
            self.add(box)
        every = accesses([member.body for member in self.members])
        for buffer in dict.fromkeys(e.buffer for e in moving if e.buffer in self.changed):
            elements = [element for element in every if element.buffer is buffer]
            if len(elements) == 1 and self.is_plain_result(elements[0], unknown - {buffer}):
                self.result(elements[0])
                continue
            box, *others = merged(
                [TensorBox.of(element, self.moving, unknown) for element in elements]
            )
            is_owned = box.is_owned_by(self.tiles) and buffer not in self.stager.interleaved
            if box.is_tight and not others and is_owned:
                self.add(box, goes_back=True)

    def add(self, box: TensorBox, *, goes_back: bool = False) -> None:
        local = box.buffer(self.stager, Holds.VECTORS)
        if self.stager.reserve(local):
            line = next(m.line for m in self.members if box.source in m.names)
            self.transfers.append(box.transfer(local, line, goes_back=goes_back))
            self.moves |= {e: box.at(local, e.indices) for e in box.elements}

    def gather(self, member: Generic, elements: set[Load], unknown: set[Node]) -> None:
        """Copy one value for each point, where the subscripts are data-dependent."""
        stores = [statement for statement in member.body if isinstance(statement, Store)]
        # Unconditional reads only, each with its padding, innermost first.
        for part in (part for store in stores for part in reversed(always_evaluated(store.value))):
            element = element_of(part) if isinstance(part, Load | Cond) else None
            if not element or element not in elements or part in self.moves or unknown & part.names:
                continue
            value = unwidened(part)
            access = Access.of(element, member.axes, self.stager.smallest)
            axes = sorted(access.steps, key=access.stride, reverse=True)
            axes[:0] = [a for a in member.axes if a in part.names and a not in axes]
            local = self.stager.temporary(element.buffer.label, value.type, axes, Holds.VECTORS)
            if self.stager.reserve(local.buffer):
                fill = copy(local, replaced(value, self.moves), member.axes, member.line)
                self.transfers.append(Transfer(local.buffer, fill))
                self.moves[part] = cast(local, part.type)

    def is_plain_result(self, element: Load, unknown: set[Node]) -> bool:
        """Whether each point of the parallel axes unconditionally writes an element of its own."""
        serial = [axis for member in self.members for axis in member.serial]
        stores = [s for member in self.members for s in member.body if isinstance(s, Store)]
        return (
            any(store.target is element for store in stores)
            and element.names.isdisjoint([*unknown, *serial])
            and element.names.issuperset(self.members[0].parallel)
            and not find(element, Check)
        )

    def result(self, element: Load) -> None:
        first = next(member for member in self.members if element.buffer in member.names)
        axes = _by_stride(first.parallel, element, self.stager)
        local = self.stager.temporary(element.buffer.label, element.type, axes, Holds.VECTORS)
        if self.stager.reserve(local.buffer):
            sets = any(isinstance(s, Store) and s.target is element for s in first.body)
            is_fresh = sets and not first.serial and element not in find(first.body, Load)
            fill = () if is_fresh else copy(local, element, axes, first.line)
            write_back = copy(element, local, axes, first.line)
            self.transfers.append(Transfer(local.buffer, fill, write_back))
            self.moves[element] = local
