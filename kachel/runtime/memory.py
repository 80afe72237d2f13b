"""Outputs and workspaces: aligned, and recycled so that a call pays for no page faults."""

from __future__ import annotations

import ctypes
import math
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from sys import getrefcount
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kachel.ir.expr import round_up
from kachel.lowering.codegen.frame import ALIGNMENT

Array = NDArray[Any]
Allocator = Callable[[], Array]
Block = tuple[Array, int]
"""An array of bytes that owns its memory, and the offset of its first aligned byte."""

SMALL_BYTES = 4 << 10
POOL_BYTES = 512 << 20
POOL_SIZES = 32
BLOCKS_PER_SIZE = 4
WORKSPACE_BYTES = 64 << 20
"""The largest workspace that a thread keeps. A larger workspace comes from the pool."""
_MAX_BYTES = sys.maxsize // 2

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def empty(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Like `np.empty`, but anything beyond a few kilobytes is aligned and may be recycled."""
    return allocator(tuple(shape), np.dtype(dtype))()


def allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Allocator:
    """`empty` for one shape and type, with the choice of pool made in advance."""
    size = math.prod(shape) * dtype.itemsize
    if (size or math.prod(filter(None, shape)) * dtype.itemsize) > _MAX_BYTES:
        raise MemoryError(f"cannot allocate an array of shape {shape} and type {dtype}")
    if size <= SMALL_BYTES:
        return partial(np.empty, shape, dtype)
    return partial(_pool.take, _block_size(size), shape, dtype)


def pooled(size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """`empty`, for a caller that knows the array's bytes, and that they are not few."""
    return _pool.take(_block_size(size), shape, dtype)


def _block_size(size: int) -> int:
    """Sizes within an eighth of each other share blocks."""
    step = 1 << (size.bit_length() - 4)
    return round_up(size, step)


def aligned(size: int, allocate: Callable[..., Array] = np.empty) -> Array:
    """Aligned bytes from outside the pool."""
    raw, offset = _new_block(size, allocate)
    return raw[offset : offset + size]


def workspace(size: int) -> Array:
    """At least `size` aligned bytes, for this thread to use until it asks again."""
    if len(kept := thread_state.workspace) >= size:
        return kept
    if size > WORKSPACE_BYTES:
        return empty((size,), np.uint8)
    thread_state.workspace = aligned(min(max(size, 2 * len(kept)), WORKSPACE_BYTES))
    return thread_state.workspace


def address(array: Array) -> int:
    return array.ctypes.data


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def capsule_pointer(capsule: object) -> int:
    return int(_capsule_pointer(capsule, capsule_name(capsule)))


def have_equal_bytes(one: Array, other: Array) -> bool:
    """For contiguous arrays. Unlike NumPy's comparison, it allocates nothing and stops early."""
    size, compare = ctypes.c_size_t(one.nbytes), ctypes.pythonapi.memcmp
    return one.nbytes == other.nbytes and not compare(one.ctypes, other.ctypes, size)


def _new_block(size: int, allocate: Callable[..., Array] = np.empty) -> Block:
    raw = allocate(size + ALIGNMENT, np.uint8)
    return raw, -address(raw) % ALIGNMENT


_PROBE = (object(),)
_UNUSED = getrefcount(_PROBE[0])
"""The reference count of an object that only a tuple holds. A debugger cannot raise it."""


class _Pool:
    """The latest blocks. One is free if its reference count shows that no array views it.

    It needs no lock. A thread counts the references again once it has made its view, so two cannot
    both take a block; and `blocks` is replaced, never changed, so a race at worst forgets a block.
    """

    def __init__(self) -> None:
        self.blocks: dict[int, tuple[Block, ...]] = {}

    def take(self, size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        for block in self.blocks.get(size, ()):
            if getrefcount(block[0]) == _UNUSED:
                array: Array = np.ndarray(shape, dtype, block[0], block[1])
                if getrefcount(block[0]) == _UNUSED + 1:
                    return array
        block = _new_block(size)
        if size <= POOL_BYTES:
            self._keep(size, block)
        return np.ndarray(shape, dtype, *block)

    def _keep(self, size: int, block: Block) -> None:
        others = dict(self.blocks)
        newest_first = [(size, (block, *others.pop(size, ()))), *others.items()]
        kept, budget = {}, POOL_BYTES
        for each, blocks in newest_first[:POOL_SIZES]:
            kept[each] = blocks[: min(BLOCKS_PER_SIZE, budget // each)]
            budget -= each * len(kept[each])
        self.blocks = kept


class _Local(threading.local):
    workspace: Array = np.empty(0, np.uint8)


_pool = _Pool()
thread_state = _Local()
