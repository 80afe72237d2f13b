"""NumPy's DLPack import, extended to `bf16`."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from kachel.ir.types import Type
from kachel.runtime.memory import Array

_UNSIGNED, _BFLOAT = 1, 4
_TYPE_CODE_AT = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}
"""The offset of `dl_tensor.dtype.code` in what each kind of capsule points to."""

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_pointer(capsule: object) -> int:
    pointer: int = _pointer_of(capsule, _name_of(capsule))
    return pointer


def view(producer: Any) -> Array:
    """An array on the producer's memory."""
    relabelled = _Relabelled(producer)
    array = np.from_dlpack(relabelled)
    return array.view(Type.BF16.dtype) if relabelled.is_bf16 else array


class _Relabelled:
    """Passes `bf16` off as unsigned integers. A capsule is its consumer's to change."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.is_bf16 = False

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        name = _name_of(capsule)
        if name in _TYPE_CODE_AT:
            at = capsule_pointer(capsule) + _TYPE_CODE_AT[name]
            code_and_bits = (ctypes.c_uint8 * 2).from_address(at)
            self.is_bf16 = code_and_bits[:] == [_BFLOAT, 16]
            if self.is_bf16:
                code_and_bits[0] = _UNSIGNED
        return capsule
