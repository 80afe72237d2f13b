"""The passes, in order. The text of each stage is parsed, verified and read by the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from kachel.dialect.context import parse
from kachel.dialect.reader import read
from kachel.dialect.writer import write
from kachel.errors import Fault, internal_errors
from kachel.hardware import Gpu, Hardware
from kachel.hardware.tuned import Tuned
from kachel.ir.expr import Param
from kachel.ir.kernel import Kernel, Once
from kachel.ir.nodes import deep_recursion, find
from kachel.ir.program import Buffer
from kachel.ir.variant import Variant
from kachel.lowering.ascend.by_use import place_by_use
from kachel.lowering.ascend.cube_shapes import shape_for_cube
from kachel.lowering.ascend.emulate_on_host import emulate_on_host
from kachel.lowering.ascend.partition_across_cores import partition_across_cores, share_sums
from kachel.lowering.ascend.report import plan_for_scratchpads
from kachel.lowering.ascend.statements import stage_statements
from kachel.lowering.codegen.arena import Arena, lay_out
from kachel.lowering.codegen.flatten import flatten
from kachel.lowering.codegen.frame import Memory
from kachel.lowering.codegen.to_llvm import to_llvm
from kachel.lowering.codegen.unroll import unroll
from kachel.lowering.codegen.vectorise import vectorise
from kachel.lowering.cpu.merge_interleaved import merge_interleaved
from kachel.lowering.cpu.owner_computes import owner_computes
from kachel.lowering.cpu.pair_products import pair_products
from kachel.lowering.cpu.report import plan_for_caches
from kachel.lowering.cpu.split_conditionals import split_conditionals
from kachel.lowering.cpu.tiler import Tiled, tile
from kachel.lowering.cpu.tuning_records import Choices
from kachel.lowering.emit import Emitted, emit
from kachel.lowering.gpu.cost import Model
from kachel.lowering.gpu.grids import launches_in, steps_of
from kachel.lowering.gpu.kernels import write_kernels
from kachel.lowering.gpu.launches import cut_into_launches
from kachel.lowering.gpu.manifest import manifest_of
from kachel.lowering.gpu.merging import merge_launches
from kachel.lowering.gpu.placement import place_on_gpu
from kachel.lowering.gpu.report import plan_for_gpu
from kachel.lowering.gpu.scalar_loops import thread_scalar_loops
from kachel.lowering.gpu.sorting import sort_updates
from kachel.lowering.gpu.tiler import Mapped, tile_for_gpu
from kachel.lowering.transforms.dead_fills import drop_dead_fills
from kachel.lowering.transforms.fuse import fuse
from kachel.lowering.transforms.fuse_halos import fuse_halos
from kachel.lowering.transforms.fuse_rows import fuse_rows
from kachel.lowering.transforms.hoist_bound_work import constant_buffers, hoist_bound_work
from kachel.lowering.transforms.long_sums import block_long_sums, block_outer_sums
from kachel.lowering.transforms.placement import place_buffers
from kachel.lowering.transforms.refusals import check_levels, require_memory
from kachel.lowering.transforms.reroll import reroll
from kachel.lowering.transforms.scalar_loops import vectorise_scalar_loops
from kachel.lowering.transforms.simplify import simplify
from kachel.lowering.transforms.split_reductions import split_reductions
from kachel.lowering.transforms.tile_sizes import Solution, solve_tile_sizes
from kachel.plan.origins import with_origins
from kachel.plan.records import Plan

Passes = Iterator[tuple[str, Callable[[Kernel], Kernel]]]


class Lowering:
    """One variant of an op on its way to one machine. Each stage is computed when it is needed."""

    def __init__(self, variant: Variant, hardware: Hardware) -> None:
        self.variant, self.hardware = variant, hardware
        self._solution: Solution
        self._own: frozenset[str] = frozenset()
        self._reasons: dict[Param, str] = {}
        self._notes: list[str] = []
        self._tiled = Tiled()
        self._mapped: list[Mapped] = []
        self._choices = Choices(variant, hardware)
        self._allocation_faults: list[Fault] = []

    def _passes(self) -> Passes:
        hardware = self.hardware
        yield "simplify", simplify
        if not (hardware.scratchpads or hardware.gpu):
            # Before fills are dropped, as only the merged statement covers its target.
            yield "merge-interleaved", merge_interleaved
        # Before any loop is cut, while it is plain what each statement covers.
        yield "drop-dead-fills", drop_dead_fills
        if not (hardware.scratchpads or hardware.gpu):
            yield "pair-products", lambda kernel: pair_products(kernel, hardware)
        # Fused first, so that tiles are sized without the buffers that fusion removes.
        yield "fuse", fuse
        # Before the passes whose time it saves, and after fusion, which needs no loop.
        yield "reroll", reroll
        # Before rows, which would take a part of a chain of stencils.
        if not hardware.gpu:
            yield "fuse-halos", lambda kernel: fuse_halos(kernel, hardware)
        if not (hardware.scratchpads or hardware.gpu):
            # After those, which need a statement whole. Its pieces then share their rows.
            yield "cut-into-pieces", split_conditionals
        yield "fuse-rows", lambda kernel: fuse_rows(kernel, hardware)
        if hardware.gpu:
            yield from self._for_gpu(hardware.gpu)
        else:
            yield from self._for_scratchpads() if hardware.scratchpads else self._for_caches()

    def _for_caches(self) -> Passes:
        hardware = self.hardware
        yield "solve-tile-sizes", self._solve
        # Shares are whole tiles, so this needs their sizes.
        yield "share-accumulators", lambda kernel: split_reductions(kernel, hardware)
        # After that, so that each core's share is vectorised.
        yield "vectorise-scalar-loops", vectorise_scalar_loops
        # Single tiles are gone after this, and their statements may now be neighbours.
        yield "simplify-and-fuse", lambda kernel: fuse(simplify(kernel))
        # Last before tiling, as it takes over the fill of its target, which must not fuse again.
        yield "share-by-owner", lambda kernel: owner_computes(kernel, hardware)
        yield "tile", self._tile
        # After tiling, which adds the packing of bound operands.
        yield "run-once", hoist_bound_work
        # After every choice, none of which it should affect.
        yield "block-long-sums", block_long_sums
        yield "place-buffers", lambda kernel: place_buffers(kernel, hardware)

    def _for_scratchpads(self) -> Passes:
        """Sizes are solved last, when every buffer that must fit is there to be counted."""
        hardware = self.hardware
        # First, so that the statements on partial results are staged too.
        yield "share-accumulators", lambda kernel: share_sums(kernel, hardware)
        yield "place-by-use", lambda kernel: place_by_use(kernel, hardware)
        yield "stage-statements", self._stage
        yield "shape-for-cube", self._shape
        # Shares start where a tile may, so this needs the cube's alignments.
        yield (
            "share-among-cores",
            lambda kernel: partition_across_cores(kernel, hardware, self._own),
        )
        yield "solve-tile-sizes", self._solve

    def _for_gpu(self, gpu: Gpu) -> Passes:
        hardware, places, where = self.hardware, self._emitted.places, self.variant.program.where
        # First, so that tiles are sized for what the threads will really do.
        yield "thread-scalar-loops", lambda kernel: thread_scalar_loops(kernel, gpu)
        yield "solve-tile-sizes", self._solve
        yield "share-accumulators", lambda kernel: split_reductions(kernel, hardware)
        yield "simplify-and-fuse", lambda kernel: fuse(simplify(kernel))
        yield "sort-updates", lambda kernel: sort_updates(kernel, gpu)
        # Before launches are cut, as a flush between two launches must be one too.
        yield "block-outer-sums", block_outer_sums
        yield "cut-into-launches", lambda kernel: cut_into_launches(kernel, Model(gpu, hardware))
        yield "tile", lambda kernel: tile_for_gpu(kernel, gpu, hardware, self._mapped)
        yield "merge-launches", lambda kernel: merge_launches(kernel, gpu, hardware.cores)
        yield "block-long-sums", block_long_sums
        # Last, as tiling adds buffers of its own.
        yield (
            "place-buffers",
            lambda kernel: place_on_gpu(kernel, hardware, places, where, self._out_of_memory),
        )

    def _for_host(self) -> Passes:
        """What it takes to run a plan for scratchpads here. The plan is complete without it."""
        if self.hardware.scratchpads:
            yield "stand-in", lambda kernel: emulate_on_host(kernel, self.hardware)
            yield "block-long-sums", block_long_sums
            yield "place-buffers", lambda kernel: place_buffers(kernel, self.hardware)

    @cached_property
    def _pinned(self) -> frozenset[str]:
        buffers = find(self._emitted.kernel.body, Buffer)
        return frozenset(b.name for b in buffers if b.level in self.hardware.scratchpads)

    def _stage(self, kernel: Kernel) -> Kernel:
        self._own = frozenset(buffer.name for buffer in find(kernel.body, Buffer))
        kernel, self._notes = stage_statements(kernel, self.hardware, self._pinned)
        return kernel

    def _shape(self, kernel: Kernel) -> Kernel:
        places = self._emitted.places
        kernel, self._reasons = shape_for_cube(kernel, self.hardware, self._pinned, places)
        return kernel

    def _solve(self, kernel: Kernel) -> Kernel:
        places = self._emitted.places
        self._solution = solve_tile_sizes(
            kernel, self.hardware, places, self._own, self._reasons, self._choices
        )
        return self._solution.solved()

    def _tile(self, kernel: Kernel) -> Kernel:
        kernel, self._tiled = tile(kernel, self.hardware, constant_buffers(kernel), self._choices)
        return kernel

    @cached_property
    @deep_recursion()
    def _emitted(self) -> Emitted:
        return emit(self.variant, for_cpu=not (self.hardware.gpu or self.hardware.scratchpads))

    @cached_property
    @deep_recursion()
    def _tile_text(self) -> str:
        return write(self._emitted.kernel)

    @cached_property
    @deep_recursion()
    def _planning(self) -> list[tuple[str, Kernel]]:
        kernel = read(parse(self._tile_text))
        check_levels(kernel, self.hardware, self._emitted.places)
        return self._run([("emit", kernel)], self._passes())

    @cached_property
    @deep_recursion()
    def _steps(self) -> list[tuple[str, Kernel]]:
        return self._run(self._planning, self._for_host())

    @cached_property
    @deep_recursion()
    def _linalg_text(self) -> str:
        return write(self._steps[-1][1])

    @cached_property
    @deep_recursion()
    def _planned(self) -> Kernel:
        return read(parse(self._linalg_text))

    @cached_property
    @deep_recursion()
    def _arena(self) -> Arena:
        return lay_out(self._planned, self._solution.spots())

    @cached_property
    @deep_recursion()
    def _vector_text(self) -> str:
        if self.hardware.gpu:
            return self._for_launching[0]
        loops = unroll(flatten(self._planned))
        return vectorise(loops, self._arena, self.hardware.isa, self._out_of_memory)

    @cached_property
    @deep_recursion()
    def _for_launching(self) -> tuple[str, dict[str, Any]]:
        kernel, hardware = self._planned, self.hardware
        assert hardware.gpu
        steps = steps_of(kernel, hardware.gpu, hardware)
        text, signatures = write_kernels(kernel, list(launches_in(steps)), hardware.isa)
        faults = (*self._emitted.faults, *self._allocation_faults)
        return text, manifest_of(kernel, steps, signatures, faults)

    @property
    def manifest(self) -> dict[str, Any]:
        """How to launch the kernels for a GPU."""
        return self._for_launching[1]

    def _out_of_memory(self, buffer: Buffer) -> int:
        where = self._emitted.places.get(buffer.name, self.variant.program.where)
        self._allocation_faults.append(Fault(MemoryError, where, f"no memory for {buffer.label}"))
        return len(self._emitted.faults) + len(self._allocation_faults)

    def module(self) -> Any:
        """The `llvm` stage, in a context of its own."""
        module = parse(self._vector_text)
        to_llvm(module, self.hardware.isa)
        return module

    def text(self, stage: str) -> str:
        if stage == "llvm":
            return with_origins(self.module(), self._vector_text)
        text: str = getattr(self, f"_{stage}_text")
        return text

    @deep_recursion()
    def passes(self) -> list[tuple[str, str]]:
        """The name of each pass, and the IR after it."""
        planning = [(name, write(kernel)) for name, kernel in self._steps]
        return [*planning, ("vectorise", self._vector_text), ("to-llvm", self.text("llvm"))]

    @deep_recursion()
    def plan(self, params: Sequence[int] = ()) -> Plan:
        """With the values of the variant's `params` in one call, or else with typical ones."""
        values = dict(zip(self.variant.params, params, strict=False))
        (_, written), *_, (_, planned) = self._planning
        hardware, solution = self.hardware, self._solution
        if gpu := hardware.gpu:
            cycles = Model(gpu, hardware).grid(dict(self._planning)["sort-updates"].body, values)
            plan = plan_for_gpu(written, planned, solution, self._mapped, cycles, gpu, values)
        elif hardware.scratchpads:
            plan = plan_for_scratchpads(written, solution, self._notes, hardware, values)
        else:
            return plan_for_caches(written, planned, solution, self._tiled, hardware, values)
        if len(values) == len(self.variant.params):
            require_memory(plan, hardware, self.variant.program.where)
        return plan

    @deep_recursion()
    def alternatives(self) -> list[Tuned]:
        """The tuning records of other plans, the most promising first."""
        _ = self._planning
        return self._choices.alternatives()

    @property
    def has_prepare(self) -> bool:
        return any(isinstance(statement, Once) for statement in self._planned.body)

    @property
    def memory(self) -> Memory:
        return self._arena.memory

    @property
    def faults(self) -> tuple[Fault, ...]:
        _ = self._vector_text
        return (*self._emitted.faults, *self._allocation_faults)

    def _run(self, steps: list[tuple[str, Kernel]], passes: Passes) -> list[tuple[str, Kernel]]:
        for name, run in passes:
            with internal_errors(self.variant.program.name, name):
                steps = [*steps, (name, run(steps[-1][1]))]
        return steps
