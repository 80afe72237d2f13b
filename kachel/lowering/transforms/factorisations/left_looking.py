"""Blocks a loop whose steps reduce over the results of all earlier steps."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from kachel.ir.dependences import Access, accesses_in, defined_in
from kachel.ir.expr import ZERO, Expr, Index, apply, maximum
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kind,
    Load,
    Store,
    pointwise,
    put,
    update_of,
    written,
)
from kachel.ir.nodes import Node, find, names_in, replaced, substitute
from kachel.ir.program import Body, Buffer, Statement
from kachel.lowering.analysis.contractions import only_store
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.transforms.factorisations.steps import Steps, is_in_bounds, may_meet
from kachel.lowering.transforms.subranges import restricted


def with_prefixes_ahead(body: Body, steps: Steps, suffix: str) -> Body | None:
    """The terms from earlier blocks are taken for all steps of a block at once.

    Before:  for i in N: s[c] = sum(L[i, k] * x[k, c] for k in i);  x[i, c] = ...
    After:   for is in tiles(N): ahead[i, c] = sum(... for k in is.start) for i in is
                 for i in is: s[c] = ahead[i, c] + sum(... for k in range(is.start, i));  ...
    """
    ahead: list[Statement] = []
    inside: list[Statement] = []
    for position, statement in enumerate(body):
        prefix = _prefix_at(position, body, steps, f"{suffix}.{position}")
        before, own = prefix.split() if prefix else ((), (statement,))
        ahead += before
        inside += own
    return steps.loops(tuple(ahead), tuple(inside)) if ahead else None


@dataclass(frozen=True)
class _Prefix:
    """A reduction with one more term in each step, and how to run it for a whole block."""

    generic: Generic
    store: Store
    start: Expr
    """The value of its target before it runs."""
    steps: Steps
    suffix: str
    is_reversed: bool
    """Whether the new term is the first, as in a back substitution."""
    shifts: tuple[int, ...]
    """For each parallel axis, 1 if its range starts later in each step, and else 0."""

    @property
    def axes(self) -> tuple[Index, ...]:
        """The steps of a block, then the generic's axes with their ranges in the first of those."""
        steps, suffix = self.steps, self.suffix
        old = (*self.generic.parallel, *self.generic.serial)
        own = (Index(f"{axis.name}.{suffix}", steps.at(axis.stop, ZERO)) for axis in old)
        return steps.offset.but(name=f"step.{suffix}.ahead"), *own

    def for_block(self, value: Expr) -> Expr:
        (offset, *results, term), (old_term,) = self.axes, self.generic.serial
        shifted = zip(self.generic.parallel, results, self.shifts, strict=True)
        moves = {old: new - offset * shift for old, new, shift in shifted}
        last = self.steps.at(old_term.stop, offset) - 1
        moves[old_term] = last - term if self.is_reversed else term
        return substitute(value, {**moves, self.steps.step: self.steps.first + offset})

    @property
    def factors(self) -> list[Load]:
        return [
            element for element in find(self.store.value, Load) if element is not self.store.target
        ]

    def shared(self) -> int:
        """How many of its elements serve all steps of a block."""
        offset, *_, term = self.axes
        elements = arrays_in([self.for_block(element) for element in self.factors])
        return sum(offset not in element.names and term in element.names for element in elements)

    def is_legal(self, body: Body, position: int) -> bool:
        """Whether what is read ahead of a block is still there when a step would have read it."""
        steps, (offset, *results, _) = self.steps, self.axes
        early = [self.for_block(element) for element in self.factors]
        starts = find(self.for_block(self.start), Load)
        is_own = (
            may_meet(Access(e, False, ()), Access(self.store.target, True, ()))
            for e in self.factors
        )
        if not is_in_bounds([*early, *starts]) or any(is_own):
            return False
        is_used = [
            apply("le", offset * n, axis) for axis, n in zip(results, self.shifts, strict=True)
        ]
        for at, statement in enumerate(body):
            is_sooner = apply("le" if at < position else "lt", steps.offset, offset)
            accesses = accesses_in(steps.at((statement,), steps.offset), written([statement]))
            for write, element in product(
                (a for a in accesses if a.is_write), find([early, starts], Load)
            ):
                if may_meet(Access(element, False, ()), write, is_sooner, *is_used):
                    return False
        return True

    def split(self) -> tuple[Body, Body]:
        """What runs before a block, and what is left for each step."""
        generic, target, (*axes, term) = self.generic, self.store.target, self.axes
        shape = tuple(maximum(axis.stop, 0) for axis in axes)
        buffer = Buffer(f"{target.buffer.label}_ahead.{self.suffix}", target.type, shape)
        done = self.steps.step - self.steps.first
        shifted = zip(generic.parallel, self.shifts, strict=True)
        own = Load(buffer, (done, *(axis + done * shift for axis, shift in shifted)))
        update = put(own, replaced(self.store.value, target, own))
        total, (old_term,) = Load(buffer, tuple(axes)), generic.serial
        kinds = (*[Kind.PARALLEL] * len(axes), generic.kinds[generic.axes.index(old_term)])
        before = (
            Alloc(buffer),
            pointwise(axes, put(total, self.for_block(self.start)), generic.line),
            Generic(
                (*axes, term), kinds, (put(total, self.for_block(update.value)),), generic.line
            ),
        )
        old = maximum(term.stop, 0)
        recent = Subrange(ZERO if self.is_reversed else old, old_term.stop - old)
        rest = restricted(generic.but(body=(update,)), {old_term: recent})
        return before, (rest, pointwise(generic.parallel, put(target, own), generic.line))


def _prefix_at(position: int, body: Body, steps: Steps, suffix: str) -> _Prefix | None:
    generic = body[position]
    if not (isinstance(generic, Generic) and len(generic.serial) == 1):
        return None
    store, (term,) = only_store(generic), generic.serial
    if (
        not (store and update_of(store))
        or steps.slope(term.stop) != 1
        or term in store.target.names
    ):
        return None
    slopes = [steps.slope(axis.stop) for axis in generic.parallel]
    is_known = not any(isinstance(name, Buffer) for name in names_in(generic.axes))
    start = _start_of(store.target, body[:position], defined_in(body))
    if not (start and is_known and {0, -1}.issuperset(slopes)) or find((store, start), Check):
        return None
    directions = (False,) if Kind.ORDERED in generic.kinds else (False, True)
    shifts = product(*((0, 1) if slope else (0,) for slope in slopes))
    ways = (
        _Prefix(generic, store, start, steps, suffix, *way) for way in product(directions, shifts)
    )
    best = max(ways, key=_Prefix.shared)
    inner = defined_in(body).difference(generic.axes)
    is_outer = names_in([*best.factors, start]).isdisjoint(inner)
    return best if is_outer and best.shared() and best.is_legal(body, position) else None


def _start_of(target: Load, earlier: Body, inner: set[Node]) -> Expr | None:
    """An accumulator's first value: itself, or for one of the loop's own what was last stored."""
    if target.buffer not in inner:
        return target
    last = next((each for each in reversed(earlier) if target.buffer in written([each])), None)
    store, axes = (only_store(last), last.axes) if isinstance(last, Generic) else (last, ())
    if not (isinstance(store, Store) and store.indices == axes):
        return None
    pairs = zip(axes, target.buffer.shape, strict=True)
    is_whole = all(maximum(axis.stop, 0) is maximum(extent, 0) for axis, extent in pairs)
    return (
        substitute(store.value, dict(zip(axes, target.indices, strict=True))) if is_whole else None
    )
