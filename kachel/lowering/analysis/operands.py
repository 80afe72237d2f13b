"""The operands of a statement: what it reads and writes, and their access patterns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from kachel.ir.affine import affine
from kachel.ir.expr import ZERO, Apply, Cond, Expr, Index, Sum, factors_of, known, linear, span_of
from kachel.ir.kernel import I16_DOT, NIBBLE_DOT, Check, Load, address
from kachel.ir.nodes import Node, find, substitute, transform
from kachel.ir.program import Buffer
from kachel.ir.scalars import APPROXIMATE
from kachel.ir.types import Type
from kachel.lowering.analysis.dots import as_word
from kachel.lowering.analysis.iteration_counts import Sizes, size_of, typical

Extents = Mapping[Index, int]
Coordinate = dict[Index, int]
"""An axis by itself, or a window: a sum of multiples of axes, such as `2 * i + r`."""

PANEL = ".panel"
"""The mark in the name of such a buffer. No name in a source has a dot."""
LONGEST_SHUFFLED_STEP = 8
"""Up to this stride, a vector is loaded whole and shuffled rather than gathered."""
_LONG_AXIS = 32
"""From this extent, the boundary cases of an axis are too few to count."""
_MIN_DYNAMIC_STRIDE = 64
"""A stride that is only known at run time is taken to be at least this, so never contiguous."""
_MAX_GAP = 3
"""Elements with no more than this between them count as one contiguous run."""
LINE = 64
"""The bytes of a cache line, which is the least that a gather fetches."""
_MAX_SKIPPED = 4
"""A window may span this many times the elements that are read in it."""
_CLAMPS = "min", "max", "mod"
_COSTS = {"div": 6, "sqrt": 6, "floordiv": 8, "mod": 8, "min": 2, "max": 2, "pow": 200}
_COSTS |= {I16_DOT: 2, NIBBLE_DOT: 2}
_COSTS |= {"udiv": 8, "umod": 8, "popcount": 8, "clz": 16}
_COSTS |= dict.fromkeys(APPROXIMATE - {"pow"}, 16)


def is_array(element: Load) -> bool:
    """Whether it is in memory, unlike a scalar or an entry of a constant table."""
    return bool(element.indices) and not element.buffer.values


def is_panel(buffer: Buffer) -> bool:
    """Whether an earlier pass has laid it out as one stream for the statement that reads it."""
    return f"{PANEL}." in buffer.name


def arrays_in(tree: object) -> list[Load]:
    return [element for element in find(tree, Load) if is_array(element)]


def instructions(value: Expr) -> int:
    """An estimate for the outermost operation of an expression."""
    if isinstance(value, Apply):
        return _COSTS.get(value.op, 1)
    return int(isinstance(value, Cond | Sum | Check))


def _away_from_edges(offset: Expr, axes: tuple[Index, ...], sizes: Sizes) -> Expr:
    """An offset without the clamps and wraps that only apply at the ends of a long axis."""

    def inside(node: Node) -> Node | None:
        if isinstance(node, Sum) and any(term in axes for term, _ in node.terms):
            return linear(((_as_window(term), f) for term, f in node.terms), node.offset)
        if not isinstance(node, Apply) or node.op not in _CLAMPS or node.type is not Type.INDEX:
            return None
        moving = [arg for arg in node.args if not arg.names.isdisjoint(axes)]
        if len(moving) != 1 or (form := affine(moving[0], axes)).irregular:
            return None
        reach = max(typical(axis.stop, sizes) for axis in form.steps)
        wraps_often = node.op == "mod" and 2 * typical(node.args[1], sizes) < reach
        return None if wraps_often or reach < _LONG_AXIS else moving[0]

    return transform(offset, inside) if affine(offset, axes).irregular else offset


def _as_window(term: Expr) -> Expr:
    """A small offset from a table, as in `x[i + SHIFT[r]]`, reaches about as far as `r` would."""
    match term:
        case Apply("cast", (Load(table, (at,)),)) | Load(table, (at,)) if table.values:
            if all(abs(known(value) or 0) < len(table.values) for value in table.values):
                return at
    return term


@dataclass(frozen=True, eq=False)
class Access:
    """The access pattern of one load or store: its stride along each axis."""

    element: Load
    size: int
    """Of its buffer, in bytes."""
    steps: dict[Index, int | None]
    """In elements, for each axis that moves it, shortest first. None if data-dependent."""
    is_word: bool = False
    """Whether it reads 32 bits from each element on."""

    @classmethod
    def of(cls, element: Load, axes: tuple[Index, ...], sizes: Sizes) -> Access:
        form = affine(_away_from_edges(address(element), axes, sizes), axes)
        steps: dict[Index, int | None] = dict(form.steps)
        for term, factor in form.irregular:
            factors = factors_of(term)
            moving = [part for part in factors if not part.names.isdisjoint(axes)]
            if len(moving) == 1 and isinstance(axis := moving[0], Index) and axis in axes:
                scale = math.prod(typical(part, sizes) for part in factors if part is not axis)
                if (step := steps.get(axis, 0)) is not None:
                    steps[axis] = step + factor * max(scale, _MIN_DYNAMIC_STRIDE)
            else:  # A term within half a step, like a chequerboard's shift, leaves the step be.
                jitter = 2 * abs(factor) * (span_of(term)[1] - span_of(term)[0])
                moved = (a for a in axes if a in term.names and abs(form.steps.get(a, 0)) <= jitter)
                steps.update(dict.fromkeys(moved))
        ordered = sorted(steps.items(), key=lambda item: abs(item[1] or math.inf))
        return cls(element, size_of(element.buffer, sizes), dict(ordered))

    @property
    def buffer(self) -> Buffer:
        return self.element.buffer

    def step(self, axis: Index | None) -> int | None:
        return self.steps.get(axis, 0) if axis else 0

    def stride(self, axis: Index | None) -> float:
        """The size of a step, to order axes by. An axis with no fixed step is outermost."""
        return abs(self.step(axis) or math.inf)

    def blocks(self, extents: Extents) -> list[list[int]]:
        """What a box touches, as nested runs: a stride and a count for each, the first dense."""
        blocks = [[1, 1]]
        for axis, step in self.steps.items():
            if step and (extent := extents.get(axis, 1)) > 1:
                stride, count = blocks[-1]
                if abs(step) <= stride * count + _MAX_GAP * (stride == 1):
                    blocks[-1][1] += (extent - 1) * abs(step) // stride
                else:
                    blocks.append([abs(step), extent])
        return blocks

    def runs(self, extents: Extents) -> tuple[int, int]:
        """The number of contiguous runs that a box touches, and the bytes in each."""
        (_, length), *outer = self.blocks(extents)
        scattered = [extents.get(axis, 1) for axis, step in self.steps.items() if step is None]
        rows, size = math.prod([count for _, count in outer]), length * self.buffer.type.bytes
        if (picks := math.prod(scattered)) > 1 and size < LINE:
            if self.is_computed:  # A warp or a resampling keeps neighbours together.
                return rows, min(picks * size, self.size)
            if rows * picks * LINE > self.size:  # A table is fetched only once.
                return 1, self.size
        return rows * picks, size

    @cached_property
    def is_computed(self) -> bool:
        """Whether its subscripts follow from the axes, with no element that moves along one."""
        loads = find(self.element.indices, Load)
        return all(load.indices and load.names.isdisjoint(self.steps) for load in loads)

    def bytes(self, extents: Extents) -> int:
        return math.prod(self.runs(extents))


@dataclass(frozen=True, eq=False)
class Operand:
    """An element that is read or written, or an expression that is invariant along some axis."""

    value: Expr
    axes: frozenset[Index]
    accesses: tuple[Access, ...]
    """At least one, that of the largest buffer first and those in subscripts last."""
    arithmetic: int
    weight: int
    """How often the body uses it, loops within the body included."""
    is_target: bool = False
    coordinates: tuple[Coordinate, ...] = ()
    """What a packed copy would be subscripted by. Empty if it may not be computed in advance."""

    @classmethod
    def of(cls, value: Expr, axes: tuple[Index, ...], weight: int, sizes: Sizes) -> Operand:
        elements = arrays_in(value)
        subscripts = {part for element in elements for part in find(element.indices, Expr)}
        # Tests on axes alone are shared by many elements, and mostly leave the inner loops.
        parts = (part for part in find(value, Expr) if part not in subscripts and find(part, Load))
        arithmetic = sum(map(instructions, parts))
        words = [(x, first) for x in find(value, Apply) if (first := as_word(x))]
        for word, first in words:  # Each is one load.
            elements = [e for e in elements if e is first or e not in word.descendants]
            arithmetic -= sum(
                instructions(x) for x in find(word, Expr) if x not in subscripts and find(x, Load)
            )
        accesses = [Access.of(element, axes, sizes) for element in elements]
        accesses = [replace(a, is_word=any(a.element is x for _, x in words)) for a in accesses]
        accesses.sort(key=lambda access: (access.element in subscripts, -access.size))
        used = frozenset(axis for axis in axes if axis in value.names)
        return cls(value, used, tuple(accesses), arithmetic, weight)

    @property
    def access(self) -> Access:
        return self.accesses[0]

    @cached_property
    def has_window(self) -> bool:
        return any(len(coordinate) > 1 for coordinate in self.coordinates)

    def count(self, extents: Extents) -> int:
        """The number of different values in a box."""
        if not self.has_window:
            return math.prod([extents.get(axis, 1) for axis in self.axes])
        return math.prod([span(coordinate, extents) for coordinate in self.coordinates])


def span(coordinate: Coordinate, extents: Extents) -> int:
    return 1 + sum([abs(step) * (extents.get(axis, 1) - 1) for axis, step in coordinate.items()])


def coordinates_of(value: Expr, axes: tuple[Index, ...]) -> tuple[Coordinate, ...]:
    """The axes of a packed copy. Axes that `value` uses only through their sum form one window.

    The copy of a window also holds the elements that a stride skips, so it must have no check.
    """
    free = [axis for axis in axes if axis in value.names]
    windows = []
    for element in [] if find(value, Check) else find(value, Load):
        for subscript in element.indices:
            steps = affine(subscript, free).steps
            divisor = math.gcd(*steps.values()) or 1
            window = {axis: step // divisor for axis, step in steps.items()}
            moved = placing(window, linear(window.items()))
            most = {axis: max(1, span_of(axis.stop)[1]) for axis in window}
            is_dense = span(window, most) <= _MAX_SKIPPED * math.prod(most.values())
            if len(window) > 1 and is_dense and moved and substitute(value, moved) is value:
                windows.append(window)
                free = [axis for axis in free if axis not in window]
    return (*windows, *({axis: 1} for axis in free))


def placing(coordinate: Coordinate, position: Expr) -> dict[Index, Expr]:
    """Solve `coordinate == position` for its axes. The values may be outside their ranges."""
    for pivot, step in coordinate.items():
        if abs(step) == 1:
            return {axis: position * step if axis is pivot else ZERO for axis in coordinate}
    return {}
