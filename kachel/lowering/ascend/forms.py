"""The kinds of statement that a chip with scratchpads treats differently."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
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
    cond,
    round_up,
    span_of,
    terms_of,
)
from kachel.ir.kernel import Generic, Kind, Load, Store
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, Role
from kachel.lowering.analysis.extents import most
from kachel.lowering.analysis.iteration_counts import Sizes, typical


def holds(buffer: Buffer, hardware: Hardware) -> Holds | None:
    """The kind of scratchpad that a buffer is in."""
    return next((level.holds for level in hardware.levels if level.name == buffer.level), None)


def arrays_in(tree: object) -> list[Load]:
    return [e for e in find(tree, Load) if e.indices and not e.buffer.values]


def narrowed(value: Expr) -> Expr:
    """A value in the type that it was widened from, with nothing lost."""
    match value:
        case Apply("cast", (inner,)) if inner.type.wide is value.type:
            return inner
        case Cond(test, then, Const() as default):
            inner = narrowed(then)
            if cast(small := cast(default, inner.type), default.type) is default:
                return cond(test, inner, small)
    return value


def element_of(value: Expr) -> Load | None:
    """The element that a value is, apart from a guard."""
    match narrowed(value):
        case Cond(_, then, Const()):
            return element_of(then)
        case Load(buffer, indices) as element if indices and not buffer.values:
            return element
    return None


def only_store(generic: Generic) -> Store | None:
    return store if len(generic.body) == 1 and isinstance(store := generic.body[0], Store) else None


def moved_by(generic: Generic) -> Load | None:
    """What a statement copies, if that is all that it does. No core has to compute for it."""
    store = only_store(generic)
    if not store or generic.serial:
        return None
    value = store.value
    if isinstance(value, Apply) and value.op == "cast":  # A guarded read is wide.
        value = value.args[0]
    element = element_of(value)
    return element if element and element.type is store.buffer.type else None


def is_fill(generic: Generic) -> bool:
    store = only_store(generic)
    return store is not None and not generic.serial and not store.value.names


def least_padded(axes: Sequence[Index], multiple: int, *sizes: Sizes) -> Index:
    """The axis that loses least if it is rounded up. Later sizes break ties, and then the order."""

    def waste(axis: Index) -> list[float]:
        extents = (max(1, most(axis.stop, each)) for each in sizes)
        return [round_up(extent, multiple) / extent for extent in extents]

    return min(reversed(axes), key=waste)


@dataclass(frozen=True)
class Window:
    """A subscript such as `2 * i + 3 * r - 1`, in which rows of the result share elements."""

    stride: int
    dilation: int
    side: int
    padding: int

    def excess(self, loader: Loader) -> str | None:
        limits = {
            "stride": loader.stride,
            "dilation": loader.dilation,
            "side": loader.side,
            "padding": min(loader.padding, self.side - 1),
        }
        for what, limit in limits.items():
            if (value := getattr(self, what)) > limit:
                return f"a window's {what} is {value:,}, and the loader takes {limit:,} at most"
        return None


def windows(element: Load, rows: Collection[Index]) -> Iterator[Window]:
    for subscript, extent in zip(element.indices, element.buffer.shape, strict=True):
        form = affine(subscript, rows)
        taps = [
            (term, abs(factor))
            for term, factor in terms_of(form.base)[0]
            if not find(term, Load) and any(index.step is ONE for index in find(term, Index))
        ]
        reach = sum(abs(step) * span_of(axis)[1] for axis, step in form.steps.items())
        if taps := [(term, factor) for term, factor in taps if factor <= reach]:
            side = 1 + sum(high - low for low, high in (span_of(t) for t, _ in taps))
            ends_soon = element.buffer.role is Role.LOCAL or bounds.at_most(
                subscript, extent + side - 2
            )
            padding = max(-typical(subscript), 0 if ends_soon else side)
            stride = max(map(abs, form.steps.values()))
            yield Window(stride, max(factor for _, factor in taps), side, padding)


@dataclass(frozen=True)
class Contraction:
    """`target += left * right`, in which each factor is used along axes that only the other has."""

    generic: Generic
    target: Load
    left: Expr
    right: Expr

    @classmethod
    def of(cls, generic: Generic, hardware: Hardware) -> Contraction | None:
        """None if the chip has no cube for the statement."""
        store, cube = only_store(generic), hardware.cube
        if not (store and cube and generic.serial):
            return None
        match store.value:
            case Apply("fma", (a, b, own)) | Apply("add", (own, Apply("mul", (a, b)))):
                left, right = narrowed(a), narrowed(b)
            case _:
                return None
        if left.type is not right.type:
            left, right = a, b
        keeps_order = Kind.ORDERED not in generic.kinds or len(generic.serial) == 1
        stays = own is store.target and own.names.isdisjoint(generic.serial)
        is_apart = store.buffer not in left.names | right.names
        if not (keeps_order and stays and is_apart and left.type in cube.types):
            return None
        one, other = (cls(generic, store.target, *pair) for pair in ((left, right), (right, left)))
        if not (one.rows and one.columns and arrays_in(left) and arrays_in(right)):
            return None
        return max(one, other, key=lambda way: way._suitability(hardware))

    def _suitability(self, hardware: Hardware) -> tuple[int, bool]:
        sides = (self.left, Holds.LEFT), (self.right, Holds.RIGHT)
        placed = sum(holds(e.buffer, hardware) is side for f, side in sides for e in arrays_in(f))
        return placed, bool(self.windows)

    @property
    def rows(self) -> list[Index]:
        return self._only_in(self.left, self.right)

    @property
    def columns(self) -> list[Index]:
        return self._only_in(self.right, self.left)

    def _only_in(self, one: Expr, other: Expr) -> list[Index]:
        return [a for a in self.generic.parallel if a in one.names and a not in other.names]

    @property
    def windows(self) -> list[Window]:
        element = element_of(self.left)
        return list(windows(element, self.rows)) if element else []

    def sides(self, cube: Cube) -> list[tuple[Sequence[Index], int]]:
        """The axes of its rows, columns and depth, each with the multiple that the cube takes."""
        depth = max(1, cube.k_bytes // self.left.type.bytes)
        return [(self.rows, cube.m), (self.columns, cube.n), (self.generic.serial, depth)]

    def update(self, target: Load, left: Expr, right: Expr) -> Generic:
        """The same statement on other operands."""
        a, b = cast(left, target.type), cast(right, target.type)
        if target.type.is_float:
            value = apply("fma", a, b, target)
        else:
            value = apply("add", target, apply("mul", a, b))
        return self.generic.but(body=(Store(target.buffer, target.indices, value),), joined=False)
