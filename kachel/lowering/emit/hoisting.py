"""Loop fission: chooses the reductions that become statements of their own, to be tiled."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from kachel.ir.affine import affine
from kachel.ir.bounds import extremes, is_exact
from kachel.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Cond,
    Expr,
    Index,
    Param,
    cond,
    negate,
    span_of,
    value_of,
    within,
)
from kachel.ir.kernel import always_evaluated
from kachel.ir.nodes import Node, find, names_in, substitute
from kachel.ir.program import Assign, Block, Buffer, NonZero, Read, Reduce
from kachel.ir.types import Type
from kachel.lowering.analysis.contractions import reused_factors

_MIN_SELECTIVITY = 0.2
"""A masked contraction is computed whole if at least this fraction of it is needed."""
MIN_REUSE = 8
_MAX_UPDATES = 1 << 24
_SAMPLES = 64


def hoisted(
    value: Expr,
    axes: tuple[Index, ...],
    serial: tuple[Index, ...],
    target: Buffer | None,
    condition: Expr = TRUE,
) -> Iterator[tuple[Reduce, Reduce]]:
    """Each reduction to hoist, with an equal one whose range does not depend on `axes`.

    The statement may update one element of `target` repeatedly along its `serial` axes.
    `condition` is its filter. One that reads data may pass few points, so nothing is hoisted then.
    """
    if condition is not TRUE and not is_dense(condition):
        return
    for part, is_certain in _reductions(value).items():
        used = [axis for axis in axes if axis in part.names]
        boxed = _boxed(part, axes)
        if not boxed or (serial and target in part.names):
            continue
        is_repeated = not part.names.isdisjoint(serial)
        if is_repeated and points(used) > _MAX_UPDATES:
            continue
        is_speculative = not is_certain or condition is not TRUE
        must_pay = is_speculative or is_repeated or boxed is not part
        if must_pay and not reused_factors(boxed.value, used, boxed.axes, MIN_REUSE, points):
            continue
        if not is_speculative or cannot_fail(boxed):
            yield part, boxed


def _reductions(value: Expr) -> dict[Reduce, bool]:
    """True for those that are always evaluated, and False for those in a likely branch."""
    parts = always_evaluated(value, (Reduce, Block))
    likely: dict[Reduce, bool] = {}
    for choice in (part for part in parts if isinstance(part, Cond)):
        for arm, test in (choice.then, choice.test), (choice.otherwise, negate(choice.test)):
            found = [p for p in always_evaluated(arm, (Reduce, Block)) if isinstance(p, Reduce)]
            if found and _selectivity(test) >= _MIN_SELECTIVITY:
                likely |= dict.fromkeys(found, False)
    return likely | {part: True for part in parts if isinstance(part, Reduce)}


def _boxed(node: Reduce, axes: tuple[Index, ...]) -> Reduce | None:
    """`k in range(i + 1)` as `k in N if k < i + 1`, and likewise any other moving range."""
    if names_in([axis.stop for axis in node.axes]).isdisjoint(axes):
        return node
    axis, *others = node.axes
    choices = []
    for whole, own, mask in () if others else fixed_ranges(axis, axes, node.value):
        value, condition = substitute((node.value, node.condition), {axis: own})
        start = (node.start or ZERO) + own - whole if node.op.startswith("arg") else None
        choices += [Reduce(node.op, (whole,), value, cond(mask, condition, FALSE), start)]
    dense = (choice for choice in choices if is_dense(choice.condition))
    return min(dense, key=lambda each: (not cannot_fail(each), points(each.axes)), default=None)


def fixed_ranges(
    axis: Index, outer: tuple[Index, ...], uses: object
) -> Iterator[tuple[Index, Expr, Expr]]:
    """Ways to run `axis` over the union of its ranges, in the same order.

    Each is a new variable, the value of `axis` in terms of that, and the test that it is in range.
    Variables count from 0, so the `j` of `range(i, M)` appears in subscripts as `i + axis`. Any
    subscript in `uses` may thus show where the range starts.
    """
    inner = [index for reduction in find(uses, Reduce) for index in reduction.axes]
    forms = (affine(at, [axis]) for read in find(uses, Read) for at in read.subscripts)
    bases = (form.base for form in forms if form.step(axis) == 1 and not find(form.base, Read))
    for start in dict.fromkeys([*(base for base in bases if base.names.isdisjoint(inner)), ZERO]):
        starts, stops = extremes(start, outer), extremes(start + axis.stop, outer)
        if starts and stops:
            whole = axis.but(stop=stops[1] - starts[0])
            own = whole + starts[0] - start
            if all(map(is_exact, (start, axis.stop, *starts, *stops, whole.stop, own))):
                yield whole, own, within(own, ZERO, axis.stop)


def is_dense(test: Expr) -> bool:
    """Whether a test of indices alone holds often enough to compute what it skips."""
    return not _is_data_dependent(test) and _selectivity(test) >= _MIN_SELECTIVITY


def cannot_fail(node: Reduce | Assign) -> bool:
    """Whether it may be evaluated at any point of its axes."""
    tree = node, [axis.stop for axis in node.axes]
    is_inside = all(read.default or read.is_inside is TRUE for read in find(tree, Read))
    is_ragged = any(_is_data_dependent(axis.stop) for r in find(node, Reduce) for axis in r.axes)
    return is_inside and not is_ragged and not find(tree, NonZero) and not find(tree, Block)


def points(axes: Sequence[Index]) -> int:
    """An upper bound on the size of an iteration space."""
    return math.prod(span_of(axis.stop)[1] for axis in axes)


def _is_data_dependent(value: Node) -> bool:
    """Whether a value, or the range of a variable in it, reads memory, loops or can fail."""
    tree = [value, *(name.stop for name in value.names if isinstance(name, Index))]
    return any(find(tree, kind) for kind in (Read, Reduce, Block, NonZero))


def _selectivity(test: Expr) -> float:
    """How often a test holds, by sampling with dynamic sizes at their largest. 0.5 if unknown."""
    params = [name for name in test.names if isinstance(name, Param)]
    variables = [name for name in test.names if isinstance(name, Index)]
    parts = find([test, *(variable.stop for variable in variables)], Expr)
    if _is_data_dependent(test) or any(part.type not in (Type.INDEX, Type.BOOL) for part in parts):
        return 0.5
    sampler, held = random.Random(0), 0
    for _ in range(_SAMPLES):
        values: dict[Any, Any] = {param: span_of(param)[1] for param in params}
        for variable in sorted(variables, key=lambda name: (name.depth, name.name)):
            values[variable] = sampler.randrange(max(1, int(value_of(variable.stop, values))))
        held += bool(value_of(test, values))
    return held / _SAMPLES
