"""Give every buffer an address in the workspace."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from kachel.hardware import Level
from kachel.ir.expr import round_up
from kachel.ir.kernel import Alloc, Kernel, Once, bodies, written
from kachel.ir.nodes import find
from kachel.ir.program import Body, Parallel
from kachel.lowering.analysis.allocation import Allocation, height
from kachel.lowering.analysis.heap import is_on_heap, most_bytes
from kachel.lowering.analysis.liveness import takes_memory
from kachel.lowering.codegen.frame import ALIGNMENT, Memory


class Space(Enum):
    SHARED = "shared"
    THREAD = "per_thread"
    HELD = "held"


@dataclass(frozen=True)
class Arena:
    addresses: dict[str, tuple[Space, int]]
    """By name. A buffer that is not here is on the heap."""
    memory: Memory


def lay_out(kernel: Kernel, spots: Iterable[tuple[Level, list[Allocation]]] = ()) -> Arena:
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
        start += round_up(level.capacity, ALIGNMENT)
    peaks = {Space.SHARED: start * bool(fixed), Space.THREAD: start * has_threads, Space.HELD: 0}
    addresses: dict[str, tuple[Space, int]] = {}

    def block(body: Body, space: Space, tops: dict[Space, int]) -> None:
        for statement in body:
            if isinstance(statement, Alloc):
                buffer = statement.buffer
                if buffer.name in fixed:
                    addresses[buffer.name] = space, fixed[buffer.name]
                elif takes_memory(buffer) and not is_on_heap(buffer):
                    own = Space.HELD if buffer in held and body is kernel.body else space
                    addresses[buffer.name] = own, tops[own]
                    end = tops[own] + round_up(most_bytes(buffer), ALIGNMENT)
                    tops, peaks[own] = {**tops, own: end}, max(peaks[own], end)
            for inner in bodies(statement):
                block(inner, Space.THREAD if isinstance(statement, Parallel) else space, tops)

    block(kernel.body, Space.SHARED, dict(peaks))
    return Arena(addresses, Memory(**{space.value: peak for space, peak in peaks.items()}))
