"""A group of statements as the cost model sees it: its axes, operands and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from kachel.dialect.access import affine
from kachel.dialect.kernel import (
    Check,
    Generic,
    Kind,
    Load,
    Store,
    address,
    always_evaluated,
    walk,
    written,
)
from kachel.dsl.expr import ZERO, Apply, Cond, Expr, Index, Sum, const, factors_of, linear
from kachel.dsl.nodes import find, substitute
from kachel.dsl.program import Buffer, For, If
from kachel.dsl.types import Type
from kachel.lowering.estimate import Sizes, loop_indices, size_of, trips, typical
from kachel.lowering.fuse import accumulates_in_place

Extents = Mapping[Index, int]

_COSTS = {"div": 6, "sqrt": 6, "floordiv": 8, "mod": 8, "min": 2, "max": 2, "pow": 200}
_COSTS |= dict.fromkeys(("exp", "log", "sin", "cos", "tanh", "erf"), 16)


@dataclass(frozen=True, eq=False)
class Access:
    """How one load or store moves through memory."""

    element: Load
    size: int
    """Of its buffer, in bytes."""
    steps: dict[Index, int | None]
    """In elements, for each axis that moves it, shortest first. None if the step is data."""

    @property
    def buffer(self) -> Buffer:
        return self.element.buffer

    def blocks(self, extents: Extents) -> list[list[int]]:
        """What a box touches, as nested runs: a stride and a count for each, the first dense."""
        blocks = [[1, 1]]
        for axis, step in self.steps.items():
            if step and (extent := extents.get(axis, 1)) > 1:
                stride, count = blocks[-1]
                if abs(step) <= stride * count + 3 * (stride == 1):
                    blocks[-1][1] += (extent - 1) * abs(step) // stride
                else:
                    blocks.append([abs(step), extent])
        return blocks

    def runs(self, extents: Extents) -> tuple[int, int]:
        """The number of contiguous runs that a box touches, and the bytes in each."""
        (_, length), *outer = self.blocks(extents)
        scattered = [extents.get(axis, 1) for axis, step in self.steps.items() if step is None]
        return math.prod([count for _, count in outer] + scattered), length * self.buffer.type.bytes

    def step(self, axis: Index | None) -> int | None:
        return self.steps.get(axis, 0) if axis else 0


@dataclass(frozen=True, eq=False)
class Operand:
    """An element that is read or written, or an expression that some axis does not change."""

    value: Expr
    axes: frozenset[Index]
    accesses: tuple[Access, ...]
    arithmetic: int
    weight: int
    """How often the body uses it, loops within the body included."""
    is_target: bool
    coordinates: tuple[dict[Index, int], ...] | None
    """If it may be computed ahead: the combinations of axes, such as `2 * i + r`, that it uses."""

    @cached_property
    def has_window(self) -> bool:
        return any(len(coordinate) > 1 for coordinate in self.coordinates or ())

    def count(self, extents: Extents) -> int:
        """The number of different values in a box."""
        if not self.has_window:
            return math.prod([extents.get(axis, 1) for axis in self.axes])
        return math.prod(span(coordinate, extents) for coordinate in self.coordinates or ())


def span(coordinate: Mapping[Index, int], extents: Extents) -> int:
    return 1 + sum([abs(step) * (extents.get(axis, 1) - 1) for axis, step in coordinate.items()])


@dataclass(frozen=True, eq=False)
class Part:
    """One statement of a group."""

    generic: Generic
    operands: tuple[Operand, ...]
    arithmetic: int
    has_loops: bool


@dataclass(frozen=True, eq=False)
class Work:
    parts: tuple[Part, ...]
    main: Part
    """The part that takes longest."""
    extents: dict[Index, int]
    unrolled: frozenset[Index]
    """The axes that subscript a constant table."""
    density: float
    """The share of the arithmetic that is left once the zeros of those tables are skipped."""

    @cached_property
    def parallel(self) -> tuple[Index, ...]:
        return self.main.generic.parallel

    @cached_property
    def serial(self) -> tuple[Index, ...]:
        return self.main.generic.serial

    @cached_property
    def inner(self) -> frozenset[Index]:
        """The variables of all loops but those over the parallel axes."""
        statements = (statement for statement, _ in walk(part.generic for part in self.parts))
        return frozenset(loop_indices(statements)).difference(self.parallel)

    @cached_property
    def accumulates(self) -> bool:
        """Whether the main part keeps its results in registers while its serial axes run."""
        return bool(self.serial) and accumulates_in_place(self.main.generic)

    @cached_property
    def regroups(self) -> bool:
        return Kind.REDUCTION in self.main.generic.kinds

    @cached_property
    def element_bytes(self) -> int:
        """The size of what the main part computes with."""
        types = [store.buffer.type.wide for store in find(self.main.generic.body, Store)]
        floats = [type.bytes for type in types if type.is_float]
        return max(floats or [type.bytes for type in types if type is not Type.INDEX] + [4])


_MOST_UNROLLED = 400


def describe(group: tuple[Generic, ...], private: frozenset[Buffer], sizes: Sizes) -> Work:
    """`private` buffers only pass values between the members, and cost nothing."""
    changed = written(group)
    parts = tuple(_part(member, private, changed, sizes) for member in group)
    extents = {axis: max(1, typical(axis.stop, sizes)) for member in group for axis in member.axes}
    main = max(
        parts, key=lambda p: trips(p.generic.serial, sizes) * (p.arithmetic + len(p.operands))
    )
    tables = [e for member in group for e in find(member.body, Load) if e.buffer.values]
    subscripts = [term for element in tables for term in find(element.indices, Expr)]
    unrolled = frozenset(a for a in extents if a in subscripts and not a.stop.names)
    if any(trips(unrolled.intersection(member.axes)) > _MOST_UNROLLED for member in group):
        unrolled = frozenset()
    entries = [value for table in tables if unrolled for value in table.buffer.values]
    density = (
        sum(value is not const(0, value.type) for value in entries) / len(entries) if entries else 1
    )
    return Work(parts, main, extents, unrolled, density)


def _part(
    generic: Generic, private: frozenset[Buffer], changed: frozenset[Buffer], sizes: Sizes
) -> Part:
    operands: dict[tuple[Expr, bool], Operand] = {}
    arithmetic, has_loops = 0, False
    seen: set[Expr] = set()
    may_pack = bool(generic.serial) and accumulates_in_place(generic)
    for statement, around in walk(generic.body):
        if around and isinstance(around[0], If) and find(around[0], For) and len(generic.body) == 1:
            continue  # A filter that leads to loops is taken to pick out rare cases.
        inner = loop_indices(around)
        weight = trips(inner, sizes)
        has_loops |= bool(inner)
        roots = [statement.test] if isinstance(statement, If) else []
        if isinstance(statement, Store):
            roots = [statement.value]
            if statement.indices and statement.buffer not in private:
                target = statement.target
                seen.add(target)
                operands[target, True] = _operand(target, generic, weight, sizes, is_target=True)
        for root in roots:
            sure = set(always_evaluated(root)) if may_pack and not around else set()
            for value, is_operand in _split(root, generic, changed, seen):
                if not is_operand:
                    arithmetic += weight * _cost(value)
                elif not value.names & private:
                    is_number = value.type not in (Type.BOOL, Type.INDEX)
                    is_number = is_number and not value.names.isdisjoint(generic.axes)
                    ahead = is_number and value in sure and value.names.isdisjoint(changed)
                    operands[value, False] = _operand(value, generic, weight, sizes, ahead=ahead)
    return Part(generic, tuple(operands.values()), arithmetic, has_loops)


def _cost(value: Expr) -> int:
    if isinstance(value, Apply):
        return _COSTS.get(value.op, 1)
    return int(isinstance(value, Cond | Sum | Check))


def _split(
    value: Expr, generic: Generic, changed: frozenset[Buffer], seen: set[Expr]
) -> Iterator[tuple[Expr, bool]]:
    """The operations of an expression down to its operands, which are flagged."""
    if value in seen or value.is_name or not value.names:
        return
    seen.add(value)
    elements = [element for element in find(value, Load) if element.indices]
    if elements and all(element.buffer.values for element in find(value, Load)):
        return  # Unrolling makes a constant of it.
    is_reused = bool(generic.serial) and not value.names.issuperset(generic.axes)
    if elements and (_is_element(value) or (is_reused and value.names.isdisjoint(changed))):
        yield value, True
        return
    yield value, False
    for child in value.children:
        if isinstance(child, Expr):
            yield from _split(child, generic, changed, seen)


def _is_element(value: Expr) -> bool:
    match value:
        case Apply("cast", (inner,)):
            return _is_element(inner)
        case Cond(test, then, otherwise):
            return _is_element(then) and not otherwise.names and not find(test, Load)
    return isinstance(value, Load)


def _operand(
    value: Expr,
    generic: Generic,
    weight: int,
    sizes: Sizes,
    *,
    is_target: bool = False,
    ahead: bool = False,
) -> Operand:
    axes = frozenset(axis for axis in generic.axes if axis in value.names)
    elements = [e for e in find(value, Load) if e.indices and not e.buffer.values]
    accesses = [access_of(element, generic.axes, sizes) for element in elements]
    accesses.sort(key=lambda access: -access.size)
    subscripts = {part for element in elements for part in find(element.indices, Expr)}
    arithmetic = sum(_cost(part) for part in find(value, Expr) if part not in subscripts)
    coordinates = _coordinates(value, generic.axes) if ahead and accesses else None
    return Operand(value, axes, tuple(accesses), arithmetic, weight, is_target, coordinates)


def access_of(element: Load, axes: tuple[Index, ...], sizes: Sizes) -> Access:
    form = affine(address(element), axes)
    steps: dict[Index, int | None] = dict(form.steps)
    for term, factor in form.irregular:
        factors = factors_of(term)
        moving = [part for part in factors if not part.names.isdisjoint(axes)]
        if len(moving) == 1 and isinstance(axis := moving[0], Index) and axis in axes:
            scale = math.prod(typical(part, sizes) for part in factors if part is not axis)
            if (step := steps.get(axis, 0)) is not None:
                steps[axis] = step + factor * max(scale, 64)  # A dynamic step is never 1.
        else:
            steps.update({axis: None for axis in axes if axis in term.names})
    ordered = sorted(steps.items(), key=lambda item: abs(item[1] or math.inf))
    return Access(element, size_of(element.buffer, sizes), dict(ordered))


def _coordinates(value: Expr, axes: tuple[Index, ...]) -> tuple[dict[Index, int], ...]:
    """Windows where `value` depends on several axes only through their sum; the rest by themselves."""
    free = [axis for axis in axes if axis in value.names]
    windows = []
    for element in [] if find(value, Check) else find(value, Load):
        for subscript in element.indices:
            steps = affine(subscript, free).steps
            divisor = math.gcd(*steps.values()) or 1
            window = {axis: step // divisor for axis, step in steps.items()}
            if len(window) > 1 and _is_window(value, window):
                windows.append(window)
                free = [axis for axis in free if axis not in window]
    return (*windows, *({axis: 1} for axis in free))


def solve_window(window: Mapping[Index, int], position: Expr) -> dict[Index, Expr] | None:
    """Values for its axes that put a window at `position`, which may be outside their ranges."""
    pivot = next((axis for axis, step in window.items() if abs(step) == 1), None)
    return pivot and {axis: position * window[axis] if axis is pivot else ZERO for axis in window}


def _is_window(value: Expr, window: dict[Index, int]) -> bool:
    moved = solve_window(window, linear(window.items()))
    return moved is not None and substitute(value, moved) is value
