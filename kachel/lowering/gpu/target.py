"""An NVIDIA GPU: its passes in order, each with the reason for its place."""

from __future__ import annotations

from functools import partial
from typing import Any

from kachel.ir.program import Body
from kachel.lowering.codegen.flatten import flatten
from kachel.lowering.codegen.unroll import unroll
from kachel.lowering.emit import Emitted
from kachel.lowering.gpu.barriers import insert_barriers
from kachel.lowering.gpu.contractions import rows_suit_blocks
from kachel.lowering.gpu.cost import GpuCostModel, choose_tile_sizes
from kachel.lowering.gpu.grids import Launch, in_each_launch, map_to_grid
from kachel.lowering.gpu.kernels import write_kernels
from kachel.lowering.gpu.launches import cut_into_launches
from kachel.lowering.gpu.manifest import manifest_of
from kachel.lowering.gpu.merging import merge_launches
from kachel.lowering.gpu.placement import place_on_gpu
from kachel.lowering.gpu.poll_for_faults import poll_for_faults, print_until_fault
from kachel.lowering.gpu.ptx import ptx_of, to_nvvm
from kachel.lowering.gpu.report import report
from kachel.lowering.gpu.scalar_loops import thread_scalar_loops
from kachel.lowering.gpu.sorting import sort_updates
from kachel.lowering.gpu.threads import distribute, promote_registers
from kachel.lowering.gpu.tiler import tile_for_gpu
from kachel.lowering.passes import PassManager
from kachel.lowering.target import Generated, Scheduled, Target
from kachel.lowering.transforms.dead_fills import drop_dead_fills
from kachel.lowering.transforms.fuse import fuse, simplify_and_fuse
from kachel.lowering.transforms.fuse_rows import fuse_rows
from kachel.lowering.transforms.long_sums import block_long_sums, block_outer_sums
from kachel.lowering.transforms.reroll import reroll
from kachel.lowering.transforms.simplify import simplify
from kachel.lowering.transforms.split_reductions import split_reductions
from kachel.lowering.transforms.tile_sizes import solve_tile_sizes


class GpuTarget(Target):
    assembly_suffix = "ptx"
    why_no_object_file = "{} is a GPU: use kachel.runtime.export.gpu.export"

    def schedule(self, passes: PassManager, source: Emitted) -> Scheduled:
        hardware, gpu = self.hardware, self.hardware.gpu
        assert gpu
        model = GpuCostModel(gpu, hardware)
        passes.run("simplify", simplify)
        passes.run("drop-dead-fills", drop_dead_fills)
        passes.run("fuse", fuse)
        passes.run("reroll", reroll)
        passes.run("fuse-rows", fuse_rows, hardware, rows_suit_blocks)
        # Before tiles are sized, so that they are sized for what the threads will really do.
        passes.run("thread-scalar-loops", thread_scalar_loops, gpu)
        choose = partial(choose_tile_sizes, model=model)
        sizes = passes.run("solve-tile-sizes", solve_tile_sizes, hardware, source.places, choose)
        passes.run("split-reductions", split_reductions, hardware, has_heap=False)
        passes.run("simplify-and-fuse", simplify_and_fuse)
        passes.run("sort-updates", sort_updates, gpu)
        cycles = partial(model.grid, passes.kernel.body)
        # Before launches are cut, as a flush between two launches must be a launch too.
        passes.run("block-outer-sums", block_outer_sums)
        passes.run("cut-into-launches", cut_into_launches, model)
        mapped = passes.run("tile", tile_for_gpu, gpu, hardware)
        passes.run("merge-launches", merge_launches, gpu, hardware.cores)
        passes.run("block-long-sums", block_long_sums)
        # Last, as tiling adds buffers of its own.
        passes.run("place-buffers", place_on_gpu, hardware, source)
        return Scheduled(sizes, partial(report, passes.kernel, mapped, cycles, gpu, hardware))

    def generate(self, passes: PassManager, source: Emitted, scheduled: Scheduled) -> Generated:
        hardware, chooser = self.hardware, self.hardware.chooser
        assert hardware.gpu
        poll = partial(poll_for_faults, chooser=chooser)

        def unrolled(launch: Launch) -> Body:
            return unroll(passes.kernel.with_body(launch.body), chooser).body

        passes.run("map-to-grid", map_to_grid, hardware.gpu, hardware)
        grid = passes.kernel
        # Before barriers, through which the threads of a block leave such a loop together.
        passes.run("poll-in-blocks", in_each_launch, poll)
        passes.run("insert-barriers", in_each_launch, insert_barriers)
        passes.run("distribute", in_each_launch, distribute)
        passes.run("flatten", flatten)
        passes.run("unroll", in_each_launch, unrolled)
        # A thread's own loops exist only now.
        passes.run("poll-in-threads", in_each_launch, poll)
        passes.run("print-until-fault", in_each_launch, print_until_fault)
        passes.run("promote-registers", in_each_launch, promote_registers)
        with passes.step("vectorise") as record:
            text, signatures = write_kernels(passes.kernel, hardware.isa)
            record.output = text
            return Generated(text, manifest=manifest_of(grid, signatures, source))

    def to_llvm(self, module: Any) -> None:
        to_nvvm(module)

    def assembly(self, module: Any) -> str:
        return ptx_of(module, self.hardware.isa)


TARGET = GpuTarget
