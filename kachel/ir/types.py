"""The scalar types."""

from __future__ import annotations

import re
from enum import StrEnum
from typing import Any

import numpy as np

from kachel.ir.nodes import cached_property

ML_DTYPES = {"bf16": "bfloat16", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}
"""The types that NumPy lacks, by their names in `ml_dtypes` and in PyTorch."""


class Type(StrEnum):
    """A scalar type. `INDEX` is the 64-bit integer of subscripts and sizes; no source names it."""

    BOOL = "bool"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    INDEX = "index"
    F8E4M3 = "f8e4m3"
    F8E5M2 = "f8e5m2"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    C64 = "c64"
    C128 = "c128"

    @staticmethod
    def of_dtype(dtype: np.dtype[Any]) -> Type | None:
        """The type whose elements `dtype` holds, in either byte order, if there is one."""
        special = {"bool": "bool", **{theirs: ours for ours, theirs in ML_DTYPES.items()}}
        name = special.get(dtype.name, f"{dtype.kind}{8 * dtype.itemsize}")
        return next((type for type in Type if type == name), None)

    @cached_property
    def bytes(self) -> int:
        return {"bool": 1, "index": 8}.get(self) or int(re.findall(r"\d+", self)[0]) // 8

    @cached_property
    def is_float(self) -> bool:
        return "f" in self

    @cached_property
    def is_integer(self) -> bool:
        return self[0] in "ui"

    @cached_property
    def is_unsigned(self) -> bool:
        return self[0] == "u"

    @cached_property
    def is_complex(self) -> bool:
        return self[0] == "c"

    @cached_property
    def is_narrow_integer(self) -> bool:
        return self.is_integer and self.bytes < 4

    @cached_property
    def part(self) -> Type:
        """The type of a complex number's real and imaginary parts. Any other type is its own."""
        return Type(f"f{4 * self.bytes}") if self.is_complex else self

    @cached_property
    def signed(self) -> Type:
        """The signed type as large as an unsigned one. Any other type is its own."""
        return Type(f"i{8 * self.bytes}") if self.is_unsigned else self

    @cached_property
    def wide(self) -> Type:
        """The narrowest type in which values of this type are computed."""
        if self.bytes >= 4 or self is Type.BOOL:
            return self
        return Type.F32 if self.is_float else Type.I32

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type or of `bool`."""
        if self is Type.BOOL:
            return 0, 1
        half = 1 << (8 * self.bytes - 1)
        return (0, 2 * half - 1) if self.is_unsigned else (-half, half - 1)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self in ML_DTYPES:
            import ml_dtypes  # Slow to import, and most programs never need it.

            scalar: type[np.generic] = getattr(ml_dtypes, ML_DTYPES[self])
            return np.dtype(scalar)
        return np.dtype("?" if self is Type.BOOL else f"{self[0]}{self.bytes}")
