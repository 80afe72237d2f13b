"""Where CPython and NumPy keep the fields that the entry reads, and a test that they do."""

from __future__ import annotations

import ctypes
import sys
from enum import IntEnum

import numpy as np

from kachel.runtime import memory
from kachel.runtime.jit import threads
from kachel.runtime.memory import address

TYPE = 8
NUMBER = 16
"""The value of one of `NUMBER_BITS`."""
NUMBER_BITS = {float: 64, np.float64: 64, np.int64: 64, np.float32: 32, np.int32: 32}

ALIGNED, WRITEABLE = 0x100, 0x400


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


def address_of(name: str) -> int:
    """Of an object, of a word that `threads` keeps, or of a function of Python or the C library."""
    kinds = {kind.__name__: kind for kind in (str, bool, int, tuple, np.ndarray, *NUMBER_BITS)}
    known: dict[str, object] = {
        **kinds,
        "None": None,
        "()": (),
        "modules": sys.modules,
        "torch": "torch",
    }
    known |= {"thread_state": memory.thread_state(), "workspace": "workspace"}
    if name in known:
        return id(known[name])
    if name in ("epoch", "main_thread"):
        return ctypes.addressof(getattr(threads, name))
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def offsets_hold() -> bool:
    """Read known objects, following a pointer only once the fields around it have been right."""
    if sys.implementation.name != "cpython" or sys.maxsize != 2**63 - 1:
        return False
    array = np.zeros((3, 10), ">i2")[:, ::2]
    base, dtype = id(array), id(array.dtype)
    numbers = [(kind(7), bits) for kind, bits in NUMBER_BITS.items()]
    return (
        _read(base + TYPE) == id(np.ndarray)
        and _read(base + ArrayField.DATA) == address(array)
        and _read(base + ArrayField.RANK, 32) == array.ndim
        and _read(base + ArrayField.DTYPE) == dtype
        and _read(base + ArrayField.FLAGS, 32) == array.flags.num == ALIGNED | WRITEABLE
        and _read(dtype + DtypeField.BYTE_ORDER, 8) == ord(array.dtype.byteorder)
        and _read(dtype + DtypeField.NUMBER, 32) == array.dtype.num
        and _read_pair(_read(base + ArrayField.SHAPE)) == array.shape
        and _read_pair(_read(base + ArrayField.STRIDES)) == array.strides
        and all(
            ctypes.string_at(id(number) + NUMBER, bits // 8) == np.array(number).tobytes()
            for number, bits in numbers
        )
    )


def _read(at: int, bits: int = 64) -> int:
    return int.from_bytes(ctypes.string_at(at, bits // 8), sys.byteorder)


def _read_pair(at: int) -> tuple[int, int]:
    return _read(at), _read(at + 8)
