"""The Ascend target: its passes in order, each with the reason for its place."""

from __future__ import annotations

from functools import partial

from kachel.ir.nodes import find
from kachel.ir.program import Buffer
from kachel.lowering.ascend.cost_model import CoreMapping
from kachel.lowering.ascend.emulate_on_host import emulate_on_host
from kachel.lowering.ascend.partition_across_cores import partition_across_cores, split_sums
from kachel.lowering.ascend.place_by_use import place_by_use
from kachel.lowering.ascend.report import report
from kachel.lowering.ascend.shape_for_cube import shape_for_cube
from kachel.lowering.ascend.stage_statements import stage_statements
from kachel.lowering.ascend.tile_search import choose_tile_sizes
from kachel.lowering.emit import Emitted
from kachel.lowering.passes import PassManager
from kachel.lowering.target import Scheduled, Target
from kachel.lowering.transforms.dead_fills import drop_dead_fills
from kachel.lowering.transforms.fuse import fuse
from kachel.lowering.transforms.fuse_halos import fuse_halos
from kachel.lowering.transforms.fuse_rows import fuse_rows
from kachel.lowering.transforms.long_sums import block_long_sums
from kachel.lowering.transforms.placement import place_buffers
from kachel.lowering.transforms.reroll import reroll
from kachel.lowering.transforms.simplify import simplify
from kachel.lowering.transforms.tile_sizes import solve_tile_sizes


class AscendTarget(Target):
    why_no_object_file = "Kachel emits no code for {}, only a plan and its header"

    def schedule(self, passes: PassManager, source: Emitted) -> Scheduled:
        hardware, places = self.hardware, source.places
        buffers = find(source.kernel.body, Buffer)
        pinned = frozenset(b.name for b in buffers if b.level in hardware.scratchpads)
        passes.run("simplify", simplify)
        passes.run("drop-dead-fills", drop_dead_fills)
        passes.run("fuse", fuse)
        passes.run("reroll", reroll)
        passes.run("fuse-halos", fuse_halos, hardware)
        passes.run("fuse-rows", fuse_rows, hardware)
        # Before staging, so that the statements on partial results are staged too.
        split = passes.run("split-reductions", split_sums, hardware)
        passes.run("place-by-use", place_by_use, hardware)
        own = frozenset(buffer.name for buffer in find(passes.kernel.body, Buffer))
        cores = CoreMapping(hardware, own, split)
        notes = passes.run("stage-statements", stage_statements, hardware, pinned)
        reasons = passes.run("shape-for-cube", shape_for_cube, hardware, pinned, places)
        # A core's part starts where a tile may, so this needs the cube's alignments.
        passes.run("partition-across-cores", partition_across_cores, cores)
        # Last, when every buffer that must fit is there to be counted.
        choose = partial(choose_tile_sizes, cores=cores)
        sizes = passes.run("solve-tile-sizes", solve_tile_sizes, hardware, places, choose, reasons)
        return Scheduled(sizes, partial(report, sizes, cores, notes))

    def legalise(self, passes: PassManager) -> None:
        passes.run("emulate-on-host", emulate_on_host, self.hardware)
        passes.run("block-long-sums", block_long_sums)
        passes.run("place-buffers", place_buffers, self.hardware)


TARGET = AscendTarget
