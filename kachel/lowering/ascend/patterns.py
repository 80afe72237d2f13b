"""Matches the statements that Ascend has hardware for: copies, cube products and their windows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kachel.hardware import Cube, Hardware, Holds, Loader
from kachel.ir import bounds
from kachel.ir.affine import affine
from kachel.ir.expr import (
    ONE,
    Apply,
    Cond,
    Const,
    Expr,
    Index,
    apply,
    cast,
    round_up,
    span_of,
    terms_of,
)
from kachel.ir.kernel import Generic, Kind, Load, Store
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, Role
from kachel.lowering.analysis.contractions import Contraction, contraction_of, only_store, unwidened
from kachel.lowering.analysis.extents import upper_bound
from kachel.lowering.analysis.iteration_counts import Sizes, initial
from kachel.lowering.analysis.operands import arrays_in


def holds(buffer: Buffer, hardware: Hardware) -> Holds | None:
    """The kind of scratchpad that a buffer is in."""
    return next((level.holds for level in hardware.levels if level.name == buffer.level), None)


def element_of(value: Expr) -> Load | None:
    """The array element that a value reads, if it only widens or pads it."""
    match unwidened(value):
        case Cond(_, then, Const()):
            return element_of(then)
        case Load(buffer, indices) as element if indices and not buffer.values:
            return element
    return None


def copy_source(generic: Generic) -> Load | None:
    """What a statement reads, if it is a plain copy that a DMA engine can do."""
    store = only_store(generic)
    if not store or generic.serial:
        return None
    value = store.value
    if isinstance(value, Apply) and value.op == "cast":  # A padded read has the wide type.
        value = value.args[0]
    element = element_of(value)
    return element if element and element.type is store.buffer.type else None


def least_padded(axes: Sequence[Index], multiple: int, *sizes: Sizes) -> Index:
    """The axis that needs the least padding. Later `sizes` break ties, and then the last wins."""

    def waste(axis: Index) -> list[float]:
        extents = (max(1, upper_bound(axis.stop, each)) for each in sizes)
        return [round_up(extent, multiple) / extent for extent in extents]

    return min(reversed(axes), key=waste)


@dataclass(frozen=True)
class Window:
    """A convolution's sliding window along one axis: a subscript such as `2 * i + 3 * r - 1`."""

    stride: int
    dilation: int
    side: int
    padding: int

    def violation(self, loader: Loader) -> str | None:
        """Why the loader, which does im2col in hardware, cannot expand it."""
        for what, value in vars(self).items():
            limit = min(getattr(loader, what), self.side - 1 if what == "padding" else value)
            if value > limit:
                return f"a window's {what} is {value:,}, and the loader takes {limit:,} at most"
        return None


def windows(element: Load, rows: Collection[Index]) -> dict[int, Window]:
    """By the position of their subscripts."""
    found = {}
    for n, (subscript, extent) in enumerate(
        zip(element.indices, element.buffer.shape, strict=True)
    ):
        form = affine(subscript, rows)
        taps = [
            (term, abs(factor))
            for term, factor in terms_of(form.base)[0]
            if not find(term, Load) and any(index.step is ONE for index in find(term, Index))
        ]
        reach = sum(abs(step) * span_of(axis)[1] for axis, step in form.steps.items())
        if taps := [(term, factor) for term, factor in taps if factor <= reach]:
            side = 1 + sum(high - low for low, high in (span_of(t) for t, _ in taps))
            is_local = element.buffer.role is Role.LOCAL
            ends_soon = is_local or bounds.at_most(subscript, extent + side - 2)
            padding = max(-initial(subscript), 0 if ends_soon else side)
            stride = max(map(abs, form.steps.values()))
            found[n] = Window(stride, max(factor for _, factor in taps), side, padding)
    return found


class CubeProduct(Contraction):
    """A contraction that the cube can do, with its factors in the cube's type and order."""

    @classmethod
    def of(cls, generic: Generic, hardware: Hardware) -> CubeProduct | None:
        found, cube = contraction_of(generic), hardware.cube
        if not (found and cube) or (Kind.ORDERED in generic.kinds and len(generic.serial) > 1):
            return None
        left, right = found.narrow_factors
        if not (left.type in cube.types and arrays_in(left) and arrays_in(right)):
            return None
        orders = cls(generic, found.target, left, right), cls(generic, found.target, right, left)
        return max(orders, key=lambda order: order._suitability(hardware))

    def _suitability(self, hardware: Hardware) -> tuple[int, bool]:
        """Factors stay on the side where they are pinned, and only the left can have windows."""
        sides = (self.left, Holds.LEFT), (self.right, Holds.RIGHT)
        placed = sum(holds(e.buffer, hardware) is side for f, side in sides for e in arrays_in(f))
        return placed, bool(self.windows)

    @property
    def windows(self) -> list[Window]:
        element = element_of(self.left)
        return list(windows(element, self.rows).values()) if element else []

    def sides(self, cube: Cube) -> list[tuple[Sequence[Index], int]]:
        """The axes of its rows, columns and depth, each with the multiple that the cube takes."""
        depth = max(1, cube.k_bytes // self.left.type.bytes)
        return [(self.rows, cube.m), (self.columns, cube.n), (self.generic.serial, depth)]

    def on(self, target: Load, left: Expr, right: Expr) -> CubeProduct:
        """The same statement on other operands."""
        a, b = cast(left, target.type), cast(right, target.type)
        if target.type.is_float:
            value = apply("fma", a, b, target)
        else:
            value = apply("add", target, apply("mul", a, b))
        store = Store(target.buffer, target.indices, value)
        return CubeProduct(self.generic.but(body=(store,), joined=False), target, left, right)
