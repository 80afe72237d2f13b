"""NumPy's DLPack import, extended to `bf16`."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from kachel.ir.types import Type
from kachel.runtime.memory import Array, capsule_name, capsule_pointer

_UNSIGNED, _BFLOAT = 1, 4
_TYPE_CODE_AT = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}
"""The offset of `dl_tensor.dtype.code` in what each kind of capsule points to."""


def view(producer: Any) -> Array:
    """An array on the producer's memory."""
    relabelled = _Relabelled(producer)
    array = np.from_dlpack(relabelled)
    return array.view(Type.BF16.dtype) if relabelled.is_bf16 else array


class _Relabelled:
    """Relabels `bf16` as `uint16`, which NumPy accepts. A consumer may change its capsule."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.is_bf16 = False

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        name = capsule_name(capsule)
        if name in _TYPE_CODE_AT:
            at = capsule_pointer(capsule) + _TYPE_CODE_AT[name]
            code_and_bits = (ctypes.c_uint8 * 2).from_address(at)
            self.is_bf16 = code_and_bits[:] == [_BFLOAT, 16]
            if self.is_bf16:
                code_and_bits[0] = _UNSIGNED
        return capsule
