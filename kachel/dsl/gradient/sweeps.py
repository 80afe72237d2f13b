"""The two sweeps of reverse mode, over statements and control flow.

A block runs forward, and then the adjoints of its statements run in reverse order. The body of a
loop or a branch runs forward again just before its adjoint, so its buffers exist for one iteration
at a time. Only what a loop carries from step to step is kept for every step.

This saves and recomputes everything that could matter. `tidy.py` then removes what does not.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kachel.dsl.gradient import loops, terms
from kachel.dsl.gradient.checkpoints import (
    Checkpoint,
    Steps,
    checkpoints,
    is_written_once,
    worth_taping,
)
from kachel.dsl.gradient.pullback import pull_back
from kachel.dsl.gradient.sharing import with_shared_factors
from kachel.dsl.gradient.terms import Guard, Names, assign, element, tests_of
from kachel.dsl.gradient.transpose import transposed
from kachel.ir import expr as e
from kachel.ir.dependences import Facts, changed_in, defined_in
from kachel.ir.expr import Expr, Index
from kachel.ir.nodes import find, replaced, substitute
from kachel.ir.program import (
    Assign,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Parallel,
    Read,
    Reduce,
    Statement,
    expand_statements,
)
from kachel.ir.types import Type

_Terms = tuple[tuple[Index, ...], Guard, Expr]
Final = frozenset[Buffer]
"""Buffers that hold their last values already, which serve every read. They are not written."""


@dataclass
class Sweeps:
    names: Names
    active: set[Buffer]
    masked: set[Buffer]
    adjoints: dict[Buffer, Buffer]
    """It starts with those of the op's inputs and outputs."""
    written_once: set[Buffer]
    facts: Facts

    def both(self, body: Body, final: Final = frozenset()) -> Body:
        """What the block writes is left undefined."""
        forward: list[Statement] = []
        backward: list[Body] = []
        own = [node.buffer for node in body if isinstance(node, Declare)]
        for buffer in own:
            is_plain = all(x.op is None for x in find(body, Assign) if x.target.buffer is buffer)
            if is_plain and is_written_once(body, buffer):
                self.written_once.add(buffer)
            if buffer in self.active and buffer not in self.adjoints:
                adjoint = self.names.like(buffer, f"grad_{buffer.label}")
                self.adjoints[buffer] = adjoint.but(type=buffer.type.wide)
        needed: set[Buffer] = set()
        untouched: dict[Buffer, Declare] = {}
        for node in body:
            if isinstance(node, Declare):
                if node.buffer not in final:
                    forward.append(node)
                    untouched |= {} if terms.has_data(node.fill) else {node.buffer: node}
                continue
            kept = self._checkpoints((node,), needed, final)
            new = [untouched.pop(x) for x in list(untouched) if x in changed_in(node)]
            ahead, back = self._statement(node, new, final)
            forward += *_saves(kept), *ahead
            backward.append((*back, *(each.restore for each in kept)))
            needed |= terms.buffers_in(node) if back or kept else set()
        zeros = [terms.zeros(self.adjoints[buffer]) for buffer in own if buffer in self.active]
        return *forward, *zeros, *(each for part in reversed(backward) for each in part)

    def _checkpoints(
        self, body: Body, needed: set[Buffer], final: Final, steps: Steps | None = None
    ) -> list[Checkpoint]:
        written = changed_in(body) - defined_in(body) - final - self.written_once
        ordered = sorted(written & needed, key=lambda buffer: buffer.name)
        return [each for x in ordered for each in checkpoints(body, x, self.names, steps)]

    def _statement(self, node: Statement, new: list[Declare], final: Final) -> tuple[Body, Body]:
        """Its part of each sweep. The second starts from the state that the first leaves.

        It is the first to write the `new` buffers.
        """
        plain = _without((node,), final)
        if self.active.isdisjoint(changed_in(node) - defined_in(node)):
            return plain, ()
        if isinstance(node, Assign) and _extreme_of(node):
            return self._extreme(node, plain)
        if isinstance(node, Assign):
            return plain, self._adjoint(node, final)
        if isinstance(node, For) and node.running:
            return self._until_break(node, final)
        if isinstance(node, For) and not loops.has_independent_steps(node):
            return self._recurrence(node, node.index.stop, final)
        again: Statement
        if isinstance(node, If):
            again = If(node.test, self.both(node.then, final), self.both(node.otherwise, final))
        else:
            assert isinstance(node, For | Parallel)
            again = node.but(body=self.both(node.body, final))
        # Running again into buffers of its own leaves the first run dead, unless others need it.
        twins = {x.buffer: self.names.like(x.buffer) for x in new if x.buffer.shape}
        kept = self._checkpoints((node,), terms.read_by(node) - twins.keys(), final)
        rerun = substitute((*(x for x in new if x.buffer in twins), again), twins)
        return (*_saves(kept), *plain), (*(each.restore for each in kept), *rerun)

    def _recurrence(self, loop: For, count: Expr, final: Final) -> tuple[Body, Body]:
        """The first `count` steps of a loop that carries state.

        Before:  for t in L: h = f(h, x[t])
        After:   for t in L: (tape[t] = h;  h = f(h, x[t]));  for t in reversed(L): h = tape[t]; ...
        """
        index, state = loop.index, terms.read_by(loop.body) & changed_in(loop.body)
        assert index.step is e.ONE
        state -= defined_in(loop.body)
        settled = final | {buffer for buffer in state if is_written_once((loop,), buffer)}
        tapes = self._checkpoints(loop.body, state, settled, (index, count))
        costly = worth_taping(loop.body, index)
        results = [x for y in costly for x in checkpoints(loop.body, y, self.names, (index, count))]
        forward = (
            *(tape.save for tape in tapes),
            *_without(loop.body, final),
            *(tape.save for tape in results),
        )
        tapes, settled = tapes + results, settled | {*costly}
        whole = [tape.restore.target.buffer for tape in tapes if tape.is_whole]
        backward = (
            *map(terms.zeros, whole),
            *(tape.restore for tape in tapes),
            *self.both(loop.body, settled),
            *(tape.restore for tape in tapes if not tape.is_whole),
        )
        backward = substitute(backward, {buffer: self.names.like(buffer) for buffer in whole})
        up, down = (Index(self.names(index.label), count) for _ in range(2))
        return (
            (*(tape.declare for tape in tapes), For(up, substitute(forward, {index: up}))),
            (For(down, substitute(backward, {index: count - 1 - down})),),
        )

    def _until_break(self, loop: For, final: Final) -> tuple[Body, Body]:
        """Run it once to count its steps, so that no more than those are kept."""
        loops.require_bound(loop)
        count = element(Buffer(self.names("steps"), Type.INDEX, ()))
        kept = self._checkpoints((loop,), changed_in(loop), final)
        counted = loop.but(body=(assign((), count, e.ONE, op="add"), *_without(loop.body, final)))
        ahead, back = self._recurrence(loop, e.minimum(count, loop.index.stop), final)
        trial = terms.zeros(count.buffer), *_saves(kept), counted
        return (*trial, *(each.restore for each in kept), *ahead), back

    def _adjoint(self, node: Assign, final: Final) -> Body:
        own = element(self.adjoints[node.target.buffer], node.target.subscripts)
        cleared = node.but(target=own, value=e.const(0, own.type))
        is_cleared = node.op is None and node.target.buffer not in self.written_once
        has_result = not node.op and (node.target.buffer in final or terms.covers_target(node))
        result = node.target if has_result else None
        return *self._updates(node, _terms_of(node), own, result), *[cleared] * is_cleared

    def _updates(
        self, node: Assign, parts: _Terms, grad: Expr, result: Read | None = None
    ) -> Iterator[Statement]:
        """Those of the adjoints of what a term reads. `result` has the statement's value."""
        axes, guard, term = parts
        is_contraction = isinstance(node.value, Reduce) and _is_product(term)
        is_masked = node.target.buffer in self.masked and not is_contraction
        grad, updates = e.cast(grad, term.type.wide), []
        for read, (tests, share) in pull_back(term, grad, self.active):
            value = _with_strong_zero(share, grad) if is_masked else share
            adjoint = element(self.adjoints[read.buffer], read.subscripts)
            update = assign(axes, adjoint, value, (*guard, *tests), "add", node.where)
            is_reused = result and term is node.value and not isinstance(term, Read)
            updates.append(replaced(update, term, result) if result and is_reused else update)
        if term is node.value:
            stages, updates = with_shared_factors(node, updates, self.names)
            yield from stages
        yield from (transposed(update, self.names, self.facts) for update in updates)

    def _extreme(self, node: Assign, plain: Body) -> tuple[Body, Body]:
        """The adjoint of a maximum is split evenly among the values that attain it."""
        names, buffer, op = self.names, node.target.buffer, _extreme_of(node)
        adjoint, old = self.adjoints[buffer], names.like(buffer, f"{buffer.label}_before")
        ties, shares = names.like(adjoint, "ties"), names.like(adjoint, "share")
        zero, one = e.const(0, adjoint.type), e.const(1, adjoint.type)

        def attains(value: Expr, result: Expr) -> Expr:
            pair = [e.cast(x, value.type.wide) for x in (e.cast(value, result.type), result)]
            return e.negate(e.apply("lt", *(pair if op == "max" else pair[::-1])))

        axes, guard, term = _terms_of(node)
        guard += (attains(term, node.target),)
        points, at = names.everywhere(buffer)
        # In an update, the old element is one of the values.
        stays = attains(element(old, at), element(buffer, at)) if node.op else e.FALSE
        count = assign(axes, element(ties, node.target.subscripts), one, guard, "add")
        share = terms.over(element(adjoint, at), e.apply("max", element(ties, at), one))
        return (terms.zeros(old), names.copy(old, buffer), *plain), (
            terms.zeros(ties),
            assign(points, element(ties, at), e.cond(stays, one, zero)),
            transposed(count, names, self.facts),
            terms.zeros(shares),
            assign(points, element(shares, at), share),
            *self._updates(node, (axes, guard, term), element(shares, node.target.subscripts)),
            *[assign(points, element(adjoint, at), e.cond(stays, element(shares, at), zero))]
            * (buffer not in self.written_once),
        )


def _extreme_of(node: Assign) -> str | None:
    op = node.value.op if isinstance(node.value, Reduce) else node.op
    return op if op in ("max", "min") else None


def _terms_of(node: Assign) -> _Terms:
    """The variables, the tests and the term of a statement, with those of its reduction."""
    guard, value = tests_of(node.condition), node.value
    if not isinstance(value, Reduce):
        return node.axes, guard, value
    moved: dict[Index, Index] = {}
    for axis in value.axes:
        # As a statement's, the range is no longer under the filter.
        stop = substitute(axis.stop, moved)
        is_safe = terms.cannot_fail(stop)
        moved[axis] = axis.but(stop=stop if is_safe else e.cond(node.condition, stop, e.ZERO))
    term, test = substitute((value.value, value.condition), moved)
    return (*node.axes, *moved.values()), (*guard, *tests_of(test)), term


def _saves(kept: Sequence[Checkpoint]) -> Iterator[Statement]:
    return (statement for each in kept for statement in (each.declare, each.save))


def _without(body: Body, buffers: Final) -> Body:
    """Without the writes to some buffers."""
    if buffers.isdisjoint(changed_in(body)):
        return body
    return expand_statements(
        body, lambda x: () if isinstance(x, Assign) and x.target.buffer in buffers else None
    )


def _is_product(term: Expr) -> bool:
    above, below = terms.factors_of(term)
    return not below and all(
        isinstance(terms.uncast(x), Read) or not terms.has_data(x) for x in above
    )


def _with_strong_zero(share: Expr, grad: Expr) -> Expr:
    """An element that no branch took has an adjoint of 0. Times an infinite slope, that stays 0."""
    above, below = terms.factors_of(terms.uncast(share))
    if all(isinstance(x, e.Const) or x is grad for x in (*above, *below)):
        return share
    zero = e.const(0, share.type)
    is_unused = e.apply("eq", grad, e.const(0, grad.type))
    return e.cond(e.apply("and", is_unused, e.apply("ne", share, share)), zero, share)
