"""Binding-time analysis: which buffers and statements depend on bound inputs alone."""

from __future__ import annotations

from kachel.ir.expr import Param
from kachel.ir.kernel import Alloc, Kernel, groups, written
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Buffer, For, Role, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.allocation import is_on_heap


def constant_buffers(kernel: Kernel) -> frozenset[Buffer]:
    """The bound inputs, the tables, and the top-level buffers computed from those alone."""
    if not kernel.bound:
        return frozenset()
    tables = {buffer for buffer in find(kernel.body, Buffer) if buffer.role is Role.TABLE}
    own = {s.buffer for s in kernel.body if isinstance(s, Alloc) and _can_be_held(s.buffer)}
    own -= {loop.running for loop in find(kernel.body, For)}  # A loop needs its flag as a scalar.
    items = [item for item in statements_and_groups(kernel.body) if not isinstance(item[0], Alloc)]
    while True:
        constant = frozenset(own | tables | kernel.bound)
        varying: set[Buffer] = set()
        already_read: set[object] = set()
        for item in items:
            if is_constant(item, constant):
                varying |= written(item) & already_read  # Hoisted, it would precede the read.
            else:
                varying |= written(item)
                already_read |= names_in(item)
        if own.isdisjoint(varying):
            return constant
        own -= varying


def _can_be_held(buffer: Buffer) -> bool:
    """Whether it can be kept between calls. A bool cannot: MLIR's `i1` has no memory layout."""
    return buffer.type is not Type.BOOL and not names_in(buffer.shape) and not is_on_heap(buffer)


def statements_and_groups(body: Body) -> list[Body]:
    return [(item,) if isinstance(item, Statement) else item for item in groups(body)]


def is_constant(item: Body, constant: frozenset[Buffer]) -> bool:
    inner = {alloc.buffer for alloc in find(item, Alloc) if alloc not in item}
    needed = (name for name in names_in(item) if isinstance(name, Buffer | Param))
    return all(name in constant or name in inner for name in needed)
