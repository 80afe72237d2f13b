"""Partial dead store elimination: fill only the border of an array whose inside is overwritten."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    Store,
    groups,
    indices_of,
    map_bodies,
    pointwise,
    walk,
)
from kachel.ir.nodes import find, names_in
from kachel.ir.presburger import can_hold
from kachel.ir.program import Body, Buffer, For, If, Role, Statement
from kachel.lowering.analysis.footprints import Box, Subrange
from kachel.lowering.analysis.iteration_counts import loop_indices, size_of, typical
from kachel.lowering.transforms.dead_fills import whole_fill
from kachel.lowering.transforms.simplify import simplified

_MIN_BYTES = 1 << 17
_MIN_ROW_BYTES = 256
"""The ends of shorter rows are in most of their cache lines."""
_MIN_SHARE = 0.75


def shrink_fills(kernel: Kernel, hardware: Hardware, *, is_early: bool = False) -> Kernel:
    """Before:  y[i] = 0 for i in N;  y[i] = f(y[i - 1]) for i in range(1, N - 1)
    After:   y[0] = 0;  y[N - 1] = 0;  y[i] = f(y[i - 1]) for i in range(1, N - 1)

    If it `is_early`, it takes only outputs and the arrays that a sequential loop uses. Fusion can
    keep the others in a tile, provided that their fills are whole.
    """
    least = hardware.chooser.threshold("min_shrunk_fill", _MIN_BYTES)

    def block(body: Body) -> Iterator[Statement]:
        items = [item if isinstance(item, tuple) else (item,) for item in groups(body)]
        for position, (first, *joined) in enumerate(items, 1):
            fill = None if joined else whole_fill(first)
            is_large = fill and size_of(fill.buffer) >= least
            if fill and is_large and is_early and fill.buffer.role is Role.LOCAL:
                is_large = fill.buffer in names_in(find(items[position:], For))
            if fill and is_large and (box := _overwritten(fill.buffer, items[position:], least)):
                yield from _border(fill, box, getattr(first, "line", 0))
            else:
                yield first if isinstance(first, Generic) else map_bodies(first, block)
                yield from joined

    return kernel.with_body(block(kernel.body))


def _overwritten(buffer: Buffer, later: Sequence[Body], least: int) -> Box | None:
    """Most of a buffer, if one statement writes all that before anything reads it."""
    reads: list[Load] = []
    for item in (item for item in later if buffer in names_in(item)):
        steps = list(walk(item))
        own = [
            (read, position, around)
            for position, (statement, around) in enumerate(steps)
            for read in find(_evaluated(statement), Load)
            if read.buffer is buffer
        ]
        for position, (store, around) in enumerate(steps):
            if not (isinstance(store, Store) and store.buffer is buffer):
                continue
            if (box := _swept(store, around)) and (not least or _is_most(box, buffer)):
                tests = [
                    (read, _is_behind(read, store, _common(around, outer), at > position))
                    for read, at, outer in own
                ]
                tests += [(read, e.FALSE) for read in reads]
                return None if any(_may_see_fill(*pair, box) for pair in tests) else box
        reads += (read for read, _, _ in own)
    return None


def _evaluated(statement: Statement) -> list[e.Expr]:
    """What a statement computes itself, apart from its bodies."""
    values = [part for part in statement.children if isinstance(part, e.Expr)]
    sizes = statement.buffer.shape if isinstance(statement, Alloc) else ()
    return [*values, *sizes, *(index.stop for index in indices_of(statement))]


def _common(one: Body, other: Body) -> Body:
    pairs = zip(one, other, strict=False)
    return tuple(loop for loop, _ in takewhile(lambda pair: pair[0] is pair[1], pairs))


def _swept(store: Store, around: Body) -> Box | None:
    """The elements that a store writes, if each of its loops walks along one axis of a box."""
    axes, box, unused = loop_indices(around), [], set(loop_indices(around))
    if any(isinstance(s, If) or (isinstance(s, For) and s.running) for s in around):
        return None
    for form in (affine(at, axes) for at in store.indices):
        if form.irregular or len(form.steps) > 1 or not form.steps.keys() <= unused:
            return None
        box.append(Subrange(form.base, e.ONE))
        for axis, step in form.steps.items():
            if abs(step) != 1 or axis.step is not e.ONE:
                return None
            box[-1] = Subrange(form.base - (axis.stop - 1) * (step < 0), axis.stop)
            unused.remove(axis)
    is_fixed = all(isinstance(name, e.Param) for name in names_in(box))
    return tuple(box) if is_fixed and not unused else None


def _is_most(box: Box, buffer: Buffer) -> bool:
    inside = math.prod(typical(side.length) for side in box) * buffer.type.bytes
    row = box[-1].length
    is_long = row is buffer.shape[-1] or typical(row) * buffer.type.bytes >= _MIN_ROW_BYTES
    return is_long and inside >= _MIN_SHARE * size_of(buffer)


def _is_behind(read: Load, store: Store, loops: Body, is_later: bool) -> e.Expr:
    """Whether an element is written before it is read. `loops` enclose both statements."""
    earlier: e.Expr = e.FALSE
    same: e.Expr = e.TRUE
    for loop in loops:
        for index in indices_of(loop):
            at = next(n for n, subscript in enumerate(store.indices) if index in subscript.names)
            step = affine(store.indices[at], [index]).steps[index]
            lag = (store.indices[at] - read.indices[at]) * step
            if isinstance(loop, For):
                earlier = e.apply("or", earlier, e.all_of([same, e.apply("lt", e.ZERO, lag)]))
            same = e.all_of([same, e.apply("eq", lag, e.ZERO)])
    return e.apply("or", earlier, same) if is_later else earlier


def _may_see_fill(read: Load, is_behind: e.Expr, box: Box) -> bool:
    inside = (e.within(at, s.start, s.stop) for at, s in zip(read.indices, box, strict=True))
    return can_hold(*inside, e.negate(is_behind))


def _border(fill: Store, box: Box, line: int) -> Iterator[Statement]:
    """A slab on each side of the box. Those along later axes lie between the earlier ones."""
    sides = [Subrange(e.ZERO, extent) for extent in fill.buffer.shape]
    for at, (inside, extent) in enumerate(zip(box, fill.buffer.shape, strict=True)):
        low = e.minimum(e.maximum(inside.start, 0), extent)
        high = e.maximum(e.minimum(inside.stop, extent), low)
        for number, part in enumerate([Subrange(e.ZERO, low), Subrange(high, extent - high)]):
            sides[at] = part
            name = f"{fill.buffer.name}.border{at}.{number}"
            axes = [e.Index(f"d{n}.{name}", side.length) for n, side in enumerate(sides)]
            indices = tuple(side.start + axis for side, axis in zip(sides, axes, strict=True))
            yield from simplified((pointwise(axes, fill.but(indices=indices), line),))
        sides[at] = Subrange(low, high - low)
