"""Non-temporal stores, for results that would leave the caches before anything reads them.

A plain store first reads its cache line from memory, which is a third of a copy's traffic.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from kachel.dialect.text import region
from kachel.hardware import Hardware, Isa
from kachel.ir.affine import affine
from kachel.ir.expr import ZERO, Apply, Expr, maximum, minimum
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Group,
    Kernel,
    Load,
    Schedule,
    Store,
    accesses,
    groups,
    loaded,
    loops,
    map_bodies,
)
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.iteration_counts import size_of, typical
from kachel.lowering.analysis.operands import instructions
from kachel.lowering.codegen.builder import Value
from kachel.lowering.codegen.frame_access import Frame, memref
from kachel.lowering.transforms.subranges import restricted

_MIN_BYTES, _MAX_BYTES = 16, 64
"""Of one such store. It must be aligned to its size."""
_MIN_RUN = 1024
"""In bytes. A line that is only partly written this way is very slow, and each run ends in one."""
_MAX_STREAMS = 4
"""A core has few buffers in which to gather lines."""
_MAX_INSTRUCTIONS = 32
"""For each cache line. A longer body is not bound by memory, and the tests of alignment slow it."""
_FULL_CACHE = 0.9


class StreamingStore(Store):
    """A store that may bypass the caches."""


def stream_stores(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Mark the stores of long runs, in threaded loops that touch more than the last cache holds.

    A worker's last step is an atomic update, which orders these stores like any others.
    """
    capacity = hardware.chooser.threshold("streamed_caches", _FULL_CACHE) * hardware.levels[-1].free
    read = loaded(kernel.body)

    def targets_of(loop: Parallel) -> set[Buffer]:
        shared = {e.buffer for e in accesses(loop)} - {alloc.buffer for alloc in find(loop, Alloc)}
        if sum(map(size_of, shared)) < capacity:
            return set()
        unread = shared - loaded(loop)
        return {b for b in unread if size_of(b) * (1 if b in read else _MAX_STREAMS) >= capacity}

    def block(body: Body, targets: set[Buffer]) -> Iterator[Statement]:
        for item in groups(body):
            if isinstance(item, tuple):
                yield from _streamed(item, targets, hardware)
            else:
                inside = targets_of(item) if isinstance(item, Parallel) else targets
                yield map_bodies(item, partial(block, targets=inside))

    is_x86 = hardware.isa.arch == "x86_64"
    return kernel.with_body(block(kernel.body, set())) if is_x86 else kernel


def _streamed(group: Group, targets: set[Buffer], hardware: Hardware) -> Body:
    """A light pointwise group that writes one long run at a time, with its stores marked."""
    plan = group[0].schedule
    if not (targets and plan) or any(member.serial for member in group):
        return group
    *rows, axis = group[0].axes
    per_line = max(1, hardware.levels[0].alignment // hardware.vector.bytes)
    is_light = per_line * sum(map(instructions, find(group, Apply))) <= _MAX_INSTRUCTIONS
    if plan.vector != len(rows) or not is_light:
        return group
    shortest = hardware.chooser.threshold("min_streamed_run", _MIN_RUN)
    runs: dict[Statement, Store] = {
        store: StreamingStore(*store.fields())
        for member in group
        for store in member.body
        if isinstance(store, Store) and store.buffer in targets and store.indices
        if affine(store.indices[0], [axis]).step(axis) == 1
        if typical(axis.stop) * store.buffer.type.bytes >= shortest
    }
    if not 0 < len(runs) <= _MAX_STREAMS:
        return group
    marked = tuple(m.but(body=tuple(runs.get(s, s) for s in m.body)) for m in group)
    first = next(iter(runs.values()))
    head = (axis - first.indices[0]) % _piece(first.buffer, plan.lanes, hardware.isa)
    is_jammed = max(plan.steps[:-1], default=1) > 1
    if find(head, Load):
        return group if is_jammed else marked
    if head is ZERO and not is_jammed:
        return marked

    def part(members: Group, start: Expr, stop: Expr) -> Iterator[Generic]:
        """Loop peeling, so that rows are written one by one, and their vectors are aligned."""
        alone = Schedule(plan.steps[-1:], 0, plan.lanes)
        for member in members:
            row = member.along((axis,)).but(schedule=alone)
            yield restricted(row, {axis: Subrange(start, stop - start)})

    head = minimum(head, maximum(axis.stop, 0))
    return loops(rows, (*part(group, ZERO, head), *part(marked, head, axis.stop)))


def _piece(buffer: Buffer, lanes: int, isa: Isa) -> int:
    """The elements of one store: a whole cache line if the CPU can, and otherwise the fewest."""
    is_wide = "avx512f" in isa.features and lanes * buffer.type.bytes >= _MAX_BYTES
    return (_MAX_BYTES if is_wide else _MIN_BYTES) // buffer.type.bytes


def is_streamed(store: Store, lanes: int) -> bool:
    return isinstance(store, StreamingStore) and lanes * store.buffer.type.bytes >= _MIN_BYTES


def stream(frame: Frame, buffer: Buffer, at: Value, vector: Value, isa: Isa) -> None:
    """Store a whole vector, past the caches if its address turns out to be aligned."""
    builder, count = frame.builder, _piece(buffer, vector.lanes, isa)
    size = count * buffer.type.bytes
    offset = builder.op(
        "arith.muli", builder.convert(at, Type.I64), builder.word(buffer.type.bytes)
    )
    start = frame.address(buffer)
    base = builder.emit(f"llvm.ptrtoint {start} : !llvm.ptr to i64", Type.I64, start)
    low = builder.op("arith.andi", builder.op("arith.addi", base, offset), builder.word(size - 1))
    is_aligned = builder.op("arith.cmpi eq,", low, builder.word(0))

    def store(value: Value, place: Value, attributes: str = "") -> str:
        types = f"{memref(buffer)}, {value.mlir}"
        return f"vector.store {value}, {frame.array(buffer)}[{place}] {attributes} : {types}"

    pieces = [
        store(
            builder.shuffle(vector, vector, range(first, first + count)),
            builder.op("arith.addi", at, builder.index(first)),
            f"{{nontemporal = true, alignment = {size}}}",
        )
        for first in range(0, vector.lanes, count)
    ]
    builder.line(region(f"scf.if {is_aligned}", pieces, region(" else", [store(vector, at)])))
