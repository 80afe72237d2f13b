"""Declare buffers, and find, read and write their elements."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from kachel.dsl.evaluator.arithmetic import COMBINE, Array, convert
from kachel.dsl.evaluator.scope import LaneScope, Storage
from kachel.errors import Fault
from kachel.ir.expr import ZERO
from kachel.ir.program import Buffer, Declare, Read
from kachel.ir.types import Type


def declare(scope: LaneScope, statement: Declare) -> LaneScope:
    buffer = statement.buffer
    starts = tuple(map(scope.value, buffer.starts or (ZERO,) * len(buffer.shape)))
    extents = tuple(map(scope.value, buffer.shape))
    data = np.empty(scope.shape + tuple(map(scope.largest, extents)), buffer.type.dtype)
    fill = scope.value(statement.fill)
    data[...] = fill.reshape(fill.shape + (1,) * len(extents))
    return replace(scope, stores={**scope.stores, buffer: Storage(data, starts, extents)})


def load(scope: LaneScope, read: Read) -> Array:
    store = scope.stores[read.buffer]
    if not read.subscripts:
        return convert(store.data.copy(), read.type)
    position, outside = _locate(scope, read)
    found = np.asarray(store.data[position]) if store.data.size else np.array(0)
    found = convert(found, read.type)
    if read.default is None or not outside.any():
        return found
    return np.where(outside, scope.where(outside).value(read.default), found)


def write(scope: LaneScope, target: Read, op: str | None, value: Array, may_collide: bool) -> None:
    """Assign or update in the order of the lanes, which only matters if they `may_collide`."""
    store = scope.stores[target.buffer]
    data, type = store.data, target.buffer.type
    if not (target.subscripts or may_collide):
        own = scope.align(data)
        np.copyto(own, _updated(own, op, value, type) if op else value, where=scope.active())
        return
    offsets, value = _offsets(scope, target), _in_active_lanes(scope, value)
    flat = data.reshape(-1)
    if op and may_collide:
        COMBINE[op].at(flat, offsets, value.astype(flat.dtype, copy=False))
    elif op:
        flat[offsets] = _updated(flat[offsets], op, value, type)
    elif may_collide:
        offsets, last = np.unique(offsets[::-1], return_index=True)
        flat[offsets] = value[::-1][last]
    else:
        flat[offsets] = value


def in_rounds(scope: LaneScope, target: Read) -> Iterator[LaneScope]:
    """The active lanes, in rounds: round n has those that are the nth to write their element."""
    offsets = _offsets(scope, target)
    order = np.argsort(offsets, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(order.size) - np.searchsorted(offsets[order], offsets[order])
    rounds = np.full(scope.shape, -1)
    rounds[np.broadcast_to(scope.active(), scope.shape)] = ranks
    for number in range(rounds.max() + 1):
        yield scope.varying([target.buffer]).where(np.asarray(rounds == number))


@contextmanager
def accumulating(scope: LaneScope, buffer: Buffer, type: Type) -> Iterator[None]:
    """Hold a buffer in `type` meanwhile, so that many updates are rounded once."""
    store = scope.stores[buffer]
    if store.is_accumulating:
        yield
        return
    store.data, store.is_accumulating = convert(store.data, type), True
    yield
    store.data, store.is_accumulating = convert(store.data, buffer.type), False


def _updated(old: Array, op: str, value: Array, type: Type) -> Array:
    return convert(np.asarray(COMBINE[op](old.astype(value.dtype, copy=False), value)), type)


def _offsets(scope: LaneScope, target: Read) -> Array:
    """Where each active lane's element is in its store's data."""
    offsets, shape = np.array(0), scope.stores[target.buffer].data.shape
    for subscript, size in zip(_locate(scope, target)[0], shape, strict=True):
        offsets = offsets * size + subscript
    return _in_active_lanes(scope, offsets)


def _in_active_lanes(scope: LaneScope, value: Array) -> Array:
    value = np.broadcast_to(value, scope.shape)
    return value[np.broadcast_to(scope.active(), scope.shape)] if scope.masks else value.ravel()


def _locate(scope: LaneScope, read: Read) -> tuple[tuple[Array, ...], Array]:
    """Safe subscripts into the store's data, and the lanes that are really outside it."""
    store = scope.stores[read.buffer]
    position = [
        scope.align(np.arange(size).reshape((1,) * axis + (size,)))
        for axis, size in enumerate(store.lanes)
    ]
    outside = np.array(False)
    for bound in read.bounds:
        details = [scope.value(part) for part in (bound.subscript, bound.start, bound.stop)]
        is_bad = np.asarray((details[0] < details[1]) | (details[0] >= details[2]))
        if read.default is not None:
            outside = np.asarray(outside | is_bad)
        elif read.where:
            scope.fail_where(is_bad, Fault.index(read.where, *bound.axis), *details)
    for axis, subscript in enumerate(map(scope.value, read.subscripts)):
        start, extent = scope.align(store.starts[axis]), scope.align(store.extents[axis])
        offset = subscript - start
        is_bad = np.asarray((offset < 0) | (offset >= extent))
        if extent.ndim or scope.masks or is_bad.any():
            offset = np.maximum(np.minimum(offset, store.data.shape[len(position)] - 1), 0)
            if read.default is not None:
                outside = np.asarray(outside | is_bad)
            elif read.where:
                fault = Fault.index(read.where, read.buffer.label, axis)
                scope.fail_where(is_bad, fault, subscript, start, start + extent)
        position.append(offset)
    return tuple(position), outside
