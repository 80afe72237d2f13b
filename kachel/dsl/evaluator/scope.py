"""The evaluator's environment: a grid of masked lanes, and the values of names in them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from kachel.dsl.evaluator.arithmetic import Array, contract, long_axes
from kachel.dsl.evaluator.sizes import Estimates
from kachel.errors import Fault
from kachel.ir.expr import Expr
from kachel.ir.nodes import Node

Memo = dict[Expr, Array]


@dataclass
class Storage:
    """A buffer's elements. One declared in many lanes has a copy for each, on the first axes.

    Starts and extents can differ from lane to lane, and `data` has room for the longest.
    """

    data: Array
    starts: tuple[Array, ...]
    extents: tuple[Array, ...]
    is_accumulating: bool = False

    @classmethod
    def of(cls, data: Array) -> Storage:
        return cls(data, (np.array(0),) * data.ndim, tuple(map(np.array, data.shape)))

    @property
    def lanes(self) -> tuple[int, ...]:
        return self.data.shape[: self.data.ndim - len(self.extents)]


@dataclass
class Evaluation:
    """What all the scopes of one evaluation share."""

    compute: Callable[[LaneScope, Expr], Array]
    estimates: Estimates
    mask_uses: int = 0
    """Goes up whenever masks affect a result, which then holds in their lanes alone."""


@dataclass
class LaneScope:
    """A grid of lanes. Each array has no axes, or broadcasts to `shape` from its *first* axis.

    A lane is active where all the masks hold. The others compute values that are never used.
    """

    run: Evaluation
    indices: dict[Node, Array]
    stores: dict[Node, Storage]
    shape: tuple[int, ...] = ()
    masks: tuple[Array, ...] = ()
    memos: tuple[tuple[frozenset[Node], Memo], ...] = field(
        default_factory=lambda: ((frozenset(), {}),)
    )
    """Values that hold in every lane: a memo for each enclosing chunk, with the names it varies."""
    masked_memo: Memo = field(default_factory=dict)
    """Values that hold in the active lanes."""

    def value(self, node: Expr) -> Array:
        if node in self.masked_memo:
            self.run.mask_uses += 1
            return self.align(self.masked_memo[node])
        for varying, memo in reversed(self.memos):  # noqa: B007
            if not varying.isdisjoint(node.names):
                break
        if node in memo:
            return self.align(memo[node])
        uses = self.run.mask_uses
        result = self.align(self.run.compute(self, node))
        (self.masked_memo if self.masks and self.run.mask_uses > uses else memo)[node] = result
        return result

    def align(self, array: Array) -> Array:
        """An array from an outer or an inner scope, with as many axes as this one."""
        rank = len(self.shape)
        if array.ndim in (0, rank):
            return array
        return array.reshape(array.shape[:rank] + (1,) * (rank - array.ndim))

    def afresh(self) -> LaneScope:
        """This scope with nothing remembered, for use after memory has changed."""
        return LaneScope(self.run, self.indices, self.stores, self.shape, self.masks)

    def where(self, test: Array) -> LaneScope:
        if test.all():
            return self
        return replace(self, masks=(*self.masks, test), masked_memo=dict(self.masked_memo))

    def varying(self, names: Iterable[Node]) -> LaneScope:
        """A scope that forgets, when it ends, the values that depend on `names`."""
        memos = (*self.memos, (frozenset(names), {}))
        return replace(self, memos=memos, masked_memo=dict(self.masked_memo))

    def over(self, index: Node, values: Array) -> LaneScope:
        """A scope in which `index` takes these values, along a new axis if they are several."""
        shape = self.shape
        if values.size > 1:
            values, shape = values.reshape((1,) * len(shape) + (-1,)), (*shape, values.size)
        indices = {**self.indices, index: values if values.size > 1 else values.reshape(())}
        return replace(self.varying([index]), indices=indices, shape=shape)

    def shape_of(self, node: Node) -> tuple[int, ...]:
        """`shape`, with 1 for each axis along which `node` cannot vary."""
        axes: set[int] = set()
        for name in node.names if self.shape else ():
            if name in self.indices:
                axes.update(long_axes(self.indices[name].shape))
            elif name in self.stores:
                axes.update(long_axes(self.stores[name].lanes))
        return tuple(size if axis in axes else 1 for axis, size in enumerate(self.shape))

    def only_for(self, node: Node) -> LaneScope:
        """This scope with one lane for all those that agree about `node`."""
        return replace(self, shape=self.shape_of(node))

    def active(self, shape: tuple[int, ...] | None = None) -> Array:
        """Which lanes are active. Along an axis where `shape` is 1, whether any of them is."""
        if not self.masks:
            return np.array(True)
        self.run.mask_uses += 1
        shape = self.shape if shape is None else shape or (1,) * len(self.shape)
        masks = [self.align(mask) for mask in self.masks]
        if all(shape[axis] > 1 for mask in masks for axis in long_axes(mask.shape)):
            return np.asarray(reduce(np.logical_and, masks))
        return contract(masks, shape)

    def largest(self, value: Array) -> int:
        """The greatest of some counts in the active lanes, or 0."""
        return int(np.where(self.active(value.shape), value, 0).max())

    def fail_where(self, is_bad: Array, fault: Fault, *details: Array) -> None:
        """Raise the fault of the first active lane that is bad."""
        if not is_bad.any():
            return
        is_bad = is_bad & self.active(is_bad.shape)
        if is_bad.any():
            lane = np.unravel_index(is_bad.argmax(), is_bad.shape)
            raise fault.error(*(int(np.broadcast_to(d, is_bad.shape)[lane]) for d in details))
