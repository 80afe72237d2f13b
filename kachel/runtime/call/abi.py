"""The memory layouts that the dispatcher reads: CPython's, NumPy's and that of a `CallRecord`."""

from __future__ import annotations

import ctypes
import sys
from enum import IntEnum

import numpy as np

from kachel.runtime import memory
from kachel.runtime.jit import threads

TYPE = 8
NUMBER = 16
"""The offset of the value in an object of one of the types in `NUMBER_BITS`."""
NUMBER_BITS = {float: 64, np.float64: 64, np.int64: 64, np.float32: 32, np.int32: 32}

ALIGNED, WRITEABLE = 0x100, 0x400
MAX_SLOTS = 256
"""The longest frame that a record may have."""


class ArrayField(IntEnum):
    DATA = 16
    RANK = 24
    SHAPE = 32
    STRIDES = 40
    DTYPE = 56
    FLAGS = 64


class DtypeField(IntEnum):
    BYTE_ORDER = 26
    NUMBER = 28


class Header(IntEnum):
    """A record's first words. The frame follows, and then a `Pointer` for each address to fill."""

    KERNEL = 0
    KEEPS_GIL = 1
    RESULT_TYPE = 2
    """The named tuple, or 0."""
    SLOTS = 3
    POINTERS = 4
    OUTPUTS = 5
    """The first pointers are those of the outputs."""
    AWAITS_TORCH = 6
    """Whether importing PyTorch invalidates the record, because its thread pool takes over."""


class Pointer(IntEnum):
    SLOT = 0
    ALLOCATOR = 1
    """A Python function that returns the array, or 0 if the array is an argument."""
    POSITION = 2
    """Among the arrays in the arguments, in the order written."""
    SPAN = 3


def address_of(name: str) -> int:
    """Of an object, of a word that `threads` keeps, or of a function of Python or the C library."""
    kinds = {kind.__name__: kind for kind in (str, bool, int, tuple, np.ndarray, *NUMBER_BITS)}
    known: dict[str, object] = {**kinds, "None": None, "()": (), "modules": sys.modules}
    known |= {"torch": "torch", "thread_state": memory.thread_state, "workspace": "workspace"}
    if name in known:
        return id(known[name])
    if name in ("epoch", "main_thread"):
        return ctypes.addressof(getattr(threads, name))
    return memory.function_address(ctypes.pythonapi[name])


def offsets_hold() -> bool:
    """Test the offsets on known objects. A pointer is followed only if earlier tests pass."""
    if sys.implementation.name != "cpython" or sys.maxsize != 2**63 - 1:
        return False
    array = np.zeros((3, 10), ">i2")[:, ::2]
    base, dtype, pair = id(array), id(array.dtype), ctypes.c_int64 * 2
    numbers = [(kind(7), bits) for kind, bits in NUMBER_BITS.items()]
    return (
        _read(base + TYPE) == id(np.ndarray)
        and _read(base + ArrayField.DATA) == memory.address(array)
        and _read(base + ArrayField.RANK, 32) == array.ndim
        and _read(base + ArrayField.DTYPE) == dtype
        and _read(base + ArrayField.FLAGS, 32) == array.flags.num == ALIGNED | WRITEABLE
        and _read(dtype + DtypeField.BYTE_ORDER, 8) == ord(array.dtype.byteorder)
        and _read(dtype + DtypeField.NUMBER, 32) == array.dtype.num
        and tuple(pair.from_address(_read(base + ArrayField.SHAPE))) == array.shape
        and tuple(pair.from_address(_read(base + ArrayField.STRIDES))) == array.strides
        and all(
            ctypes.string_at(id(number) + NUMBER, bits // 8) == np.array(number).tobytes()
            for number, bits in numbers
        )
    )


def _read(at: int, bits: int = 64) -> int:
    return int.from_bytes(ctypes.string_at(at, bits // 8), sys.byteorder)
