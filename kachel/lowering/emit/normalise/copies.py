"""Turns the copy back of a time loop into a swap of its two buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, takewhile
from typing import NamedTuple

from kachel.ir import expr as e
from kachel.ir.dependences import (
    Access,
    Dependences,
    accesses_in,
    changed_in,
    defined_in,
    variables_of,
)
from kachel.ir.kernel import map_bodies
from kachel.ir.nodes import Node, contains, find, names_in, substitute, transform
from kachel.ir.program import (
    Assign,
    Body,
    Buffer,
    Declare,
    For,
    If,
    NonZero,
    Parallel,
    Read,
    Role,
    Statement,
    Swap,
)
from kachel.ir.scalars import UNLIKELY
from kachel.lowering.analysis.footprints import Box, Subrange
from kachel.lowering.analysis.iteration_counts import trips, typical
from kachel.lowering.emit.reductions import new_value

_MIN_STEPS = 8
"""Fewer do not pay for moving an argument into its slot and out again."""
_MAX_FIELDS = 9
"""Along a last axis of a stage that its update lacks, such as the directions of a flux."""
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
            if not (
                swapped := _swapped(loop, ending, fresh) or _renamed(loop, result, ending, fresh)
            ):
                break
            declares, loop = swapped
            unused = ending - names_in([loop, *(x for x in result if not isinstance(x, Declare))])
            unused &= statement.names - names_in([x.fill for x in result if isinstance(x, Declare)])
            unused |= ending & defined_in(loop)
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
    step, outside = _step_of(loop)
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
        new = found.of_old_values(writes, own)
        if not new and is_scratch:
            new = found.of_new_values(writes, own) or found.of_permuted_values(loop.index, own)
        if new:
            declares, step = new
            return declares, _with_step(loop, step)
    return None


def _step_of(loop: For) -> tuple[Body, frozenset[Node]]:
    """The statements of a step, and the names in the test of a `while` around them."""
    match loop.body:
        case (If(test, then, otherwise),) if loop.running:
            return then, names_in([test, otherwise])
    return loop.body, frozenset()


def _with_step(loop: For, step: Body) -> For:
    is_guarded = _step_of(loop)[0] is not loop.body
    return loop.but(body=(loop.body[0].but(then=step),) if is_guarded else step)


def _renamed(
    loop: For, before: list[Statement], ending: set[Buffer], fresh: Callable[[str], str]
) -> tuple[Body, For] | None:
    """Array renaming: an update goes to a second buffer, so that it can fuse with its stencil.

    Before:  for t in T: (d[i] = f(a[i - 1], a[i + 1]);  a[i] += d[i])
    After:   for t in T: (d[i] = f(a[i - 1], a[i + 1]);  b[i] = a[i] + d[i];  a, b = b, a)
    """
    step, outside = _step_of(loop)
    used = outside | names_in([x.fill if isinstance(x, Declare) else x for x in before])
    movable = [x for x in before if isinstance(x, Declare) and x.buffer in ending - used]
    scratch = {x.buffer: x for x in (*movable, *step) if isinstance(x, Declare)}
    for at, update in enumerate(step):
        if not (isinstance(update, Assign) and update.axes and update.condition is e.TRUE):
            continue
        target, is_alike, rank = update.target, partial(_is_alike, update), len(update.axes)
        start = at - len(list(takewhile(is_alike, step[:at][::-1])))
        stop = at + len(list(takewhile(is_alike, step[at:])))
        stages = [x for x in step[start:at] if isinstance(x, Assign) and x.target.buffer in scratch]
        stages = [x for x in stages if _is_passed_pointwise(x, step, step[start:stop], rank)]
        is_stencil = any(not _is_pointwise(target.buffer, x, x, rank) for x in stages)
        if (
            not (
                is_stencil and _is_pointwise(target.buffer, update, update, len(target.subscripts))
            )
            or target.buffer in scratch
        ):
            continue
        stop = next((n for n in range(at + 1, stop) if target.buffer in step[n].names), stop)
        new = Read(
            Buffer(fresh(target.buffer.label), target.type, target.buffer.shape), target.subscripts
        )
        moved = [scratch[x.target.buffer] for x in stages if scratch[x.target.buffer] in movable]
        candidate = (
            *dict.fromkeys(moved),
            *step[:at],
            Declare(new.buffer, e.const(0, new.type), update.where),
            update.but(target=new, op=None, value=e.cast(new_value(update), new.type)),
            *step[at + 1 : stop],
            update.but(op=None, value=new),
            *step[stop:],
        )
        if swapped := _swapped(_with_step(loop, candidate), ending, fresh):
            return swapped
    return None


def _is_alike(update: Assign, other: Statement) -> bool:
    """Whether it can share the loops of an update."""
    if not isinstance(other, Assign):
        return isinstance(other, Declare)
    stops, count = [axis.stop for axis in other.axes], len(update.axes)
    is_short = all(0 < (e.known(stop) or 0) <= _MAX_FIELDS for stop in stops[count:])
    return is_short and stops[:count] == [axis.stop for axis in update.axes]


def _is_pointwise(buffer: Buffer, statement: Assign, like: Assign, rank: int) -> bool:
    """Whether each point uses a buffer only where it would write in `like`, along `rank` axes."""
    moves = dict(zip(like.axes[:rank], statement.axes, strict=False))
    own = substitute(like.target.subscripts[:rank], moves)
    reads = (read for read in find(statement, Read) if read.buffer is buffer)
    return all(read.subscripts[:rank] == own for read in reads)


def _is_passed_pointwise(stage: Assign, step: Body, run: Body, rank: int) -> bool:
    """Whether a step uses only the elements that a stage has just set, each at its own point."""
    buffer = stage.target.buffer
    first, *others = (x for x in step if buffer in (x.fill if isinstance(x, Declare) else x).names)
    fields = tuple(Subrange(e.ZERO, extent) for extent in buffer.shape[rank:])
    is_set = first is stage and any(x.box[rank:] == fields for x in _writes((stage,), set()))
    return is_set and all(
        isinstance(x, Assign) and x in run and _is_pointwise(buffer, x, stage, rank) for x in others
    )


def _may_swap(target: Buffer, source: Buffer) -> bool:
    is_placed = target.level or source.level or source.role not in (Role.LOCAL, Role.OUTPUT)
    is_large = typical(e.product(target.shape)) >= _MIN_EXTENT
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

    def of_permuted_values(
        self, time: e.Index, own: dict[Buffer, Declare]
    ) -> tuple[Body, Body] | None:
        """Loops write a scratch buffer in any order, as a butterfly does, and all of it is copied.

        A step that writes as many distinct elements as the buffer has needs none of the old ones.
        Any other step first gives the buffer what it would have held without the swap.
        """
        (position, _, box), target, source = self.write, self.target, self.source
        *writers, last = self.users(source)
        if not writers or last != position or target in own or _border(target, box) != []:
            return None
        others = self.step[:position] + self.step[position + 1 :]
        if source.starts or source.shape != target.shape or target in changed_in(others):
            return None
        between = self.step[writers[0] : position]
        is_whole = _writes_all(source, [self.step[n] for n in writers])
        if not is_whole or is_whole.names & {*changed_in(between), *defined_in(between)}:
            return None
        restore = self.copy(source, target, box)
        tests = [e.negate(is_whole), e.apply("lt", e.ZERO, time)]
        if declare := own.get(source):
            if not isinstance(declare.fill, e.Const):
                return None
            restore, tests = restore.but(value=declare.fill), tests[:1]
        rare = If(e.apply(UNLIKELY, e.all_of(tests)), (restore,))
        step = (
            *self.step[: writers[0]],
            rare,
            *between,
            *self.swap(target, source, []),
            *self.step[position + 1 :],
        )
        return (declare,) if declare else (), tuple(each for each in step if each is not declare)

    def copy(self, to: Buffer, source: Buffer, box: Box) -> Assign:
        axes = tuple(e.Index(self.fresh("d"), side.length) for side in box)
        at = tuple(side.start + axis for side, axis in zip(box, axes, strict=True))
        return Assign(
            axes, Read(to, at), None, Read(source, at), e.TRUE, self.write.statement.where
        )

    def swap(self, kept: Buffer, other: Buffer, border: list[Box]) -> Body:
        """Exchange them, and give `kept` its border back."""
        where, whole = self.write.statement.where, tuple(Subrange(e.ZERO, n) for n in kept.shape)
        olds = [Buffer(self.fresh(x.label), x.type, x.shape) for x in (other, kept)]
        copies = (
            *(Declare(old, e.const(0, old.type), where) for old in olds),
            *map(self.copy, (*olds, kept, other), (other, kept, *olds), [whole] * 4),
        )
        return Swap((kept, other), (other, kept), copies, where), *(
            self.copy(kept, other, x) for x in border
        )


def _writes_all(buffer: Buffer, writers: list[Statement]) -> e.Expr | None:
    """A test that statements, which do not read a buffer, set every element: they are counted.

    None unless it can hold, and no two points of the statements write the same element.
    """
    axes, targets = variables_of(writers[0]), list[Read]()
    stops = [axis.stop for axis in axes]
    for writer in writers:
        if [axis.stop for axis in variables_of(writer)] != stops or isinstance(writer, For):
            return None
        point = writer.body if isinstance(writer, Parallel) else (writer,)
        uses = accesses_in((writer,), [buffer])
        for each in (each for each in point if buffer in each.names):
            if not isinstance(each, Assign) or each.op or each.condition is not e.TRUE:
                return None
            if each.axes and each is not writer:
                return None
            same = dict(zip(variables_of(writer), axes, strict=True))
            targets += [substitute(each.target, same)] * (each.target.buffer is buffer)
        if not all(use.is_write for use in uses):
            return None
    subscripts = [target.subscripts for target in targets]
    is_box = all(axis.step is e.ONE for axis in axes) and names_in(stops).isdisjoint(axes)
    if not (axes and is_box) or find(subscripts, Read) or any(x.default for x in targets):
        return None
    if len(writers) > 1 or not isinstance(writers[0], Parallel):
        writes = [Access(target, True, ()) for target in targets]
        if contains(stops, Read) or contains(
            stops[1:], NonZero
        ):  # They might not have been evaluated.
            return None
        if Dependences(axes, ()).first_conflict(writes):
            return None
    count = e.product(e.maximum(stop, 0) for stop in stops) * len(targets)
    size = e.product(buffer.shape)
    tests = [e.apply("eq", count, size)]
    for one, other in combinations(subscripts, 2):
        gaps = [
            gap for a, b in zip(one, other, strict=True) if (gap := a - b).names.isdisjoint(axes)
        ]
        tests.append(e.negate(e.all_of(e.apply("eq", gap, e.ZERO) for gap in gaps)))
    test = e.all_of(tests)
    return None if test is e.FALSE else test


def _border(buffer: Buffer, box: Box) -> list[Box] | None:
    """Boxes that cover the rest of a buffer. None unless they are thin."""
    whole, found = tuple(Subrange(e.ZERO, extent) for extent in buffer.shape), []
    for axis, (side, extent) in enumerate(zip(box, buffer.shape, strict=True)):
        for start, width in (e.ZERO, side.start), (side.stop, extent - side.stop):
            count = e.known(width)
            if count is None or not 0 <= count <= _MAX_BORDER or e.span_of(side.length)[0] < 0:
                return None
            found += [(*box[:axis], Subrange(start, width), *whole[axis + 1 :])] * (count > 0)
    return None if found and typical(buffer.shape[-1]) < _MIN_EXTENT else found
