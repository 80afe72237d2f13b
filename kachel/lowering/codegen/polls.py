"""Insert polls, at which a long kernel can be interrupted, or can stop after a fault.

Each thread counts the work that it does, in rough operations, and polls when it has done
`MAX_WORK`. The counting is kept out of inner loops, and a kernel that is sure to be short has none.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from kachel.ir.expr import Apply, Index, ceil_div, known, span_of
from kachel.ir.kernel import Kernel, Lanes, Load, Once, Poll, Store
from kachel.ir.nodes import Node, find, substitute
from kachel.ir.program import Body, For, If, Parallel, Statement
from kachel.ir.scalars import APPROXIMATE
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.codegen.lanes import inner_bodies

MAX_WORK = 1 << 23
"""Roughly a millisecond of arithmetic, or a fifth of a second if every access misses the caches."""
_SMALL_WORK = 1 << 13
"""Up to this, an upper bound may stand for the real work without causing too many polls."""
_HEAVY_BODY = 1 << 10
"""With this much work in an iteration, the cost of counting it is negligible."""
_LOOSE_BOUND = 16
"""A bound on a loop's length is of no use if it is over this many times the typical length."""
_ACCESS_WORK, _LIBRARY_WORK = 4, 64
_LIBRARY_CALLS = APPROXIMATE | {"powf", "arith.remf"}


class _Counted(NamedTuple):
    """Statements with their polls, and upper bounds on their work."""

    body: Body
    total: int
    uncounted: int
    """The part of `total` that the enclosing code must count."""


def insert_polls(kernel: Kernel) -> Kernel:
    """A loop that may be long, and has a light body, is strip-mined.

    Before:  for z in range(n): ...
    After:   for zs in tiles(range(n), size=2**19): (for z in zs: ...); poll(16 * len(zs))
    """
    body = list(_with_polls(tuple(s for s in kernel.body if not isinstance(s, Once))))
    for at, statement in enumerate(kernel.body):
        if isinstance(statement, Once):  # It becomes a function of its own, with its own count.
            body.insert(at, Once(_with_polls(statement.body)))
    return kernel.with_body(body)


def _with_polls(body: Body) -> Body:
    counted = _block(body)
    return counted.body if counted.total > MAX_WORK else body


def _block(body: Body) -> _Counted:
    loops = set(filter(_has_loop, body))
    total = uncounted = 1 + sum(map(_work_of, find([s for s in body if s not in loops], Node)))
    result: list[Statement] = []
    for statement in body:
        if statement not in loops:
            result.append(statement)
            continue
        part = _statement(statement)
        if uncounted + part.uncounted > MAX_WORK:
            result.append(Poll(uncounted))
            uncounted = 0
        result += part.body
        total, uncounted = total + part.total, uncounted + part.uncounted
    return _Counted(tuple(result), total, uncounted)


def _statement(statement: Statement) -> _Counted:
    match statement:
        case For():
            return _loop(statement)
        case Parallel():
            return _parallel(statement)
        case If():
            return _branch(statement)
        case Lanes():
            inner = _block(statement.body)
            return inner._replace(body=(statement.but(body=inner.body),))
    raise AssertionError(statement)


def _branch(statement: If) -> _Counted:
    arms = [_block(statement.then), _block(statement.otherwise)]
    if find(statement.test, Load):  # A long arm may be taken rarely, so it counts for itself.
        arms = [_counting_itself(arm) if arm.uncounted > _SMALL_WORK else arm for arm in arms]
    (then, otherwise), totals, uncounted = zip(*arms, strict=True)
    return _Counted((If(statement.test, then, otherwise),), max(totals), max(uncounted))


def _parallel(loop: Parallel) -> _Counted:
    task = _block(loop.body)
    total = task.total * math.prod(map(_max_trips, loop.indices))
    if total <= MAX_WORK:
        return _Counted((loop,), total, total)
    # Each worker starts a count of its own, and what is left of that is lost.
    return _Counted((loop.but(body=_counting_itself(task).body),), total, MAX_WORK // 4)


def _loop(loop: For) -> _Counted:
    inner, index = _block(loop.body), loop.index
    trips, work, step = _max_trips(index), inner.uncounted, known(index.step)
    loop, total = loop.but(body=inner.body), trips * inner.total
    if trips * work <= (MAX_WORK if _has_tight_bound(loop) else _SMALL_WORK):
        return _Counted((loop,), total, trips * work)
    if work >= _HEAVY_BODY or not step:
        return _Counted((loop.but(body=_counting_itself(inner).body),), total, 1)
    if trips * work <= MAX_WORK:
        return _Counted((loop, Poll(work, step)), total, 1)
    strip, part = strip_mine(loop, 1 << ((MAX_WORK // work).bit_length() - 1), "strip")
    return _Counted((For(strip, (part, Poll(work, step)), loop.running),), total, 1)


def strip_mine(loop: For, trips: int, suffix: str) -> tuple[Index, For]:
    """A variable that steps over strips of so many iterations, and the loop over one strip."""
    index = loop.index
    strip = Index(f"{index.name}.{suffix}", index.stop, index.step * trips)
    within = Index(index.name, strip.length, index.step)
    return strip, For(within, substitute(loop.body, {index: strip + within}), loop.running)


def _counting_itself(block: _Counted) -> _Counted:
    return _Counted((Poll(block.uncounted), *block.body), block.total, 1)


def _has_loop(statement: Statement) -> bool:
    return isinstance(statement, For | Parallel) or any(
        _has_loop(inner) for body in inner_bodies(statement) for inner in body
    )


def _work_of(node: Node) -> int:
    if isinstance(node, Apply) and node.op.removeprefix("math.") in _LIBRARY_CALLS:
        return _LIBRARY_WORK
    return _ACCESS_WORK if isinstance(node, Load | Store) and node.indices else 1


def _max_trips(index: Index) -> int:
    stop, step = span_of(index.stop)[1], span_of(index.step)[0]
    return max(1, ceil_div(stop, max(1, step)))


def _has_tight_bound(loop: For) -> bool:
    stop = loop.index.stop
    is_by_data = loop.running or find(stop, Load)
    return not is_by_data and span_of(stop)[1] <= _LOOSE_BOUND * typical(stop)
