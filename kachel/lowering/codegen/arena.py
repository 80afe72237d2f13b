"""Give every buffer an address in the workspace."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from kachel.hardware import Level
from kachel.hardware.chooser import Chooser
from kachel.ir.expr import round_up
from kachel.ir.kernel import Kernel, Once, written
from kachel.ir.nodes import find
from kachel.ir.program import Parallel
from kachel.lowering.analysis.allocation import Allocation, is_on_heap, max_bytes, peak_bytes
from kachel.lowering.analysis.liveness import Declaration, live_declarations
from kachel.lowering.codegen.frame import ALIGNMENT, MemorySizes


class Space(Enum):
    SHARED = "shared"
    THREAD = "per_thread"
    HELD = "held"


@dataclass(frozen=True)
class Arena:
    addresses: dict[str, tuple[Space, int]]
    """By name. A buffer that is not here is on the heap."""
    memory: MemorySizes
    regions: dict[str, int] = field(default_factory=dict)
    """By name, a number from 1. Buffers with different numbers never share a byte."""


def lay_out(
    kernel: Kernel,
    scratchpads: Iterable[tuple[Level, list[Allocation]]] = (),
    chooser: Chooser = Chooser(),  # noqa: B008 (It is immutable.)
) -> Arena:
    """Static stack allocation: no loop allocates, and a block that ends gives its space back.

    A thread's part starts with its counter of tasks taken. Then comes a region for each scratchpad,
    of exactly its capacity. Code outside threads has such regions too.
    """
    held = written(statement for statement in kernel.body if isinstance(statement, Once))
    has_threads = bool(find(kernel.body, Parallel))
    fixed, start = dict[str, int](), ALIGNMENT * has_threads
    for level, placed in scratchpads:
        assert peak_bytes(placed) <= level.free
        fixed |= {live.buffer.name: start + offset for live, offset, _ in placed}
        start += round_up(level.capacity, ALIGNMENT)
    bases = {Space.SHARED: start * bool(fixed), Space.THREAD: start * has_threads, Space.HELD: 0}
    peaks, addresses, sizes = dict(bases), {}, dict[tuple[Space, Declaration], int]()
    spans = []
    for *older, new in live_declarations(kernel.body):
        buffer, space = new.buffer, Space.THREAD if new.is_in(Parallel) else Space.SHARED
        if buffer.name in fixed:
            addresses[buffer.name] = space, fixed[buffer.name]
        elif not is_on_heap(buffer, chooser):
            space = Space.HELD if buffer in held and not new.around else space
            offset = bases[space] + sum(sizes.get((space, each), 0) for each in older)
            addresses[buffer.name] = space, offset
            sizes[space, new] = round_up(max_bytes(buffer), ALIGNMENT)
            peaks[space] = max(peaks[space], offset + sizes[space, new])
            spans.append((space.value, offset, sizes[space, new], buffer.name))
    memory = MemorySizes(**{space.value: peak for space, peak in peaks.items()})
    return Arena(addresses, memory, _regions(spans))


def _regions(spans: list[tuple[str, int, int, str]]) -> dict[str, int]:
    """Number the runs of overlapping buffers. Each is a space, an offset, a size and a name."""
    numbers, number, end = {}, 0, ("", 0)
    for space, offset, size, name in sorted(spans):
        number += (space, offset) >= end
        numbers[name], end = number, max(end, (space, offset + size))
    return numbers if len(numbers) == len(spans) else {}
