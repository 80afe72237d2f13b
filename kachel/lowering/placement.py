"""Give every buffer a fixed shape, a memory level and an address."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

from kachel.dialect.kernel import REGISTERS, Alloc, Kernel, Once, bodies, strides_of, written
from kachel.dsl import bounds
from kachel.dsl.expr import Expr, Param, index
from kachel.dsl.nodes import Node, find, transform
from kachel.dsl.program import Body, Buffer, Parallel
from kachel.hardware import Hardware, Level
from kachel.lowering.cost.machine import budget
from kachel.lowering.estimate import size_of
from kachel.lowering.frame import ALIGNMENT, Memory
from kachel.lowering.heap import is_on_heap, most_bytes
from kachel.lowering.scratchpads import Spot, height

MAIN_MEMORY = "memory"


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def _takes_memory(buffer: Buffer) -> bool:
    return bool(buffer.shape) and buffer.level != REGISTERS


def live_buffers(body: Body, outer: tuple[Buffer, ...] = ()) -> Iterator[tuple[Buffer, ...]]:
    """At each declaration, the buffers that are alive, the new one last."""
    for statement in body:
        if isinstance(statement, Alloc) and _takes_memory(statement.buffer):
            outer = (*outer, statement.buffer)
            yield outer
        for inner in bodies(statement):
            yield from live_buffers(inner, outer)


def place_buffers(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Pad each buffer to its largest tile, and name the nearest level that holds it.

    Before:  picked = tile.buffer(min(176, P - ps), 128)
    After:   picked = memref.alloc() {level = "L2"} : memref<176x128xf32>
    """
    levels = {alive[-1].name: _level(alive, hardware) for alive in live_buffers(kernel.body)}

    def placed(node: Node) -> Node | None:
        if not (isinstance(node, Buffer) and node.role == "local" and node.shape):
            return None
        shape = node.shape if is_on_heap(node) else tuple(map(_padded, node.shape))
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
    caches = (level for level in hardware.levels if not level.holds)
    return next((level.name for level in caches if nearer <= budget(level)), MAIN_MEMORY)


class Space(Enum):
    SHARED = "shared"
    THREAD = "per_thread"
    HELD = "held"


@dataclass(frozen=True)
class Arena:
    addresses: dict[str, tuple[Space, int]]
    """By name. A buffer that is not here is on the heap."""
    memory: Memory


def lay_out(kernel: Kernel, spots: Iterable[tuple[Level, list[Spot]]] = ()) -> Arena:
    """Stack the buffers, so that no loop allocates and a block that ends gives its space back.

    A thread's part starts with the counter of the tasks taken from its share. Then comes an arena
    for each scratchpad, of exactly its capacity. Code outside threads has such arenas too.
    """
    held = written(statement for statement in kernel.body if isinstance(statement, Once))
    has_threads = bool(find(kernel.body, Parallel))
    fixed, start = dict[str, int](), ALIGNMENT * has_threads
    for level, own in spots:
        assert height(own) <= level.free
        fixed |= {spot.life.buffer.name: start + spot.offset for spot in own}
        start += _round_up(level.capacity, ALIGNMENT)
    peaks = {Space.SHARED: start * bool(fixed), Space.THREAD: start * has_threads, Space.HELD: 0}
    addresses: dict[str, tuple[Space, int]] = {}

    def block(body: Body, space: Space, tops: dict[Space, int]) -> None:
        for statement in body:
            if isinstance(statement, Alloc):
                buffer = statement.buffer
                if buffer.name in fixed:
                    addresses[buffer.name] = space, fixed[buffer.name]
                elif _takes_memory(buffer) and not is_on_heap(buffer):
                    own = Space.HELD if buffer in held and body is kernel.body else space
                    addresses[buffer.name] = own, tops[own]
                    end = tops[own] + _round_up(most_bytes(buffer), ALIGNMENT)
                    tops, peaks[own] = {**tops, own: end}, max(peaks[own], end)
            for inner in bodies(statement):
                block(inner, Space.THREAD if isinstance(statement, Parallel) else space, tops)

    block(kernel.body, Space.SHARED, dict(peaks))
    return Arena(addresses, Memory(**{space.value: peak for space, peak in peaks.items()}))
