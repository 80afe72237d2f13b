"""Split an axis into whole register tiles and remainders, and peel its start for alignment."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from kachel.hardware.chooser import Chooser
from kachel.ir import bounds
from kachel.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Index,
    Sum,
    apply,
    ceil_div,
    index,
    known,
    maximum,
    minimum,
    span_of,
    terms_of,
)
from kachel.ir.kernel import Group, accesses, address
from kachel.ir.nodes import find
from kachel.ir.program import Body, For, If
from kachel.ir.types import Type

_MAX_CASES = 3
_VECTORS_WORTH_A_HEAD = 12
_ACCESSES_WORTH_A_HEAD = 3


def cover(
    stop: Expr, step: int, lanes: int, piece: Callable[[Expr, Expr], Body], name: Callable[[], str]
) -> Body:
    """`piece(start, length)` gives the code for one tile, and `name()` names a loop.

    Every length is a constant, but that of a last vector whose axis is known only at run time.
    `lanes` is 1 unless this is the vector axis.
    """

    def repeat(start: Expr, times: Expr, size: int, *, ends: bool = False) -> Body:
        most = span_of(times)[1]
        if most <= 0:
            return ()
        number = Index(name(), times)
        first = start if most == 1 else start + number * size
        body = piece(first, minimum(size, stop - first) if ends else index(size))
        return when(apply("lt", ZERO, times), body) if most == 1 else (For(number, body),)

    cases = {case for case in _possible_values(stop) if case > 0}
    if cases and max(cases) <= step > 1:
        return _switch(stop, {case: piece(ZERO, index(case)) for case in cases})
    body, left = repeat(ZERO, stop // step, step), maximum(stop, 0) % step
    if cases:
        lefts = {case % step for case in cases} - {0}
        return body + _switch(left, {n: piece(stop - n, index(n)) for n in sorted(lefts)})
    if lanes > 1:
        return body + repeat(stop - left, ceil_div(left, lanes), lanes, ends=True)
    for shift in reversed(range((step - 1).bit_length())):
        body += repeat(stop - left, left // (1 << shift), 1 << shift)
        left %= 1 << shift
    return body


def peel_count(members: Group, axis: Index, lanes: int, chooser: Chooser) -> int:
    """The iterations to peel, so that most vector accesses of a stencil are aligned."""
    shortest = chooser.threshold("vectors_worth_a_head", _VECTORS_WORTH_A_HEAD) * lanes
    if (known(axis.stop) or 0) < max(shortest, lanes + 1) or any(
        member.serial for member in members
    ):
        return 0
    heads: Counter[int] = Counter()
    for element in accesses(members):
        terms, offset = terms_of(address(element))
        if [item for item in terms if item[1] % lanes] == [(axis, 1)]:
            heads[-offset % lanes] += 1
    head = max(heads, key=heads.__getitem__, default=0)
    least_gain = chooser.threshold("accesses_worth_a_head", _ACCESSES_WORTH_A_HEAD)
    return head if heads[head] - heads[0] >= least_gain else 0


def when(test: Expr, body: Body) -> Body:
    return body if test is TRUE else (If(test, body),)


def _switch(value: Expr, cases: dict[int, Body]) -> Body:
    result: Body = ()
    for case, body in sorted(cases.items()):
        test = apply("eq", value, index(case))
        result = body if test is TRUE else (If(test, body, result),)
    return result


def _possible_values(value: Expr) -> set[int]:
    """The values that an extent can take, or none unless they are few.

    A tile of a known axis is either whole or the last.
    """
    result: set[int] = set()
    match value:
        case Const():
            result = {int(value.value)}
        case Apply("min", (Const(), _)):
            tile = next((i for i in find(value, Index) if i.length is value), None)
            if tile and (step := known(tile.step)):
                stops = _possible_values(tile.stop)
                result = {min(stop, step) for stop in stops}
                result |= {stop % step or step for stop in stops if stop > 0}
        case Apply("floordiv" | "mod" | "max" as op, (left, Const() as right), Type.INDEX):
            result = {known(apply(op, index(each), right)) or 0 for each in _possible_values(left)}
        case Sum(((term, factor),), offset):
            result = {each * factor + offset for each in _possible_values(term)}
    low, high = span_of(value)
    if not result and high - max(low, 1) < _MAX_CASES and bounds.at_most(ONE, value):
        result = set(range(max(low, 1), high + 1))
    return result if len(result) <= _MAX_CASES else set()
