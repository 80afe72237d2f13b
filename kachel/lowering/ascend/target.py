"""The Ascend target: its passes in order, each with the reason for its place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from kachel.hardware import Hardware
from kachel.ir.expr import Param
from kachel.ir.kernel import Kernel
from kachel.ir.nodes import find
from kachel.ir.program import Buffer
from kachel.ir.scalars import Number
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.ascend.convolutions import window_axes
from kachel.lowering.ascend.cost_model import CoreMapping
from kachel.lowering.ascend.cube_rules import CubeRules
from kachel.lowering.ascend.emulate_on_host import emulate_on_host
from kachel.lowering.ascend.open_plan import OpenPlan, has_no_matrices, may_avoid_cube
from kachel.lowering.ascend.partition_across_cores import partition_across_cores, split_sums
from kachel.lowering.ascend.place_by_use import place_by_use
from kachel.lowering.ascend.report import report
from kachel.lowering.ascend.shape_for_cube import shape_for_cube
from kachel.lowering.ascend.stage_statements import stage_statements
from kachel.lowering.ascend.tile_search import choose_tile_sizes
from kachel.lowering.ascend.tilings import Finish, Tilings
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
from kachel.lowering.transforms.tile_sizes import Solution, solve_tile_sizes


class AscendTarget(Target):
    why_no_object_file = "Kachel emits no code for {}, only a plan and its header"

    def schedule(self, passes: PassManager, source: Emitted) -> Scheduled:
        cores, rules, notes = _stage(passes, source, self.hardware, {})
        # A core's part starts where a tile may, so this needs the cube's alignments.
        passes.run("partition-across-cores", partition_across_cores, cores)
        # Last, when every buffer that must fit is there to be counted.
        choose = partial(choose_tile_sizes, cores=cores, rules=rules)
        arguments = self.hardware, source.places, choose, rules.reasons
        sizes = passes.run("solve-tile-sizes", solve_tile_sizes, *arguments)
        figures = partial(report, sizes, cores, notes)
        return Scheduled(sizes, figures, legalise=partial(_legalise, self.hardware, rules))

    def tilings(
        self, passes: PassManager, source: Emitted, example: Mapping[Param, Number]
    ) -> Tilings:
        """A kernel for each way in which `schedule` would stage the op, as its sizes vary."""
        hardware, kernel = self.hardware, passes.kernel
        small = {p: max(p.interval[0], min(1, p.interval[1])) for p in kernel.params if p.limits}
        # The program's buffers on the chip; then in memory, if they can be too large for it.
        ways = [(hardware, small, False), (hardware, {}, False)]
        if may_avoid_cube(kernel, hardware):
            ways.append((replace(hardware, cube=None), small, True))
        kernels: dict[Kernel, tuple[OpenPlan, Finish]] = {}
        for chip, assumed, is_for_vectors in ways:
            own = passes.fork()
            cores, rules, notes = _stage(own, source, chip, assumed)
            if (staged := own.kernel) not in kernels:
                grids = own.run(
                    "partition-across-cores", partition_across_cores, cores, is_open=True
                )
                only_if = partial(has_no_matrices, kernel, hardware) if is_for_vectors else None
                plan = OpenPlan(own.kernel, cores, rules, grids, source.places, only_if)
                kernels[staged] = plan, partial(_finish, own, plan, notes)
        return Tilings(source.variant, list(kernels.values()), example)


def _stage(
    passes: PassManager, source: Emitted, hardware: Hardware, assumed: Sizes
) -> tuple[CoreMapping, CubeRules, list[str]]:
    """Decide the kernel's loops and buffers. `assumed` is as for `place_by_use`."""
    places, windows = source.places, window_axes(passes.kernel)
    buffers = find(source.kernel.body, Buffer)
    pinned = frozenset(b.name for b in buffers if b.level in hardware.scratchpads)
    passes.run("simplify", simplify)
    passes.run("drop-dead-fills", drop_dead_fills)
    passes.run("fuse", fuse)
    passes.run("reroll", reroll)
    passes.run("fuse-halos", fuse_halos, hardware)
    passes.run("fuse-rows", fuse_rows, hardware)
    # Before staging, so that the statements on partial results are staged too.
    split = passes.run("split-reductions", split_sums, hardware, windows)
    passes.run("place-by-use", place_by_use, hardware, assumed)
    own = frozenset(buffer.name for buffer in find(passes.kernel.body, Buffer))
    notes = passes.run("stage-statements", stage_statements, hardware, pinned, windows, assumed)
    rules = passes.run("shape-for-cube", shape_for_cube, hardware, pinned, places, windows, assumed)
    return CoreMapping(hardware, own, split), rules, notes


def _finish(
    earlier: PassManager, plan: OpenPlan, notes: list[str], sizes: Solution
) -> tuple[PassManager, Scheduled]:
    """The end of `schedule`, for sizes that a tiling function has solved."""
    passes = earlier.fork()
    passes.run("solve-tile-sizes", lambda _: sizes.solved())
    figures = partial(report, sizes, plan.cores, notes, loops=plan.loops)
    return passes, Scheduled(sizes, figures, legalise=partial(_legalise, plan.hardware, plan.rules))


def _legalise(hardware: Hardware, rules: CubeRules, passes: PassManager) -> None:
    passes.run("emulate-on-host", emulate_on_host, hardware, rules.blocks)
    passes.run("block-long-sums", block_long_sums)
    passes.run("place-buffers", place_buffers, hardware)


TARGET = AscendTarget
