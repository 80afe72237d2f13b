"""A CPU with caches: its passes in order, each with the reason for its place."""

from __future__ import annotations

from functools import partial

from kachel.ir.nodes import transform
from kachel.ir.program import Body
from kachel.lowering.cpu.border_fills import shrink_fills
from kachel.lowering.cpu.coalesce_rows import coalesce_rows
from kachel.lowering.cpu.contract_scratch import contract_scratch
from kachel.lowering.cpu.cost.loops import choose_tile_sizes
from kachel.lowering.cpu.fission import compute_ahead
from kachel.lowering.cpu.fold_ranges import fold_ranges
from kachel.lowering.cpu.guarded_reads import drop_guarded_checks
from kachel.lowering.cpu.histograms import privatise_histograms
from kachel.lowering.cpu.lagged_loops import is_lagged, vectorise_lagged_loops
from kachel.lowering.cpu.merge_interleaved import merge_interleaved
from kachel.lowering.cpu.narrow_lanes import narrow_lanes
from kachel.lowering.cpu.narrow_weights import stream_narrow_weights
from kachel.lowering.cpu.outer_axes import peel_outer_axes
from kachel.lowering.cpu.owner_computes import owner_computes
from kachel.lowering.cpu.pair_products import pair_products
from kachel.lowering.cpu.recurrences import vectorise_recurrences
from kachel.lowering.cpu.report import report
from kachel.lowering.cpu.row_sums import vectorise_row_sums
from kachel.lowering.cpu.selections import list_selections
from kachel.lowering.cpu.short_loops import unroll_short_loops
from kachel.lowering.cpu.short_runs import version_short_runs
from kachel.lowering.cpu.sink_fills import sink_fills
from kachel.lowering.cpu.sink_stores import sink_stores
from kachel.lowering.cpu.sparse_rounding import round_sparsely
from kachel.lowering.cpu.split_axes import split_axes
from kachel.lowering.cpu.split_conditionals import split_conditionals
from kachel.lowering.cpu.storage_order import reorder_storage
from kachel.lowering.cpu.tiler import tile
from kachel.lowering.cpu.time_tiling import tile_time_loops
from kachel.lowering.cpu.tuning_records import TuningSpace
from kachel.lowering.cpu.wavefronts import skew_recurrences
from kachel.lowering.emit import Emitted, Scope
from kachel.lowering.emit.reductions import unrolled_window
from kachel.lowering.passes import PassManager
from kachel.lowering.target import Scheduled, Target
from kachel.lowering.transforms.dead_fills import drop_dead_fills
from kachel.lowering.transforms.epilogues import fuse_epilogues
from kachel.lowering.transforms.factorisations import block_factorisations
from kachel.lowering.transforms.fuse import fuse, simplify_and_fuse
from kachel.lowering.transforms.fuse_halos import fuse_halos
from kachel.lowering.transforms.fuse_rows import fuse_rows
from kachel.lowering.transforms.fuse_siblings import fuse_siblings
from kachel.lowering.transforms.hoist_bound_work import hoist_bound_work
from kachel.lowering.transforms.inline_stages import inline_stages
from kachel.lowering.transforms.long_sums import block_long_sums
from kachel.lowering.transforms.online import fuse_online
from kachel.lowering.transforms.placement import place_buffers
from kachel.lowering.transforms.reroll import reroll
from kachel.lowering.transforms.scalar_loops import vectorise_scalar_loops
from kachel.lowering.transforms.separate_windows import separate_windows
from kachel.lowering.transforms.simplify import simplify
from kachel.lowering.transforms.split_reductions import split_reductions
from kachel.lowering.transforms.store_repeated import store_repeated
from kachel.lowering.transforms.tile_sizes import solve_tile_sizes


class CpuTarget(Target):
    def before_narrowing(self, body: Body, scope: Scope) -> Body:
        return fuse_online(body, scope.fresh, scope.tiles, self.hardware)

    def before_emitting(self, body: Body, scope: Scope) -> Body:
        # First, as the others unroll the short sums that it would take whole.
        body = stream_narrow_weights(body, scope.fresh, scope.bound, self.hardware)
        return round_sparsely(transform(body, unrolled_window), scope.fresh)

    def schedule(self, passes: PassManager, source: Emitted) -> Scheduled:
        hardware, tuning = self.hardware, TuningSpace(source.variant, self.hardware)
        passes.run("simplify", simplify)
        # Before short loops are unrolled, which makes scalars of the arrays that are small now.
        passes.run("contract-scratch", contract_scratch)
        # Before any pass asks whether a loop has others in it.
        passes.run("unroll-short-loops", unroll_short_loops, hardware)
        # Before anything is fused or costed, so that a check that cannot fail hinders nothing.
        passes.run("drop-guarded-checks", drop_guarded_checks)
        passes.run("fold-ranges", fold_ranges)
        # Before any pass asks for a stride.
        passes.run("reorder-storage", reorder_storage, hardware)
        # Early, as the statements that it makes need all the passes below.
        passes.run("block-factorisations", block_factorisations, hardware)
        # Before fills are dropped, as only the merged statement covers its target.
        passes.run("merge-interleaved", merge_interleaved)
        # Before any loop is tiled, while it is plain what each statement covers.
        passes.run("drop-dead-fills", drop_dead_fills)
        # Once it is known what each fill covers, and before rows are fused or tiled.
        passes.run("coalesce-rows", coalesce_rows)
        # After fills are dropped, when a stage is the only statement that writes its buffer.
        passes.run("inline-stages", inline_stages, hardware)
        # Once an epilogue is one statement, and before it is fused with its neighbours.
        passes.run(
            "fuse-epilogues", fuse_epilogues, updates_inputs=bool(source.variant.program.updated)
        )
        # These add stages for later passes to fuse. A window's terms are stored before it is cut.
        passes.run("store-repeated", store_repeated, hardware)
        passes.run("separate-windows", separate_windows, hardware)
        # Before any tiling, while it is plain which point owns an element.
        passes.run("sink-stores", sink_stores)
        # Before the next pass tiles the loops that overwrite them.
        passes.run("shrink-swept-fills", shrink_fills, hardware, is_early=True)
        # After fills are dropped, as it spreads what an iteration covers over several statements.
        passes.run("vectorise-recurrences", vectorise_recurrences, hardware)
        passes.run("pair-products", pair_products, hardware)
        # Early, so that tiles are sized without the buffers that fusion removes.
        passes.run("fuse", fuse)
        # After that, as it pairs whole groups.
        passes.run("fuse-siblings", fuse_siblings)
        # Before the passes whose time it saves, and after fusion, which needs no loop.
        passes.run("reroll", reroll)
        # Before the other fusions, which would tile each step by itself.
        passes.run("tile-time-loops", tile_time_loops, hardware)
        # Before rows are fused, which would take only a part of a chain of stencils.
        passes.run("fuse-halos", fuse_halos, hardware)
        # After the passes that look for a whole fill, and before one is fused by rows.
        passes.run("shrink-fills", shrink_fills, hardware)
        # It takes the recurrences that have no independent axis, and hides what a nest writes.
        passes.run("skew-recurrences", skew_recurrences, hardware)
        # After fusion through halos, which needs whole statements. Its pieces then fuse by rows.
        passes.run("split-conditionals", split_conditionals, hardware)
        passes.run("fuse-rows", fuse_rows, hardware)
        choose = partial(choose_tile_sizes, hardware=hardware, settle=tuning.tile_sizes)
        sizes = passes.run("solve-tile-sizes", solve_tile_sizes, hardware, source.places, choose)
        # Before reductions are split, which would leave a histogram's keys scalar.
        passes.run("privatise-histograms", privatise_histograms, hardware)
        # A core's part is a number of whole tiles, so this needs their sizes.
        passes.run("split-reductions", split_reductions, hardware, deals_rows=True)
        # After that, so that each core's part is vectorised.
        takes_lanes = partial(is_lagged, hardware=hardware)
        passes.run("vectorise-scalar-loops", vectorise_scalar_loops, takes_lanes)
        # Loops of one tile are gone after this, and their statements may now be neighbours.
        passes.run("simplify-and-fuse", simplify_and_fuse)
        # Once every loop that can be a generic is one.
        passes.run("version-short-runs", version_short_runs)
        # After `vectorise-scalar-loops`, so that a `parallel` loop and a statement fare alike.
        passes.run("vectorise-row-sums", vectorise_row_sums, hardware)
        # Before `owner-computes`, which is for the scatters that are left.
        passes.run("peel-outer-axes", peel_outer_axes)
        # After all fusion, as it takes over the fill of its target, which must not fuse again.
        passes.run("owner-computes", owner_computes, hardware)
        # For the fills that are left, once it is settled which loops are `parallel` ones.
        passes.run("sink-fills", sink_fills, hardware)
        # After `owner-computes`, which takes the indexed updates.
        passes.run("list-selections", list_selections, hardware)
        passes.run("split-axes", split_axes)
        # After every pass that moves statements: its groups are legal only as one vector.
        passes.run("vectorise-lagged-loops", vectorise_lagged_loops, hardware)
        # For the loops that are still sequential.
        passes.run("compute-ahead", compute_ahead, hardware)
        # After the passes that look for forms of arithmetic. The tiler then knows the lanes.
        passes.run("narrow-lanes", narrow_lanes)
        tiled = passes.run("tile", tile, hardware, tuning)
        # After tiling, which adds the packing of bound operands.
        passes.run("hoist-bound-work", hoist_bound_work)
        # After every choice, none of which it should affect.
        passes.run("block-long-sums", block_long_sums)
        passes.run("place-buffers", place_buffers, hardware)
        return Scheduled(sizes, partial(report, passes.kernel, sizes, tiled), tuning.alternatives)


TARGET = CpuTarget
