"""`for`, `parallel` and `while`."""

from __future__ import annotations

from kachel.dsl import limits, syntax
from kachel.dsl.checker import flow, ranges, variables
from kachel.dsl.checker.context import Context, Exit
from kachel.dsl.checker.values import Complex, Entity, Items, Range, Scalar, Scope, Tiling
from kachel.ir import expr as e
from kachel.ir.program import Body, Declare, For, Parallel, Read, Tile
from kachel.ir.types import Type

_UNBOUNDED = e.index(2**62)


def loop(context: Context, node: syntax.For | syntax.Parallel | syntax.While) -> None:
    going = context.new_flag("going")
    if isinstance(node, syntax.Parallel):
        _nest(context, node, node.clauses, Exit("parallel", going))
        return
    running = context.new_flag("running")
    exit, start = Exit("for", going, running), len(context.body)
    if isinstance(node, syntax.For):
        _nest(context, node, node.clauses, exit)
    else:
        _while(context, node, exit)
    if exit.is_broken:
        context.body.insert(start, Declare(running, e.TRUE, node.where))


def _while(context: Context, node: syntax.While, exit: Exit) -> None:
    assert exit.running
    test = context.test(node.test)
    with context.block(node.where) as body:
        flow.check_body(context, exit, node.body, node.where)
    stop = variables.store(exit.running, e.FALSE, node.where)
    turn = e.Index(context.fresh("while"), _UNBOUNDED)
    context.body.append(For(turn, flow.branch(test, tuple(body), (stop,)), exit.running))
    exit.is_broken = True


def _nest(
    context: Context, node: syntax.For | syntax.Parallel, clauses: syntax.Clauses, exit: Exit
) -> None:
    """One loop or filter for the first clauses, around those for the others."""
    if not clauses:
        with context.block(node.where) as body:
            flow.check_body(context, exit, node.body, node.where)
        context.body += body
        return
    if isinstance(clauses[0], syntax.Filter):
        test = context.test(clauses[0].test)
        with context.block(node.where) as body:
            _nest(context, node, clauses[1:], exit)
        context.body += flow.branch(test, tuple(body))
        return
    scope = Scope(context.scope)
    with context.setting(scope=scope):
        most = limits.RANK if exit.kind == "parallel" else 1
        indices, count = _independent(context, clauses[:most])
    with context.block(node.where, scope) as body:
        for word, value in list(scope.values.items()):
            if isinstance(value, Complex) or (
                isinstance(value, Scalar) and isinstance(value.stored, Read | e.Cond)
            ):
                # The element of a table or a tensor is read as its iteration starts.
                scope.values[word] = variables.snapshot(context, word, value, node.where)
        _nest(context, node, clauses[count:], exit)
    inner: Body = tuple(body)
    if exit.kind == "parallel" and indices:
        context.body.append(Parallel(indices, inner))
        return
    for index in reversed(indices):
        inner = (For(index, inner, exit.running if exit.is_broken else None),)
    context.body += inner


def _independent(context: Context, clauses: syntax.Clauses) -> tuple[tuple[e.Index, ...], int]:
    """Bind the variables of the first clauses, as far as no range depends on another of them.

    It gives their indices, and the number of those clauses.
    """
    indices: list[e.Index] = []
    for count, clause in enumerate(clauses):
        if isinstance(clause, syntax.Filter):
            return tuple(indices), count
        over = ranges.iterable(context, clause.over)
        if not over.names.isdisjoint(indices):
            return tuple(indices), count
        wholes = ranges.pack_ranges(clause, over)
        pairs = [_variable(context, clause, x) for x in ([over] if wholes is None else wholes)]
        values = [value for _, value in pairs]
        context.scope.values[clause.name.word] = values[0] if wholes is None else Items(values)
        indices += [index for index, _ in pairs]
    return tuple(indices), len(clauses)


def _variable(context: Context, clause: syntax.Clause, over: Entity) -> tuple[e.Index, Entity]:
    word, where = clause.name.word, clause.over.where
    if isinstance(over, Scalar):
        over = ranges.as_range(over, where)
    over = variables.snapshot(context, "bound", over, where)
    if not isinstance(over, Tiling):
        whole = ranges.domain(over, where)
        index = e.Index(context.fresh(word), whole.count)
        return index, ranges.member(context, over, whole.at(index), clause.over)
    size = e.Param(context.fresh(word), Type.INDEX, (1, limits.SIZE))
    context.tiles.append(Tile(size, over.align, over.pinned, over.where))
    index = e.Index(context.fresh(word), over.whole.count, size)
    return index, Range(over.whole.at(index), index.length, over.whole.step, is_clamped=True)
