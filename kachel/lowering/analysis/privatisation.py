"""Which buffers only pass values between the members of one group."""

from __future__ import annotations

from collections import Counter

from kachel.ir.affine import determined
from kachel.ir.kernel import Alloc, Group, Load, Store, accesses, groups
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Buffer


def private_buffers(body: Body) -> dict[Group, frozenset[Buffer]]:
    """For each group of a block, the buffers of which each point uses one element, its own.

    Such a buffer can shrink to a tile, or to a register.
    """
    items = [item for item in groups(body) if not isinstance(item, Alloc)]
    users = Counter(name for item in items for name in names_in(item))
    declared = {s.buffer for s in body if isinstance(s, Alloc) and not s.buffer.level}
    return {
        group: frozenset(
            buffer
            for buffer in declared.intersection(names_in(group))
            if users[buffer] == 1 and _is_pointwise(buffer, group)
        )
        for group in items
        if isinstance(group, tuple)
    }


def _is_pointwise(buffer: Buffer, group: Group) -> bool:
    members = [member for member in group if buffer in member.names]
    elements = [e for e in accesses([member.body for member in members]) if e.buffer is buffer]
    axes = group[0].parallel
    first = members[0]
    starts_fresh = not first.serial and any(
        isinstance(store, Store) and store.buffer is buffer and buffer not in store.value.names
        for store in first.body[:1]
    )
    return (
        bool(axes)
        and starts_fresh
        and len(elements) == 1
        and not find(elements[0].indices, Load)
        and len(determined(elements[0].indices, axes)) == len(axes)
    )
