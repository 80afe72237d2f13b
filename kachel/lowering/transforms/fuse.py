"""Producer-consumer fusion of adjacent statements that pass elements point by point."""

from __future__ import annotations

from kachel.ir.expr import Expr, Index, maximum
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    accesses,
    accumulates_in_place,
    join,
    map_bodies,
    written,
)
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Buffer, For, If, Role, Statement
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.analysis.pipelines import is_large_contraction
from kachel.lowering.transforms.simplify import simplify

MAX_MEMBERS = 48


def fuse(kernel: Kernel) -> Kernel:
    """Give such statements the same parallel axes, and mark them as joined.

    Before:  sum[a, b] = 0;  sum[m, n] += x[m, k] * w[k, n];  y[i, j] = max(sum[i, j], 0)
    After:   for i, j: (sum[i, j] = 0;  sum[i, j] += x[i, k] * w[k, j];  y[i, j] = ...)
    """
    return kernel.with_body(_block(kernel.body, constant_buffers(kernel)))


def simplify_and_fuse(kernel: Kernel) -> Kernel:
    return fuse(simplify(kernel))


def _block(body: Body, constant: frozenset[Buffer]) -> Body:
    result: list[Statement] = []  # In reverse, like the two below.
    group: list[Generic] = []
    allocs: list[Statement] = []

    def close() -> None:
        result.extend([*join(group[::-1])[::-1], *allocs])
        group.clear()
        allocs.clear()

    for statement in reversed(body):
        if isinstance(statement, Alloc) and group and statement.buffer.shape:
            allocs.append(statement)
        elif not isinstance(statement, Generic):
            close()
            result.append(map_bodies(statement, lambda inner: _block(inner, constant)))
        elif (
            group
            and _is_profitable(statement, group[-1], constant)
            # A group can pack the operands of only one member.
            and not (is_large_contraction(statement) and any(map(is_large_contraction, group)))
            and (member := _as_member(statement, group))
        ):
            group.append(member)
        else:
            close()
            group.append(statement)
    close()
    return tuple(result[::-1])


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
        return producer if _meet_pointwise(accesses(producer.body), theirs, changed, axes) else None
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
            return member if _meet_pointwise(accesses(member.body), theirs, changed, axes) else None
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


def _meet_pointwise(
    own: list[Load], theirs: list[Load], changed: frozenset[Buffer], axes: tuple[Index, ...]
) -> bool:
    """The legality test: each shared buffer is touched at one element, distinct for each point."""
    for buffer in changed & {e.buffer for e in own} & {e.buffer for e in theirs}:
        elements = {element for element in own + theirs if element.buffer is buffer}
        element = next(iter(elements))
        if len(elements) > 1 or len(determined(element.indices, axes)) < len(axes):
            return False
    ranges = [axis.stop for element in own + theirs for axis in find(element, Index)]
    return all(stop.names.isdisjoint(changed) for stop in ranges)
