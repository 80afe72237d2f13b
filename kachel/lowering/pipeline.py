"""The passes, in order. The text of each stage is parsed, verified and read by the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from kachel.dialect.context import parse
from kachel.dialect.emit import Emitted, emit
from kachel.dialect.kernel import Kernel, Once
from kachel.dialect.reader import read
from kachel.dialect.variant import Variant
from kachel.dialect.writer import write
from kachel.dsl.errors import Fault
from kachel.dsl.expr import Param
from kachel.dsl.nodes import deep_recursion
from kachel.dsl.program import Buffer
from kachel.hardware import Hardware
from kachel.lowering.fills import drop_dead_fills
from kachel.lowering.frame import Memory
from kachel.lowering.fuse import fuse
from kachel.lowering.fuse_rows import fuse_rows
from kachel.lowering.give_up import give_up_after_faults
from kachel.lowering.once import constant_buffers, run_once
from kachel.lowering.owners import share_by_owner
from kachel.lowering.pairs import pair_products
from kachel.lowering.parallel_loops import share_accumulators, vectorise_scalar_loops
from kachel.lowering.placement import check_levels, lay_out, place_buffers
from kachel.lowering.plan import Plan, make_plan
from kachel.lowering.simplify import simplify
from kachel.lowering.tile_sizes import solve_tile_sizes
from kachel.lowering.tiler import Tiled, tile
from kachel.lowering.to_llvm import to_llvm
from kachel.lowering.vector.flatten import flatten
from kachel.lowering.vector.unroll import unroll
from kachel.lowering.vector.vectorise import vectorise

STAGES = ("tile", "linalg", "vector", "llvm")


class Lowering:
    """One variant of an op on its way to one machine. Each stage is computed when it is needed."""

    def __init__(self, variant: Variant, hardware: Hardware) -> None:
        self.variant, self.hardware = variant, hardware
        self._sizes: dict[Param, int] = {}
        self._tiled = Tiled()
        self._allocation_faults: list[Fault] = []

    def _passes(self) -> Iterator[tuple[str, Callable[[Kernel], Kernel]]]:
        hardware = self.hardware
        yield "simplify", simplify
        # Before any loop is cut, while it is plain what each statement covers.
        yield "drop-dead-fills", drop_dead_fills
        yield "pair-products", lambda kernel: pair_products(kernel, hardware)
        # Fused first, so that tiles are sized without the buffers that fusion removes.
        yield "fuse", fuse
        yield "fuse-rows", lambda kernel: fuse_rows(kernel, hardware)
        yield "solve-tile-sizes", self._solve
        # Shares are whole tiles, so this needs their sizes.
        yield "share-accumulators", lambda kernel: share_accumulators(kernel, hardware)
        # After that, so that each core's share is vectorised.
        yield "vectorise-scalar-loops", vectorise_scalar_loops
        # Single tiles are gone after this, and their statements may now be neighbours.
        yield "simplify-and-fuse", lambda kernel: fuse(simplify(kernel))
        # Last before tiling, as it takes over the fill of its target, which must not fuse again.
        yield "share-by-owner", lambda kernel: share_by_owner(kernel, hardware)
        yield "tile", self._tile
        # After tiling, which adds the packing of bound operands.
        yield "run-once", run_once
        yield "place-buffers", lambda kernel: place_buffers(kernel, hardware)

    def _solve(self, kernel: Kernel) -> Kernel:
        check_levels(kernel, self.hardware, self._emitted.places)
        kernel, self._sizes = solve_tile_sizes(kernel, self.hardware, self._emitted.places)
        return kernel

    def _tile(self, kernel: Kernel) -> Kernel:
        kernel, self._tiled = tile(kernel, self.hardware, constant_buffers(kernel))
        return kernel

    @cached_property
    @deep_recursion()
    def _emitted(self) -> Emitted:
        return emit(self.variant)

    @cached_property
    @deep_recursion()
    def _tile_text(self) -> str:
        return write(self._emitted.kernel)

    @cached_property
    @deep_recursion()
    def _planning(self) -> list[tuple[str, Kernel]]:
        steps = [("emit", read(parse(self._tile_text)))]
        for name, run in self._passes():
            steps.append((name, run(steps[-1][1])))
        return steps

    @cached_property
    @deep_recursion()
    def _linalg_text(self) -> str:
        return write(self._planning[-1][1])

    @cached_property
    @deep_recursion()
    def _planned(self) -> Kernel:
        return read(parse(self._linalg_text))

    @cached_property
    @deep_recursion()
    def _vector_text(self) -> str:
        loops = give_up_after_faults(unroll(flatten(self._planned)))
        return vectorise(loops, lay_out(self._planned), self.hardware.isa, self._out_of_memory)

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
            return str(self.module())
        text: str = getattr(self, f"_{stage}_text")
        return text

    @deep_recursion()
    def passes(self) -> list[tuple[str, str]]:
        """The name of each pass, and the IR after it."""
        planning = [(name, write(kernel)) for name, kernel in self._planning]
        return [*planning, ("vectorise", self._vector_text), ("to-llvm", self.text("llvm"))]

    @deep_recursion()
    def plan(self, params: Sequence[int] = ()) -> Plan:
        """With the values of the variant's `params` in one call, or else with typical ones."""
        values = dict(zip(self.variant.params, params, strict=False))
        (_, written), *_, (_, planned) = self._planning
        return make_plan(written, planned, self._sizes, self._tiled, self.hardware, values)

    @property
    def has_prepare(self) -> bool:
        return any(isinstance(statement, Once) for statement in self._planned.body)

    @property
    def memory(self) -> Memory:
        return lay_out(self._planned).memory

    @property
    def faults(self) -> tuple[Fault, ...]:
        _ = self._vector_text
        return (*self._emitted.faults, *self._allocation_faults)
