"""Delinearise an axis that subscripts divide by a constant, so that they become affine."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.affine import affine
from kachel.ir.expr import Apply, Index, index, known
from kachel.ir.kernel import Generic, Group, Kernel, Store, accesses, address, groups, map_bodies
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Statement

_SHUFFLED = 2, 4
"""Lanes that are divided by these follow one pattern in every vector."""


def split_axes(kernel: Kernel) -> Kernel:
    """It takes the axis along which a result is contiguous, where the lanes would else gather.

    Before:  y[j] = a[j // 20] * b[j % 20] for j in 100
    After:   y[20 * p + q] = a[p] * b[q] for p in 5, q in 20
    """

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if not isinstance(item, tuple):
                yield map_bodies(item, block)
            elif found := next(_periods(item), None):
                yield from (_split(member, *found) for member in item)
            else:
                yield from item

    return kernel.with_body(block(kernel.body))


def _periods(group: Group) -> Iterator[tuple[Index, int]]:
    targets = [address(store) for store in find(group[-1], Store) if store.indices]
    strides = {
        axis: min(abs(affine(at, [axis]).step(axis) or 2**62) for at in targets)
        for axis in group[0].parallel
        if targets and (known(axis.stop) or 0) > max(_SHUFFLED)
    }
    axis = min(strides, key=strides.__getitem__, default=None)
    for part in find([element.indices for element in accesses(group)], Apply) if axis else ():
        assert axis
        if part.op in ("floordiv", "mod") and affine(part.args[0], [axis]).step(axis):
            period, extent = known(part.args[1]) or 0, known(axis.stop) or 0
            if 1 < period < extent and extent % period == 0 and period not in _SHUFFLED:
                yield axis, period


def _split(generic: Generic, axis: Index, period: int) -> Generic:
    outer = Index(f"{axis.name}.outer", axis.stop // period)
    inner, at = Index(axis.name, index(period)), generic.axes.index(axis)
    return generic.but(
        axes=(*generic.axes[:at], outer, inner, *generic.axes[at + 1 :]),
        kinds=(*generic.kinds[: at + 1], *generic.kinds[at:]),
        body=substitute(generic.body, {axis: outer * period + inner}),
    )
