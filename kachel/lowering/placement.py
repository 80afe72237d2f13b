"""Give every buffer a fixed shape, a memory level and an address."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from kachel.dialect.kernel import REGISTERS, Alloc, Kernel, Once, bodies, strides_of, written
from kachel.dsl import bounds
from kachel.dsl.errors import CompileError, Where
from kachel.dsl.expr import Expr, Param, index
from kachel.dsl.nodes import Node, find, substitute, transform
from kachel.dsl.program import Body, Buffer, Parallel
from kachel.hardware import Hardware, Level
from kachel.lowering.cost.machine import budget
from kachel.lowering.estimate import Sizes, size_of
from kachel.lowering.frame import ALIGNMENT, Memory
from kachel.lowering.heap import is_on_heap, most_bytes

MAIN_MEMORY = "memory"


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def _takes_memory(buffer: Buffer) -> bool:
    return bool(buffer.shape) and buffer.level != REGISTERS


def footprint(buffer: Buffer, level: Level, size: int) -> int:
    return _round_up(size, level.alignment) * buffer.copies


def live_buffers(body: Body, outer: tuple[Buffer, ...] = ()) -> Iterator[tuple[Buffer, ...]]:
    """At each declaration, the buffers that are alive, the new one last."""
    for statement in body:
        if isinstance(statement, Alloc) and _takes_memory(statement.buffer):
            outer = (*outer, statement.buffer)
            yield outer
        for inner in bodies(statement):
            yield from live_buffers(inner, outer)


def check_levels(kernel: Kernel, hardware: Hardware, places: Mapping[str, Where]) -> None:
    names = [level.name for level in hardware.levels]
    for *_, buffer in live_buffers(kernel.body):
        if buffer.level and buffer.level not in names:
            message = (
                f"{hardware.name} has no memory level {buffer.level}; it has {', '.join(names)}"
            )
            raise CompileError.at(places[buffer.name], message)


def overflow(body: Body, sizes: Sizes, hardware: Hardware) -> tuple[Buffer, str, list[str]] | None:
    """The first pinned buffer that does not fit its level, with a message and its notes."""
    for alive in live_buffers(body):
        level = next((level for level in hardware.levels if level.name == alive[-1].level), None)
        if level is None:
            continue
        constants = {param: index(size) for param, size in sizes.items()}
        pinned = [substitute(buffer, constants) for buffer in alive if buffer.level == level.name]
        needs = [footprint(buffer, level, most_bytes(buffer)) for buffer in pinned]
        if sum(needs) > (free := level.capacity - level.reserved):
            message = (
                f"the tiles do not fit {level.name} on {hardware.name}: "
                f"{sum(needs):,} bytes needed, {free:,} free"
            )
            return alive[-1], message, list(map(_describe, pinned, needs))
    return None


def _describe(buffer: Buffer, size: int) -> str:
    shape = " x ".join(str(bounds.span_of(extent)[1]) for extent in buffer.shape)
    copies = f" x {buffer.copies} copies" * (buffer.copies > 1)
    return f"{buffer.label}  {shape} x {buffer.type}{copies} = {size:,}"


def place_buffers(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Pad each buffer to its largest tile, and name the nearest level that holds it.

    Before:  picked = tile.buffer(min(176, P - ps), 128)
    After:   picked = memref.alloc() {level = "L2"} : memref<176x128xf32>
    """
    levels = {alive[-1].name: _level(alive, hardware) for alive in live_buffers(kernel.body)}

    def placed(node: Node) -> Node | None:
        if not (isinstance(node, Buffer) and node.role == "local" and node.shape):
            return None
        shape = node.shape
        if node.level == REGISTERS or not is_on_heap(node):
            shape = tuple(map(_padded, shape))
        buffer = node.but(shape=shape, level=node.level or levels.get(node.name))
        return buffer.but(strides=strides_of(buffer))

    return kernel.with_body(transform(kernel.body, placed))


def _padded(extent: Expr) -> Expr:
    """An extent that is a dynamic size stays, as its limit may be ten times as large."""
    is_size = all(isinstance(name, Param) for name in extent.names)
    return extent if is_size and extent.names else index(max(1, bounds.span_of(extent)[1]))


def _level(alive: tuple[Buffer, ...], hardware: Hardware) -> str:
    size = size_of(alive[-1])
    nearer = sum(size_of(buffer) for buffer in alive if size_of(buffer) <= size)
    return next((lv.name for lv in hardware.levels if nearer <= budget(lv)), MAIN_MEMORY)


class Space(Enum):
    SHARED = "shared"
    THREAD = "per_thread"
    HELD = "held"


@dataclass(frozen=True)
class Arena:
    addresses: dict[str, tuple[Space, int]]
    """By name. A buffer that is not here is on the heap."""
    memory: Memory


def lay_out(kernel: Kernel) -> Arena:
    """Stack the buffers, so that no loop allocates and a block that ends gives its space back.

    A thread's part starts with the counter of the tasks taken from its share.
    """
    held = written(statement for statement in kernel.body if isinstance(statement, Once))
    has_threads = bool(find(kernel.body, Parallel))
    peaks = {Space.SHARED: 0, Space.THREAD: ALIGNMENT * has_threads, Space.HELD: 0}
    addresses: dict[str, tuple[Space, int]] = {}

    def block(body: Body, space: Space, tops: dict[Space, int]) -> None:
        for statement in body:
            if isinstance(statement, Alloc):
                buffer = statement.buffer
                if _takes_memory(buffer) and not is_on_heap(buffer):
                    own = Space.HELD if buffer in held and body is kernel.body else space
                    addresses[buffer.name] = own, tops[own]
                    end = tops[own] + _round_up(most_bytes(buffer), ALIGNMENT)
                    tops, peaks[own] = {**tops, own: end}, max(peaks[own], end)
            for inner in bodies(statement):
                block(inner, Space.THREAD if isinstance(statement, Parallel) else space, tops)

    block(kernel.body, Space.SHARED, dict(peaks))
    return Arena(addresses, Memory(**{space.value: peak for space, peak in peaks.items()}))
