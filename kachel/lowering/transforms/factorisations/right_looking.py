"""Blocks a loop whose steps each update all that later steps will use."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from kachel.ir.bounds import is_exact
from kachel.ir.dependences import Access, accesses_in, changed_in, defined_in
from kachel.ir.expr import ONE, TRUE, ZERO, Apply, Expr, Index, all_of, apply, maximum, within
from kachel.ir.kernel import Alloc, Check, Generic, Kind, Load, Store, pointwise, put
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute
from kachel.ir.program import Body, Buffer, If, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.footprints import Subrange, hull
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.transforms.factorisations.steps import (
    Steps,
    changing_operands,
    distributed,
    is_in_bounds,
    may_meet,
)


def with_updates_delayed(body: Body, steps: Steps, suffix: str) -> Body | None:
    """The updates of a block are saved, and applied together. Each element gets them in order.

    Before:  for k in N: ...;  A[i, j] -= u[i] * v[j] for i, j > k
    After:   for ks in tiles(N):
                 for k in ks: ...;  us[k], vs[k] = u, v;  bring row and column k + 1 up to date
                 A[i, j] -= us[k, i] * vs[k, j] for i, j past those, k in ks
    """
    pieces = tuple(new for statement in body for new in _boxed(statement, suffix))
    generics = [each for each in pieces if isinstance(each, Generic) and not each.serial]
    largest = max(generics, key=lambda each: trips(each.axes), default=None)
    if not (largest and (update := _update_in(largest, pieces, steps, suffix))):
        return None
    at = pieces.index(largest)
    others = (*pieces[:at], *update.savings, *pieces[at + 1 :])
    touched = accesses_in(others, [update.target.buffer])
    # Steps may also use the first row or column that they update, which then cannot wait.
    for lag in 0, 1:
        if not any(update.may_delay(access, lag) for access in touched):
            break
    else:
        return None
    step, done = steps.step, steps.step - steps.first
    at_once = update.on_rim(step, Subrange(done, ONE)) if lag else ()
    catch_up = update.on_rim(step + lag, Subrange(ZERO, done + 1))
    inside = (*pieces[:at], *update.savings, *at_once, *pieces[at + 1 :], *catch_up)
    length = steps.first.length
    rest = update.on(update.box(steps.first + length + lag), Subrange(ZERO, length))
    histories = tuple(Alloc(store.buffer) for store in find(update.savings, Store))
    return steps.loops(histories, inside, (rest,))


def _boxed(statement: Statement, suffix: str) -> Body:
    """A `parallel` loop over rows as generics. A triangle becomes a box with a guard."""
    if not isinstance(statement, Parallel) or statement.accumulated:
        return (statement,)
    row, *others = statement.indices
    pieces = None if others or row.step is not ONE else distributed(row, statement.body, suffix)

    def over_box(piece: Statement) -> Statement:
        if not isinstance(piece, Generic):
            return piece
        for axis in (axis for axis in piece.axes[1:] if row in axis.stop.names):
            whole = axis.but(stop=hull(axis.stop, [row])[1])
            piece = substitute(piece, {axis: whole})
            piece = piece.but(body=(If(apply("lt", whole, axis.stop), piece.body),))
        return piece

    return tuple(map(over_box, pieces)) if pieces else (statement,)


@dataclass(frozen=True)
class _Update:
    """An update of a shrinking box, in coordinates that do not move with the steps."""

    steps: Steps
    ranges: dict[Index, Subrange]
    """Those of its coordinates, in terms of the step."""
    guard: Expr
    target: Load
    value: Expr
    """For the step at `steps.offset` in its block."""
    savings: Body
    """They save the operands of the current step."""
    line: int

    def box(self, step: Expr) -> dict[Index, Subrange]:
        move = {self.steps.step: step}
        return {a: Subrange(*substitute(tuple(part), move)) for a, part in self.ranges.items()}

    def may_delay(self, access: Access, lag: int) -> bool:
        """Whether an access may find an element whose updates are waiting."""
        box = self.box(self.steps.step + lag).items()
        inside = (within(axis, part.start, part.stop) for axis, part in box)
        return may_meet(access, Access(self.target, True, (self.guard,)), *inside)

    def on(self, box: dict[Index, Subrange], terms: Subrange) -> Statement:
        """The updates of some steps of the block, on a box."""
        parts = {**box, self.steps.offset: terms}
        axes = {
            a: Index(f"{a.name}.due", p.length) for a, p in parts.items() if p.length is not ONE
        }
        moves = {axis: part.start + axes.get(axis, ZERO) for axis, part in parts.items()}
        store = substitute(put(self.target, self.value), moves)
        guard = substitute(self.guard, moves)
        body = (store,) if guard is TRUE else (If(guard, (store,)),)
        kinds = tuple(Kind.PARALLEL if axis in box else Kind.ORDERED for axis in axes)
        return Generic(tuple(axes.values()), kinds, body, self.line) if axes else body[0]

    def on_rim(self, step: Expr, terms: Subrange) -> Body:
        """The same, on what the box of a step has and that of the next has not."""
        box, result = self.box(step), []
        for axis, later in self.box(step + 1).items():
            if (now := box[axis]) != later:
                line = Subrange(now.stop - 1 if now.start is later.start else now.start, ONE)
                result.append(
                    If(apply("lt", ZERO, now.length), (self.on({**box, axis: line}, terms),))
                )
                box[axis] = later
        return tuple(result)


def _update_in(generic: Generic, body: Body, steps: Steps, suffix: str) -> _Update | None:
    match generic.body:
        case (Store() as store,):
            guard: Expr = TRUE
        case (If(guard, (Store() as store,), ()),) if not find(guard, Load):
            pass
        case _:
            return None
    axes, step, inner = generic.axes, steps.step, defined_in(body)
    slopes = [steps.slope(axis.stop) for axis in axes]
    is_known = not any(isinstance(name, Buffer) for name in names_in(axes))
    if -1 not in slopes or not {0, -1}.issuperset(slopes) or not is_known or find(store, Check):
        return None
    if (
        store.buffer in inner
        or find(store.indices, Load)
        or store.target not in find(store.value, Load)
    ):
        return None
    own = {a: Index(f"{a.name}.{suffix}", substitute(a.stop, {step: ZERO})) for a in axes}
    for starts in product(*((step, ZERO) if slope else (ZERO,) for slope in slopes)):
        moves = {axis: own[axis] - start for axis, start in zip(axes, starts, strict=True)}
        target, test = substitute((store.target, guard), moves)
        if step not in target.names and (fixed := _without(step, test)):
            test = fixed
            break
    else:
        return None
    assert isinstance(target, Load)

    varying = (changed_in(body) | inner).difference(axes)
    operands = list(dict.fromkeys(changing_operands(store.value, store.target, axes, varying)))
    if any(
        part.names.issuperset(axes) or part.type in (Type.INDEX, Type.BOOL) for part in operands
    ):
        return None
    if guard is not TRUE and not is_in_bounds(store):
        return None
    saved: dict[Node, Node] = {store.target: store.target}
    savings = []
    for number, operand in enumerate(operands):
        used = [axis for axis in axes if axis in operand.names]
        shape = (steps.first.step, *(maximum(own[axis].stop, 0) for axis in used))
        history = Buffer(f"{store.buffer.label}_saved.{suffix}.{number}", operand.type, shape)
        at = (step - steps.first, *(axis + starts[axes.index(axis)] for axis in used))
        saved[operand] = Load(history, at)
        savings.append(pointwise(used, Store(history, at, operand), generic.line))
    value = steps.at(substitute(rewrite(store.value, saved.get), moves), steps.offset)
    ranges = {own[a]: Subrange(start, a.stop) for a, start in zip(axes, starts, strict=True)}
    runs = all_of(apply("lt", ZERO, axis.stop) for axis in axes)
    return _Update(steps, ranges, test, target, value, (If(runs, tuple(savings)),), generic.line)


def _without(step: Index, test: Expr) -> Expr | None:
    """A comparison in which the step cancels."""
    if isinstance(test, Apply) and test.op in ("lt", "le") and test.args[0].type is Type.INDEX:
        gap = test.args[1] - test.args[0]
        test = apply(test.op, ZERO, gap) if is_exact(gap) else test
    return None if step in test.names else test
