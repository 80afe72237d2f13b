"""Selection vectors: a loop that filters by data first lists the iterations that pass."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    loaded,
    map_bodies,
    put,
    written,
)
from kachel.ir.nodes import contains, find, substitute
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.analysis.operands import arrays_in

_BLOCK = 512
_MIN_TRIPS = 128


def list_selections(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The test runs along the lanes, and no branch is left to mispredict.

    Before:  for n in N: if x[n] > 0: (y[count] = x[n];  count += 1)
    After:   for ns in tiles(N): (ok[n] = x[n] > 0;  for n in ns: (listed[k] = n;  k += ok[n])
                                  for n in listed[:k]: (y[count] = x[n];  count += 1))
    """
    least, numbers = hardware.chooser.threshold("min_selected_trips", _MIN_TRIPS), count()

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, For) and _filters(statement, least):
                yield _listed(statement, f"f{next(numbers)}")
            else:
                yield statement if isinstance(statement, Generic) else map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


def _filters(loop: For, least: int) -> bool:
    """Whether all that it does is under one test of data, which it does not itself change."""
    *first, branch = loop.body or (loop,)
    is_long = not loop.running and loop.index.step is e.ONE and trips([loop.index]) >= least
    if not (isinstance(branch, If) and is_long) or branch.otherwise:
        return False
    own = {each.buffer for each in first if isinstance(each, Alloc) and not each.buffer.shape}
    is_pure = all(isinstance(x, Alloc | Store) and x.buffer in own for x in first)
    head = first, branch.test
    is_fixed = loaded(head).isdisjoint(written(loop.body) - own) and not find(head, Check)
    is_light = not (contains(branch, For, Generic) or loop.is_reduction)
    return is_pure and is_fixed and is_light and any(loop.index in x.names for x in arrays_in(head))


def _listed(loop: For, suffix: str) -> For:
    (*first, branch), index = loop.body, loop.index
    assert isinstance(branch, If)
    tile = e.Index(f"{index.name}.block", index.stop, e.index(_BLOCK))
    own = e.Index(index.name, tile.length)
    passes = Buffer(f"passes.{suffix}", Type.I32, (e.index(_BLOCK),))
    listed = passes.but(name=f"listed.{suffix}")
    found, flag = Load(Buffer(f"found.{suffix}", Type.INDEX, ())), Load(passes, (own,))
    start, holds = substitute((tuple(first), branch.test), {index: tile + own})
    test = (*start, put(flag, holds))
    step = put(Load(listed, (found,)), own), put(found, found + e.cast(flag, Type.INDEX))
    number = e.Index(index.name, found)
    position = tile + e.cast(Load(listed, (number,)), Type.INDEX)
    body = (
        Alloc(passes),
        Generic((own,), (Kind.PARALLEL,), test),
        *(Alloc(listed), Alloc(found.buffer), put(found, e.ZERO)),
        For(own, step),
        For(number, substitute((*first, *branch.then), {index: position})),
    )
    return For(tile, body)
