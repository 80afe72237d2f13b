"""Online reductions: a softmax and what it weights, in one pass with no matrix of scores.

`blocks.py` finds the statements, and `rows.py` substitutes them into each other. `weights.py` takes
what needs a whole row out of each sum, `schedule.py` decides on tiles, and `nest.py` builds loops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.kernel import TileSize, map_bodies
from kachel.ir.nodes import find
from kachel.ir.program import Assign, Body, Declare, Read, Statement
from kachel.lowering.transforms.online.blocks import read_block
from kachel.lowering.transforms.online.nest import Nest
from kachel.lowering.transforms.online.rows import UnsuitedError, find_peak, has_exponential
from kachel.lowering.transforms.online.schedule import Schedule
from kachel.lowering.transforms.stages import find_stages, inlined, without_unread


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
        rest, at = tuple(_with_assignments(body)), 0
        masks = find_stages(rest, lambda stage: not find((stage.value, stage.condition), Read))
        rest = tuple(inlined(statement, masks, position) for position, statement in enumerate(rest))
        while at < len(rest):
            seed, at = rest[at], at + 1
            if not (isinstance(seed, Assign) and find_peak(seed.value)):
                continue
            with suppress(UnsuitedError):
                before, state, after = read_block(rest, at - 1, fresh)
                if (schedule := Schedule(state, hardware)).pays():
                    done = *before, *Nest(schedule, seed.where, tiles).build()
                    rest, at = (*done, *after), len(done)
                    body = without_unread(rest, masks)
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
