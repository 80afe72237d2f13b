"""Raises plain loops to statements or to `parallel` loops, from the innermost outwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations, groupby, takewhile

from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.dependences import (
    Access,
    Dependences,
    Facts,
    accesses_in,
    changed_in,
    defined_in,
    stale_read,
    variables_of,
    with_facts,
)
from kachel.ir.kernel import strides_of
from kachel.ir.nodes import Node, contains, find, names_in, rewrite, substitute
from kachel.ir.program import (
    Assign,
    Body,
    Buffer,
    Declare,
    For,
    If,
    NonZero,
    Parallel,
    Read,
    Reduce,
    Statement,
)
from kachel.lowering.analysis.contractions import reused_factors
from kachel.lowering.analysis.dependences import parallel_axes
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.analysis.likelihood import is_unlikely
from kachel.lowering.emit.hoisting import points
from kachel.lowering.emit.normalise.interchange import fused, interchanged
from kachel.lowering.emit.normalise.scalars import expanded, forwarded, renamed
from kachel.lowering.emit.normalise.updates import as_update, is_exact_update
from kachel.lowering.emit.reductions import accumulator_type, has_loops

_MAX_STATEMENTS = 16
"""Each statement that is distributed is compiled by itself."""
_MAX_EXPANDED = 1 << 22
"""In elements, unless the loop touches an array that is as large."""
_MIN_REUSE = 4
_MIN_SPLIT = 32
_MANY_ITERATIONS, _LITTLE_WORK = 128, 1 << 14
"""With fewer iterations than that, each of more points than this, cores share what is inside."""


def raise_loops(body: Body, fresh: Callable[[str], str]) -> Body:
    """Dependences decide what is legal.

    Before:  for m in M, n in N: (t = 0;  for k in K: t += x[m, k] * w[k, n];  y[m, n] = t)
    After:   t: f32[M, N];  t[m, n] = 0;  t[m, n] += x[m, k] * w[k, n] for k in K;  y = t
    """

    def block(body: Body, facts: Facts) -> Body:
        raised = (new for pair in with_facts(body, facts) for new in statement(*pair))
        return fused(raised, facts)

    def statement(node: Statement, facts: Facts) -> Body:
        if isinstance(node, If):
            # A rare branch is not worth the time that the dependence tests take.
            then = node.then if is_unlikely(node) else block(node.then, (*facts, node.test))
            return (If(node.test, then, block(node.otherwise, (*facts, e.negate(node.test)))),)
        if not isinstance(node, For | Parallel):
            return (node,)
        loop = node.but(body=block(node.body, facts))
        if isinstance(loop, For):
            is_free = loop.index.step is e.ONE and not loop.running and may_reorder(loop)
            return (is_free and _Loop(loop.index, loop.body, facts, fresh).from_for()) or (loop,)
        if loop.accumulated or any(index.step is not e.ONE for index in loop.indices):
            return (loop,)
        result = loop.body
        for position, index in reversed(list(enumerate(loop.indices, 1))):
            if not (raised := _Loop(index, result, facts, fresh).as_statements()):
                return (_parallel(loop.indices[:position], result),)
            result = raised
        return result

    return block(body, ()) if contains(body, For, Parallel) else body


def may_reorder(loop: For) -> bool:
    """Whether it has no effect but on memory, and can raise only one kind of error."""
    if not all(
        isinstance(x, Assign | Declare | For | If | Parallel) for x in find(loop, Statement)
    ):
        return False
    tree = loop, [name.stop for name in defined_in(loop) if isinstance(name, e.Index)]
    spans = (e.span_of(divisor.value) for divisor in find(tree, NonZero))
    reads = (read for read in find(tree, Read) if read.where and not read.default)
    may_divide_by_zero = any(low <= 0 <= high for low, high in spans)
    return not may_divide_by_zero or all(read.is_inside is e.TRUE for read in reads)


def _parallel(indices: tuple[e.Index, ...], body: Body, shared: Body = ()) -> Parallel:
    """`shared` has an update of each buffer that it accumulates."""
    accumulated = tuple((x.target.buffer, x.op) for x in shared if isinstance(x, Assign) and x.op)
    match body:
        case (Parallel(inner, inside, same),) if set(same) <= set(accumulated):
            is_box = all(i.step is e.ONE and i.names.isdisjoint(indices) for i in inner)
            if is_box and not _can_fail([i.stop for i in inner]):
                return Parallel((*indices, *inner), inside, accumulated)
    return Parallel(indices, body, accumulated)


def _as_updates(body: Body, targets: set[Buffer]) -> Body:
    """With `t += v` in the place of `t = t + v`, and the like, for some targets."""

    def rule(node: Node) -> Node | None:
        is_wanted = isinstance(node, Assign) and node.target.buffer in targets
        return as_update(node) if isinstance(node, Assign) and is_wanted else None

    return rewrite(body, rule)


def _can_fail(values: list[e.Expr]) -> bool:
    return any(read.subscripts for read in find(values, Read)) or bool(find(values, NonZero))


@dataclass
class _Loop:
    index: e.Index
    body: Body
    facts: Facts
    fresh: Callable[[str], str]
    is_part: bool = False
    """Whether it comes of splitting a loop."""

    def from_for(self) -> Body | None:
        """The best form of a loop that was written in sequence, or None if that is the best."""
        shared = self.shared_updates()
        if shared == () and (statements := self.as_statements(is_eager=not self.suits_threads())):
            return statements
        if shared != () and (pieces := self.distributed()):
            return pieces
        if shared is not None and self.suits_threads():
            body = _as_updates(self.body, {update.target.buffer for update in shared})
            return (_parallel((self.index,), body, shared),)
        if shared is None and (parts := self.split() or self.with_prefix_ahead()):
            return parts
        return interchanged(For(self.index, self.body), self.facts)

    def shared_updates(self) -> tuple[Assign, ...] | None:
        """Exact updates by which iterations meet, or None if they meet in any other way."""
        shared = []
        for write, _ in self.conflicts():
            body = _as_updates(self.body, {write.buffer})
            writes = [x for x in find(body, Assign) if x.target.buffer is write.buffer]
            is_exact = all(is_exact_update(x) and x.op == writes[0].op for x in writes)
            if not (is_exact and all(x.is_write for x in accesses_in(body, [write.buffer]))):
                return None
            shared.append(writes[0])
        return tuple(shared)

    def conflicts(self) -> Iterator[tuple[Access, Access]]:
        """For each buffer through which iterations meet, a write and an access that it meets."""
        changed = changed_in(self.body) - defined_in(self.body)
        every = accesses_in(self.body, changed, self.facts)
        iterations = Dependences([self.index], self.body)
        for buffer in sorted(changed, key=lambda buffer: (len(buffer.shape), buffer.name)):
            own = [access for access in every if access.buffer is buffer]
            fixed = (x for x in own if self.index not in names_in([x.subscripts, x.facts]))
            if write := next((x for x in fixed if x.is_write), None):  # It needs no exact test.
                yield write, write
            elif conflict := iterations.first_conflict(own):
                yield conflict

    def split(self) -> Body | None:
        """Index set splitting, at the one iteration that writes what all the others read.

        Before:  for j in N: d[i, j] = min(d[i, j], d[i, k] + d[k, j])
        After:   for part in range(k), range(k, k + 1), range(k + 1, N): d[i, j] = ... for j in part
        """
        index, inner = self.index, {*defined_in(self.body), *changed_in(self.body)}
        write, read = next(self.conflicts())
        gaps = (
            affine(b - a, [index]) for a, b in zip(write.subscripts, read.subscripts, strict=True)
        )
        pivots = (g.base * -step for g in gaps if (step := g.step(index) or 0) in (1, -1))
        pivot = next((x for x in pivots if x.names.isdisjoint(inner) and not _can_fail([x])), None)
        if (
            not pivot
            or self.is_part
            or trips([index]) < _MIN_SPLIT
            or abs(pivot.interval[0]) > 2**60
        ):
            return None
        first, second = (e.maximum(e.minimum(pivot + n, index.stop), 0) for n in (0, 1))
        part = e.Index(self.fresh("part"), e.index(3))
        is_first, is_last = e.apply("eq", part, e.ZERO), e.apply("eq", part, e.index(2))
        start = e.cond(is_first, e.ZERO, e.cond(is_last, second, first))
        stop = e.cond(is_first, first, e.cond(is_last, index.stop, second))
        own = e.Index(index.name, stop - start)
        inside = _Loop(
            own, substitute(self.body, {index: start + own}), self.facts, self.fresh, True
        )
        if next(inside.conflicts(), None) or not (raised := inside.from_for()):
            return None
        return (For(part, raised),)

    def with_prefix_ahead(self) -> Body | None:
        """Distribution with scalar expansion, if the reductions at the top need no other iteration.

        Before:  for i in N: (k = argmin(d(i, c) for c in K);  y[k] += x[i])
        After:   ks[i] = argmin(d(i, c) for c in K);  for i in N: y[ks[i]] += x[i]
        """
        index, own = self.index, defined_in(self.body)
        outer = changed_in(self.body) - own
        free = list(takewhile(lambda each: each.names.isdisjoint(outer), self.body))
        while free and isinstance(free[-1], Declare) and not has_loops(free[-1].fill):
            free.pop()
        first, rest = tuple(free), self.body[len(free) :]
        passed = [x for x in first if isinstance(x, Declare) and x.buffer in names_in(rest)]
        is_long = trips([index]) >= _MANY_ITERATIONS and not _can_fail([index.stop])
        is_heavy = any(map(variables_of, find(first, Node)))
        if not (passed and is_long and is_heavy and index.stop.names.isdisjoint(outer)):
            return None
        if any(x.buffer.shape for x in passed) or trips([index]) > _MAX_EXPANDED:
            return None
        arrays, saves, loads = list[Statement](), list[Statement](), list[Statement]()
        for each in passed:
            scalar, type = Read(each.buffer, ()), accumulator_type(each.buffer.type)
            array = Buffer(self.fresh(each.buffer.label), type, (e.maximum(index.stop, 0),))
            element = Read(array, (index,))
            arrays.append(Declare(array, e.const(0, type), each.where))
            saves.append(Assign((), element, None, e.cast(scalar, type), e.TRUE, each.where))
            loads.append(each.but(fill=e.cast(element, scalar.type)))
        (ahead,) = renamed((For(index, (*first, *saves)),), self.fresh)
        assert isinstance(ahead, For)
        raised = _Loop(ahead.index, ahead.body, self.facts, self.fresh).from_for()
        later = _Loop(index, (*loads, *rest), self.facts, self.fresh)
        return raised and (*arrays, *raised, *(later.from_for() or [For(index, later.body)]))

    def suits_threads(self) -> bool:
        work = max((_work(statement) for statement in self.body), default=0)
        return trips([self.index]) >= _MANY_ITERATIONS or work <= _LITTLE_WORK

    def as_statements(self, is_eager: bool = False) -> Body | None:
        """Independent iterations as one statement, or as several if that exposes some reuse."""
        match forwarded(self.body):
            case (Assign() as only,) if self.is_parallel_in(only):
                if only.target.buffer not in names_in(_stops((only,))):
                    return (self.with_axis(only),)
        kept = {x.target.buffer for x in find(self.body, Assign) if x.axes or has_loops(x.value)}
        flat = forwarded(self.body, kept) or ()
        writes = [each for each in flat if isinstance(each, Assign)]
        if len(writes) > _MAX_STATEMENTS or _can_fail(_stops(flat)):
            return None
        gains = any(map(self.has_reuse, writes)) or self.walks_columns(writes)
        if not gains and not (is_eager and all(x.axes for x in writes)):
            return None
        is_tile = any(isinstance(x, e.Index) and x.step is not e.ONE for x in self.index.names)
        if is_tile and any(each.buffer.shape for each in flat if isinstance(each, Declare)):
            return None  # Its buffers are part of a schedule.
        if not (body := expanded(flat, self.index)):
            return None
        arrays = (name for name in names_in(self.body) - defined_in(self.body))
        most = max([_MAX_EXPANDED, *(_size(x) for x in arrays if isinstance(x, Buffer))])
        if any(_size(each.buffer) > most for each in body if isinstance(each, Declare)):
            return None
        if not all(self.is_parallel_in(each) for each in body if isinstance(each, Assign)):
            return None
        return tuple(self.with_axis(each) if isinstance(each, Assign) else each for each in body)

    def is_parallel_in(self, statement: Assign) -> bool:
        return self.index in parallel_axes(statement.but(axes=(self.index, *statement.axes)))

    def has_reuse(self, statement: Assign) -> bool:
        """Whether iterations sum over the same elements, as in a product or a sliding window."""
        serial = tuple(axis for axis in statement.axes if axis not in parallel_axes(statement))
        sums = [(serial, statement.value), *((r.axes, r.value) for r in find(statement, Reduce))]
        for depth, term in sums:
            reads = [read for read in find(term, Read) if not read.buffer.values]
            subscripts = (at for read in reads for at in read.subscripts)
            slides = any(self.index in at.names and at.names & set(depth) for at in subscripts)
            if slides or (depth and reused_factors(reads, [self.index], depth, _MIN_REUSE, trips)):
                return True
        return False

    def walks_columns(self, writes: list[Assign]) -> bool:
        """Whether the long loops inside go down columns, of which each iteration has the next."""
        inner = [axis for node in find(writes, Node) for axis in variables_of(node)]
        long = [axis for axis in inner if trips([axis]) >= _MANY_ITERATIONS]
        votes = 0
        for read in (each for each in find(writes, Read) if not each.names.isdisjoint(long)):
            for at, stride in zip(read.subscripts, strides_of(read.buffer), strict=True):
                if stride is e.ONE and len(read.subscripts) > 1:
                    votes += (
                        -1 if at.names & {*long} else affine(at, [self.index]).step(self.index) == 1
                    )
        return votes > 0 and trips([self.index]) >= _MIN_REUSE

    def with_axis(self, statement: Assign) -> Assign:
        own = self.index.but(name=self.fresh(self.index.label))
        return substitute(statement.but(axes=(self.index, *statement.axes)), {self.index: own})

    def merged(self, statement: Assign) -> Assign | None:
        """The loop around one statement as an axis of it. Its updates keep their order."""
        target, stops = statement.target.buffer, _stops((statement,))
        if target in names_in(stops) or stale_read([self.index], (statement,), self.facts):
            return None
        if not self.is_parallel_in(statement):
            # A statement rounds a narrow target once, and does not tile a sum that it repeats.
            is_rounded = statement.op and statement.value.type is not target.type
            if (is_rounded and not is_exact_update(statement)) or has_loops(statement.value):
                return None
            if self.index in names_in(stops) or has_loops(statement.condition):
                return None
        return self.with_axis(statement)

    def distributed(self) -> Body | None:
        """Loop distribution, to free the statements that no recurrence runs through."""
        flat = forwarded(self.body) or ()
        writes = [each for each in flat if isinstance(each, Assign)]
        if len(writes) == len(flat) == 1:
            return (only,) if (only := self.merged(writes[0])) else None
        if not 1 < len(writes) == len(flat) <= _MAX_STATEMENTS or any(x.axes for x in writes):
            return None
        gains = [self.is_parallel_in(x) or as_update(x) is not None for x in writes]
        if not any(gains) or not self.may_distribute(writes):
            return None
        merged = [self.merged(x) if gain else None for x, gain in zip(writes, gains, strict=True)]
        return tuple(self.pieces(writes, merged)) if any(merged) else None

    def may_distribute(self, writes: list[Assign]) -> bool:
        """Whether no statement depends on what a later one did in an earlier iteration."""
        iterations, changed = Dependences([self.index], tuple(writes)), changed_in(writes)
        accesses = [accesses_in((write,), changed, self.facts) for write in writes]
        return not any(
            iterations.precedes(other, one)
            for earlier, later in combinations(accesses, 2)
            for one in earlier
            for other in later
            if one.buffer is other.buffer and (one.is_write or other.is_write)
        )

    def pieces(self, writes: list[Assign], merged: list[Assign | None]) -> Iterator[Statement]:
        for is_merged, run in groupby(zip(writes, merged, strict=True), lambda x: bool(x[1])):
            statements = tuple(new or old for old, new in run)
            own = self.index.but(name=self.fresh(self.index.label))
            yield from (
                statements if is_merged else [For(own, substitute(statements, {self.index: own}))]
            )


def _stops(body: Body) -> list[e.Expr]:
    return [name.stop for name in defined_in(body) if isinstance(name, e.Index)]


def _size(buffer: Buffer) -> int:
    return points([e.Index("", extent) for extent in buffer.shape])


def _work(node: Node) -> int:
    """Roughly, the points of the largest piece of work in here that threads could share."""
    if isinstance(node, For | If):
        return max(map(_work, (x for x in node.children if isinstance(x, Statement))), default=0)
    if not variables_of(node) and not find(node, Reduce):
        return 0
    if isinstance(node, Assign) and node.axes and not (parallel_axes(node) or as_update(node)):
        return 0
    inner = (x for x in find(node, Node) if x is not node and variables_of(x))
    return trips(variables_of(node)) * max((trips(variables_of(x)) for x in inner), default=1)
