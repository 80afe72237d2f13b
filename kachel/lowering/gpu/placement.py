"""Give every buffer a shape that the host can compute, and a place in shared or global memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from kachel.errors import CompileError, Where
from kachel.hardware import Hardware, Level
from kachel.ir.expr import TRUE, Expr, Index, all_of, apply, index, maximum, minimum, product
from kachel.ir.kernel import REGISTERS, Alloc, Check, Generic, Kernel, map_bodies, strides_of
from kachel.ir.nodes import Node, find, transform
from kachel.ir.program import Body, Buffer, Declare, If, Parallel, Statement
from kachel.lowering.analysis.allocation import allocated_bytes, bytes_at
from kachel.lowering.analysis.extents import upper_bound
from kachel.lowering.analysis.footprints import hull
from kachel.lowering.analysis.iteration_counts import size_of
from kachel.lowering.analysis.liveness import live_declarations
from kachel.lowering.emit import Emitted
from kachel.lowering.gpu.formulas import is_formula, is_known_to_host
from kachel.lowering.transforms.placement import MAIN_MEMORY
from kachel.lowering.transforms.refusals import Places, describe

_LARGEST = 2**40
"""Bytes. A copy of such a buffer for each thread still has a size that fits 64 bits."""
_MIN_RESERVED_BITS = 14
"""A buffer whose size is data has room for at least 2 to this power of elements."""
_MIN_TEMPORARY = 1 << 25


def place_on_gpu(kernel: Kernel, hardware: Hardware, source: Emitted) -> Kernel:
    """Shared memory takes a block's pinned buffers, and then the others from the smallest up.

    Before:  picked = tile.buffer(min(64, P - ps), 128)
    After:   picked = memref.alloc() {level = "shared"} : memref<64x128xf32>

    Memory is allocated before a call runs. So an extent that is data gets room for twice the
    longest axis of an argument, and beyond that raises `MemoryError`.
    """
    level, places, where = hardware.levels[0], source.places, source.variant.program.where
    shared = {
        buffer.name
        for launch in find(kernel.body, Parallel)
        for buffer in _in_shared_memory(launch.body, hardware, places, where)
    }
    extents = (extent for buffer in kernel.arguments for extent in buffer.shape)
    longest = reduce(maximum, filter(is_formula, extents), index(1))
    shapes: dict[str, tuple[Expr, ...]] = {}
    # The emitter's temporaries are no larger than the array that their statement writes.
    declared = {each.buffer.name for each in find(source.variant.program.body, Declare)}
    own = (*kernel.arguments, *(b for b in find(kernel.body, Buffer) if b.name in declared))
    sizes = [product(buffer.shape) for buffer in own]
    largest = reduce(maximum, sizes, index(_MIN_TEMPORARY)) if all(map(is_formula, sizes)) else None

    def sized(body: Body) -> Iterator[Statement]:
        for at, statement in enumerate(body):
            yield map_bodies(statement, sized)
            if not isinstance(statement, Alloc):
                continue
            buffer, tests = statement.buffer, list[Expr]()
            if buffer.name in shared:
                shapes[buffer.name] = tuple(index(upper_bound(n, {}) or 1) for n in buffer.shape)
            elif buffer.shape and buffer.level != REGISTERS:
                shapes[buffer.name], tests = _reserved(buffer, longest, largest)
            if (fits := all_of(tests)) is not TRUE:
                yield If(Check(fits, source.out_of_memory(buffer)), tuple(sized(body[at + 1 :])))
                return

    def placed(node: Node) -> Node | None:
        if not (isinstance(node, Buffer) and node.role == "local" and node.shape):
            return None
        if node.name in shapes:
            place = level.name if node.name in shared else MAIN_MEMORY
            node = node.but(shape=shapes[node.name], level=place)
            if (size := size_of(node)) > _LARGEST:
                message = f"{node.label} takes {size:,} bytes, which no GPU has"
                raise CompileError.at(places.get(node.name, where), message)
        return node.but(strides=strides_of(node))

    return kernel.with_body(transform(tuple(sized(kernel.body)), placed))


def shared_bytes(buffer: Buffer, level: Level) -> int:
    return allocated_bytes(buffer, level, bytes_at(buffer, {}))


def _in_shared_memory(
    body: Body, hardware: Hardware, places: Places, where: Where
) -> Iterator[Buffer]:
    level = hardware.levels[0]
    buffers = dict.fromkeys(
        new.buffer
        for *_, new in live_declarations(body)
        if new.buffer.level in (None, level.name) and not new.is_in(Generic)
    )
    pinned = [buffer for buffer in buffers if buffer.level]
    used = sum(shared_bytes(buffer, level) for buffer in pinned)
    if used > level.free:
        raise CompileError.at(
            places.get(pinned[-1].name, where),
            f"the tiles do not fit {level.name} on {hardware.name}: "
            f"{used:,} bytes needed, {level.free:,} free",
            *(describe(buffer, level, {}) for buffer in pinned),
        )
    yield from pinned
    for buffer in sorted(buffers, key=lambda buffer: shared_bytes(buffer, level)):
        if not buffer.level and (used := used + shared_bytes(buffer, level)) <= level.free:
            yield buffer


def _reserved(
    buffer: Buffer, longest: Expr, largest: Expr | None
) -> tuple[tuple[Expr, ...], list[Expr]]:
    """Extents that the host can compute, and the tests that they are enough."""
    limits = [_bound(extent) for extent in buffer.shape]
    guessed = [at for at, limit in enumerate(limits) if limit is None]
    reserve = maximum(longest * 2, 1 << _MIN_RESERVED_BITS // max(1, len(guessed)))
    if largest and len(guessed) == 1 and all(map(is_formula, others := list(filter(None, limits)))):
        reserve = minimum(reserve, largest * 2 // maximum(product(others), 1))
    shape = tuple(
        maximum(
            extent if is_formula(extent) else minimum(limit or reserve, upper_bound(extent, {})), 1
        )
        for limit, extent in zip(limits, buffer.shape, strict=True)
    )
    return shape, [apply("le", buffer.shape[at], shape[at]) for at in guessed]


def _bound(extent: Expr) -> Expr | None:
    """An upper bound on an extent in one call. None if it is data and has no small limit."""
    if is_known_to_host(extent):
        high = hull(extent, [name for name in extent.names if isinstance(name, Index)])[1]
        return high if is_formula(high) else index(upper_bound(extent, {}))
    limit = upper_bound(extent, {})
    return index(limit) if limit <= 1 << _MIN_RESERVED_BITS // 2 else None
