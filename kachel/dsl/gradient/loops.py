"""The forms of loops that the backward sweep can run through."""

from __future__ import annotations

from collections.abc import Sequence

from kachel.dsl.checker import races
from kachel.dsl.gradient.terms import Names, tests_of
from kachel.errors import CompileError
from kachel.ir import expr as e
from kachel.ir.dependences import Facts, changed_in, with_facts
from kachel.ir.expr import Apply, Expr, Index
from kachel.ir.nodes import Node, find, substitute, transform
from kachel.ir.program import Assign, Body, For, If, Parallel, Read, Statement, Tile

_ENDLESS = 2**62
_TILE = 64
"""The size of the tiles of a loop that carries state, unless the op pins it."""


def in_sequence(indices: Sequence[Index], body: Body) -> Statement:
    for index in reversed(indices):
        body = (For(index, body),)
    return body[0]


def all_in_sequence(body: Body) -> Body:
    return transform(
        body, lambda x: in_sequence(x.indices, x.body) if isinstance(x, Parallel) else None
    )


def _checked(loop: Parallel, facts: Facts) -> Body | None:
    try:
        return races.checked(loop, facts)
    except races.RaceError:
        return None


def has_independent_steps(loop: For) -> bool:
    """Whether its steps could run in any order, up to the rounding of sums."""
    match not loop.running and _checked(Parallel((loop.index,), loop.body), ()):
        case (Parallel(accumulated=shared),):
            return all(op == "add" or not buffer.type.is_float for buffer, op in shared)
    return False


def without_races(body: Body, facts: Facts) -> Body:
    """A `parallel` loop runs in sequence if the iterations of its derivative may race."""
    result: list[Statement] = []
    for node, known in with_facts(body, facts):
        match node:
            case If(test, then, otherwise):
                arms = (then, test), (otherwise, e.negate(test))
                result.append(If(test, *(without_races(arm, (*known, x)) for arm, x in arms)))
            case For():
                result.append(node.but(body=without_races(node.body, known)))
            case Parallel(indices):
                loop = node.but(body=without_races(node.body, known))
                result.append(loop if _checked(loop, known) else in_sequence(indices, loop.body))
            case _:
                result.append(node)
    return tuple(result)


def with_fixed_tiles(body: Body, tiles: Sequence[Tile], names: Names) -> Body:
    """Both sweeps must cut a recurrence's range alike, and an op is right for any size of tile."""
    by_size: dict[Expr, Tile] = {tile.size: tile for tile in tiles}

    def fixed(loop: Node) -> Node | None:
        if not (isinstance(loop, For) and (tile := by_size.get(loop.index.step))):
            return None
        if has_independent_steps(loop):
            return None
        size = tile.pinned or e.ceil_div(e.index(_TILE), tile.align) * tile.align
        number = Index(names(loop.index.label), e.ceil_div(loop.index.stop, size))
        moved = substitute(loop.body, {loop.index: number * size, tile.size: size})
        return loop.but(index=number, body=moved)

    return transform(body, fixed)


def require_bound(loop: For) -> None:
    """The state of each step is kept, so a `while` must count its steps against a limit."""
    if e.known(loop.index.stop) != _ENDLESS:
        return
    changed, writes = changed_in(loop.body), find(loop.body, Assign)
    match loop.body:
        case (If(test, _, (Assign(target=Read(loop.running)),)),):
            for part in tests_of(test):
                is_order = isinstance(part, Apply) and part.op in ("lt", "le")
                counters = changed & part.names
                steps = [write for write in writes if write.target.buffer in counters]
                if is_order and steps and all(map(_is_step, steps)):
                    return
    where = [write for write in writes if write.target.buffer is loop.running][-1:] or writes
    raise CompileError.at(
        where[0].where,
        "this `while` has no bound, so it cannot be derived",
        "write `for step in LIMIT:`, and leave it with `break`",
    )


def _is_step(write: Assign) -> bool:
    """Whether it moves an integer by an amount that reads no data."""
    reads = [read for read in find(write.value, Read) if read is not write.target]
    is_sum = write.op == "add" or (
        write.op is None and all(x.op in ("add", "sub", "cast") for x in find(write.value, Apply))
    )
    return is_sum and write.target.type.is_integer and not reads
