"""Common subexpression elimination across points and statements: a repeated value gets a stage."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, reduce
from itertools import count
from typing import NamedTuple

from kachel.hardware import Hardware
from kachel.ir.expr import Apply, Expr, Index, maximum, minimum, span_of, terms_of
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Load,
    Store,
    always_evaluated,
    indices_of,
    is_in_range,
    loaded,
    map_bodies,
    pointwise,
    strides_of,
    written,
)
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Buffer, If
from kachel.ir.scalars import APPROXIMATE
from kachel.ir.types import Type
from kachel.lowering.analysis.effort import effort, is_tiled, stage_cost
from kachel.lowering.analysis.iteration_counts import operations, size_of, trips, typical
from kachel.lowering.analysis.liveness import movable_buffers
from kachel.lowering.analysis.operands import arrays_in, is_array
from kachel.lowering.transforms.dead_fills import drop_dead_fills

_MAX_NEW_STAGES = 12
_MIN_EFFORT = 3
_MIN_SHARE = 1 / 32
"""Of the operations of a block. A smaller gain is not worth a statement to compile."""
_STAGES_SAVED = 2
"""The gain must be this many times the cost of a stage."""
_MIN_TABLE_REUSE, _MAX_TABLE = 16, 1 << 20
_MAX_GROWTH = 8
"""A stage that one statement reads may be so many times as large as the arrays that it reads."""


class _Function(NamedTuple):
    """A value at each point of a box, computed from arrays as they are after some statement."""

    axes: tuple[Index, ...]
    value: Expr
    version: int


class _Use(NamedTuple):
    """A subscript, with the extent and the stride of its axis."""

    subscript: Expr
    extent: Expr
    stride: float

    @property
    def offset(self) -> int:
        return terms_of(self.subscript)[1]


class _Call(NamedTuple):
    position: int
    value: Expr
    arguments: tuple[Expr, ...]


def store_repeated(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Before:  y[i] = exp(x[i]) + exp(x[i + 1])
    After:   t[p] = exp(x[p]);  y[i] = t[i] + t[i + 1]
    """
    numbers = count()

    def block(body: Body) -> Body:
        body = tuple(
            s if isinstance(s, Generic) or is_tiled(s) else map_bodies(s, block) for s in body
        )
        body = _share_reductions(body)
        least = _MIN_SHARE * operations(body)
        for _ in range(_MAX_NEW_STAGES):
            calls = _calls(body, least)
            gains = {each: _gain(each, own, body, hardware) for each, own in calls.items()}
            for function, call, gain in _invariants(body, hardware):
                calls[function], gains[function] = [call], gain
            best = max(gains, key=gains.__getitem__, default=None)
            if not best or gains[best] <= least:
                break
            body = _staged(body, best, calls[best], f"shared.s{next(numbers)}")
        return body

    body = block(kernel.body)
    return kernel if body == kernel.body else drop_dead_fills(kernel.with_body(body))


def _version(value: object, body: Body, position: int) -> int:
    """The position of the last statement, up to this one, that writes what a value reads."""
    read = loaded(value)
    return next((at for at in range(position, -1, -1) if read & written(body[at : at + 1])), -1)


def _share_reductions(body: Body) -> Body:
    """Value numbering: a reduction that an earlier one has done reads the result of that."""
    movable, done = set(movable_buffers(body)), dict[object, Buffer]()
    writers = Counter(buffer for statement in body for buffer in written([statement]))
    result = list(body)
    for at in range(2, len(body)):
        alloc, fill, update = result[at - 2 : at + 1]
        if not (isinstance(alloc, Alloc) and isinstance(update, Generic) and update.serial):
            continue
        buffer = alloc.buffer
        is_own = buffer in movable and writers[buffer] == 2
        if not (is_own and written([fill]) == written([update]) == {buffer}):
            continue
        axes = [*indices_of(fill), *update.axes]
        plain: dict[Node, Node] = {buffer: buffer.but(name="")}
        plain |= {axis: Index(str(n), axis.stop) for n, axis in enumerate(axes)}
        shape = [
            substitute(s.but(line=0) if isinstance(s, Generic) else s, plain)
            for s in (fill, update)
        ]
        first = done.setdefault((*shape, _version(shape, tuple(result), at)), buffer)
        if first is not buffer:
            rest = substitute(tuple(result[at + 1 :]), {buffer: first})
            return _share_reductions((*result[: at - 2], *rest))
    return body


def _calls(body: Body, least: float) -> dict[_Function, list[_Call]]:
    """The values that may be recomputed at one point of their arrays, and cost `least` in all."""
    alike: dict[int, list[tuple[int, Generic, Expr]]] = {}
    totals = Counter[int]()
    for position, generic in enumerate(body):
        if isinstance(generic, Generic):
            for part, skeleton, work in _candidates(generic):
                alike.setdefault(skeleton, []).append((position, generic, part))
                totals[skeleton] += work
    calls: dict[_Function, list[_Call]] = {}
    for found in (found for skeleton, found in alike.items() if totals[skeleton] >= least):
        for position, generic, part in found:
            may_repeat = len(found) > 1 or not part.names.isdisjoint(generic.serial)
            if may_repeat and (abstract := _abstracted(part, generic)):
                axes, value, arguments = abstract
                function = _Function(axes, value, _version(part, body, position))
                calls.setdefault(function, []).append(_Call(position, part, arguments))
    return calls


def _invariants(body: Body, hardware: Hardware) -> Iterator[tuple[_Function, _Call, int]]:
    """The maths functions that every row would compute again, as a DFT's factors, and the gain.

    A sum's tiles copy those that read an array, and one that only outer loops move is hoisted.
    """
    least = hardware.chooser.threshold("min_table_reuse", _MIN_TABLE_REUSE)
    for position, generic in enumerate(body):
        if not isinstance(generic, Generic) or loaded([axis.stop for axis in generic.axes]):
            continue
        inner, changed = {*generic.serial, *generic.parallel[-1:]}, written([generic])
        tests = (always_evaluated(s.test, Load) for s in generic.body if isinstance(s, If))
        for part in (*_numbers(generic), *(x for test in tests for x in test if x.type.is_float)):
            axes = tuple(axis for axis in generic.axes if axis in part.names)
            reuse = trips(generic.axes) // trips(axes)
            if reuse < least or inner.isdisjoint(axes) or trips(axes) > _MAX_TABLE:
                continue
            calls = (each for each in find(part, Apply) if each.op in APPROXIMATE)
            is_heavy = any(call.names.issuperset(axes) for call in calls)
            is_safe = not find(part, Check) and all(map(is_in_range, find(part, Load)))
            is_pure = is_safe and part.names.isdisjoint(changed)
            is_sized = all(span_of(axis.stop)[0] >= 0 for axis in axes) and len(axes) < len(
                generic.axes
            )
            if is_heavy and is_pure and is_sized and not (generic.serial and arrays_in(part)):
                gain = trips(axes) * (reuse - 1) * effort(part)
                yield _Function(axes, part, position), _Call(position, part, axes), gain


@lru_cache(maxsize=256)
def _numbers(generic: Generic) -> list[Expr]:
    """The parts of its values that are computed at every point that its filter lets through."""
    roots = list[Expr]()
    for statement in generic.body:
        is_filter = isinstance(statement, If) and not arrays_in(statement.test)
        stores = statement.then if isinstance(statement, If) and is_filter else (statement,)
        roots += [store.value for store in stores if isinstance(store, Store)]
    parts = dict.fromkeys(part for root in roots for part in always_evaluated(root, Load))
    return [part for part in parts if part.type not in (Type.BOOL, Type.INDEX)]


@lru_cache(maxsize=256)
def _candidates(generic: Generic) -> list[tuple[Expr, int, int]]:
    """The numbers that come of arrays and cannot fail, each with its skeleton and its instructions.

    A skeleton is a hash that ignores variables and subscripts.
    """

    @cache
    def skeleton(value: Expr) -> int:
        if isinstance(value, Load) or value.is_name:
            return hash(value.buffer) if isinstance(value, Load) and is_array(value) else 0
        operands = [skeleton(child) for child in value.children if isinstance(child, Expr)]
        return hash((getattr(value, "op", None), *operands)) if any(operands) else 0

    changed, points = written([generic]), trips(generic.axes)
    numbers = filter(skeleton, _numbers(generic))
    pure = (p for p in numbers if p.names.isdisjoint(changed) and not find(p, Check))
    found = ((part, effort(part)) for part in pure)
    return [(part, skeleton(part), points * cost) for part, cost in found if cost >= _MIN_EFFORT]


@lru_cache(maxsize=1024)
def _abstracted(
    value: Expr, generic: Generic
) -> tuple[tuple[Index, ...], Expr, tuple[Expr, ...]] | None:
    """A value as a function of its subscripts: the function's axes, its value and the arguments.

    Subscripts that differ by a constant are one argument. The axes keep every load in range.
    None if it holds a weight of a sum: a stage for each term would save next to nothing.
    """
    uses: dict[Expr, list[_Use]] = {}

    def record(use: _Use) -> Expr:
        uses.setdefault(use.subscript - use.offset, []).append(use)
        return use.subscript

    _map_uses(value, generic, record)
    if any(use.stride == math.inf for axis in generic.serial for use in uses.get(axis, ())):
        return None
    axes, arguments = dict[Expr, Index](), dict[Expr, Expr]()
    for base in sorted(uses, key=lambda base: -min(use.stride for use in uses[base])):
        least = min(use.offset for use in uses[base])
        extent = reduce(minimum, (use.extent - (use.offset - least) for use in uses[base]))
        axes[base], arguments[base] = Index(f"p{len(axes)}", maximum(extent, 0)), base + least

    def moved(use: _Use) -> Expr:
        base = use.subscript - use.offset
        return axes[base] + use.subscript - arguments[base]

    return tuple(axes.values()), _map_uses(value, generic, moved), tuple(arguments.values())


def _map_uses(value: Expr, generic: Generic, change: Callable[[_Use], Expr]) -> Expr:
    """Change each moving subscript that is sure to be in range, and each other use of an axis."""
    certain = set(always_evaluated(value))

    def subscript(at: Expr, extent: Expr, stride: Expr) -> Expr:
        if at.names.isdisjoint(generic.axes) or arrays_in(at):
            return rewrite(at, rule)
        return change(_Use(at, extent, typical(stride)))

    def rule(node: Node) -> Node | None:
        if isinstance(node, Load) and is_array(node) and node in certain:
            sides = node.indices, node.buffer.shape, strides_of(node.buffer)
            return Load(node.buffer, tuple(map(subscript, *sides)))
        if isinstance(node, Index) and node in generic.axes:
            return change(_Use(node, node.stop, math.inf))
        return node if node.is_name else None

    return rewrite(value, rule)


def _gain(function: _Function, calls: list[_Call], body: Body, hardware: Hardware) -> int:
    """In instructions. A call counts once along the axes that it does not depend on."""
    points, readers = trips(function.axes), {call.position for call in calls}
    largest = max(size_of(e.buffer) // e.type.bytes for e in arrays_in(function.value))
    if not function.axes or points > largest * (_MAX_GROWTH if len(readers) == 1 else 1):
        return 0
    times = sum(trips(a for a in indices_of(body[at]) if a in call.names) for at, call, _ in calls)
    saved = (times - points) * effort(function.value) - times
    return saved - points * _STAGES_SAVED * stage_cost(hardware) if times > points else 0


def _staged(body: Body, function: _Function, calls: list[_Call], name: str) -> Body:
    own = {axis: axis.but(name=f"{axis.name}.{name}") for axis in function.axes}
    axes, value = tuple(own.values()), substitute(function.value, own)
    buffer = Buffer(name, value.type, tuple(axis.stop for axis in axes))
    result = list(body)
    for position in {call.position for call in calls}:
        reads: dict[Node, Node] = {
            call.value: Load(buffer, call.arguments) for call in calls if call.position == position
        }
        result[position] = rewrite(body[position], reads.get)
    first = body[at := min(call.position for call in calls)]
    assert isinstance(first, Generic)
    result[at:at] = Alloc(buffer), pointwise(axes, Store(buffer, axes, value), first.line)
    return tuple(result)
