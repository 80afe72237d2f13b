"""Runs statements that work row by row on a tile of rows at a time.

The backward sweep then recomputes each tile just before its adjoint. So a matrix such as that of
attention's scores never exists whole, and a sum over the rows finds them in the cache.

Before:  s[i, j] = f(i, j);  y[i] = sum(exp(s[i, j]) for j in N)
After:   parallel is in tiles(M): (s[i, j] = f(i, j) for i in is;  y[i] = sum(...) for i in is)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from kachel.dsl import limits
from kachel.dsl.gradient import terms
from kachel.dsl.gradient.activity import reached_from
from kachel.dsl.gradient.terms import Names
from kachel.dsl.make import NOWHERE
from kachel.ir import expr as e
from kachel.ir.dependences import changed_in, defined_in
from kachel.ir.expr import Expr, Index
from kachel.ir.nodes import contains, find, names_in, substitute
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    Parallel,
    Read,
    Reduce,
    Role,
    Statement,
    Tile,
)
from kachel.ir.types import Type

_SHORT = 4
"""An axis of at most this length, or a factor of this much memory, counts for nothing."""


class _Rows(NamedTuple):
    """An axis that some consecutive statements share, and along which they are independent."""

    variables: list[Index]
    """That of each statement, from the last one backwards."""
    places: dict[Buffer, int]
    """Its place among the axes of each buffer that they write."""


def in_tiles_of_rows(body: Body, active: set[Buffer], names: Names) -> tuple[Body, list[Tile]]:
    """It updates `active` with the buffers that it shrinks. The body has been flattened."""
    tiles: list[Tile] = []
    end = len(body)
    while end := _last_statement(body, end):
        found = _longest_rows(body[:end])
        start = _start_of(body[:end], len(found[0].variables)) if found else end - 1
        run = tuple(node for node in body[start:end] if isinstance(node, Assign))
        if found and (chosen := _worth_tiling(run, found, active, body)):
            tiled = _tiled(body[start:end], body[:start] + body[end:], chosen, active, names, tiles)
            body = *body[:start], *tiled, *body[end:]
        end = start
    return body, tiles


def _last_statement(body: Body, end: int) -> int:
    """The end of the last statement before this place that computes something."""
    ends = range(end, 0, -1)
    found = (
        at for at in ends if isinstance(x := body[at - 1], Assign) and not isinstance(x.value, Read)
    )
    return next(found, 0)


def _start_of(body: Body, count: int) -> int:
    """Where the last `count` assignments start, with the declarations just before them."""
    start = [at for at, node in enumerate(body) if isinstance(node, Assign)][-count]
    while start and _is_movable(body[start - 1]):
        start -= 1
    return start


def _is_movable(node: Statement) -> bool:
    """Whether it declares a buffer, with a shape and a fill that read no data."""
    return isinstance(node, Declare) and terms.buffers_in(node) == {node.buffer}


def _longest_rows(body: Body) -> list[_Rows]:
    """Those of the last statement's axes that reach furthest back."""
    *before, last = body
    assert isinstance(last, Assign)
    uses = [node for node in before if last.target.buffer in node.names]
    is_new = uses == [terms.zeros(last.target.buffer)] and terms.covers_target(last)
    # A sum over the rows, such as a loss, can end the run. Nothing then has to wait for it.
    summed = _summed_axes(last) if is_new else ()
    found = [_rows_along(body, axis, axis in summed) for axis in (*last.axes, *summed)]
    most = max([len(rows.variables) for rows in found], default=0)
    chosen: list[_Rows] = []
    for rows in (rows for rows in found if len(rows.variables) == most > 1):
        pairs = (
            pair for other in chosen for pair in zip(rows.variables, other.variables, strict=True)
        )
        if all(one is not other for one, other in pairs):  # A statement can have too few axes.
            chosen.append(rows)
    return chosen


def _summed_axes(node: Assign) -> tuple[Index, ...]:
    match node:
        case Assign(op=None, value=Reduce("add", axes)):
            return axes
    return ()


def _rows_along(body: Body, last: Index, is_summed: bool) -> _Rows:
    """Go back from the last statement, until one needs another row of what the others write."""
    rows, crossed = _Rows([], {}), set[Buffer]()
    for node in reversed(body):
        if _is_movable(node):
            continue
        if not isinstance(node, Assign) or contains(node, Block) or node.target.buffer in crossed:
            break
        buffer, offsets = node.target.buffer, _offsets(node.target)
        fitting = [x for x in node.axes if x in offsets and e.same_count(x.stop, last.stop)]
        axis = offsets[rows.places[buffer]] if buffer in rows.places else next(iter(fitting), None)
        if not rows.variables:
            axis, fitting = last, [last] if is_summed else fitting
        if not isinstance(axis, Index) or axis not in fitting or terms.has_data(axis.stop):
            break
        if not axis.stop.names.isdisjoint(defined_in(node)):
            break
        places = dict(rows.places)
        written = {*changed_in(body[body.index(node) :])}
        stops = [x.stop for x in defined_in(node) if isinstance(x, Index)]
        for read in find([node, *stops], Read):
            if read is node.target and axis not in node.axes:
                continue
            at = _offsets(read)
            place = at.index(axis) if axis in at else -1
            is_whole = place >= 0 and e.same_count(read.buffer.shape[place], axis.stop)
            if not is_whole or places.setdefault(read.buffer, place) != place:
                crossed.add(read.buffer)
        # The adjoint of a shifted read is a gather only if it covers the whole axis.
        reads = (read for read in find(node, Read) if read.buffer.type.is_float)
        is_shifted = any(axis in at.names and at is not axis for x in reads for at in _offsets(x))
        if is_shifted or not crossed.isdisjoint(written):
            break
        rows.variables.append(axis)
        rows.places.update(places)
    return rows


def _offsets(read: Read) -> list[Expr]:
    return list(map(Expr.__sub__, read.subscripts, terms.starts_of(read.buffer)))


def _worth_tiling(
    run: Sequence[Assign], found: list[_Rows], active: Collection[Buffer], body: Body
) -> list[tuple[_Rows, bool]]:
    """The axes to cut, each with whether its tiles run in parallel."""
    arguments = [x for x in terms.buffers_in(body) if x.role is not Role.LOCAL]
    arguments.append(run[-1].target.buffer)
    is_large = any(not any(_fits(x, room) for room in arguments) for x in changed_in(run))
    shared = [
        [
            read.buffer
            for node, axis in zip(reversed(run), rows.variables, strict=True)
            for read in reached_from(node.value)
            if isinstance(read, Read) and read.buffer in active and axis not in read.names
        ]
        for rows in found
    ]
    # Each core has its own copy of a sum over parallel tiles, which suits only a vector.
    are_parallel = [all(_long_axes(x) < 2 for x in buffers) for buffers in shared]
    if is_large:
        return list(zip(found, are_parallel, strict=True))
    is_summed = shared[0] and are_parallel[0] and len(run[-1].axes + _summed_axes(run[-1])) > 1
    return [(found[0], True)] if is_summed and not any(map(terms.is_contraction, run)) else []


def _long_axes(buffer: Buffer) -> int:
    return sum(e.span_of(extent)[1] > _SHORT for extent in buffer.shape)


def _fits(buffer: Buffer, room: Buffer) -> bool:
    """Whether one buffer grows no faster than another: each of its axes has a match there."""
    count, most = (e.known(e.product(each.shape)) for each in (buffer, room))
    if count is not None and most is not None:
        return count <= _SHORT * most
    left = [extent.names for extent in room.shape]
    for sizes in (extent.names for extent in buffer.shape if extent.names):
        if (match := next((each for each in left if each & sizes), None)) is None:
            return False
        left.remove(match)
    return True


def _tiled(
    run: Body,
    others: Body,
    axes: list[tuple[_Rows, bool]],
    active: set[Buffer],
    names: Names,
    tiles: list[Tile],
) -> Body:
    statements = [node for node in run if isinstance(node, Assign)]
    declared = [node for node in run if isinstance(node, Declare)]
    own = {buffer for buffer in changed_in(run) if all(buffer in rows.places for rows, _ in axes)}
    private = {x.buffer: x.buffer for x in declared if x.buffer in own - names_in(others)}
    moves: list[dict[Index, tuple[Index, Index]]] = [{} for _ in statements]
    loops = []
    for rows, is_parallel in axes:
        label = f"{rows.variables[0].label}s"
        size = e.Param(names(label), Type.INDEX, (1, limits.SIZE))
        tiles.append(Tile(size, e.ONE, None, NOWHERE))
        tile = Index(names(label), rows.variables[0].stop, size)
        loops.append((tile, is_parallel))
        for move, axis in zip(reversed(moves), rows.variables, strict=True):
            move[axis] = tile, Index(names(axis.label), tile.length)
        for old, new in private.items():
            place, starts = rows.places[old], terms.starts_of(new)
            shape = *new.shape[:place], tile.length, *new.shape[place + 1 :]
            starts = *starts[:place], starts[place] + tile, *starts[place + 1 :]
            private[old] = new.but(shape=shape, starts=starts)
    active.update(new for old, new in private.items() if old in active)
    inner: Body = tuple(x for x in declared if x.buffer in private)
    for node, move in zip(statements, moves, strict=True):
        inner += (_on_tiles(node, move),)
    inner = substitute(inner, private)
    for tile in reversed([tile for tile, is_parallel in loops if not is_parallel]):
        inner = (For(tile, inner),)
    if together := tuple(tile for tile, is_parallel in loops if is_parallel):
        inner = (Parallel(together, inner),)
    return *(x for x in declared if x.buffer not in private), *inner


def _on_tiles(node: Assign, move: dict[Index, tuple[Index, Index]]) -> Assign:
    """`move` has a tile for some variables, each with a new variable that runs within it."""
    values = {axis: tile + own for axis, (tile, own) in move.items()}

    def moved(axes: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(move[x][1] if x in move else substitute(x, values) for x in axes)

    result = substitute(node.but(axes=()), values).but(axes=moved(node.axes))
    if move.keys().isdisjoint(_summed_axes(node)):
        return result
    return result.but(op="add", value=result.value.but(axes=moved(_summed_axes(node))))
