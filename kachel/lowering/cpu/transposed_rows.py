"""Transposed copies of the rows that a sequential loop walks along, so that lanes can cross them.

Before:  for t in T: generic i in rows: y[i, t] = f(y[i, t - 1], x[i, t])
After:   for ts in tiles(T): (xt[t, i] = x[i, t];  yt[-1, i] = y[i, ts.start - 1]
                              generic i: for t in ts: yt[t, i] = f(yt[t - 1, i], xt[t, i])
                              y[i, t] = yt[t, i])
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.dependences import defined_in
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Load,
    Store,
    accesses,
    pointwise,
    strides_of,
    written,
)
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute
from kachel.ir.presburger import can_hold
from kachel.ir.program import Body, Buffer, For, Statement
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.analysis.operands import Access, is_array

MAX_INTERLEAVED = 4
"""Elements no further apart than this are as good as contiguous."""
_MAX_HALO = 16
_CLAMP_REACH = 1
_STRIP_MULTIPLE = 16


@dataclass(frozen=True)
class Row:
    """The accesses to one row of an array. Step `t` touches `first + direction * t` and beyond."""

    elements: tuple[Load, ...]
    dimension: int
    direction: int
    first: e.Expr
    halo: int
    """How many elements beyond."""
    stored: int | None
    """Which of them each step writes, if any."""
    loaded: frozenset[int]


def rows_to_transpose(sweep: For, axes: tuple[e.Index, ...], inner: Collection[Node]) -> list[Row]:
    """`sweep` has the statements of one point of `axes`, and `inner` what the point defines."""
    step, found = sweep.index, dict[object, list[Load]]()
    for element in filter(is_array, accesses(sweep.body)):
        others = tuple(None if step in at.names else at for at in element.indices)
        found.setdefault((element.buffer, others), []).append(element)
    rows, changed = [], written(sweep.body)
    for elements in found.values():
        buffer = elements[0].buffer
        is_alone = sum(each[0].buffer is buffer for each in found.values()) == 1
        if buffer not in inner and (is_alone or buffer not in changed):
            rows.append(_row_of(elements, sweep, axes, inner))
    return [row for row in rows if row]


def _row_of(
    elements: list[Load], sweep: For, axes: tuple[e.Index, ...], inner: Collection[Node]
) -> Row | None:
    step, (element, *_) = sweep.index, elements
    moving = [n for n, at in enumerate(element.indices) if step in at.names]
    tree = [each.indices for each in elements]
    if (
        len(moving) != 1
        or find(tree, Check)
        or not (names_in(tree) - {step, *axes}).isdisjoint(inner)
    ):
        return None
    (dimension,), buffer = moving, element.buffer
    across = max(abs(Access.of(element, axes, {}).step(axis) or 0) for axis in axes)
    if (
        across <= MAX_INTERLEAVED
        or not 0 < (e.known(strides_of(buffer)[dimension]) or 0) <= MAX_INTERLEAVED
    ):
        return None
    pairs = enumerate(zip(element.indices, buffer.shape, strict=True))
    if find(tree, Load) or any(
        e.within(at, e.ZERO, n) is not e.TRUE for d, (at, n) in pairs if d != dimension
    ):
        return None
    forms = {each: affine(_unclamped(each.indices[dimension], step), [step]) for each in elements}
    direction, base = forms[element].step(step), forms[element].base
    offsets = {
        each: e.known(form.base - base)
        for each, form in forms.items()
        if form.step(step) == direction
    }
    known = {each: offset for each, offset in offsets.items() if offset is not None}
    if direction not in (1, -1) or len(known) < len(elements) or not base.names.isdisjoint(axes):
        return None
    least, most = min(known.values()), max(known.values())
    clamped = [each for each in elements if affine(each.indices[dimension], [step]).irregular]
    if clamped:
        least, most = least - _CLAMP_REACH, most + _CLAMP_REACH
    first = base + least
    for at in (each.indices[dimension] - first - step * direction for each in clamped):
        if can_hold(e.negate(e.within(at, e.ZERO, e.index(most - least + 1)))):
            return None
    stores = [store for store in find(sweep.body, Store) if store.buffer is buffer]
    targets = {store.target for store in stores}
    if most - least > _MAX_HALO or len(targets) > 1 or not targets.isdisjoint(clamped):
        return None
    if stores and not any(store in sweep.body for store in stores):
        return None  # Elements that a step may skip could belong to another thread.
    stored = next((known[target] - least for target in targets), None)
    loaded = frozenset(known[each] - least for each in find(sweep.body, Load) if each in known)
    loaded |= {0, most - least} if clamped else set()
    return Row(tuple(elements), dimension, direction, first, most - least, stored, loaded)


def _unclamped(subscript: e.Expr, step: e.Index) -> e.Expr:
    def inside(node: Node) -> Node | None:
        if isinstance(node, e.Apply) and node.op in ("min", "max"):
            moving = [arg for arg in node.args if step in arg.names]
            return rewrite(moving[0], inside) if len(moving) == 1 else node
        return node if node.is_name else None

    return rewrite(subscript, inside)


def with_transposed(sweep: For, inner: Collection[Node], room: float, suffix: str) -> Body:
    """`sweep` is a loop around one generic. The copies of a strip take about `room` bytes."""
    (generic,), step = sweep.body, sweep.index
    assert isinstance(generic, Generic)
    axes = generic.axes
    if not (rows := rows_to_transpose(For(step, generic.body), axes, inner)):
        return (sweep,)
    each_step = trips(axes) * sum(row.elements[0].type.bytes for row in rows)
    strips = e.ceil_div(trips([step]), max(1, int(room // each_step)))
    size = e.round_up(e.ceil_div(trips([step]), strips), _STRIP_MULTIPLE)
    strip = e.Index(f"{step.name}.strip", step.stop, e.index(size))
    own = e.Index(step.name, strip.length)
    before, after, moves = list[Statement](), list[Statement](), dict[Node, Node]()
    for number, row in enumerate(rows):
        name = f"{row.elements[0].buffer.label}_transposed.{suffix}.{number}"
        copy = _Copy(row, name, strip, axes, generic.line)
        before += [Alloc(copy.buffer), *copy.loads()]
        after += copy.stores()
        moves |= {each: copy.element(each.indices[row.dimension]) for each in row.elements}

    def move(node: Node) -> Node | None:
        if isinstance(node, Store) and isinstance(new := moves.get(node.target), Load):
            return Store(new.buffer, new.indices, rewrite(node.value, move))
        return moves.get(node)

    body = substitute(rewrite(generic.body, move), {step: strip + own})
    loop = For(own, body, None, sweep.is_reduction)
    steps = generic.but(body=_with_own_state(loop))
    return (For(strip, (*before, steps, *after), None, sweep.is_reduction),)


def _with_own_state(loop: For) -> Body:
    """The scalars that steps pass on will be in memory, so a strip works on copies in registers."""
    outer = sorted(written([loop]) - defined_in(loop), key=lambda buffer: buffer.name)
    state = [buffer for buffer in outer if not buffer.shape]
    copies = {scalar: scalar.but(name=f"{scalar.name}.{loop.index.name}") for scalar in state}
    return (
        *map(Alloc, copies.values()),
        *(Store(copy, (), Load(scalar)) for scalar, copy in copies.items()),
        substitute(loop, copies),
        *(Store(scalar, (), Load(copy)) for scalar, copy in copies.items()),
    )


@dataclass
class _Copy:
    """Of the part of a row that one strip of steps touches."""

    row: Row
    name: str
    strip: e.Index
    axes: tuple[e.Index, ...]
    line: int

    def __post_init__(self) -> None:
        row, strip = self.row, self.strip
        shape = (strip.length + row.halo, *(axis.stop for axis in self.axes))
        shape = tuple(e.maximum(extent, 0) for extent in shape)
        self.buffer = Buffer(self.name, row.elements[0].type, shape)
        self.origin = row.first + (strip if row.direction > 0 else -(strip + strip.length - 1))

    def element(self, subscript: e.Expr) -> Load:
        return Load(self.buffer, (subscript - self.origin, *self.axes))

    def loads(self) -> Iterator[Generic]:
        """What the strip writes before it reads need not be copied in."""
        row, length = self.row, self.strip.length
        if not row.loaded:
            return
        start, stop = e.index(min(row.loaded)), length + max(row.loaded)
        if row.stored is not None and all((n - row.stored) * row.direction < 0 for n in row.loaded):
            start, stop = (
                (start, e.index(row.stored)) if row.direction > 0 else (length + row.stored, stop)
            )
        yield self.copy(start, stop, is_load=True)

    def stores(self) -> Iterator[Generic]:
        if (offset := self.row.stored) is not None:
            yield self.copy(e.index(offset), self.strip.length + offset, is_load=False)

    def copy(self, start: e.Expr, stop: e.Expr, is_load: bool) -> Generic:
        dimension, (sample, *_) = self.row.dimension, self.row.elements
        first, end = self.origin + start, self.origin + stop
        if is_load:
            first, end = e.maximum(first, 0), e.minimum(end, sample.buffer.shape[dimension])
        along = e.Index(f"{self.strip.label}.{self.name}.{'in' if is_load else 'out'}", end - first)
        indices = (*sample.indices[:dimension], first + along, *sample.indices[dimension + 1 :])
        outside, inside = Load(sample.buffer, indices), self.element(first + along)
        target, value = (inside, outside) if is_load else (outside, inside)
        result = pointwise(
            (*self.axes, along), Store(target.buffer, target.indices, value), self.line
        )
        assert isinstance(result, Generic)
        return result
