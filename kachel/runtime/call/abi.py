"""The memory layouts that the dispatcher reads: CPython's, NumPy's and that of a `CallRecord`."""

from __future__ import annotations

import ctypes
import sys
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from kachel.ir.expr import ceil_div
from kachel.runtime import memory
from kachel.runtime.jit import threads
from kachel.runtime.jit.builder import I64, WORD, Operand
from kachel.runtime.strides import may_overlap

TYPE = 8
NUMBER = 16
"""The offset of the value in an object of one of the types in `NUMBER_BITS`."""
NUMBER_BITS: dict[type, int] = {
    float: 64,
    complex: 128,
    **{dtype.type: 8 * dtype.itemsize for dtype in map(np.dtype, "dfDFlihbLIHB")},
}

ALIGNED, WRITEABLE = 0x100, 0x400
MAX_RANK = 64
MAX_REGISTERS, MAX_POINTERS = 512, 128
"""The most that a record may have."""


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


class Header(NamedTuple):
    """A record's first words.

    There follow the limits of each argument word, the registers and the instructions of its
    guards, and then a `Pointer` for each address to fill in.
    """

    kernel: int
    keeps_gil: int
    result_type: int
    """The named tuple, or 0."""
    awaits_torch: int
    """Whether importing PyTorch invalidates the record, because its thread pool takes over."""
    slots: int
    words: int
    registers: int
    instructions: int
    pointers: int
    outputs: int
    """The first pointers are those of the outputs."""
    written: int
    """Those of the `inout` arrays follow, up to this count."""


class Pointer(NamedTuple):
    slot: int
    position: int = 0
    """That of an argument, among the arrays in the order written."""
    item_bytes: int = 0
    allocator: int = 0
    """A Python function that returns the array, or 0."""
    dtype: int = 0
    """Or else that of an output whose shape the guards compute."""
    shape: int = 0
    """The register of its first extent."""
    rank: int = 0


def fields_at(address: I64, kind: Any, number: Operand = 0) -> Any:
    """In generated code: one of an array of named tuples, each a run of words."""
    width = len(kind._fields)
    row = address + number * (width * WORD)
    return kind(*[row[field] for field in range(width)])


def word_count(value: object) -> int:
    """How many words the dispatcher makes of an argument: extents and strides, or a number."""
    if type(value) is tuple:
        return sum(map(word_count, value))
    if isinstance(value, np.ndarray):
        return 2 * value.ndim
    return 1 if type(value) is int else ceil_div(NUMBER_BITS.get(type(value), 0), 64)


def address_of(name: str) -> int:
    """Of an object, of a word that `threads` keeps, or of a function of Python or the C library."""
    kinds = {kind.__name__: kind for kind in (str, bool, int, tuple, np.ndarray, *NUMBER_BITS)}
    known: dict[str, object] = {**kinds, "None": None, "()": (), "modules": sys.modules}
    known |= {"torch": "torch", "thread_state": memory.thread_state, "workspace": "workspace"}
    known |= {
        "False": False,
        "may_overlap": may_overlap,
        "empty": np.empty,
        "pooled": memory.pooled,
    }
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
