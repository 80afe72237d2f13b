"""Finds the statements of a block that belong with a maximum, and moves the others away."""

from __future__ import annotations

from collections.abc import Callable

from kachel.ir import expr as e
from kachel.ir.bounds import extremes
from kachel.ir.dependences import changed_in
from kachel.ir.expr import Apply, Expr, Index, Param
from kachel.ir.kernel import always_evaluated
from kachel.ir.nodes import Node, contains, find, names_in, replaced, rewrite, substitute
from kachel.ir.presburger import strip_locations
from kachel.ir.program import Assign, Body, Buffer, Declare, Print, Read, Reduce, Statement
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.transforms.online.rows import (
    EXPONENTIALS,
    Rows,
    UnsuitedError,
    count_of,
    find_peak,
    first_column,
    has_exponential,
)
from kachel.lowering.transforms.stages import constant_fills


def read_block(body: Body, at: int, fresh: Callable[[str], str]) -> tuple[Body, Rows, Body]:
    """Around the maximum in `body[at]`: what runs first, what is fused, and what follows."""
    state = _start(body, at, fresh)
    first = _first_definition(body, at, state)
    last = _last_use(body, at, state)
    before, after, seen = list(body[:first]), list(body[last + 1 :]), set[Node]()
    for position, statement in enumerate(body[first : last + 1], first):
        is_related = position == at or not statement.names.isdisjoint(state.layouts)
        if not (isinstance(statement, Assign) and is_related):
            _require_movable(statement, state, seen)
            before.append(statement)
        elif position == last and (parts := _split_off(statement, state)):
            before.append(parts[0])
            state.take(parts[1])
            after.insert(0, parts[2])
        else:
            state.take(statement)
            seen |= statement.names
    earlier = [statement for statement in before if not isinstance(statement, Declare)]
    if not names_in([earlier, after]).isdisjoint(state.matrices):
        raise UnsuitedError
    unused = (state.values.keys() & state.declared.keys()) - names_in(after)
    state.epilogue = [each for each in state.epilogue if each.target.buffer not in unused]
    _require_own_rows(state)
    return tuple(before), state, tuple(after)


def _start(body: Body, at: int, fresh: Callable[[str], str]) -> Rows:
    """The rows are the variables that the maximum depends on."""
    seed = body[at]
    assert isinstance(seed, Assign)
    peak = find_peak(seed.value)
    assert peak
    (axis,), rows = peak.axes, tuple(axis for axis in seed.axes if axis in peak.names)
    declared = {buffer: fill for buffer, fill in constant_fills(body).items() if not buffer.level}
    reads = find(peak.value, Read)
    whole = (
        r.buffer for r in reads if r.names.issuperset(rows) and len(r.subscripts) == len(rows) + 1
    )
    start, place = first_column(axis, reads, declared.keys() & whole)
    ends = (
        (place.start, place.stop - place.start - 1)
        if place
        else extremes(start + axis, (axis, *rows))
    )
    if not ends or not names_in([ends[1], *(row.stop for row in rows)]).isdisjoint(seed.axes):
        raise UnsuitedError
    state = Rows(rows, Index(fresh(axis.label), ends[1] + 1), fresh, declared)
    state.find_matrices(substitute(peak.value, {axis: state.column - start}))
    return state


def _first_definition(body: Body, at: int, state: Rows) -> int:
    """Of the matrices from which the scores are computed, which this finds."""
    first = at
    for position in reversed(range(at)):
        if not changed_in(statement := body[position]).isdisjoint(state.layouts):
            if not isinstance(statement, Assign):
                raise UnsuitedError
            state.find_matrices(state.renamed(statement).value)
            first = position
    return first


def _last_use(body: Body, at: int, state: Rows) -> int:
    """The last statement that reads a matrix or sums exponentials, judged by names and ranks."""
    matrices, results, last = set(state.layouts), set[Buffer](), at
    for position, statement in enumerate(body[at:], at):
        if not isinstance(statement, Assign):
            continue
        powers = [part for part in find(statement.value, Apply) if part.op in EXPONENTIALS]
        is_weighted = any(position == at or not p.names.isdisjoint(results) for p in powers)
        target, extra = statement.target.buffer, len(statement.axes) - len(state.rows)
        if is_weighted or not statement.names.isdisjoint(matrices):
            last, outside = position, rewrite(statement.value, _without_reductions)
            if extra == 1 and (has_exponential(outside) or not outside.names.isdisjoint(matrices)):
                matrices.add(target)
        if not extra and (position == last or not statement.names.isdisjoint(results)):
            results.add(target)
    return last


def _without_reductions(node: Node) -> Node | None:
    return Param("total", node.type) if isinstance(node, Reduce) else node if node.is_name else None


def _require_movable(statement: Statement, state: Rows, seen: set[Node]) -> None:
    """That it can run before the fused statements so far, which use the names in `seen`."""
    if isinstance(statement, Declare) and statement.buffer in state.declared:
        return
    results = {*state.layouts, *(each.target.buffer for each in state.epilogue)}
    is_apart = statement.names.isdisjoint(results) and changed_in(statement).isdisjoint(seen)
    if not is_apart or contains(statement, Print):
        raise UnsuitedError


def _split_off(statement: Assign, state: Rows) -> tuple[Declare, Assign, Assign] | None:
    """For a statement that combines the rows: a buffer of its terms, and its use of that."""
    totals = [part for part in always_evaluated(statement.value) if isinstance(part, Reduce)]
    nodes: list[Assign | Reduce] = [statement, *totals]
    for node in nodes if state.rows else ():
        if len(node.axes) != len(state.rows) or not state.renaming(node.value, node.axes):
            continue
        is_owned = determined(statement.target.subscripts, node.axes).issuperset(node.axes)
        if is_owned or not names_in([node.condition, statement.target]).isdisjoint(state.layouts):
            return None
        shape = tuple(map(count_of, node.axes))
        terms = Read(Buffer(state.fresh("terms"), node.value.type, shape), node.axes)
        zero, where = e.const(0, terms.type), statement.where
        return (
            Declare(terms.buffer, zero, where),
            Assign(node.axes, terms, None, e.cond(node.condition, node.value, zero), e.TRUE, where),
            replaced(statement, node, node.but(value=terms)),
        )
    return None


def _require_own_rows(state: Rows) -> None:
    """The epilogue must keep to its own row of what it writes, which nothing else may read."""
    written: dict[Buffer, tuple[Expr | None, ...]] = {}
    uses: list[object] = [(fold.term, *fold.mask) for fold in state.folds.values()]
    for statement in state.epilogue:
        target = statement.target
        own = tuple(None if at.names.isdisjoint(state.rows) else at for at in target.subscripts)
        is_owned = determined(filter(None, own), statement.axes).issuperset(state.rows)
        if not is_owned or written.setdefault(target.buffer, own) != own:
            raise UnsuitedError
        value, element = strip_locations(statement.value), strip_locations(target)
        uses += replaced(value, element, e.const(0, target.type)), target.subscripts
        uses += statement.condition, statement.axes
    if not names_in([uses, state.bounds]).isdisjoint(written):
        raise UnsuitedError
