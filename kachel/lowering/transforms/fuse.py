"""Producer-consumer fusion of statements that pass elements point by point."""

from __future__ import annotations

from itertools import islice, takewhile

from kachel.ir.expr import Expr, Index, maximum
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    Store,
    accesses,
    accumulates_in_place,
    join,
    map_bodies,
    written,
)
from kachel.ir.nodes import find, names_in, substitute
from kachel.ir.program import Body, Buffer, For, If, Role, Statement
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.analysis.pipelines import is_large_contraction
from kachel.lowering.analysis.reordering import commute, may_alias
from kachel.lowering.transforms.simplify import simplify

MAX_MEMBERS = 48
MAX_DISTANCE = 12
"""How many statements may lie between two that are fused."""


def fuse(kernel: Kernel) -> Kernel:
    """Give such statements the same parallel axes, and mark them as joined.

    Before:  sum[a, b] = 0;  sum[m, n] += x[m, k] * w[k, n];  y[i, j] = max(sum[i, j], 0)
    After:   for i, j: (sum[i, j] = 0;  sum[i, j] += x[i, k] * w[k, j];  y[i, j] = ...)
    """
    return kernel.with_body(_block(kernel.body, constant_buffers(kernel)))


def simplify_and_fuse(kernel: Kernel) -> Kernel:
    return fuse(simplify(kernel))


def _block(body: Body, constant: frozenset[Buffer]) -> Body:
    items: list[Statement | list[Generic]] = []  # In reverse, like the members of a group.
    for statement in reversed(body):
        if not isinstance(statement, Generic):
            items.append(map_bodies(statement, lambda inner: _block(inner, constant)))
            continue
        for group in _within_reach(statement, items):
            # A group can pack the operands of only one member.
            competes = is_large_contraction(statement) and any(map(is_large_contraction, group))
            pays = not competes and _is_profitable(statement, group[-1], constant)
            if pays and (member := _as_member(statement, group)):
                group.append(member)
                break
        else:
            items.append([statement])
    blocks = (join(item[::-1]) if isinstance(item, list) else (item,) for item in items[::-1])
    return tuple(statement for block in blocks for statement in block)


def _within_reach(producer: Generic, items: list[Statement | list[Generic]]) -> list[list[Generic]]:
    """The first group that needs it, if it can move past what is between, and the next one."""
    later = (
        item for item in reversed(items) if not (isinstance(item, Alloc) and item.buffer.shape)
    )
    near = list(islice(later, 1 if producer.joined else MAX_DISTANCE))
    found = [item for item in near[:1] if isinstance(item, list)]
    for item in takewhile(lambda item: isinstance(item, list | Alloc | Store), near):
        between = tuple(item) if isinstance(item, list) else (item,)
        if not commute((producer,), between):
            is_needed = not written([producer]).isdisjoint(names_in(between))
            is_far = isinstance(item, list) and item is not near[0]
            return [item, *found] if isinstance(item, list) and is_needed and is_far else found
    return found


def _is_profitable(producer: Generic, consumer: Generic, constant: frozenset[Buffer]) -> bool:
    """Work on bound inputs stays apart from the rest, as do branches that hold loops."""
    if written([producer]).issubset(constant) != written([consumer]).issubset(constant):
        return False
    return not any(find(branch, For) for branch in find([producer, consumer], If))


def _as_member(producer: Generic, group: list[Generic]) -> Generic | None:
    """The producer on the group's axes, if it may run in the group's loops."""
    axes = group[0].parallel
    if not axes or len(producer.parallel) != len(axes) or len(group) >= MAX_MEMBERS:
        return None
    if not (accumulates_in_place(producer) and accumulates_in_place(group[0])):
        return None
    theirs = accesses([member.body for member in group])
    changed = written([producer, *group])
    if group[-1].joined and producer.parallel == axes:  # They were joined already, as siblings.
        return producer if _meet_pointwise(producer, group, theirs) else None
    # Two readers of a temporary join too, so that its producer can join them both.
    is_pointwise = not any(member.serial for member in (producer, *group))
    read = {
        e.buffer
        for e in theirs
        if is_pointwise and e.buffer.role is Role.LOCAL and e.indices == axes
    }
    for own in sorted(accesses(producer.body), key=lambda e: e.buffer not in changed):
        is_link = own.buffer in changed or (own.buffer in read and own.indices == producer.axes)
        other = next((e for e in theirs if e.buffer is own.buffer and is_link), None)
        if other and (renaming := matching_axes(own, other, producer.parallel, axes)):
            member = substitute(producer, renaming)
            member = member.along(axes + member.serial)
            return member if _meet_pointwise(member, group, theirs) else None
    return None


def matching_axes(
    own: Load, other: Load, own_axes: tuple[Index, ...], axes: tuple[Index, ...]
) -> dict[Index, Expr] | None:
    """The renaming of all `own_axes` by which one element's subscripts use the other's axes."""
    renaming: dict[Index, Expr] = {}
    for left, right in zip(own.indices, other.indices, strict=True):
        lefts = [axis for axis in own_axes if axis in left.names]
        pairs = zip(lefts, [axis for axis in axes if axis in right.names], strict=False)
        renaming |= {a: b for a, b in pairs if maximum(a.stop, 0) is maximum(b.stop, 0)}
    return renaming if len(set(renaming.values())) == len(axes) == len(own_axes) else None


def _meet_pointwise(producer: Generic, group: list[Generic], theirs: list[Load]) -> bool:
    """The legality test: each shared buffer is touched at one element, distinct for each point."""
    own, axes = accesses(producer.body), producer.parallel
    targets = {store.target for store in find([producer, *group], Store)}
    for target in targets:
        sides = [{e for e in side if may_alias(e, target)} for side in (own, theirs)]
        is_own = sides[0] | sides[1] == {target}
        if all(sides) and not (is_own and len(determined(target.indices, axes)) == len(axes)):
            return False
    changed = {target.buffer for target in targets}
    ranges = [axis.stop for element in own + theirs for axis in find(element, Index)]
    return all(stop.names.isdisjoint(changed) for stop in ranges)
