"""Which reductions in a statement are computed ahead of it, where they can be tiled."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from typing import Any

from kachel.ir.bounds import extremes, is_exact
from kachel.ir.expr import TRUE, Cond, Expr, Index, Param, apply, negate, span_of, value_of, within
from kachel.ir.kernel import always_evaluated
from kachel.ir.nodes import Node, find, names_in, substitute
from kachel.ir.program import Block, Buffer, NonZero, Read, Reduce
from kachel.ir.types import Type
from kachel.lowering.emit.elements import subscript_bounds

_MIN_SHARE = 0.2
"""Tiling a contraction is worth computing several times as much of it as is needed."""
_MIN_TERMS = 8
_MAX_UPDATES = 1 << 24
_SAMPLES = 64


def hoisted(
    value: Expr,
    axes: tuple[Index, ...],
    serial: tuple[Index, ...],
    target: Buffer | None,
    condition: Expr = TRUE,
) -> Iterator[tuple[Reduce, Reduce]]:
    """Each such reduction, with one that has the same value and a range that `axes` do not change.

    The statement may hit one element of `target` again and again along its `serial` axes.
    `condition` is its filter. One that reads data may pass few points, so nothing is hoisted then.
    """
    if condition is not TRUE and (_is_unpredictable(condition) or _share(condition) < _MIN_SHARE):
        return
    for part, is_certain in _reductions(value):
        used = [axis for axis in axes if axis in part.names]
        boxed = part if _is_box(part, axes) else _boxed(part, axes)
        if not boxed or (serial and target in part.names):
            continue
        is_repeated = not part.names.isdisjoint(serial)
        if is_repeated and _points(used) > _MAX_UPDATES:
            continue
        is_more = not is_certain or boxed is not part or condition is not TRUE
        if (is_more or is_repeated) and not _gains_from_tiles(boxed, used):
            continue
        if not is_more or _cannot_fail(boxed):
            yield part, boxed


def _reductions(value: Expr) -> Iterator[tuple[Reduce, bool]]:
    """Those that are surely evaluated, which are flagged, and those in an arm that often is."""
    parts = always_evaluated(value, (Reduce, Block))
    certain = [part for part in parts if isinstance(part, Reduce)]
    likely: dict[Reduce, bool] = {}
    for choice in (part for part in parts if isinstance(part, Cond)):
        for arm, test in (choice.then, choice.test), (choice.otherwise, negate(choice.test)):
            found = [p for p in always_evaluated(arm, (Reduce, Block)) if isinstance(p, Reduce)]
            if found and _share(test) >= _MIN_SHARE:
                likely |= dict.fromkeys(found, False)
    return iter((likely | dict.fromkeys(certain, True)).items())


def _is_box(node: Reduce, axes: tuple[Index, ...]) -> bool:
    return names_in([axis.stop for axis in node.axes]).isdisjoint(axes)


def _boxed(node: Reduce, axes: tuple[Index, ...]) -> Reduce | None:
    """`k in range(i + 1)` as `k in N if k < i + 1`, and likewise `k in range(i, N)`."""
    axis, *others = node.axes
    ends = extremes(axis.stop, axes)
    if others or not ends or node.condition is not TRUE or not all(map(is_exact, ends)):
        return None
    whole = axis.but(stop=ends[1])
    test = apply("lt", whole, axis.stop)
    is_dense = not _is_unpredictable(test) and _share(test) >= _MIN_SHARE
    if not is_dense:
        return None
    first = substitute(node, {axis: whole}).but(condition=test)
    skipped = whole.stop - axis.stop
    if _cannot_fail(first) or node.op.startswith("arg") or not is_exact(skipped):
        return first
    value = substitute(node.value, {axis: whole - skipped})
    return node.but(axes=(whole,), value=value, condition=apply("le", skipped, whole))


def _gains_from_tiles(node: Reduce, axes: list[Index]) -> bool:
    """Whether it is long, and uses the elements of some factor for several results."""
    reads = (read for read in find(node.value, Read) if not read.names.isdisjoint(node.axes))
    reuses = (_points([a for a in axes if a not in read.names]) for read in reads)
    return _points(list(node.axes)) >= _MIN_TERMS and max(reuses, default=0) >= _MIN_TERMS


def _cannot_fail(node: Reduce) -> bool:
    tree = node, [axis.stop for axis in node.axes]
    reads = (read for read in find(tree, Read) if read.default is None)
    is_inside = all(within(*bound) is TRUE for read in reads for bound in subscript_bounds(read))
    has_fixed_range = not any(
        _is_unpredictable(axis.stop) for r in find(node, Reduce) for axis in r.axes
    )
    return is_inside and has_fixed_range and not find(tree, NonZero) and not find(tree, Block)


def _points(axes: list[Index]) -> int:
    return math.prod(span_of(axis.stop)[1] for axis in axes)


def _is_unpredictable(value: Node) -> bool:
    """Whether a value, or the range of a variable in it, reads memory, loops or can fail."""
    tree = [value, *(name.stop for name in value.names if isinstance(name, Index))]
    return any(find(tree, kind) for kind in (Read, Reduce, Block, NonZero))


def _share(test: Expr) -> float:
    """How often a test on indices holds, with dynamic sizes at their largest. Or else a guess."""
    params = [name for name in test.names if isinstance(name, Param)]
    variables = [name for name in test.names if isinstance(name, Index)]
    parts = find([test, *(variable.stop for variable in variables)], Expr)
    if _is_unpredictable(test) or any(part.type not in (Type.INDEX, Type.BOOL) for part in parts):
        return 0.5
    chooser, held = random.Random(0), 0
    for _ in range(_SAMPLES):
        values: dict[Any, Any] = {param: span_of(param)[1] for param in params}
        for variable in sorted(variables, key=lambda name: (name.depth, name.name)):
            values[variable] = chooser.randrange(max(1, int(value_of(variable.stop, values))))
        held += bool(value_of(test, values))
    return held / _SAMPLES
