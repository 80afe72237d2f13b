"""Give every buffer a fixed shape and a memory level."""

from __future__ import annotations

from kachel.hardware import Hardware
from kachel.ir.expr import Expr, Param, index, span_of
from kachel.ir.kernel import Kernel, strides_of
from kachel.ir.nodes import Node, transform
from kachel.ir.program import Buffer
from kachel.lowering.analysis.allocation import is_on_heap
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.iteration_counts import size_of
from kachel.lowering.analysis.liveness import live_buffers

MAIN_MEMORY = "memory"


def place_buffers(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Pad each buffer to its largest tile, and name the nearest level that holds it.

    Before:  picked = tile.buffer(min(176, P - ps), 128)
    After:   picked = memref.alloc() {level = "L2"} : memref<176x128xf32>
    """
    levels = {live[-1].name: _level(live, hardware) for live in live_buffers(kernel.body)}

    def placed(node: Node) -> Node | None:
        if not (isinstance(node, Buffer) and node.role == "local" and node.shape):
            return None
        shape = (
            node.shape if is_on_heap(node, hardware.chooser) else tuple(map(_padded, node.shape))
        )
        buffer = node.but(shape=shape, level=node.level or levels.get(node.name))
        return buffer.but(strides=strides_of(buffer))

    return kernel.with_body(transform(kernel.body, placed))


def _padded(extent: Expr) -> Expr:
    """The upper bound of an extent. A dynamic size stays: its bound may be ten times as large."""
    is_size = all(isinstance(name, Param) for name in extent.names)
    return extent if is_size and extent.names else index(max(1, span_of(extent)[1]))


def _level(live: list[Buffer], hardware: Hardware) -> str:
    """For the last of the live buffers. Smaller ones get the nearer levels."""
    sizes = list(map(size_of, live))
    needed = sum(size for size in sizes if size <= sizes[-1])
    caches = (level for level in hardware.levels if not level.holds)
    return next((level.name for level in caches if needed <= budget(level)), MAIN_MEMORY)
