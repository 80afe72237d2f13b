"""Translates the statements of a checked op to those of a kernel.

Each statement becomes a `linalg.generic`, and each reduction that can be hoisted becomes another:

    y[m, n] = max(sum(x[m, k] * w[k, n] for k in K), 0)

    sum[m, n] = 0;  sum[m, n] = fma(x[m, k], w[k, n], sum[m, n]);  y[m, n] = max(sum[m, n], 0)

The others, such as those under a condition or over a data-dependent range, stay loops in the body.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from kachel.errors import CompileError, Fault, Where
from kachel.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Cond,
    Const,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    cond,
    map_operands,
    span_of,
)
from kachel.ir.kernel import Alloc, Generic, Kind, Load, Store, loops, pointwise
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Parallel,
    Read,
    Reduce,
    Require,
    Statement,
)
from kachel.lowering.analysis.dependences import parallel_axes
from kachel.lowering.emit import storage
from kachel.lowering.emit.elements import Elements
from kachel.lowering.emit.expansion import sharing_scalars
from kachel.lowering.emit.hoisting import hoisted
from kachel.lowering.emit.nested_reductions import Hoisted, in_blocks, inner_reductions, normalised
from kachel.lowering.emit.reductions import (
    as_updates,
    find_position,
    has_loops,
    new_value,
)
from kachel.lowering.emit.rounding import round_once
from kachel.lowering.emit.triangles import over_box


def _is_empty(axes: tuple[Index, ...]) -> bool:
    return any(axis.stop.interval[1] <= 0 for axis in axes)


def _is_too_large(buffer: Buffer) -> bool:
    """Whether no MLIR type can describe it. Extents that vary are tested at allocation."""
    return math.prod(max(1, span_of(extent)[0]) for extent in buffer.shape) >= 2**62


def _as_statement(loop: Parallel) -> Assign | None:
    """A loop around one statement, unless only the loop shows that its iterations are apart."""
    match loop:
        case Parallel(indices, (Assign() as only,), ()) if all(i.step is ONE for i in indices):
            merged = only.but(axes=indices + only.axes)
            is_segmented = any(find(axis.stop, Read) for axis in only.axes)
            return None if is_segmented and not parallel_axes(merged) >= set(indices) else merged
    return None


class Emitter:
    def __init__(self) -> None:
        self.elements = Elements(self.value)
        self.places: dict[str, Where] = {}
        self.out: list[Statement] = []
        self.done: dict[Expr, Expr] = {}
        """The translations that are still valid here, for common subexpressions."""
        self.indices: dict[Index, Index] = {}
        self.nested = False
        """Whether this is inside a generic, where there can be no other."""
        self.in_parallel = False
        self.where: Where

    # Statements

    def block(self, body: Body) -> Body:
        with self.scope() as out:
            self.statements(body)
        return tuple(out)

    @contextmanager
    def scope(self, nested: bool = False) -> Iterator[list[Statement]]:
        saved = self.out, self.done, self.nested
        self.out, self.done, self.nested = [], dict(self.done), self.nested or nested
        yield self.out
        self.out, self.done, self.nested = saved

    def statements(self, body: Body) -> None:
        for position, statement in enumerate(body):
            self.done = {}
            self.where = getattr(statement, "where", None) or self.where
            if isinstance(statement, Require):
                fault = Fault(ValueError, statement.where, statement.message)
                test = self.elements.check(self.value(self.hoist(statement.test)), fault)
                self.out.append(If(test, self.block(body[position + 1 :])))
                break
            if widened := round_once(statement, self.elements.fresh, self.where, self.in_parallel):
                self.statements(widened)
            else:
                self.statement(statement)
        self.done = {}

    def statement(self, statement: Statement) -> None:
        match statement:
            case Declare(buffer, fill):
                self.declare(buffer, fill)
            case Assign() if not _is_empty(statement.axes):
                self.assign(statement, Kind.ORDERED)
            case If(test, then, otherwise):
                test = self.value(self.hoist(test))
                if isinstance(test, Const):
                    self.out += self.block(then if test.value else otherwise)
                else:
                    self.out.append(If(test, self.block(then), self.block(otherwise)))
            case For(index, body, running, is_reduction) if not _is_empty((index,)):
                flag = running and self.elements.buffer(running)
                self.out.append(For(self.index(index), self.block(body), flag, is_reduction))
            case Parallel() if merged := _as_statement(statement):
                self.statements((merged,))
            case Parallel(indices) if not _is_empty(indices):
                self.parallel(statement)

    def parallel(self, loop: Parallel) -> None:
        line = next((assign.where.line for assign in find(loop.body, Assign)), 0)
        shared = tuple(
            (self.elements.buffer(b), storage.operation(op, b.type)) for b, op in loop.accumulated
        )
        outer, self.in_parallel = self.in_parallel, True
        indices = tuple(map(self.index, loop.indices))
        result = Parallel(indices, self.block(loop.body), shared, line)
        self.out += sharing_scalars(result)
        self.in_parallel = outer

    def declare(self, buffer: Buffer, fill: Expr) -> None:
        target = self.elements.declare(buffer)
        if _is_too_large(target):
            raise CompileError.at(self.where, f"{target.label} has 2**62 elements or more")
        self.places[target.name] = self.where
        if target.role == "local":
            self.out.append(Alloc(target))
        axes = tuple(Index(self.elements.fresh(f"d{n}"), e) for n, e in enumerate(target.shape))
        if not _is_empty(axes):
            store = Store(target, axes, cast(self.value(self.hoist(fill)), target.type))
            line = self.where.line
            self.out += loops(axes, (store,)) if self.nested else [pointwise(axes, store, line)]

    def assign(self, statement: Assign, serial: Kind) -> None:
        """`serial` is the kind of the axes along which the statement may hit one element twice."""
        if not self.nested and serial is Kind.ORDERED:
            statement = over_box(statement)
        axes = statement.axes
        if any(self.nested or not axis.stop.names.isdisjoint(axes) for axis in axes):
            self.outer_loop(statement, serial)
            return
        parallel = parallel_axes(statement)
        repeating = tuple(axis for axis in axes if axis not in parallel)
        if statement.condition is TRUE or serial is Kind.ORDERED:
            target, condition = statement.target.buffer, statement.condition
            value = self.hoist(statement.value, axes, repeating, target, condition)
            statement = statement.but(value=value)
        indices = tuple(map(self.index, axes))
        with self.scope(nested=bool(axes)) as body:
            self.store(statement)
        kinds = tuple(Kind.PARALLEL if axis in parallel else serial for axis in axes)
        self.out += [Generic(indices, kinds, tuple(body), self.where.line)] if axes else body

    def outer_loop(self, statement: Assign, serial: Kind) -> None:
        """Emit the first axis as an explicit loop around the others."""
        first, index = statement.axes[0], self.index(statement.axes[0])
        with self.scope() as body:
            self.assign(statement.but(axes=statement.axes[1:]), serial)
        if not self.nested and first in parallel_axes(statement):
            self.out.append(Parallel((index,), tuple(body)))
        else:
            self.out.append(For(index, tuple(body), is_reduction=serial is Kind.REDUCTION))

    @contextmanager
    def guarded(self, test: Expr) -> Iterator[None]:
        with self.scope() as body:
            yield
        self.out += body if test is TRUE else [If(test, tuple(body))]

    def store(self, statement: Assign) -> None:
        with self.guarded(self.value(statement.condition)):
            value, read = new_value(statement), statement.target
            target, in_range = self.elements.locate(read)
            with self.guarded(in_range):
                self.done[read] = self.elements.loaded(read, target)
                result = self.value(cast(value, read.buffer.type))
                self.out.append(Store(target.buffer, target.indices, cast(result, target.type)))

    # Expressions

    def hoist(
        self,
        value: Expr,
        axes: tuple[Index, ...] = (),
        serial: tuple[Index, ...] = (),
        target: Buffer | None = None,
        condition: Expr = TRUE,
    ) -> Expr:
        """Compute reductions beforehand, into buffers over `axes`. See `hoisted`."""
        parts = [] if self.nested else list(hoisted(value, axes, serial, target, condition))
        return rewrite(value, self.results_of(parts, axes).get) if parts else value

    def results_of(self, parts: Hoisted, axes: tuple[Index, ...]) -> dict[Node, Expr]:
        results: dict[Node, Expr] = {}
        for part, boxed in parts:
            # It must raise nothing if the statement has no points.
            runs = all_of(apply("lt", ZERO, a.stop) for a in axes if a not in part.names)
            needed = boxed.but(condition=cond(runs, boxed.condition, FALSE))
            results[part] = self.reduce(needed, tuple(a for a in axes if a in part.names))
        return results

    def reduce(self, node: Reduce, axes: tuple[Index, ...]) -> Expr:
        """Emit a reduction for each point of `axes`. The result is still to be translated."""
        node = normalised(node)
        if inner := [] if self.nested else inner_reductions(node, axes):
            if blocked := in_blocks(node, axes, inner, self.elements.fresh, self.where):
                self.statements(blocked[0])
                return blocked[1]
            node = rewrite(node, self.results_of(inner, (*axes, *node.axes)).get)
        if node.op.startswith("arg"):
            return find_position(node, lambda part: self.reduce(part, axes))
        for axis in axes:
            self.index(axis)
        declare, update = as_updates(node, axes, self.elements.fresh, self.where)
        self.declare(declare.buffer, declare.fill)
        if not _is_empty(node.axes):
            self.assign(update, Kind.REDUCTION)
        return cast(update.target, node.type)

    def index(self, index: Index) -> Index:
        """Translate a variable where its loop begins, which is when its range is evaluated."""
        self.indices[index] = Index(index.name, self.value(index.stop), index.step)
        self.done.pop(index, None)
        return self.indices[index]

    def value(self, node: Expr) -> Expr:
        """Translate an expression, emitting first whatever loops it needs."""
        if node not in self.done:
            self.done[node] = self.translate(node)
        return self.done[node]

    def translate(self, node: Expr) -> Expr:
        match node:
            case Index():
                return self.indices.get(node, node)
            case Reduce():
                with self.scope(nested=True) as body:
                    result = self.reduce(node, ())
                self.out += body
                return self.value(result)
            case Block(body, result):
                done, where = self.done, self.where
                with self.scope(nested=True) as out:
                    self.statements(body)
                    result = self.value(result)
                self.done, self.where = done, where
                return self.phi(TRUE, [out], [result])
            case Cond(test, then, otherwise) if has_loops(node):
                return self.branch(self.value(test), then, otherwise)
            case Read() if node.default and has_loops(node.default):
                inside = node.is_inside
                element = cast(node.but(default=None), node.type)
                return self.branch(self.value(inside), element, node.default)
        return self.elements.translate(node) or map_operands(node, self.value)

    def branch(self, test: Expr, *choices: Expr) -> Expr:
        arms, values = [], []
        for choice in choices:
            with self.scope() as body:
                values.append(self.value(choice))
            arms.append(body)
        return self.phi(test, arms, values) if any(arms) else Cond(test, *values)

    def phi(self, test: Expr, arms: list[list[Statement]], values: list[Expr]) -> Expr:
        """Emit an `If` of one or two arms, and pass their values out through a new scalar."""
        result = Buffer(self.elements.fresh("value"), values[0].type, ())
        bodies = ((*arm, Store(result, (), v)) for arm, v in zip(arms, values, strict=True))
        self.out += [Alloc(result), If(test, *bodies)]
        return Load(result)
