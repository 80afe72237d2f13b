"""Run statements on a vector core: a tile at a time, on operands in its scratchpad."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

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
from kachel.lowering.analysis.extents import most
from kachel.lowering.analysis.operands import Access
from kachel.lowering.ascend.boxes import Box, merged
from kachel.lowering.ascend.forms import element_of, is_fill, moved_by, narrowed
from kachel.lowering.ascend.site import Cuts, Site, Transfer, copy, moved, within
from kachel.lowering.transforms.subranges import restricted

Members = Sequence[Generic]

_UNCUT_POINTS = 256
"""Axes stay whole as long as the smallest tile has no more points."""


def on_vector_core(group: Members, private: frozenset[Buffer], site: Site, *, spread: bool) -> Body:
    """With `spread`, the tiles are for all cores.

    Before:  y[p, c] = 2 * x[rows[p], c]
    After:   parallel ps, cs: (r = rows[ps];  a = x[r, cs];  b = 2 * a;  y[ps, cs] = b)
    """
    far = _far_elements(group, private, site)
    if not (far or private or spread):
        return tuple(member.but(joined=False) for member in group)
    parallel = _outermost_first(group, private, site)
    cut = parallel if spread else site.too_long(parallel, _UNCUT_POINTS)
    # The axes of a fill have no names in the source.
    filled = "".join(f"{b.label}_" for b in written(group)) * (
        len(group) == 1 and is_fill(group[0])
    )
    outer = Cuts({axis: site.tile(axis, label=filled + axis.label) for axis in cut})
    uncut = [axis for axis in parallel if axis not in cut]
    inner = [_serial_cuts(member, uncut, site) if far else Cuts() for member in group]
    members = [
        restricted(member, outer.ranges | cuts.ranges).but(joined=False)
        for member, cuts in zip(group, inner, strict=True)
    ]
    members, results = shrunk(members, private, {}, site)
    stager = _Stager(members, list(outer.tiles.values()) * spread, site)
    if far:
        stager.stage(_far_elements(members, private, site))
    transfers = [*results, *stager.transfers]
    body: list[Statement] = []
    for member, cuts in zip(moved(tuple(members), stager.moves), inner, strict=True):
        own = [t for t in transfers if not names_in(t.before).isdisjoint(cuts.tiles.values())]
        transfers = [transfer for transfer in transfers if transfer not in own]
        body += cuts.around_terms(member, within(own, [member]))
    return outer.around(within(transfers, body), spread=spread, line=group[-1].line)


def shrunk(
    members: Members, private: frozenset[Buffer], sums: dict[Buffer, list[Index]], site: Site
) -> tuple[list[Generic], list[Transfer]]:
    """Cut the buffers that pass values between members down to a tile. `sums` are for a cube."""
    moves: dict[Node, Expr] = {}
    buffers = []
    for element in (e for e in accesses([m.body for m in members]) if e.buffer in private):
        old = element.buffer
        what = Holds.SUMS if old in sums else Holds.VECTORS
        new = site.over(old.label, old.type, sums.get(old, members[0].parallel), what)
        buffer = new.buffer.but(copies=old.copies)
        buffers.append(buffer if old in sums or site.admits(buffer) else buffer.but(level=None))
        moves[element] = Load(buffers[-1], new.indices)
    return list(moved(tuple(members), moves)), list(map(Transfer, buffers))


def _far_elements(members: Members, private: frozenset[Buffer], site: Site) -> list[Load]:
    """Those in memory that are to be brought near.

    A copy goes straight from or to a scratchpad. An author who places a buffer does the staging.
    """
    elements = [e for e in accesses([m.body for m in members]) if e.indices and not e.buffer.values]
    if any(element.buffer.name in site.pinned for element in elements):
        return []
    declared = {alloc.buffer for alloc in find(members, Alloc)}
    direct = set()
    if len(members) == 1 and (source := moved_by(members[0])):
        target = find(members, Store)[0].target
        direct = {target, source} if site.holds(target.buffer) else {target}
    return [
        element
        for element in elements
        if not (element.buffer in private | declared or site.holds(element.buffer))
        and element not in direct
    ]


def _outermost_first(group: Members, private: frozenset[Buffer], site: Site) -> list[Index]:
    """The parallel axes, as they lie in the last tensor that is written."""
    axes = group[0].parallel
    for store in reversed(find(group, Store)):
        if store.indices and store.buffer not in private:
            access = Access.of(store.target, axes, site.smallest)
            return sorted(axes, key=access.stride, reverse=True)
    return list(axes)


def _serial_cuts(member: Generic, uncut: list[Index], site: Site) -> Cuts:
    """Updates stay in input order if no axis but the outermost is cut."""
    points = math.prod(max(1, most(axis.stop, site.smallest)) for axis in uncut)
    axes = site.too_long(member.serial, max(1, _UNCUT_POINTS // points))
    if Kind.ORDERED in member.kinds and axes:
        *slower, last = member.serial[: member.serial.index(axes[-1]) + 1]
        return Cuts({**{axis: site.each(axis) for axis in slower}, last: site.tile(last)})
    return Cuts({axis: site.tile(axis) for axis in axes})


class _Stager:
    """Finds each element a place in the scratchpad. One that gets none is used where it lies.

    `tiles` are the variables of the loop whose iterations run at once.
    """

    def __init__(self, members: Members, tiles: list[Index], site: Site) -> None:
        self.members, self.tiles, self.site = members, tiles, site
        self.changed = written(members) | {alloc.buffer for alloc in find(members, Alloc)}
        self.axes = list(dict.fromkeys(axis for member in members for axis in member.axes))
        self.loops = [loop.index for loop in find(members, For)]
        self.moving = self.axes + [i for i in self.loops if i.step is ONE and not i.stop.names]
        self.moves: dict[Node, Expr] = {}
        self.transfers: list[Transfer] = []

    def stage(self, far: list[Load]) -> None:
        """Tight boxes come first, as the subscripts of the others are read from them."""
        unknown: set[Node] = {*self.changed, *self.loops}
        moving = [e for e in far if not e.names.isdisjoint(self.axes)]
        boxes = [Box.of(e, self.moving, unknown) for e in moving if e.buffer not in self.changed]
        for box in merged([box for box in boxes if box.is_tight]):
            self.add(box)
        loose = [box for box in boxes if not box.is_tight]
        for member in self.members:
            self.gather(member, {box.elements[0] for box in loose}, unknown)
        left = find(moved(tuple(self.members), self.moves), Buffer) if loose else []
        for box in merged([box for box in loose if box.source in left]):
            self.add(box)
        every = accesses([member.body for member in self.members])
        for buffer in dict.fromkeys(e.buffer for e in moving if e.buffer in self.changed):
            elements = [element for element in every if element.buffer is buffer]
            if len(elements) == 1 and self.is_plain_result(elements[0], unknown - {buffer}):
                self.result(elements[0])
                continue
            box, *others = merged([Box.of(element, self.moving, unknown) for element in elements])
            if box.is_tight and not others and box.is_owned_by(self.tiles):
                self.add(box, goes_back=True)

    def line_of(self, part: Expr | Buffer) -> int:
        return next(member.line for member in self.members if member.names >= part.names)

    def add(self, box: Box, *, goes_back: bool = False) -> None:
        local = box.buffer(self.site, Holds.VECTORS)
        if self.site.admits(local):
            self.transfers.append(
                box.transfer(local, self.line_of(box.source), goes_back=goes_back)
            )
            self.moves |= {e: box.at(local, moved(e.indices, self.moves)) for e in box.elements}

    def gather(self, member: Generic, elements: set[Load], unknown: set[Node]) -> None:
        """Copy a value for each point, where data decide which elements those are."""
        stores = [statement for statement in member.body if isinstance(statement, Store)]
        for part in (part for store in stores for part in _reads(store.value, elements)):
            if part in self.moves or not part.names.isdisjoint(unknown):
                continue
            value, element = narrowed(part), element_of(part)
            assert element
            access = Access.of(element, member.axes, self.site.smallest)
            axes = sorted(access.steps, key=access.stride, reverse=True)
            axes[:0] = [a for a in member.axes if a in part.names and a not in axes]
            near = self.site.over(element.buffer.label, value.type, axes, Holds.VECTORS)
            if self.site.admits(near.buffer):
                fill = copy(near, moved(value, self.moves), member.axes, member.line)
                self.transfers.append(Transfer(near.buffer, fill))
                self.moves[part] = cast(near, part.type)

    def is_plain_result(self, element: Load, unknown: set[Node]) -> bool:
        """Whether each point of the parallel axes writes an element of its own, in any case."""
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
        access = Access.of(element, first.parallel, self.site.smallest)
        axes = sorted(first.parallel, key=access.stride, reverse=True)
        near = self.site.over(element.buffer.label, element.type, axes, Holds.VECTORS)
        if self.site.admits(near.buffer):
            sets = any(isinstance(s, Store) and s.target is element for s in first.body)
            is_fresh = sets and not first.serial and element not in find(first.body, Load)
            fill = () if is_fresh else copy(near, element, axes, first.line)
            self.transfers.append(
                Transfer(near.buffer, fill, copy(element, near, axes, first.line))
            )
            self.moves[element] = near


def _reads(value: Expr, elements: set[Load]) -> Iterator[Expr]:
    """The reads of some elements that are sure to be made, with their guards, innermost first."""
    for part in reversed(always_evaluated(value)):
        if isinstance(part, Load | Cond) and element_of(part) in elements:
            yield part
