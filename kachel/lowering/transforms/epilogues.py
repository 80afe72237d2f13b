"""Fuses a pointwise statement into the tile loop that produces its operand."""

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
from kachel.ir.program import Body, Buffer, Parallel, Statement
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.contractions import only_store
from kachel.lowering.analysis.liveness import without_dead_buffers
from kachel.lowering.analysis.reordering import commute


def fuse_epilogues(kernel: Kernel, *, updates_inputs: bool) -> Kernel:
    """The epilogue takes the place of the loop's store. What lies between goes ahead of the loop.

    Before:  parallel ms in tiles: (...; t[m, n] = f(m, n) for m in ms)
             scale[n] = rsqrt(v[n]);  y[m, n] = t[m, n] * scale[n]
    After:   scale[n] = rsqrt(v[n])
             parallel ms in tiles: (...; y[m, n] = f(m, n) * scale[n] for m in ms)
    """
    if updates_inputs and find(kernel.body, Check):  # After a fault, later updates must not run.
        return kernel
    return kernel.with_body(_block(kernel.body, constant_buffers(kernel)))


def _block(body: Body, constant: frozenset[Buffer]) -> Body:
    result: list[Statement] = []
    last = None  # Where the latest loop is in the result.
    for position, statement in enumerate(body):
        if isinstance(statement, Generic) and not statement.serial and last is not None:
            loop, *between = result[last:]
            others = [*result[:last], *between]
            fused = _sunk(statement, loop, [*others, *body[position + 1 :]], constant)
            if fused and commute((loop,), tuple(between)):
                result = [*others, fused]
                last = len(others)
                continue
        if not isinstance(statement, Generic | Alloc | Store):
            last = len(result) if isinstance(statement, Parallel) else None
        result.append(map_bodies(statement, lambda inner: _block(inner, constant)))
    return without_dead_buffers(tuple(result))


def _sunk(
    consumer: Generic, loop: Statement, others: Sequence[Statement], constant: frozenset[Buffer]
) -> Statement | None:
    """The loop, storing the consumer's results in place of their operand.

    The operand has no other reader and no fill, so the loop must write every element of it.
    """
    store = only_store(consumer)
    if not store or find(consumer, Check):
        return None
    changed = written([loop])
    operands = [element for element in find(consumer, Load) if element.buffer in changed]
    if len(operands) != 1 or store.buffer in loop.names | loaded(consumer):
        return None
    buffer, subscripts = operands[0].buffer, operands[0].indices
    users = [s for s in others if buffer in s.names]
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
