"""Online reductions: a softmax and what it weights, in one pass with no matrix of scores.

`blocks.py` finds the statements, and `rows.py` substitutes them into each other. `weights.py` takes
what needs a whole row out of each sum, `schedule.py` decides on tiles, and `nest.py` builds loops.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.dependences import changed_in
from kachel.ir.expr import Expr
from kachel.ir.kernel import TileSize, map_bodies
from kachel.ir.nodes import Node, contains, find, rewrite, substitute
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Declare,
    NonZero,
    Read,
    Reduce,
    Role,
    Statement,
)
from kachel.lowering.transforms.online.blocks import read_block
from kachel.lowering.transforms.online.masks import holds
from kachel.lowering.transforms.online.nest import Nest
from kachel.lowering.transforms.online.rows import (
    UnsuitedError,
    find_peak,
    has_exponential,
)
from kachel.lowering.transforms.online.schedule import Schedule


def fuse_online(
    body: Body, fresh: Callable[[str], str], tiles: list[TileSize], hardware: Hardware
) -> Body:
    """It takes the statements of a checked op, and adds its tile sizes to `tiles`.

    Before:  s[i, j] = ...;  top[i] = max(s[i, j] for j in N);  y[i] = sum(exp(s - top) * ...)
    After:   parallel is in tiles(M): for js in tiles(N):
                 s = ...;  new = max(top, s);  y = y * exp(top - new) + sum(exp(s - new) * ...)
    """

    def block(body: Body) -> Body:
        if not has_exponential(body):
            return body
        body = tuple(map_bodies(statement, block) for statement in body)
        rest, at = _with_masks_inlined(tuple(_with_assignments(body))), 0
        while at < len(rest):
            seed, at = rest[at], at + 1
            if not (isinstance(seed, Assign) and find_peak(seed.value)):
                continue
            with suppress(UnsuitedError):
                before, state, after = read_block(rest, at - 1, fresh)
                if (schedule := Schedule(state, hardware)).pays():
                    done = *before, *Nest(schedule, seed.where, tiles).build()
                    rest, at = (*done, *after), len(done)
                    body = _without_unused(rest)
        return body

    return block(body)


def _with_assignments(body: Body) -> Iterator[Statement]:
    """A scalar's first value becomes an assignment, like that of a buffer."""
    for each in body:
        if isinstance(each, Declare) and not each.buffer.shape and find(each.fill, Read):
            yield each.but(fill=e.const(0, each.buffer.type))
            yield Assign((), Read(each.buffer, ()), None, each.fill, e.TRUE, each.where)
        else:
            yield each


def _with_masks_inlined(body: Body) -> Body:
    """A matrix that is a function of its subscripts alone is computed where it is read."""
    fills = {s.buffer: s.fill for s in body if isinstance(s, Declare) and not s.fill.names}
    writers = Counter(buffer for statement in body for buffer in changed_in(statement))
    for at in range(len(body)):
        if isinstance(mask := body[at], Assign) and _is_mask(mask):
            buffer = mask.target.buffer
            if buffer in fills and writers[buffer] == 1:
                body = *body[: at + 1], *_inlined(body[at + 1 :], mask, fills[buffer])
    return body


def _inlined(body: Body, mask: Assign, fill: Expr) -> Body:
    def rule(node: Node) -> Node | None:
        if not (
            isinstance(node, Read)
            and node.buffer is mask.target.buffer
            and node.is_inside is e.TRUE
        ):
            return node if node.is_name else None
        places = dict(zip(mask.axes, node.subscripts, strict=True))
        ranges = (e.within(places[a], e.ZERO, substitute(a.stop, places)) for a in mask.axes)
        condition, value = substitute((mask.condition, mask.value), places)
        return e.cast(e.cond(holds([*ranges, condition]), value, fill), node.type)

    return rewrite(body, rule)


def _without_unused(body: Body) -> Body:
    """Without the local buffers that nothing reads any more."""
    declared = [s.buffer for s in body if isinstance(s, Declare) and s.buffer.role is Role.LOCAL]
    uses = Counter(name for statement in body for name in statement.names)
    uses.subtract(declared)
    # One that only a mask's definition names goes too.
    masks = [s for s in body if isinstance(s, Assign) and _is_mask(s)]
    uses.subtract(mask.target.buffer for mask in masks)
    unused = {buffer for buffer in declared if not uses[buffer]}
    return tuple(statement for statement in body if unused.isdisjoint(statement.names))


def _is_mask(statement: Assign) -> bool:
    target, axes = statement.target, statement.axes
    parts = statement.value, statement.condition, [axis.stop for axis in axes]
    is_plain = len(axes) > 1 and target.subscripts == axes and target.is_inside is e.TRUE
    return is_plain and not statement.op and not contains(parts, Read, Reduce, Block, NonZero)
