"""NumPy's DLPack import, extended to the types that NumPy lacks."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from kachel.ir.types import Type
from kachel.runtime.memory import Array, capsule_name, capsule_pointer

_UNSIGNED = 1
_TYPES = {(4, 16): Type.BF16, (10, 8): Type.F8E4M3, (12, 8): Type.F8E5M2}
"""By their `DLDataTypeCode` and their bits."""
_TYPE_CODE_AT = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}
"""The offset of `dl_tensor.dtype.code` in what each kind of capsule points to."""


def view(producer: Any) -> Array:
    """An array on the producer's memory. It is read-only unless the producer allows writing."""
    relabelled = _Relabelled(producer)
    array = np.from_dlpack(relabelled)
    return array.view(relabelled.type.dtype) if relabelled.type else array


class _Relabelled:
    """Relabels those types as unsigned, which NumPy accepts. A consumer may change its capsule."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.type: Type | None = None

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        name = capsule_name(capsule)
        if name in _TYPE_CODE_AT:
            at = capsule_pointer(capsule) + _TYPE_CODE_AT[name]
            code_and_bits = (ctypes.c_uint8 * 2).from_address(at)
            self.type = _TYPES.get(tuple(code_and_bits))
            if self.type:
                code_and_bits[0] = _UNSIGNED
        return capsule
