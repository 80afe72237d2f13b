"""What compiled code is specialised to."""

from __future__ import annotations

from dataclasses import dataclass

from kachel.ir.expr import Expr, Param
from kachel.ir.program import Program


@dataclass(frozen=True)
class Layout:
    """An argument's extents and strides, in elements, as expressions of `Variant.params`.

    No stride is negative. An extent that is 0 is that constant, so an extent that is not constant
    is at least 1. The elements of an output do not overlap.
    """

    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]


@dataclass(frozen=True)
class Variant:
    program: Program
    values: tuple[tuple[Param, Expr], ...]
    """For each size and attribute, a constant or one of `params`."""
    params: tuple[Param, ...]
    """What each call passes: dynamic sizes and strides, with `limits`, and float attributes."""
    layouts: tuple[Layout, ...]
    """Of the inputs, then the outputs."""
    bound: frozenset[str] = frozenset()
    """The inputs that are the same in every call."""

    @property
    def attributes(self) -> dict[str, Expr]:
        """The value of each. The elements of an `int[n]` are `name_0`, `name_1` and so on."""
        values = dict(self.values)
        return {
            each.name + f"_{position}" * each.is_list: values[param]
            for each in self.program.attributes
            for position, param in enumerate(each.params)
        }
