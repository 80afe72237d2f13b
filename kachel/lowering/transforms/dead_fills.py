"""Dead store elimination for the fills that initialise buffers."""

from __future__ import annotations

from itertools import permutations

from kachel.ir import bounds
from kachel.ir.expr import ONE, ZERO, Expr, conjuncts
from kachel.ir.kernel import (
    Alloc,
    Check,
    Kernel,
    Load,
    Store,
    bodies,
    indices_of,
    map_bodies,
    written,
)
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.lowering.analysis.contractions import fill_of
from kachel.lowering.analysis.footprints import Box, Subrange, swept

_MAX_BOXES = 16


def drop_dead_fills(kernel: Kernel) -> Kernel:
    """Drop a fill if each element is written before it is read or returned, else delay it.

    Before:  y[m] = 0; for ms in tiles: y[m] = f(m) for m in ms
    After:   for ms in tiles: y[m] = f(m) for m in ms
    """
    return kernel.with_body(_block(kernel.body))


def _block(body: Body) -> Body:
    result: list[Statement] = []  # In reverse.
    users: dict[object, list[Statement]] = {}
    for position in reversed(range(len(body))):
        statement = map_bodies(body[position], _block)
        buffer = (fill := whole_fill(statement)) and fill.buffer
        if buffer and users.get(buffer):
            is_own = position > 0 and body[position - 1] is Alloc(buffer)
            if _is_dead(buffer, tuple(users[buffer][::-1]), is_own):
                continue
            first_use = max(at for at, other in enumerate(result) if other is users[buffer][-1])
            result.insert(first_use + 1, statement)
        else:
            result.append(statement)
        for name in statement.names:
            users.setdefault(name, []).append(statement)
    return tuple(result[::-1])


def whole_fill(statement: Statement) -> Store | None:
    """The store of a statement that sets all of a buffer to a constant."""
    if not (store := fill_of(statement)):
        return None
    pairs = zip(store.indices, store.buffer.shape, strict=True)
    is_whole = [p for p in pairs if p[1] is not ONE] == [(a, a.stop) for a in indices_of(statement)]
    return store if is_whole else None


class _ReadsFillError(Exception):
    """An element may be read before it is written."""


def _is_dead(buffer: Buffer, users: Body, ends_with_block: bool) -> bool:
    try:
        boxes = _written_boxes(users, buffer, [])
    except _ReadsFillError:
        return False
    return ends_with_block or _is_whole(boxes, buffer)


def _is_whole(boxes: list[Box], buffer: Buffer) -> bool:
    whole = [Subrange(ZERO, extent) for extent in buffer.shape]
    return any(all(map(Subrange.contains, box, whole)) for box in boxes)


def _holds(box: Box, element: Load) -> bool:
    """A subscript is in range where it is evaluated, so a whole axis holds any."""
    axes = zip(box, element.indices, element.buffer.shape, strict=True)
    return all(
        side == Subrange(ZERO, n) or side.contains(Subrange(at, ONE)) for side, at, n in axes
    )


def _written_boxes(body: Body, buffer: Buffer, before: list[Box]) -> list[Box]:
    """The boxes sure to be written by the end of a block, given those written before it."""
    boxes = list(before)
    for statement in body:
        if buffer not in statement.names or _is_whole(boxes, buffer):
            continue
        own = [part for part in statement.children if isinstance(part, Expr)]
        own += [index.stop for index in indices_of(statement)]
        for element in find(own, Load):
            if element.buffer is buffer and not any(_holds(box, element) for box in boxes):
                raise _ReadsFillError
        for box in _new_boxes(statement, buffer, boxes):
            # A data-dependent box may have moved by the time that it is read.
            if not find(box, Load):
                _add(boxes, box)
    return boxes


def _new_boxes(statement: Statement, buffer: Buffer, before: list[Box]) -> list[Box]:
    if isinstance(statement, Store):
        return [tuple(Subrange(i, ONE) for i in statement.indices)] * (statement.buffer is buffer)
    inner = [_written_boxes(body, buffer, before) for body in bodies(statement)]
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
