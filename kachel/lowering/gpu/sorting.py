"""Run an indexed update on the whole GPU, and still in input order: sort its points by row."""

from __future__ import annotations

from dataclasses import replace
from itertools import count

from kachel.hardware import Gpu
from kachel.ir import bounds
from kachel.ir.expr import (
    TRUE,
    ZERO,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    ceil_div,
    cond,
    index,
    linear,
    minimum,
    span_of,
)
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Load,
    Store,
    accesses,
    groups,
    loops,
    map_bodies,
    put,
    redirect,
    unchecked,
    written,
)
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.gpu.atomics import by_atomics
from kachel.lowering.gpu.axes import at_each_point
from kachel.lowering.gpu.cost_record import COSTS
from kachel.lowering.gpu.formulas import is_known_to_host
from kachel.lowering.gpu.radix import RadixSort
from kachel.lowering.transforms.indexed_update import IndexedUpdate, as_index, as_update

_BITS_A_STEP = 2


def sort_updates(kernel: Kernel, gpu: Gpu) -> Kernel:
    """Most updates of integers need no order, and are atomic instead.

    Before:  for p in order: y[ids[p], c] += v[p, c]
    After:   points = sorted by ids;  generic row, c: for p in its points: y[row, c] += v[p, c]
    """
    numbers = count()

    def block(body: Body) -> Body:
        result: list[Statement] = []
        for item in groups(body):
            if not isinstance(item, tuple):
                result.append(item if isinstance(item, Parallel) else map_bodies(item, block))
                continue
            update = as_update(item[0], f"s{next(numbers)}") if len(item) == 1 else None
            if update and (launch := by_atomics(update.generic, gpu, update.suffix)):
                result.append(launch)
            elif update and _is_worth_sorting(update, gpu):
                result += _sorted(update, result, gpu)
            else:
                result += item
        return tuple(result)

    return kernel.with_body(block(kernel.body))


def _is_worth_sorting(update: IndexedUpdate, gpu: Gpu) -> bool:
    """Without a sort, each column has one thread, which waits for memory at every point."""
    is_long = typical(update.points) * gpu.latency > COSTS.min_sorted_work * gpu.launch
    return is_known_to_host(update.points, update.rows) and is_long and typical(update.rows) > 0


def _sorted(update: IndexedUpdate, before: list[Statement], gpu: Gpu) -> Body:
    """If the last statement `before` it fills the target, that is removed and fused in.

    Many points are sorted in batches, in order, which bounds the scratch memory. Each batch sweeps
    the target, so it has at least as many points as that has rows.
    """
    size = max(gpu.launch * COSTS.sort_batch, typical(update.rows))
    if not update.batch and span_of(update.points)[1] > size:
        batch = update.index("batch", update.points, size)
        return (For(batch, _sorted(replace(update, batch=batch), [], gpu)),)
    radix = RadixSort(update, gpu)
    starts = radix.array("starts", update.rows + 1)
    sort = tuple(radix.statements(lambda point: _key(update, point)))
    search, run = _search(update, starts, radix), _run(update, starts, radix, before)
    return *sort, Alloc(starts), search, run


def _key(update: IndexedUpdate, point: Expr) -> tuple[Body, Expr]:
    """Its row. A point that is filtered out or out of range sorts last, and raises here."""
    row, find_row = update.let("row", _filtered(update, point))
    is_lost = apply("lt", row, ZERO)
    _, evaluate = update.let("subscripts", linear((at, 1) for at in update.store.indices))
    instead: dict[Node, Node] = {update.store: If(TRUE, evaluate)}
    dry = rewrite(update.generic.body, instead.get)
    body = replace(update, generic=update.generic.but(body=dry)).statements(point)
    statements = (*find_row, If(is_lost, loops(update.generic.parallel, body)))
    return statements, cond(is_lost, update.rows, row)


def _filtered(update: IndexedUpdate, point: Expr) -> Expr:
    """The row, or -1 if the point is filtered out, so that such points lengthen no row's loop."""
    row, body, moving = update.row(point), update.statements(point), set(update.generic.parallel)
    match body:
        case (If(test, _, ()),) if test.names.isdisjoint(moving | written(body)):
            return cond(unchecked(test), row, index(-1))
    return row


def _search(update: IndexedUpdate, starts: Buffer, radix: RadixSort) -> Generic:
    """A 4-ary search for where each row's points start. The probes of one step overlap."""
    row = update.index("first", update.rows + 1)
    steps = ceil_div(span_of(update.points)[1].bit_length(), _BITS_A_STEP)
    step = update.index("step", steps)
    below, start = update.let("below", ZERO)
    gap = apply("shr", index(1 << (steps - 1) * _BITS_A_STEP), step * _BITS_A_STEP)

    def passed(trial: Expr) -> Expr:
        key = cast(radix.key(minimum(trial, update.points) - 1), Type.INDEX)
        return cond(all_of([apply("le", trial, update.points), apply("lt", key, row)]), gap, ZERO)

    probes = (passed(below + gap * number) for number in range(1, 1 << _BITS_A_STEP))
    search = For(step, (put(below, linear((part, 1) for part in (below, *probes))),))
    return at_each_point([row], *start, search, put(Load(starts, (row,)), below))


def _run(
    update: IndexedUpdate, starts: Buffer, radix: RadixSort, before: list[Statement]
) -> Generic:
    """Apply each row's points in order, with the element in a register if possible."""
    row = update.index("hit", update.rows)
    first = as_index(starts, row)
    step = update.index("entry", as_index(starts, row + 1) - first)
    point, find_point = update.let("at", cast(radix.point(first + step), Type.INDEX))
    axes = (row, *update.generic.parallel)
    body: Body = (For(step, (*find_point, *update.statements(point, row))),)
    match [e for e in accesses(body) if e.buffer is update.store.buffer]:
        case [element] if _is_own(element, update):
            start = _take_fill(before, element, axes) or element
            total, declare = update.let("total", start)
            body = redirect(body, {element.buffer: lambda _: total})
            body = (*declare, *body, put(element, total))
    return at_each_point(axes, *body, line=update.generic.line)


def _is_own(element: Load, update: IndexedUpdate) -> bool:
    """Whether it is one thread's alone, and exists even if a filter keeps every point from it."""
    pairs = list(zip(element.indices, element.buffer.shape, strict=True))
    columns = [pair for axis, pair in enumerate(pairs) if axis not in update.keyed]
    return (
        not find(element.indices, Load)
        and not find(element.indices, Check)
        and set(update.generic.parallel) <= {at for at, _ in columns}
        and all(bounds.at_most(ZERO, at) and bounds.at_most(at, end, 1) for at, end in columns)
    )


def _take_fill(before: list[Statement], element: Load, axes: tuple[Index, ...]) -> Expr | None:
    """Pop the last statement if it fills exactly these elements, and give its value."""
    match before[-1:]:
        case [Generic(own, _, (Store(buffer, indices, value),), joined=False) as fill] if (
            buffer is element.buffer and buffer not in value.names and not fill.serial
        ):
            pairs = [(a, b) for a, b in zip(indices, element.indices, strict=True) if a.names]
        case _:
            return None
    moves = {a: b for a, b in pairs if isinstance(a, Index) and isinstance(b, Index)}
    is_same = substitute(indices, moves) == element.indices and not find(value, Check)
    is_same &= moves.keys() == set(own) and set(moves.values()) == set(axes)
    if not is_same or any(a.stop is not b.stop for a, b in moves.items()):
        return None
    before.pop()
    return substitute(value, moves)
