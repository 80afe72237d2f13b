"""Bring the operands of every statement to the core that runs it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kachel.hardware import Hardware, Holds
from kachel.ir.kernel import Alloc, Group, Kernel, groups, map_bodies
from kachel.ir.nodes import names_in
from kachel.ir.program import Body, Buffer, Statement
from kachel.lowering.analysis.allocation import Allocation, Scratchpads, height, lifetimes
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.ascend.forms import is_fill
from kachel.lowering.ascend.place_by_use import is_core_nest
from kachel.lowering.ascend.site import Site
from kachel.lowering.ascend.stage_cube import contraction_in, finished, on_cube
from kachel.lowering.ascend.stage_vector import on_vector_core


def stage_statements(
    kernel: Kernel, hardware: Hardware, pinned: frozenset[str]
) -> tuple[Kernel, list[str]]:
    """The new tiles are solved like the program's own. Also gives notes for the plan.

    `pinned` has the names of the buffers that the author placed.
    """
    site = Site(kernel, hardware, pinned)
    level = site.level(Holds.VECTORS)
    layout = dict(Scratchpads(lifetimes(kernel.body), hardware).spots(site.smallest))
    spots = layout.get(level, [])

    def block(body: Body, outer: list[Allocation], *, on_core: bool) -> Iterator[Statement]:
        private = private_buffers(body)
        shrunk = {Alloc(buffer) for buffers in private.values() for buffer in buffers}
        outer = outer + [spot for spot in spots if Alloc(spot.life.buffer) in body]
        for item in groups(body):
            if not on_core:
                own = [spot for spot in spots if spot.life.buffer in names_in(item)]
                site.room = level.free - height(outer + own)
            if isinstance(item, tuple):
                yield from _group(item, private[item], site, on_core=on_core)
            elif item not in shrunk:
                inside = partial(block, outer=outer, on_core=on_core or is_core_nest(item))
                yield map_bodies(item, inside)

    body = tuple(block(kernel.body, [], on_core=False))
    return replace(kernel, body=body, tiles=tuple(site.tiles)), site.notes


def _group(group: Group, private: frozenset[Buffer], site: Site, *, on_core: bool) -> Body:
    is_tied = any(isinstance(name, Buffer) and site.holds(name) for name in names_in(group))
    spread = not (on_core or is_tied)
    if products := [product for member in group if (product := contraction_in(member, site))]:
        main = max(products, key=lambda product: trips(product.generic.serial))
        return on_cube(group, main, private, site, spread=spread)
    is_bare = len(group) == 1 and not is_fill(group[0])
    return (is_bare and finished(group[0], (), site)) or on_vector_core(
        group, private, site, spread=spread
    )
