"""Online reductions: a softmax and what it weights, in one pass with no matrix of scores.

`rows.py` substitutes the statements into each other, `weights.py` takes what needs a whole row out
of each sum, `masks.py` finds the columns to skip, and `tiles.py` builds the loops.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from kachel.hardware import Hardware
from kachel.ir.expr import TRUE, const
from kachel.ir.kernel import TileSize, map_bodies
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Assign, Body, Buffer, Declare, Read, Statement
from kachel.lowering.transforms.online.rows import (
    UnsuitedError,
    find_peak,
    has_exponential,
    read_block,
)
from kachel.lowering.transforms.online.tiles import Nest


def fuse_online(
    body: Body, fresh: Callable[[str], str], tiles: list[TileSize], hardware: Hardware
) -> Body:
    """It takes the statements of a checked op, and adds its tile sizes to `tiles`.

    Before:  s[i, j] = ...;  top[i] = max(s[i, j] for j in N);  y[i] = sum(exp(s[i, j] - top[i]) ...)
    After:   parallel is in tiles(M): for js in tiles(N):
                 s[is, js] = ...;  new = max(top, s);  y = y * exp(top - new) + sum(exp(s - new) ...)
    """

    def block(body: Body) -> Body:
        if not has_exponential(body):
            return body
        body = tuple(map_bodies(statement, block) for statement in body)
        at = 0
        while at < len(rest := tuple(_with_assignments(body))):
            seed, at = rest[at], at + 1
            if not (isinstance(seed, Assign) and find_peak(seed.value)):
                continue
            with suppress(UnsuitedError):
                first, stop, state = read_block(rest, at - 1, fresh)
                if (nest := Nest(state, hardware, seed.where)).pays():
                    fused = *rest[:first], *state.before, *nest.build(tiles), *state.after
                    body = _without_unused((*fused, *rest[stop:]), state.declared)
                    at = len(list(_with_assignments(body))) - len(rest[stop:])
        return body

    return block(body)


def _with_assignments(body: Body) -> Iterator[Statement]:
    """A scalar's first value becomes an assignment, like that of a buffer."""
    for each in body:
        is_scalar = isinstance(each, Declare) and not each.buffer.shape
        if isinstance(each, Declare) and is_scalar and find(each.fill, Read):
            yield each.but(fill=const(0, each.buffer.type))
            yield Assign((), Read(each.buffer, ()), None, each.fill, TRUE, each.where)
        else:
            yield each


def _without_unused(body: Body, local: Container[Buffer]) -> Body:
    used = names_in([each for each in body if not isinstance(each, Declare)])
    used |= names_in([(x.fill, x.buffer.children) for x in body if isinstance(x, Declare)])
    unused = {
        x for x in body if isinstance(x, Declare) and x.buffer in local and x.buffer not in used
    }
    return tuple(each for each in body if each not in unused)
