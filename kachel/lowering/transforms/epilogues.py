"""Brings a pointwise statement together with what produces its operand, across other statements."""

from __future__ import annotations

from collections.abc import Sequence

from kachel.ir.expr import ONE, ZERO, Expr, Index, cast
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Load,
    Store,
    loaded,
    map_bodies,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Buffer, Parallel, Role, Statement
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.contractions import only_store


def fuse_epilogues(kernel: Kernel) -> Kernel:
    """Move an epilogue's smaller operands ahead of its producer, and sink it into a tile loop.

    Before:  parallel ms in tiles: (...; t[m, n] = f(m, n) for m in ms)
             scale[n] = rsqrt(v[n]);  y[m, n] = t[m, n] * scale[n]
    After:   scale[n] = rsqrt(v[n])
             parallel ms in tiles: (...; y[m, n] = f(m, n) * scale[n] for m in ms)

    A producer that is a statement is then the epilogue's neighbour, which `fuse` joins.
    """
    return kernel.with_body(_block(kernel.body, constant_buffers(kernel)))


def _block(body: Body, constant: frozenset[Buffer]) -> Body:
    result: list[Statement] = []
    for position, statement in enumerate(body):
        if not isinstance(statement, Generic):
            result.append(map_bodies(statement, lambda inner: _block(inner, constant)))
            continue
        if not statement.serial:
            result = _with_producer_last(result, statement)
            if result and (loop := _sunk(statement, result, body[position + 1 :], constant)):
                result = [s for s in result[:-1] if not _is_dropped(s, result[-1], loop)] + [loop]
                continue
        result.append(statement)
    return tuple(result)


def _is_dropped(statement: Statement, before: Statement, after: Statement) -> bool:
    return isinstance(statement, Alloc) and statement.buffer in before.names - after.names


def _with_producer_last(before: list[Statement], consumer: Generic) -> list[Statement]:
    """The producer is the run of statements of the consumer's rank that lead to it, or a loop."""
    rank, needed = len(consumer.axes), set(loaded(consumer))

    def is_small(statement: Statement) -> bool:
        if isinstance(statement, Generic) and len(statement.parallel) >= rank:
            return False
        is_local = all(buffer.role is Role.LOCAL for buffer in written([statement]))
        is_plain = isinstance(statement, Alloc | Store | Generic) and not find(statement, Check)
        return is_local and is_plain

    stop = len(before)
    while stop and is_small(before[stop - 1]):
        stop -= 1
    start = stop
    while start:
        match statement := before[start - 1]:
            case Generic() if len(statement.parallel) == rank and needed & written([statement]):
                needed |= loaded(statement)
            case Parallel() if start == stop and needed & written([statement]):
                start -= 1
                break
            case Alloc(buffer) if buffer in needed:
                pass
            case _:
                break
        start -= 1
    producer, small = before[start:stop], before[stop:]
    declared = {s.buffer for s in producer if isinstance(s, Alloc)}
    if _touches(small, written(producer) | declared) or _touches(producer, written(small)):
        return before
    return [*before[:start], *small, *producer]


def _touches(statements: Sequence[Statement], buffers: frozenset[Buffer]) -> bool:
    return any(not statement.names.isdisjoint(buffers) for statement in statements)


def _sunk(
    consumer: Generic, before: Sequence[Statement], after: Body, constant: frozenset[Buffer]
) -> Statement | None:
    """The loop that precedes the consumer, storing its results in place of their operand.

    The operand has no other reader and no fill, so the loop must write every element of it.
    """
    loop, store = before[-1], only_store(consumer)
    if not (isinstance(loop, Parallel) and store) or find(consumer, Check):
        return None
    changed = written([loop])
    operands = [element for element in find(consumer, Load) if element.buffer in changed]
    if len(operands) != 1 or store.buffer in loop.names | loaded(consumer):
        return None
    buffer, subscripts = operands[0].buffer, operands[0].indices
    users = [s for s in (*before[:-1], *after) if buffer in s.names]
    if users != [Alloc(buffer)] or buffer in loaded(loop):
        return None
    if (buffer in constant) != (store.buffer in constant):
        return None
    sides = [pair for pair in zip(subscripts, buffer.shape, strict=True) if pair != (ZERO, ONE)]
    is_whole = len(sides) == len(consumer.axes) and set(sides) == {
        (a, a.stop) for a in consumer.axes
    }
    if not (is_whole and set(consumer.axes) <= set(store.indices)):
        return None
    # In a scalar loop the epilogue would no longer run in vectors.
    homes = [
        around[-1] for s, around in walk([loop]) if isinstance(s, Store) and s.buffer is buffer
    ]
    if not all(isinstance(home, Generic) and not home.serial for home in homes):
        return None

    def finish(node: Node) -> Node | None:
        if not (isinstance(node, Store) and node.buffer is buffer):
            return None
        pairs = zip(subscripts, node.indices, strict=True)
        places: dict[Index, Expr] = {axis: at for axis, at in pairs if isinstance(axis, Index)}
        values: dict[Node, Node] = {substitute(operands[0], places): cast(node.value, buffer.type)}
        return rewrite(substitute(store, places), values.get)

    return rewrite(loop, finish)
