"""From a checked op and the shapes of its arguments to the `tile` stage.

Each statement becomes a `linalg.generic`. A reduction that can be gets one of its own:

    y[m, n] = max(sum(x[m, k] * w[k, n] for k in K), 0)

    sum[m, n] = 0;  sum[m, n] = fma(x[m, k], w[k, n], sum[m, n]);  y[m, n] = max(sum[m, n], 0)

The others, such as those under a condition or over a range that is data, are loops in the body.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kachel.dialect.access import determined
from kachel.dialect.elements import Elements, stored, subscript_bounds
from kachel.dialect.kernel import (
    Alloc,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    TileSize,
    always_evaluated,
    loops,
    pointwise,
)
from kachel.dialect.reductions import as_updates, find_position
from kachel.dialect.rounding import round_once
from kachel.dialect.variant import Variant
from kachel.dsl.errors import CompileError, Fault, Where
from kachel.dsl.expr import (
    ONE,
    TRUE,
    Apply,
    Cond,
    Const,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    known,
    within,
)
from kachel.dsl.nodes import Node, find, map_children, names_in, rewrite, substitute
from kachel.dsl.program import (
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
    Tile,
)


@dataclass(frozen=True)
class Emitted:
    kernel: Kernel
    faults: tuple[Fault, ...]
    places: dict[str, Where]
    """Where each buffer and tile is declared, by name."""


def emit(variant: Variant) -> Emitted:
    program, values = variant.program, dict(variant.values)
    arguments = {
        buffer: buffer.but(shape=layout.shape, strides=layout.strides)
        for buffer, layout in zip(program.inputs + program.outputs, variant.layouts, strict=True)
    }
    fills = zip(program.outputs, program.fills, strict=True)
    body = (*(Declare(buffer, fill, program.where) for buffer, fill in fills), *program.body)
    emitter = _Emitter()
    body = emitter.block(substitute(body, {**values, **arguments}))
    kernel = Kernel(
        program.name,
        tuple(map(stored, arguments.values())),
        variant.params,
        frozenset(stored(buffer) for buffer in arguments.values() if buffer.name in variant.bound),
        tuple(_tile_size(tile, variant) for tile in program.tiles),
        body,
    )
    places = {**emitter.places, **{tile.size.name: tile.where for tile in program.tiles}}
    return Emitted(kernel, tuple(emitter.elements.faults), places)


def _tile_size(tile: Tile, variant: Variant) -> TileSize:
    def number(value: Expr, word: str) -> int:
        result = known(substitute(value, dict(variant.values)))
        if result is None or not 0 < result <= 2**40:
            raise CompileError.at(tile.where, f"{word}= must be positive, and cannot be dynamic")
        return result

    align, pinned = number(tile.align, "align"), tile.pinned and number(tile.pinned, "size")
    if pinned and pinned % align:
        raise CompileError.at(tile.where, f"size={pinned} is not a multiple of align={align}")
    return TileSize(tile.size, align, pinned)


def _is_empty(axes: tuple[Index, ...]) -> bool:
    return any(axis.stop.interval[1] <= 0 for axis in axes)


def _has_loops(value: Expr) -> bool:
    return any(isinstance(part, Reduce | Block) for part in find(value, Expr))


class _Emitter:
    def __init__(self) -> None:
        self.elements = Elements(self.value)
        self.places: dict[str, Where] = {}
        self.out: list[Statement] = []
        self.done: dict[Node, Node] = {}
        self.indices: dict[Index, Index] = {}
        self.nested = False
        """Whether this is inside a generic, where there can be no other."""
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
                test = self.elements.check(self.value(self.hoist(statement.test, (), ())), fault)
                self.out.append(If(test, self.block(body[position + 1 :])))
                break
            if widened := round_once(statement, self.elements.fresh, self.where):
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
                test = self.value(self.hoist(test, (), ()))
                if isinstance(test, Const):
                    self.out += self.block(then if test.value else otherwise)
                else:
                    self.out.append(If(test, self.block(then), self.block(otherwise)))
            case For(index, body, running) if not _is_empty((index,)):
                flag = running and self.elements.buffer(running)
                self.out.append(For(self.index(index), self.block(body), flag))
            case Parallel(indices, (Assign() as only,), ()) if all(i.step is ONE for i in indices):
                self.statements((only.but(axes=indices + only.axes),))
            case Parallel(indices, body, accumulated) if not _is_empty(indices):
                line = next((a.where.line for a in find(body, Assign)), 0)
                shared = tuple((self.elements.buffer(buffer), op) for buffer, op in accumulated)
                self.out.append(
                    Parallel(tuple(map(self.index, indices)), self.block(body), shared, line)
                )

    def declare(self, buffer: Buffer, fill: Expr) -> None:
        target = self.elements.declare(buffer)
        self.places[target.name] = self.where
        if target.role == "local":
            self.out.append(Alloc(target))
        axes = tuple(Index(self.elements.fresh(f"d{n}"), e) for n, e in enumerate(target.shape))
        if not _is_empty(axes):
            store = Store(target, axes, cast(self.value(self.hoist(fill, (), ())), target.type))
            line = self.where.line
            self.out += loops(axes, (store,)) if self.nested else [pointwise(axes, store, line)]

    def assign(self, statement: Assign, serial: Kind) -> None:
        """`serial` is the kind of the axes along which the statement may hit one element twice."""
        axes = statement.axes
        if any(self.nested or not axis.stop.names.isdisjoint(axes) for axis in axes):
            self.peel(statement, serial)
            return
        parallel = determined(statement.target.subscripts, axes)
        if statement.condition is TRUE:
            independent = tuple(axis for axis in axes if axis in parallel)
            forbidden = [axis for axis in axes if axis not in parallel]
            changing = [statement.target.buffer] if forbidden else []
            value = self.hoist(statement.value, independent, (*forbidden, *changing))
            statement = statement.but(value=value)
        indices = tuple(map(self.index, axes))
        with self.scope(nested=bool(axes)) as body:
            self.guarded(self.value(statement.condition), lambda: self.store(statement))
        kinds = tuple(Kind.PARALLEL if axis in parallel else serial for axis in axes)
        self.out += [Generic(indices, kinds, tuple(body), self.where.line)] if axes else body

    def peel(self, statement: Assign, serial: Kind) -> None:
        """Make a loop of the first axis."""
        first, index = statement.axes[0], self.index(statement.axes[0])
        with self.scope() as body:
            self.assign(statement.but(axes=statement.axes[1:]), serial)
        if not self.nested and first in determined(statement.target.subscripts, statement.axes):
            self.out.append(Parallel((index,), tuple(body)))
        else:
            self.out.append(For(index, tuple(body)))

    def guarded(self, test: Expr, action: Callable[[], None]) -> None:
        with self.scope() as body:
            action()
        self.out += body if test is TRUE else [If(test, tuple(body))]

    def store(self, statement: Assign) -> None:
        value, read = statement.value, statement.target
        if statement.op:
            own = cast(read, value.type)
            if isinstance(value, Apply) and (statement.op, value.op) == ("add", "neg"):
                value = _negated_product(value)
            if isinstance(value, Apply) and (statement.op, value.op) == ("add", "mul"):
                fuses = value.type.is_float
                value = apply("fma", *value.args, own) if fuses else apply("add", own, value)
            else:
                value = Apply(statement.op, (own, value), value.type)
        target, in_range = self.elements.locate(read)

        def write() -> None:
            self.done[read] = self.elements.loaded(read, target)
            result = self.value(cast(value, read.buffer.type))
            self.out.append(Store(target.buffer, target.indices, cast(result, target.type)))

        self.guarded(in_range, write)

    # Expressions

    def hoist(self, value: Expr, axes: tuple[Index, ...], forbidden: tuple[Node, ...]) -> Expr:
        """Compute ahead, into buffers over `axes`, the reductions that use nothing `forbidden`."""
        results: dict[Node, Expr] = {}
        for part in [] if self.nested else always_evaluated(value, (Reduce, Block)):
            if isinstance(part, Reduce) and part.names.isdisjoint(forbidden):
                ranges = names_in([axis.stop for axis in part.axes])
                if ranges.isdisjoint(axes):
                    results[part] = self.reduce(part, tuple(a for a in axes if a in part.names))
        return rewrite(value, results.get) if results else value

    def reduce(self, node: Reduce, axes: tuple[Index, ...]) -> Expr:
        """Emit a reduction for each point of `axes`. The result is still to be translated."""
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
        result = self.done[node]
        assert isinstance(result, Expr)
        return result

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
                return self.keep(tuple(out), result)
            case Cond(test, then, otherwise) if _has_loops(node):
                return self.branch(self.value(test), then, otherwise)
            case Read() if node.default and _has_loops(node.default):
                inside = all_of(within(*bound) for bound in subscript_bounds(node))
                element = cast(node.but(default=None), node.type)
                return self.branch(self.value(inside), element, node.default)
        return self.elements.translate(node) or map_children(node, self.value)  # type: ignore[arg-type, return-value]

    def keep(self, body: Body, value: Expr) -> Expr:
        """The value of an expression after `body`, whose names end with it."""
        result = Buffer(self.elements.fresh("value"), value.type, ())
        self.out += [Alloc(result), If(TRUE, (*body, Store(result, (), value)))]
        return Load(result)

    def branch(self, test: Expr, *choices: Expr) -> Expr:
        arms, values = [], []
        for choice in choices:
            with self.scope() as body:
                values.append(self.value(choice))
            arms.append(body)
        if not any(arms):
            return Cond(test, *values)
        result = Buffer(self.elements.fresh("value"), values[0].type, ())
        then, otherwise = (
            (*arm, Store(result, (), v)) for arm, v in zip(arms, values, strict=True)
        )
        self.out += [Alloc(result), If(test, then, otherwise)]
        return Load(result)


def _negated_product(value: Apply) -> Expr:
    """`-(a * b)` as `(-a) * b`, which can fuse."""
    match value.args[0]:
        case Apply("mul", (left, right), type) if type.is_float:
            return apply("mul", apply("neg", left), right)
    return value
