"""Dead store elimination for whole statements, above all the fills that initialise buffers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from kachel.ir import bounds
from kachel.ir.expr import ONE, ZERO, Const, Expr, conjuncts
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Load,
    Store,
    bodies,
    indices_of,
    map_bodies,
    written,
)
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.contractions import fill_of, only_store
from kachel.lowering.analysis.footprints import Box, Subrange, swept
from kachel.lowering.analysis.liveness import without_dead_buffers

_MAX_BOXES = 16


def drop_dead_fills(kernel: Kernel) -> Kernel:
    """Drop a statement if what it stores is never read or returned. Delay the fills that remain.

    Before:  y[m] = 0; for ms in tiles: y[m] = f(m) for m in ms
    After:   for ms in tiles: y[m] = f(m) for m in ms
    """
    return kernel.with_body(_block(kernel.body))


def _block(body: Body) -> Body:
    body = tuple(_with_known_slots(body))
    declared = {statement.buffer for statement in body if isinstance(statement, Alloc)}
    result: list[Statement] = []  # In reverse.
    users: dict[object, list[Statement]] = {}
    for statement in (map_bodies(each, _block) for each in reversed(body)):
        store, at = _plain_store(statement), len(result)
        later = tuple(users.get(store.buffer, ())[::-1]) if store else ()
        if store and _is_dead(statement, store.buffer, later, store.buffer in declared):
            continue
        if later and whole_fill(statement):
            at = 1 + max(n for n, other in enumerate(result) if other is later[0])
        result.insert(at, statement)
        for name in statement.names:
            users.setdefault(name, []).append(statement)
    return without_dead_buffers(tuple(result[::-1]))


def _with_known_slots(body: Body) -> Iterator[Statement]:
    """Constant propagation of the scalars that pick a part of a buffer, as swaps leave them."""
    values: dict[Node, Node] = {}
    for statement in body:
        if values:
            changed = written([statement])
            values = {
                slot: value for slot, value in values.items() if slot.names.isdisjoint(changed)
            }
        is_plain = values and _plain_store(statement)
        yield rewrite(statement, values.get) if is_plain else statement
        match statement:
            case Store(buffer, (), Const(_, Type.INDEX) as value):
                values[Load(buffer)] = value


def _plain_store(statement: Statement) -> Store | None:
    """The store of a generic that has no other effect."""
    store = only_store(statement) if isinstance(statement, Generic) else None
    is_fixed = not find([axis.stop for axis in indices_of(statement)], Load)
    return store if store and is_fixed and not find(statement, Check) else None


def whole_fill(statement: Statement) -> Store | None:
    """The store of a statement that sets all of a buffer to a constant."""
    if not (store := fill_of(statement)):
        return None
    pairs = zip(store.indices, store.buffer.shape, strict=True)
    is_whole = [p for p in pairs if p[1] is not ONE] == [(a, a.stop) for a in indices_of(statement)]
    return store if is_whole else None


class _ReadsOldValueError(Exception):
    """An element may be read before it is written."""


def sets_before_reading(body: Body, buffer: Buffer) -> bool:
    """Whether a block is sure not to read what the buffer held before it."""
    return _Coverage(buffer, _whole(buffer)).overwritten(body) is not None


def _is_dead(statement: Statement, buffer: Buffer, users: Body, ends_with_block: bool) -> bool:
    every = _Coverage(buffer, _whole(buffer))
    own = every.overwritten((statement,)) or [every.wanted]
    coverage = _Coverage(buffer, own[0])
    boxes = coverage.overwritten(users)
    return boxes is not None and (ends_with_block or coverage.is_complete(boxes))


def _whole(buffer: Buffer) -> Box:
    return tuple(Subrange(ZERO, extent) for extent in buffer.shape)


def _holds(box: Box, element: Load) -> bool:
    """A subscript is in range where it is evaluated, so a whole axis holds any."""
    axes = zip(box, element.indices, element.buffer.shape, strict=True)
    return all(
        side == Subrange(ZERO, n) or side.contains(Subrange(at, ONE)) for side, at, n in axes
    )


@dataclass(frozen=True)
class _Coverage:
    """A must-write analysis, which watches the old values in one box of a buffer."""

    buffer: Buffer
    wanted: Box

    def overwritten(self, body: Body) -> list[Box] | None:
        """The boxes that a block is sure to write. None if it may read one of the old values."""
        try:
            return self.block(body, [])
        except _ReadsOldValueError:
            return None

    def is_complete(self, boxes: list[Box]) -> bool:
        return any(all(map(Subrange.contains, box, self.wanted)) for box in boxes)

    def may_hold(self, element: Load) -> bool:
        pairs = zip(self.wanted, element.indices, strict=True)
        outside = (bounds.at_most(at, s.start, 1) or bounds.at_most(s.stop, at) for s, at in pairs)
        is_exact = all(map(bounds.is_exact, element.indices))
        return self.wanted == _whole(self.buffer) or not (is_exact and any(outside))

    def block(self, body: Body, before: list[Box]) -> list[Box]:
        """The boxes sure to be written by the end of a block, given those written before it."""
        boxes = list(before)
        for statement in body:
            if self.buffer not in statement.names or self.is_complete(boxes):
                continue
            own = [part for part in statement.children if isinstance(part, Expr)]
            own += [index.stop for index in indices_of(statement)]
            for element in (e for e in find(own, Load) if e.buffer is self.buffer):
                if not any(_holds(box, element) for box in boxes) and self.may_hold(element):
                    raise _ReadsOldValueError
            for box in self.statement(statement, boxes):
                # A data-dependent box may have moved by the time that it is read.
                if not find(box, Load):
                    _add(boxes, box)
        return boxes

    def statement(self, statement: Statement, before: list[Box]) -> list[Box]:
        buffer = self.buffer
        if isinstance(statement, Store):
            return [tuple(Subrange(i, ONE) for i in statement.indices)] * (
                statement.buffer is buffer
            )
        inner = [self.block(body, before) for body in bodies(statement)]
        if isinstance(statement, If):
            if all(isinstance(test, Check) for test in conjuncts(statement.test)):
                return inner[0]  # Otherwise the call fails.
            return [box for box in inner[0] if box in inner[1]]
        if buffer not in written([statement]) or (isinstance(statement, For) and statement.running):
            return []
        boxes = [box for box in inner[0] if box not in before]
        pending = list(indices_of(statement))
        while pending and boxes:
            index = next((i for i in pending if swept(boxes[0], i)), pending[0])
            boxes = [whole for box in boxes if (whole := swept(box, index))]
            pending.remove(index)
        return boxes


def _add(boxes: list[Box], new: Box) -> None:
    """Add a box, merged with one that it continues."""
    for box in boxes:
        differing = [axis for axis, side in enumerate(box) if side != new[axis]]
        if not differing:
            return
        axis = differing[0]
        for first, second in permutations((box[axis], new[axis])) if len(differing) == 1 else ():
            are_real = bounds.at_most(ZERO, first.length) and bounds.at_most(ZERO, second.length)
            if first.stop is second.start and are_real:
                boxes.remove(box)
                both = Subrange(first.start, first.length + second.length)
                _add(boxes, (*box[:axis], both, *box[axis + 1 :]))
                return
    boxes[:] = [*boxes, new][-_MAX_BOXES:]
