"""Loop fission: chooses the reductions that become statements of their own, to be tiled."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from kachel.ir.bounds import extremes, is_exact
from kachel.ir.expr import TRUE, Cond, Expr, Index, Param, apply, negate, span_of, value_of, within
from kachel.ir.kernel import always_evaluated
from kachel.ir.nodes import Node, find, names_in, substitute
from kachel.ir.program import Block, Buffer, NonZero, Read, Reduce
from kachel.ir.types import Type
from kachel.lowering.analysis.contractions import reused_factors
from kachel.lowering.emit.elements import subscript_bounds

_MIN_SELECTIVITY = 0.2
"""A masked contraction is computed whole if at least this fraction of it is needed."""
_MIN_REUSE = 8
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
    if condition is not TRUE and not _is_dense(condition):
        return
    for part, is_certain in _reductions(value).items():
        used = [axis for axis in axes if axis in part.names]
        boxed = _boxed(part, axes)
        if not boxed or (serial and target in part.names):
            continue
        is_repeated = not part.names.isdisjoint(serial)
        if is_repeated and points(used) > _MAX_UPDATES:
            continue
        is_speculative = not is_certain or boxed is not part or condition is not TRUE
        must_pay = is_speculative or is_repeated
        if must_pay and not reused_factors(boxed.value, used, boxed.axes, _MIN_REUSE, points):
            continue
        if not is_speculative or _cannot_fail(boxed):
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
    """`k in range(i + 1)` as `k in N if k < i + 1`, and likewise `k in range(i, N)`."""
    if names_in([axis.stop for axis in node.axes]).isdisjoint(axes):
        return node
    axis, *others = node.axes
    ends = extremes(axis.stop, axes)
    if others or not ends or node.condition is not TRUE or not all(map(is_exact, ends)):
        return None
    whole = axis.but(stop=ends[1])
    test = apply("lt", whole, axis.stop)
    if not _is_dense(test):
        return None
    first = substitute(node, {axis: whole}).but(condition=test)
    skipped = whole.stop - axis.stop
    if _cannot_fail(first) or node.op.startswith("arg") or not is_exact(skipped):
        return first
    value = substitute(node.value, {axis: whole - skipped})
    return node.but(axes=(whole,), value=value, condition=apply("le", skipped, whole))


def _is_dense(test: Expr) -> bool:
    return not _is_data_dependent(test) and _selectivity(test) >= _MIN_SELECTIVITY


def _cannot_fail(node: Reduce) -> bool:
    tree = node, [axis.stop for axis in node.axes]
    reads = (read for read in find(tree, Read) if read.default is None)
    is_inside = all(within(*bound) is TRUE for read in reads for bound in subscript_bounds(read))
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
