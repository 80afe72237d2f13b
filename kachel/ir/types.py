"""The scalar types."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

import numpy as np

from kachel.ir.nodes import cached_property


class Type(StrEnum):
    """A scalar type. `INDEX` is the 64-bit integer of subscripts and sizes; no source names it."""

    BOOL = "bool"
    U8 = "u8"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    INDEX = "index"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"

    @cached_property
    def bytes(self) -> int:
        return {"bool": 1, "index": 8}.get(self) or int(self.lstrip("uibf")) // 8

    @cached_property
    def is_float(self) -> bool:
        return "f" in self

    @cached_property
    def is_integer(self) -> bool:
        return self[0] in "ui"

    @cached_property
    def is_narrow_integer(self) -> bool:
        return self.is_integer and self.bytes < 4

    @cached_property
    def wide(self) -> Type:
        """The narrowest type in which values of this type are computed."""
        if self.bytes >= 4 or self is Type.BOOL:
            return self
        return Type.F32 if self.is_float else Type.I32

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of a type that is not a float."""
        half = 1 << (8 * self.bytes - 1)
        return {"bool": (0, 1), "u8": (0, 255)}.get(self, (-half, half - 1))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self is Type.BF16:
            import ml_dtypes  # Slow to import, and most programs never need it.

            scalar: type[np.generic] = ml_dtypes.bfloat16
            return np.dtype(scalar)
        return np.dtype("?" if self is Type.BOOL else f"{self[0]}{self.bytes}")
