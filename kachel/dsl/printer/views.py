"""An element as syntax. The bounds of the views that it was read through become slices again.

Before:  x[a + i], with 0 <= i < n        After:  x[a : a + n][i]
"""

from __future__ import annotations

from collections.abc import Callable

from kachel.dsl import make, syntax
from kachel.dsl.checker.values import Tensor
from kachel.dsl.printer.phrases import Phrase
from kachel.dsl.syntax import Syntax
from kachel.ir import expr as e
from kachel.ir.program import Bound, Read

_Slice = tuple[e.Expr, e.Expr, int]


def element(base: Phrase, read: Read, write: Callable[[e.Expr], Syntax]) -> Syntax:
    node, subscripts = base.node, list(read.subscripts)
    if isinstance(base.value, Tensor) and base.value.kind.type.is_complex:
        node = make.member(node, "imag" if subscripts.pop() is e.ONE else "real")
    slices: list[list[_Slice]] = [[] for _ in subscripts]
    for bound in reversed(read.bounds):
        options = [(_slice(subscript, bound), axis) for axis, subscript in enumerate(subscripts)]
        best, axis = min(
            options, key=lambda option: len(option[0][0].names & bound.subscript.names)
        )
        slices[axis].append(best)
        subscripts[axis] = bound.subscript - bound.start
    axes = list(zip(slices, subscripts, strict=True))
    while axes:
        items = [_written(rest[0], write) if rest else write(at) for rest, at in axes]
        node, axes = make.subscript(node, *items), [(rest[1:], at) for rest, at in axes if rest]
    return node


def _slice(subscript: e.Expr, bound: Bound) -> _Slice:
    """The slice in which `subscript` has the place that the bound checks."""
    place = bound.subscript - bound.start
    own, whole = dict(e.terms_of(place)[0]), dict(e.terms_of(subscript)[0])
    steps = (whole.get(term, 0) // factor for term, factor in own.items())
    step = next(filter(None, steps), 1)
    start = subscript - place * step
    return start, start + (bound.stop - bound.start) * step, step


def _written(part: _Slice, write: Callable[[e.Expr], Syntax]) -> Syntax:
    start, stop, step = part
    first = None if start is e.ZERO and step > 0 else write(start)
    end = None if step < 0 and stop is e.index(-1) else write(stop)
    return syntax.Slice(make.NOWHERE, first, end, None if step == 1 else make.number(step))
