"""Turns the copy back of a time loop into a swap of its two buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kachel.ir import expr as e
from kachel.ir.dependences import defined_in
from kachel.ir.kernel import map_bodies
from kachel.ir.nodes import Node, find, names_in, transform
from kachel.ir.program import Assign, Body, Buffer, Declare, For, If, Read, Role, Statement, Swap
from kachel.lowering.analysis.footprints import Box, Subrange
from kachel.lowering.analysis.iteration_counts import trips, typical

_MIN_STEPS = 8
"""Fewer do not pay for moving an argument into its slot and out again."""
_MAX_BORDER, _MIN_EXTENT = 4, 32


def copies_to_swaps(body: Body, fresh: Callable[[str], str]) -> Body:
    """Only the border that a step does not compute is still copied.

    Before:  for t in T: (b[i] = f(a[i - 1], a[i + 1]) for i in inner;  a[i] = b[i] for i in inner)
    After:   for t in T: (b[i] = f(...) for i in inner;  a, b = b, a;  a[0], a[-1] = b[0], b[-1])
    """
    result: list[Statement] = []
    for position, statement in enumerate(body):
        loop = map_bodies(statement, lambda inner: copies_to_swaps(inner, fresh))
        while isinstance(loop, For) and trips([loop.index]) >= _MIN_STEPS:
            # The locals whose elements nothing can read once the loop has ended.
            declared = {
                x.buffer for x in result if isinstance(x, Declare) and x.buffer.role is Role.LOCAL
            }
            ending = declared - names_in(body[position + 1 :])
            if not (swapped := _swapped(loop, ending, fresh)):
                break
            declares, loop = swapped
            unused = ending - names_in([loop, *(x for x in result if not isinstance(x, Declare))])
            unused &= statement.names - names_in([x.fill for x in result if isinstance(x, Declare)])
            result = [x for x in result if not (isinstance(x, Declare) and x.buffer in unused)]
            result += declares
        result.append(loop)
    return tuple(result)


class _Write(NamedTuple):
    """A statement that sets every element of a box, the same in each step, and none other."""

    position: int
    statement: Assign
    box: Box


def _writes(step: Body, varying: set[Node]) -> Iterator[_Write]:
    for position, statement in enumerate(step):
        if not isinstance(statement, Assign) or statement.op or statement.condition is not e.TRUE:
            continue
        target, axes = statement.target, statement.axes
        used = [[axis for axis in axes if axis in at.names] for at in target.subscripts]
        if (
            not axes
            or sorted(map(len, used)) != [1] * len(axes)
            or len({a for (a,) in used}) < len(axes)
        ):
            continue
        box = tuple(
            Subrange(at - a, a.stop) for at, (a,) in zip(target.subscripts, used, strict=True)
        )
        is_fresh = target.buffer not in names_in([statement.value, target.subscripts])
        if is_fresh and target.is_inside is e.TRUE and names_in([*box]).isdisjoint(varying):
            yield _Write(position, statement, box)


def _swapped(
    loop: For, ending: set[Buffer], fresh: Callable[[str], str]
) -> tuple[Body, For] | None:
    """The loop with one copy fewer, and the declarations that it needs first."""
    guard = loop.body[0] if loop.running and len(loop.body) == 1 else None
    step = guard.then if isinstance(guard, If) else loop.body
    outside = names_in([guard.test, guard.otherwise]) if isinstance(guard, If) else frozenset()
    writes = list(
        _writes(step, {*defined_in(loop), *(x.target.buffer for x in find(loop, Assign))})
    )
    own = {each.buffer: each for each in step if isinstance(each, Declare)}
    for copy in writes:
        target, source = copy.statement.target, copy.statement.value
        if not (isinstance(source, Read) and source.subscripts == target.subscripts):
            continue
        pair = target.buffer, source.buffer
        if source.is_inside is not e.TRUE or not outside.isdisjoint(pair) or not _may_swap(*pair):
            continue
        if any(buffer in pair for swap in find(loop, Swap) for buffer in swap.targets):
            continue
        found = _Copy(step, copy, source.buffer, fresh)
        is_scratch = source.buffer in ending or source.buffer in own
        if new := found.of_old_values(writes, own) or (
            is_scratch and found.of_new_values(writes, own)
        ):
            declares, step = new
            return declares, loop.but(
                body=(guard.but(then=step),) if isinstance(guard, If) else step
            )
    return None


def _may_swap(target: Buffer, source: Buffer) -> bool:
    is_placed = target.level or source.level or source.role not in (Role.LOCAL, Role.OUTPUT)
    is_large = all(typical(extent) >= _MIN_EXTENT for extent in target.shape[-1:])
    return target.type is source.type and is_large and not (is_placed or target.starts)


class _Copy(NamedTuple):
    step: Body
    write: _Write
    source: Buffer
    fresh: Callable[[str], str]

    @property
    def target(self) -> Buffer:
        return self.write.statement.target.buffer

    def users(self, buffer: Buffer) -> list[int]:
        pairs = enumerate(self.step)
        return [
            n
            for n, x in pairs
            if buffer in x.names and not (isinstance(x, Declare) and x.buffer is buffer)
        ]

    def of_old_values(
        self, writes: list[_Write], own: dict[Buffer, Declare]
    ) -> tuple[Body, Body] | None:
        """`old = a` in full, and then a statement overwrites most of `a`."""
        position, target, source = self.write.position, self.target, self.source
        following = next((n for n in self.users(source) if n > position), None)
        update = next((x for x in writes if x.position == following), None)
        if not update or update.statement.target.buffer is not source or source in own:
            return None
        if source.starts or source.shape != target.shape or _border(target, self.write.box) != []:
            return None
        is_movable = target not in own or target.names.isdisjoint(defined_in(self.step) - {target})
        if (border := _border(source, update.box)) is None or not is_movable:
            return None
        if target in own and self.users(target)[0] != position:
            return None
        new = (
            *self.step[:position],
            *self.swap(source, target, border),
            *self.step[position + 1 :],
        )
        declare = own.get(target)
        moved = (declare.but(fill=e.const(0, target.type)),) if declare else ()
        return moved, tuple(each for each in new if each is not declare)

    def of_new_values(
        self, writes: list[_Write], own: dict[Buffer, Declare]
    ) -> tuple[Body, Body] | None:
        """A statement fills a box of a scratch buffer, and then that box is copied to `a`."""
        (position, copy, box), target, source = self.write, self.target, self.source
        users = self.users(source)
        first = next((x for x in writes if x.position == users[0] and x.box == box), None)
        if not first or first.statement.target.buffer is not source or users[-1] != position:
            return None
        reads = [read for read in find(self.step, Read) if read.buffer is source]
        sides = (pair for read in reads for pair in zip(read.subscripts, box, strict=True))
        if any(e.within(at, side.start, side.stop) is not e.TRUE for at, side in sides):
            return None
        stops = [name.stop for name in defined_in(self.step) if isinstance(name, e.Index)]
        if (border := _border(target, box)) is None or target in own or source in names_in(stops):
            return None
        like = Buffer(self.fresh(source.label), target.type, target.shape)
        rest = (*self.step[:position], *self.swap(target, like, border), *self.step[position + 1 :])

        def moved(node: Node) -> Node | None:
            return (
                node.but(buffer=like) if isinstance(node, Read) and node.buffer is source else None
            )

        step = transform(tuple(each for each in rest if each is not own.get(source)), moved)
        return (Declare(like, e.const(0, like.type), copy.where),), step

    def swap(self, kept: Buffer, other: Buffer, border: list[Box]) -> Body:
        """Exchange them, and give `kept` its border back."""
        where, whole = self.write.statement.where, tuple(Subrange(e.ZERO, n) for n in kept.shape)

        def copy(to: Buffer, source: Buffer, box: Box) -> Assign:
            axes = tuple(e.Index(self.fresh("d"), side.length) for side in box)
            at = tuple(side.start + axis for side, axis in zip(box, axes, strict=True))
            return Assign(axes, Read(to, at), None, Read(source, at), e.TRUE, where)

        olds = [Buffer(self.fresh(x.label), x.type, x.shape) for x in (other, kept)]
        copies = (
            *(Declare(old, e.const(0, old.type), where) for old in olds),
            *map(copy, (*olds, kept, other), (other, kept, *olds), [whole] * 4),
        )
        return Swap((kept, other), (other, kept), copies, where), *(
            copy(kept, other, x) for x in border
        )


def _border(buffer: Buffer, box: Box) -> list[Box] | None:
    """Boxes that cover the rest of a buffer. None unless they are thin."""
    whole, found = tuple(Subrange(e.ZERO, extent) for extent in buffer.shape), []
    for axis, (side, extent) in enumerate(zip(box, buffer.shape, strict=True)):
        for start, width in (e.ZERO, side.start), (side.stop, extent - side.stop):
            count = e.known(width)
            if count is None or not 0 <= count <= _MAX_BORDER or e.span_of(side.length)[0] < 0:
                return None
            found += [(*box[:axis], Subrange(start, width), *whole[axis + 1 :])] * (count > 0)
    return found
