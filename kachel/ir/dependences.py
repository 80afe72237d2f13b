"""Dependence analysis: whether two iterations can touch one element, and in which order.

It takes the nodes of a checked op and those of a kernel. Subscripts are compared as unbounded
integers, since one that grows until it wraps has left its buffer long before.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

from kachel.ir import expr as e
from kachel.ir.kernel import Alloc, Load, Store, always_evaluated, indices_of
from kachel.ir.nodes import Node, find, names_in, rewrite
from kachel.ir.presburger import Monomial, Polynomial, System, strip_locations
from kachel.ir.program import (
    Assign,
    Body,
    Buffer,
    Declare,
    If,
    NonZero,
    Read,
    Reduce,
    Require,
    Statement,
)

Facts = tuple[e.Expr, ...]
"""Tests that are known to hold."""

_MAX_FACTS = 48
_MAX_SYSTEMS = 600
_MAX_PAIRS = 100_000
_MAX_STRIDE = 2**31
"""With a larger factor, a subscript could wrap within a few iterations."""


class Access(NamedTuple):
    element: Read | Load
    is_write: bool
    facts: Facts
    """They hold wherever it happens."""

    @property
    def buffer(self) -> Buffer:
        return self.element.buffer

    @property
    def subscripts(self) -> tuple[e.Expr, ...]:
        element = self.element
        given = element.subscripts if isinstance(element, Read) else element.indices
        return tuple(map(strip_locations, given))


def variables_of(node: Node) -> tuple[e.Index, ...]:
    """Those that a statement or a reduction runs over."""
    if isinstance(node, Assign | Reduce):
        return node.axes
    return indices_of(node) if isinstance(node, Statement) else ()


def defined_in(tree: Any) -> set[Node]:
    """The index variables and buffers that some statements define."""
    made: set[Node] = set()
    for node in find(tree, Node):
        if axes := variables_of(node):
            made.update(axes, *[defined_in(axis.stop) for axis in axes])
        elif isinstance(node, Declare | Alloc):
            made.add(node.buffer)
    return made


def changed_in(tree: Any) -> set[Buffer]:
    return {
        node.target.buffer for node in find(tree, Statement) if isinstance(node, Assign | Store)
    }


def with_facts(body: Iterable[Statement], facts: Facts) -> Iterator[tuple[Statement, Facts]]:
    """Each statement of a block, with what is known throughout it."""
    for statement in body:
        changed = changed_in(statement)
        facts = tuple(fact for fact in facts if fact.names.isdisjoint(changed))
        yield statement, facts
        match statement:
            case Require(test):
                facts += (test,)
            case Assign((), Read(scalar, ()), None, value, e.TRUE) | Store(scalar, (), value):
                if not scalar.type.is_float and scalar not in value.names:
                    equal = e.Apply("eq", (statement.target, value), e.TRUE.type)
                    facts = (*facts[-_MAX_FACTS:], equal)


def accesses_in(body: Body, buffers: Collection[Buffer], facts: Facts = ()) -> list[Access]:
    """The reads and writes of some buffers, those in the bounds of ranges included."""
    found: dict[tuple[Node, bool], Facts] = {}

    def visit(node: Node, facts: Facts, is_write: bool = False) -> None:
        if node.is_name or node.names.isdisjoint(buffers):
            return
        if (before := found.get((node, is_write))) is not None:  # Keep what holds at both uses.
            facts = tuple(fact for fact in before if fact in facts)
        if facts != before:
            found[node, is_write] = facts
            for part in _evaluated(node, facts):
                visit(*part)

    for pair in with_facts(body, facts):
        visit(*pair)
    return [
        Access(node, is_write, facts)
        for (node, is_write), facts in found.items()
        if isinstance(node, Read | Load) and node.buffer in buffers
    ]


def _evaluated(node: Node, facts: Facts) -> Iterator[tuple[Node, Facts] | tuple[Node, Facts, bool]]:
    """The parts of a node, each with what holds where it runs, and True if it is written."""
    yield from ((axis.stop, facts) for axis in variables_of(node))
    match node:
        case Store():
            yield from ((node.value, facts), (node.target, facts, True))
        case Assign(_, target, _, value, test):
            yield from ((test, facts), (value, (*facts, test)), (target, (*facts, test), True))
        case Reduce(_, _, value, test, start):
            yield from ((start or e.ZERO, facts), (test, facts), (value, (*facts, test)))
        case e.Cond(test, then, otherwise):
            yield from (
                (test, facts),
                (then, (*facts, test)),
                (otherwise, (*facts, e.negate(test))),
            )
        case If(test, then, otherwise):
            yield test, facts
            yield from with_facts(then, (*facts, test))
            yield from with_facts(otherwise, (*facts, e.negate(test)))
        case _:
            yield from with_facts(vars(node).get("body", ()), facts)
            extents = node.buffer.children if isinstance(node, Declare | Alloc) else ()
            parts = (*node.children, *extents)
            yield from ((part, facts) for part in parts if not isinstance(part, Statement))


@dataclass
class Dependences:
    """Questions about the iterations of some loops around `body`."""

    axes: Sequence[e.Index]
    body: Body
    ascending: Collection[Buffer] = ()
    """Arrays that are taken never to decrease along their last axis."""
    asked: int = field(default=0, init=False)
    solved: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.varying = {*self.axes, *defined_in(self.body), *changed_in(self.body)}

    def crossed_by(self, one: Access, other: Access) -> list[e.Index]:
        """The axes in which two iterations can differ, and still meet through these accesses.

        Once one is known to be equal in both, it can pin down another: `y[i, j + shift[i]]`.
        """
        crossed, varying = list(self.axes), set(self.varying)
        while crossed:
            pinned = (axis for axis in crossed if _is_plainly_pinned(one, other, axis, varying))
            if not (axis := next(pinned, None)):
                if not self._meet(one, other, crossed, varying):
                    return []
                others = crossed if len(crossed) > 1 else ()
                pinned = (axis for axis in others if not self._meet(one, other, [axis], varying))
                if not (axis := next(pinned, None)):
                    break
            crossed.remove(axis)
            varying.remove(axis)
        return crossed

    def first_conflict(self, accesses: Sequence[Access]) -> tuple[Access, Access] | None:
        """A write, and an access by which another iteration may touch the same element."""
        distinct = {(a.buffer, a.subscripts, a.facts): a for a in sorted(accesses, key=_writes)}
        ordered = sorted(distinct.values(), key=_writes, reverse=True)
        for position, write in enumerate(filter(_writes, ordered)):
            for other in ordered[position:]:
                self.asked += 1
                if other.buffer is write.buffer and (
                    self.asked > _MAX_PAIRS or self.crossed_by(write, other)
                ):
                    return write, other
        return None

    def precedes(self, one: Access, other: Access) -> bool:
        """Whether an element that one touches can be touched by the other in a later iteration."""
        varying = set(self.varying)
        for axis in self.axes:
            is_pinned = _is_plainly_pinned(one, other, axis, varying)
            if not is_pinned and self._meet(one, other, [axis], varying, [("a", "b")]):
                return True
            varying.remove(axis)
        return False

    def _meet(
        self,
        one: Access,
        other: Access,
        axes: Sequence[e.Index],
        varying: set[Node],
        orders: Sequence[tuple[str, str]] = (("a", "b"), ("b", "a")),
    ) -> bool:
        """At two points that differ along some of `axes`. `one` is at a, and `other` at b."""
        self.solved += 1
        if self.solved > _MAX_SYSTEMS:
            return True
        system = System(varying)
        cases = (
            f"{system.value(axis, first) + system.value(axis.step)} <= {system.value(axis, second)}"
            for axis in axes
            for first, second in orders
        )
        system.clauses.append(" or ".join(cases))
        gaps = []
        for pair in zip(one.subscripts, other.subscripts, strict=True):
            here, there = map(_subscript, (system, system), pair, "ab")
            if all(abs(factor) <= _MAX_STRIDE for m, factor in here.terms + there.terms if m):
                gaps.append(here - there)
                system.clauses.append(f"{here - there} = 0")
                system.extremes.append(f"{-(2**62)} <= {here} <= {2**62}")
        for access, side in (one, "a"), (other, "b"):
            for each in self.axes:
                system.value(each, side)
            for fact in _relevant(access, self.axes):
                system.assume(fact, side)
            for part in (part for each in access.subscripts for part in always_evaluated(each)):
                if isinstance(part, NonZero):
                    system.clauses.append(f"{system.value(part, side)} != 0")
        self._order_offsets(system)
        for gap in gaps:
            _delinearise(system, gap)
        return system.has_solution()

    def _order_offsets(self, system: System) -> None:
        reads = [
            (value, [system.value(subscript, side) for subscript in node.subscripts], node.buffer)
            for (node, side), value in list(system.unknowns.items())
            if isinstance(node, Read) and node.buffer in self.ascending and not node.default
        ]
        for pair in combinations(reads, 2):
            for (low, here, buffer), (high, there, other) in (pair, pair[::-1]):
                if buffer is other:
                    apart = [f"{a} != {b}" for a, b in zip(here[:-1], there, strict=False)]
                    cases = (*apart, f"{here[-1]} > {there[-1]}", f"{low} <= {high}")
                    system.clauses.append(" or ".join(cases))


def stale_read(axes: Sequence[e.Index], point: Body, facts: Facts) -> tuple[Read, e.Index] | None:
    """A read of what another point of a statement writes, and an axis between the two.

    An update's read of its own element does not count, as updates apply in input order.
    """
    accesses = accesses_in(point, changed_in(point) - defined_in(point), facts) if axes else []
    points = Dependences(axes, point)
    for read in (access for access in accesses if not access.is_write):
        for write in (a for a in accesses if a.is_write and a.buffer is read.buffer):
            if read.subscripts != write.subscripts and (crossed := points.crossed_by(write, read)):
                assert isinstance(read.element, Read)
                return read.element, crossed[0]
    return None


def with_own_element(statement: Assign) -> Assign:
    """Reads of the element written get the target's very subscripts, by which stages know it."""
    target = statement.target
    element = Access(target, True, ()).subscripts
    own: dict[Node, Node] = {
        read: read.but(subscripts=target.subscripts)
        for read in find(statement, Read)
        if read.buffer is target.buffer and read.subscripts != target.subscripts
        if Access(read, False, ()).subscripts == element
    }
    return rewrite(statement, own.get) if own else statement


def _writes(access: Access) -> bool:
    return access.is_write


def _relevant(access: Access, axes: Iterable[e.Index]) -> list[e.Expr]:
    """The facts that share a name with an access, or with another fact that does."""
    names, found = {*names_in([*access.subscripts, *axes])}, dict[e.Expr, None]()
    for fact in access.facts[::-1] * 2:
        if not fact.names.isdisjoint(names):
            names |= fact.names
            found[fact] = None
    return list(found)


def _subscript(system: System, subscript: e.Expr, side: str) -> Polynomial:
    """A fixed sum of full 64-bit values, such as `2 * a`, can wrap to a small number."""
    terms = e.terms_of(subscript)[0]
    fixed = (
        t for t in terms if t[0].names.isdisjoint(system.varying) and len(e.factors_of(t[0])) < 2
    )
    wide = e.linear([term for term in fixed if e.span_of(term[0])[1] > 2**62])
    if max(map(abs, wide.interval)) < 2**63 + 2**62:
        return system.unwrapped(subscript, side)
    return system.unwrapped(subscript - wide, side) + system.value(wide)


def _is_plainly_pinned(one: Access, other: Access, axis: e.Index, varying: set[Node]) -> bool:
    """The cheap test: on some axis, the subscripts are apart, or differ by less than a step."""
    for pair in zip(one.subscripts, other.subscripts, strict=True):
        (factor, fixed, low, high), theirs = (_parts(each, axis, varying) for each in pair)
        least, most = (fixed - theirs[1]).interval
        least, most = least + low - theirs[3], most + high - theirs[2]
        if factor == theirs[0] and max(abs(factor), -least, most) <= 2**62:
            if 0 < max(-least, most) + 1 <= abs(factor) <= _MAX_STRIDE:
                return True
            if not factor and not least <= 0 <= most:
                return True
    return False


def _parts(subscript: e.Expr, axis: e.Index, varying: set[Node]) -> tuple[int, e.Expr, int, int]:
    """The factor of `axis` and of the members of its tile, the fixed part, and the rest's range."""
    terms, offset = e.terms_of(subscript)
    factor = dict(terms).get(axis, 0)
    moving = {term: f for term, f in terms if not term.names.isdisjoint(varying)}
    fixed = e.linear([item for item in terms if item[0] not in moving], offset)
    tiles = [axis]
    for term in sorted(moving, key=lambda term: term.depth):
        if isinstance(term, e.Index) and moving[term] == factor and term.stop is tiles[-1].length:
            tiles.append(term)
    rest = e.linear([item for item in moving.items() if item[0] not in tiles])
    return factor, fixed, *rest.interval


def _delinearise(system: System, gap: Polynomial) -> None:
    """Add what is known of each product of a size and a variable, as in `y[i * S + j]`.

    A multiple of `S` is 0 or at least `S` in size, and `S * i` has `S` times the bounds of `i`.
    """
    scales: dict[Monomial, Polynomial] = {}
    for monomial, factor in gap.terms:
        if moving := tuple(name for name in monomial if name[0] != "s"):
            fixed = tuple(name for name in monomial if name[0] == "s")
            scales[moving] = scales.get(moving, Polynomial()) + Polynomial(((fixed, factor),))
    multiples: dict[Polynomial, Polynomial] = {}
    for moving, scale in scales.items():
        if not scale.is_constant:
            common = math.gcd(*(f for _, f in scale.terms)) * (1 if scale.terms[-1][1] > 0 else -1)
            unit = Polynomial(tuple((m, factor // common) for m, factor in scale.terms))
            multiples[unit] = multiples.get(unit, Polynomial()) + Polynomial(((moving, common),))
    for unit, count in multiples.items():
        system.scale_bounds(unit, (moving for moving, _ in count.terms))
    counts = dict.fromkeys(multiples.items())
    for size in sorted({name for m, _ in gap.terms if len(m) > 1 for name in m if name[0] == "s"}):
        count = Polynomial.of((_without(m, size), f) for m, f in gap.terms if size in m)
        counts[Polynomial((((size,), 1),)), count] = None
    for unit, count in counts:
        system.bound_multiple(unit, count)


def _without(monomial: Monomial, name: str) -> Monomial:
    at = monomial.index(name)
    return monomial[:at] + monomial[at + 1 :]
