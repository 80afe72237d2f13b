"""Tiles every statement, and copies its operands to the scratchpads of its core."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kachel.hardware import Hardware, Holds
from kachel.ir.kernel import Alloc, Group, Kernel, groups, map_bodies
from kachel.ir.nodes import names_in
from kachel.ir.program import Body, Buffer, Parallel, Statement
from kachel.lowering.analysis.allocation import Allocation, Scratchpads, peak_bytes
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.iteration_counts import Sizes, trips
from kachel.lowering.analysis.liveness import live_ranges
from kachel.lowering.ascend.boxes import interleaved_in
from kachel.lowering.ascend.convolutions import WindowAxes
from kachel.lowering.ascend.place_by_use import is_core_nest
from kachel.lowering.ascend.stage_cube import bias_copy, contraction_in, cube_epilogue, on_cube
from kachel.lowering.ascend.stage_vector import on_vector_core
from kachel.lowering.ascend.staging import Stager


def stage_statements(
    kernel: Kernel, hardware: Hardware, pinned: frozenset[str], windows: WindowAxes, assumed: Sizes
) -> tuple[Kernel, list[str]]:
    """The new tiles are solved like the program's own. Also gives notes for the plan.

    `pinned` has the names of the buffers that the author placed. `assumed` is as for
    `place_by_use`. `windows` gets the axes of the copies that are made of its tensors.
    """
    stager = Stager(kernel, hardware, pinned, windows)
    level = stager.level(Holds.VECTORS)
    scratchpads = Scratchpads(live_ranges(kernel.body), hardware)
    layout = {
        own.holds: all_ for own, all_ in scratchpads.allocations({**stager.smallest, **assumed})
    }
    placed = layout.get(Holds.VECTORS, [])
    stager.declared_factors = peak_bytes(layout.get(Holds.FACTORS, []))

    def block(body: Body, outer: list[Allocation], *, on_core: bool) -> Iterator[Statement]:
        private = private_buffers(body)
        shrunk = {Alloc(buffer) for buffers in private.values() for buffer in buffers}
        outer = outer + [each for each in placed if Alloc(each.live_range.buffer) in body]
        for item in groups(body):
            if not on_core:
                own = [each for each in placed if each.live_range.buffer in names_in(item)]
                stager.free_bytes = level.free - peak_bytes(outer + own)
                stager.interleaved = frozenset()
                if isinstance(item, Parallel) and not item.accumulated:
                    stager.interleaved = interleaved_in(item)
            if isinstance(item, tuple):
                yield from _group(item, private[item], stager, on_core=on_core)
            elif item not in shrunk:
                inside = partial(block, outer=outer, on_core=on_core or is_core_nest(item))
                yield map_bodies(item, inside)

    body = tuple(block(kernel.body, [], on_core=False))
    return replace(kernel, body=body, tiles=tuple(stager.tiles)), stager.notes


def _group(group: Group, private: frozenset[Buffer], stager: Stager, *, on_core: bool) -> Body:
    uses_scratchpad = any(
        isinstance(name, Buffer) and stager.holds(name) for name in names_in(group)
    )
    across_cores = not (on_core or uses_scratchpad)
    if products := [product for member in group if (product := contraction_in(member, stager))]:
        main = max(products, key=lambda product: trips(product.generic.serial))
        return on_cube(group, main, private, stager, across_cores)
    if len(group) == 1 and (
        epilogue := cube_epilogue(group[0], stager) or bias_copy(group[0], stager)
    ):
        return epilogue
    return on_vector_core(group, private, stager, across_cores)
