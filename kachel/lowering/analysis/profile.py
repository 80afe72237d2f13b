"""A group of statements as the cost model sees it: its axes, operands and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from kachel.hardware.chooser import Chooser
from kachel.ir.dependences import defined_in
from kachel.ir.expr import Apply, Cond, Expr, Index, const
from kachel.ir.kernel import (
    DOTS,
    Alloc,
    Generic,
    Group,
    Kind,
    Load,
    Store,
    accumulates_in_place,
    always_evaluated,
    walk,
    written,
)
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Buffer, For, If
from kachel.ir.types import Type
from kachel.lowering.analysis.band import Band, band_of, demand_for
from kachel.lowering.analysis.contractions import reused_factors
from kachel.lowering.analysis.dots import as_word
from kachel.lowering.analysis.iteration_counts import Sizes, loop_indices, trips, typical
from kachel.lowering.analysis.operands import Operand, coordinates_of, instructions, is_array
from kachel.lowering.analysis.regions import Region

Buffers = frozenset[Buffer]

_MAX_UNROLLED = 400
_MAX_FILTERED = 64
_MAX_PACKED = 6
"""More computed operands than this stay in place: their copies would be too many streams."""
_MIN_REUSE, _UNPACKED_SLOWDOWN = 4, 4
"""Only the main part is packed. So a short sum with a reused factor outweighs a longer epilogue."""
_LOAD_LATENCY = 2
_MAX_SEARCH_ARITHMETIC = 12


@dataclass(frozen=True, eq=False)
class StatementProfile:
    """One statement of a group."""

    generic: Generic
    operands: tuple[Operand, ...]
    arithmetic: int
    """Instructions at each point, apart from those of the operands."""
    repeats: int
    """How often the busiest loop within the body runs. 1 if there is none."""
    band: Band | None
    _shares: dict[tuple[Index, int], float] = field(default_factory=dict, init=False)

    @cached_property
    def is_ragged(self) -> bool:
        """Whether a loop within the body has a data-dependent trip count."""
        return bool(find([loop.index.stop for loop in find(self.generic.body, For)], Load))

    @cached_property
    def has_dots(self) -> bool:
        return any(part.op in DOTS for part in find(self.generic.body, Apply))

    @cached_property
    def read(self) -> frozenset[Load]:
        """What a statement with no serial axis reads, which may include its own target."""
        return frozenset(() if self.generic.serial else find(self.generic.body, Load))

    @cached_property
    def latency(self) -> float:
        """Of the longest recurrence in one trip of a loop in the body, in multiply-adds."""
        return max([1, *map(_recurrence, find(self.generic.body, For))])

    @cached_property
    def carried(self) -> int:
        """The most scalars that a loop in the body passes from one trip to the next."""
        outer = (written(x.body) - defined_in(x) for x in find(self.generic.body, For))
        return max([0, *(sum(not buffer.shape for buffer in each) for each in outer)])

    def fresh_share(self, axis: Index, rows: int) -> float:
        """The fraction of loads that CSE leaves, if `axis` is unrolled `rows` times."""
        if (axis, rows) not in self._shares:
            moving = [element for element in self.read if axis in element.names]
            every = {substitute(e, {axis: axis + row}) for e in moving for row in range(rows)}
            self._shares[axis, rows] = len(every) / (rows * len(moving)) if moving else 1
        return self._shares[axis, rows]


@dataclass(frozen=True, eq=False)
class GroupProfile:
    parts: tuple[StatementProfile, ...]
    main: StatementProfile
    """The part that takes longest."""
    extents: dict[Index, int]
    demand: Region
    """Where the results of the main part are used."""

    @cached_property
    def region(self) -> Region:
        """Where the main part has anything to do."""
        return self.demand & self.main.band.region if self.main.band else self.demand

    @cached_property
    def uneven_axes(self) -> list[Index]:
        """The parallel axes along which the amount of work changes."""
        return [a for a in self.parallel if any(a in slack.steps for slack in self.region.slacks)]

    @cached_property
    def parallel(self) -> tuple[Index, ...]:
        return self.main.generic.parallel

    @cached_property
    def serial(self) -> tuple[Index, ...]:
        return self.main.generic.serial

    @cached_property
    def operands(self) -> list[Operand]:
        return [operand for part in self.parts for operand in part.operands]

    @cached_property
    def accumulates(self) -> bool:
        """Whether the main part keeps its results in registers while its serial axes run."""
        return bool(self.serial) and accumulates_in_place(self.main.generic)

    @cached_property
    def is_stencil(self) -> bool:
        """Whether neighbouring points read the same elements, with no sum to hide that."""
        return any(self.main.fresh_share(axis, 3) < 1 for axis in self.parallel)

    @cached_property
    def regroups(self) -> bool:
        """Whether the main part is a reduction that may be reassociated."""
        return Kind.REDUCTION in self.main.generic.kinds

    @cached_property
    def element_bytes(self) -> int:
        """The width of the main part's arithmetic, which sets the number of lanes."""
        types = [store.buffer.type.wide for store in find(self.main.generic.body, Store)]
        floats = [type.bytes for type in types if type.is_float]
        return max(floats or [type.bytes for type in types if type is not Type.INDEX] + [4])

    @cached_property
    def obstacle(self) -> str | None:
        """Why the group cannot be vectorised."""
        if any(alloc.buffer.shape for alloc in find([p.generic for p in self.parts], Alloc)):
            return "it declares a buffer for each element"
        if any(map(_is_search, find([part.generic for part in self.parts], For))):
            return "each element searches an array, and lanes would wait for the longest search"
        if not self.parallel and not self.regroups:
            return "its updates must run in input order"
        return None

    @cached_property
    def tables(self) -> list[Load]:
        return [e for e in find([part.generic for part in self.parts], Load) if e.buffer.values]

    @cached_property
    def unrolled(self) -> frozenset[Index]:
        """The axes that are unrolled so that a table's entries fold, or a short sum's filter."""
        tests = (branch.test for branch in find([p.generic for p in self.parts], If))
        filters = [t for t in tests if t.names <= self.extents.keys() and self._is_short(t)]
        subscripts = find([[element.indices for element in self.tables], filters], Index)
        axes = frozenset(a for a in self.extents if a in subscripts and not a.stop.names)
        sizes = (trips(axes.intersection(part.generic.axes)) for part in self.parts)
        return axes if max(sizes) <= _MAX_UNROLLED and self.may_unroll(axes) else frozenset()

    def _is_short(self, test: Expr) -> bool:
        """Whether a test has few cases, and leaves a long axis for the lanes."""
        others = trips(axis for axis in self.parallel if axis not in test.names)
        return trips(find(test, Index)) <= _MAX_FILTERED < others

    @cached_property
    def density(self) -> float:
        """The fraction of a sum that is left once the zeros of those tables are skipped."""
        entries = [value for table in self.tables if self.unrolled for value in table.buffer.values]
        zeros = sum(value is const(0, value.type) for value in entries)
        return 1 - zeros / len(entries) if entries else 1

    def may_unroll(self, axes: frozenset[Index]) -> bool:
        """Updates stay in input order only if a plain body is unrolled along all ordered axes."""
        for generic in (part.generic for part in self.parts):
            ordered = generic.axes_of(Kind.ORDERED)
            is_plain = len(generic.body) == 1 and not find(generic.body, Alloc)
            if not axes.isdisjoint(ordered) and not (is_plain and axes.issuperset(ordered)):
                return False
        return True


def describe(
    group: Group,
    private: Buffers,
    sizes: Sizes,
    chooser: Chooser = Chooser(),  # noqa: B008
) -> GroupProfile:
    """`private` buffers only pass values between the members, and cost nothing."""

    def effort(part: StatementProfile) -> int:
        generic, count = part.generic, partial(trips, sizes=sizes)
        is_reused = reused_factors(
            generic.body, generic.parallel, generic.serial, _MIN_REUSE, count
        )
        steps = count(generic.serial) * (_UNPACKED_SLOWDOWN if is_reused else 1)
        return steps * (part.arithmetic + len(part.operands))

    parts = tuple(_part(m, band_of(m, chooser), private, written(group), sizes) for m in group)
    extents = {axis: max(1, typical(axis.stop, sizes)) for member in group for axis in member.axes}
    main = max(parts, key=effort)
    return GroupProfile(parts, main, extents, demand_for(main.generic, group, private))


def _is_search(loop: For) -> bool:
    """Whether it walks along an array or stores to one until it breaks, and computes little."""
    walks = any(loop.index in element.names for element in find(loop.body, Load))
    stores = any(store.indices for store in find(loop.body, Store))
    arithmetic = (x for x in find(loop.body, Apply) if x.type is not Type.BOOL and x.op != "cast")
    is_light = sum(map(instructions, arithmetic)) <= _MAX_SEARCH_ARITHMETIC
    return bool(loop.running) and (walks or stores) and is_light


def _recurrence(loop: For) -> float:
    """The critical path from what the last iteration left to what the next one needs."""
    carried = written(loop.body) - {alloc.buffer for alloc in find(loop.body, Alloc)}
    ready: dict[Buffer, float] = dict.fromkeys(carried, 0)
    for store in (each for each, _ in walk(loop.body) if isinstance(each, Store)):

        @cache
        def done(value: Expr) -> float:
            if isinstance(value, Load) and value.buffer in ready:
                return ready[value.buffer] + _LOAD_LATENCY * bool(value.indices)
            operands = [c for c in value.children if isinstance(c, Expr) and not c.is_name]
            own = _LOAD_LATENCY if isinstance(value, Load) else instructions(value) ** 0.5
            is_quick = not (value.type.is_float or isinstance(value, Load))
            return max(map(done, operands), default=-math.inf) + own / (1 + 2 * is_quick)

        ready[store.buffer] = done(store.value)
    return max([0, *(ready[buffer] for buffer in carried)])


def _part(
    generic: Generic, band: Band | None, private: Buffers, changed: Buffers, sizes: Sizes
) -> StatementProfile:
    operands: list[Operand] = []
    arithmetic, repeats = 0, 1
    seen: set[Expr] = set()
    inner = changed | defined_in(generic.body)
    # A filter that leads to loops is taken to pick out rare cases.
    is_rare = len(generic.body) == 1 and isinstance(generic.body[0], If) and find(generic, For)
    for statement, around in walk(band.guard.then if band else generic.body):
        if (is_rare and around) or not isinstance(statement, Store | If):
            continue
        weight = trips(loop_indices(around), sizes)
        repeats = max(repeats, weight)
        if isinstance(statement, Store) and statement.indices and statement.buffer not in private:
            seen.add(statement.target)
            target = Operand.of(statement.target, generic.axes, weight, sizes)
            operands.append(replace(target, is_target=True))
        root = statement.value if isinstance(statement, Store) else statement.test
        may_pack = generic.serial and not around and accumulates_in_place(generic)
        unconditional = set(always_evaluated(root)) if may_pack else set()
        for value, is_operand in _split(root, generic, changed, seen):
            if not is_operand:
                arithmetic += weight * instructions(value)
            elif value.names.isdisjoint(private):
                is_hoisted = all(
                    isinstance(each, For) for each in around
                ) and value.names.isdisjoint(inner)
                operand = Operand.of(value, generic.axes, 1 if is_hoisted else weight, sizes)
                is_number = value.type not in (Type.BOOL, Type.INDEX)
                if is_number and value in unconditional and value.names.isdisjoint(changed):
                    operand = replace(operand, coordinates=coordinates_of(value, generic.axes))
                operands.append(operand)
    if sum(o.arithmetic > 0 and bool(o.coordinates) for o in operands) > _MAX_PACKED:
        operands = [replace(operand, coordinates=()) for operand in operands]
    traced = tuple(_through_scalars(operands, generic))
    return StatementProfile(generic, traced, arithmetic, repeats, band)


def _through_scalars(operands: list[Operand], generic: Generic) -> Iterator[Operand]:
    """Dataflow through scalars: a subscript read from one depends on the axes of its stores."""
    moves = {alloc.buffer: set[Index]() for alloc in find(generic.body, Alloc)}

    def axes_behind(value: Expr) -> list[Index]:
        behind = [axes for scalar, axes in moves.items() if scalar in value.names]
        return [axis for axis in generic.axes if any(axis in axes for axes in behind)]

    for store in (store for store, _ in walk(generic.body) if isinstance(store, Store)):
        if store.buffer in moves and not store.indices:
            own = (axis for axis in generic.axes if axis in store.value.names)
            moves[store.buffer].update(own, axes_behind(store.value))
    for operand in operands:
        accesses = tuple(
            replace(a, steps=a.steps | dict.fromkeys(axes_behind(a.element)))
            for a in operand.accesses
        )
        yield replace(
            operand, accesses=accesses, axes=operand.axes.union(axes_behind(operand.value))
        )


def _split(
    value: Expr, generic: Generic, changed: Buffers, seen: set[Expr]
) -> Iterator[tuple[Expr, bool]]:
    """Each operation of an expression with False, down to each of its operands with True."""
    if value in seen or value.is_name or not value.names:
        return
    seen.add(value)
    loads = find(value, Load)
    if loads and all(element.buffer.values for element in loads):
        return  # Unrolling makes a constant of it.
    reads_array = any(map(is_array, loads))
    is_reused = bool(generic.serial) and not value.names.issuperset(generic.axes)
    if reads_array and (_is_element(value) or (is_reused and value.names.isdisjoint(changed))):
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
    return isinstance(value, Load) or as_word(value) is not None
