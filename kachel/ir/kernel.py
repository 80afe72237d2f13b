"""The `tile` and `linalg` stages as immutable nodes: what `reader` gives and `writer` takes.

`If`, `For` and `Parallel` are those of a checked op. Subscripts count from zero and are in range
wherever they are evaluated. Arrays of `u8` and of `bool` are arrays of `i8`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, TypeVar

from kachel.ir.expr import (
    TRUE,
    ZERO,
    Apply,
    Cond,
    Const,
    Expr,
    Index,
    Param,
    apply,
    cast,
    cond,
    index,
    known,
    linear,
    terms_of,
    within,
)
from kachel.ir.nodes import Node, cached_property, find, rewrite
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.ir.types import Type

T = TypeVar("T")

_QUOTIENTS = {"mod": "floordiv", "arith.remsi": "arith.divsi"}

_UPDATES = frozenset({"add", "mul", "min", "max", "umin", "umax", "and", "or", "xor"})
BF16_DOT, I16_DOT = "kachel.dot.bf16", "kachel.dot.i16"
U8_I8_DOT, I8_DOT, U8_DOT = "kachel.dot.u8.i8", "kachel.dot.i8", "kachel.dot.u8"
NIBBLE_DOT = "kachel.dot.u4.i8"
"""Like `U8_I8_DOT`, where no byte of the first word is over 15."""
DOTS = {
    BF16_DOT: (Type.BF16, Type.BF16),
    I16_DOT: (Type.I16, Type.I16),
    U8_I8_DOT: (Type.U8, Type.I8),
    I8_DOT: (Type.I8, Type.I8),
    U8_DOT: (Type.U8, Type.U8),
    NIBBLE_DOT: (Type.U8, Type.I8),
}
"""`dot(a, b, c)` is `c` plus the products of the parts of two 32-bit words, of these types."""

REGISTERS = "registers"
"""The level of a buffer that joined statements pass values through. It takes no memory."""


class Load(Expr):
    buffer: Buffer
    indices: tuple[Expr, ...] = ()

    @property
    def type(self) -> Type:
        return self.buffer.type

    def remake(self, *fields: Any) -> Expr:
        return load(*fields)


class Check(Expr):
    """The value of `test`. If that is false, the call fails with fault number `fault`."""

    test: Expr
    fault: int
    details: tuple[Expr, ...] = ()

    @property
    def type(self) -> Type:
        return Type.BOOL

    def remake(self, *fields: Any) -> Expr:
        return TRUE if fields[0] is TRUE else Check(*fields)


class Alloc(Statement):
    """A local buffer lives from here to the end of the block. It is not initialised."""

    buffer: Buffer


class Store(Statement):
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    @property
    def target(self) -> Load:
        return Load(self.buffer, self.indices)


class Prefetch(Statement):
    """Start to bring an element near. It may be outside the buffer."""

    buffer: Buffer
    indices: tuple[Expr, ...]


class Kind(StrEnum):
    """How the iterations along an axis may be run."""

    PARALLEL = "parallel"
    """In any order: they touch different elements."""
    REDUCTION = "reduction"
    """In any fixed grouping: where they meet, they update with an associative operation."""
    ORDERED = "ordered"


@dataclass(frozen=True)
class Schedule:
    """The register tile of a statement. Its loops nest in the order of its axes."""

    steps: tuple[int, ...]
    """How many iterations along each axis one pass through the loop body does."""
    vector: int | None = None
    """The position of the axis that runs along the lanes."""
    lanes: int = 1


class Generic(Statement):
    """A `linalg.generic`: scalar statements run at each point of a box."""

    axes: tuple[Index, ...]
    kinds: tuple[Kind, ...]
    body: Body
    line: int = 0
    schedule: Schedule | None = None
    joined: bool = False
    """Whether it runs in the same loops as the one before, whose parallel axes it shares."""

    def axes_of(self, *kinds: Kind) -> tuple[Index, ...]:
        return tuple(a for a, kind in zip(self.axes, self.kinds, strict=True) if kind in kinds)

    def along(self, axes: tuple[Index, ...]) -> Generic:
        """With some of its axes, in another order."""
        return self.but(axes=axes, kinds=tuple(self.kinds[self.axes.index(a)] for a in axes))

    @cached_property
    def parallel(self) -> tuple[Index, ...]:
        return self.axes_of(Kind.PARALLEL)

    @cached_property
    def serial(self) -> tuple[Index, ...]:
        return self.axes_of(Kind.REDUCTION, Kind.ORDERED)


Group = tuple[Generic, ...]
"""A run of joined generics."""


class Once(Statement):
    """Work on bound inputs alone. It runs before the first call, and what it writes is kept."""

    body: Body


class Lanes(Statement):
    """`body` for the first `count` values of `lane` at once. `count` is constant or at least 1.

    The other lanes touch no memory and raise nothing, but their scalars may hold anything.
    """

    lane: Index
    count: Expr
    body: Body


class Origin(Statement):
    """What follows comes from this line of the source. It is only a comment."""

    line: int


class Across(Expr):
    """All the lanes of `value`, combined with `op`."""

    op: str
    value: Expr
    lanes: int

    @property
    def type(self) -> Type:
        return self.value.type


class Poll(Statement):
    """Count `work` operations, and poll if that is due. After a fault, return from the function."""

    work: int
    step: int | None = None
    """If given, it follows a loop with this step, and counts `work` for each iteration that ran."""


class Barrier(Statement):
    """All threads of a GPU's block wait here for each other."""


class AtomicUpdate(Store):
    """Combine an element with `value` in one read-modify-write. `kind` is MLIR's name for it."""

    kind: str


@dataclass(frozen=True)
class TileSize:
    param: Param
    align: int
    pinned: int | None


@dataclass(frozen=True)
class Kernel:
    name: str
    arguments: tuple[Buffer, ...]
    params: tuple[Param, ...]
    bound: frozenset[Buffer]
    tiles: tuple[TileSize, ...]
    """Those not yet solved."""
    body: Body

    def with_body(self, body: Iterable[Statement]) -> Kernel:
        return replace(self, body=tuple(body))


def strides_of(buffer: Buffer) -> tuple[Expr, ...]:
    """A buffer with no strides of its own is laid out row by row."""
    return buffer.strides or buffer.row_major


def address(access: Load | Store | Prefetch) -> Expr:
    """The offset of an element in its buffer."""
    pairs = zip(access.indices, strides_of(access.buffer), strict=True)
    offset = linear((subscript * stride, 1) for subscript, stride in pairs)
    while whole := _rejoin(offset):
        offset = whole
    return offset


def _rejoin(offset: Expr) -> Expr | None:
    """Undo a division: `t // 7 * 7 + t % 7` is `t`, whichever way the division rounds."""
    terms = dict(terms_of(offset)[0])
    for term, factor in terms.items():
        if isinstance(term, Apply) and term.op in _QUOTIENTS and (divisor := known(term.args[1])):
            quotient = apply(_QUOTIENTS[term.op], *term.args)
            if terms.get(quotient) == factor * divisor:
                return offset + (term.args[0] - quotient * divisor - term) * factor
    return None


def load(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    """An element; that of a table is folded if it can be."""
    element = Load(buffer, indices)
    if buffer.values and isinstance(offset := address(element), Const):
        return buffer.values[int(offset.value) % len(buffer.values)]
    if buffer.values and buffer.names != {buffer}:  # A dynamic `int[n]` is not in memory.
        result, *others = buffer.values
        for position, value in enumerate(others, 1):
            result = cond(apply("eq", offset, index(position)), value, result)
        return result
    return element


def is_in_range(element: Load) -> bool:
    """Whether that is proved for all values of its variables, so that it needs no guard."""
    pairs = zip(element.indices, element.buffer.shape, strict=True)
    return all(within(at, ZERO, extent) is TRUE for at, extent in pairs)


def pointwise(axes: Iterable[Index], store: Store, line: int = 0) -> Statement:
    """One store at each point, to different elements."""
    axes = tuple(axes)
    return Generic(axes, (Kind.PARALLEL,) * len(axes), (store,), line) if axes else store


def loops(axes: Iterable[Index], body: Body, reductions: Container[Index] = ()) -> Body:
    for axis in reversed(tuple(axes)):
        body = (For(axis, body, is_reduction=axis in reductions),)
    return body


def reduction_indices(statement: Statement) -> tuple[Index, ...]:
    """The variables of a generic or a `parallel` along which updates may be regrouped."""
    if isinstance(statement, Generic):
        return statement.axes_of(Kind.REDUCTION)
    return statement.indices if isinstance(statement, Parallel) and statement.accumulated else ()


def in_sequence(statement: Statement, body: Body) -> Body:
    """The loops of a generic or a `parallel` as plain loops, around `body`."""
    return loops(indices_of(statement), body, reduction_indices(statement))


def as_loops(body: Body) -> Iterator[Statement]:
    """With each generic and each `parallel` as plain loops."""
    for statement in body:
        if isinstance(statement, Generic | Parallel):
            yield from in_sequence(statement, tuple(as_loops(statement.body)))
        else:
            yield map_bodies(statement, as_loops)


def groups(body: Body) -> Iterator[Statement | Group]:
    """The statements of a block, with each run of joined generics as one item."""
    run: list[Generic] = []
    for statement in body:
        if run and not (isinstance(statement, Generic) and statement.joined):
            yield tuple(run)
            run = []
        if isinstance(statement, Generic):
            run.append(statement)
        else:
            yield statement
    if run:
        yield tuple(run)


def join(members: Iterable[Generic]) -> Group:
    return tuple(member.but(joined=bool(position)) for position, member in enumerate(members))


def accesses(tree: Any) -> list[Load]:
    """The elements that are read or written."""
    return list(dict.fromkeys([*find(tree, Load), *(s.target for s in find(tree, Store))]))


def redirect(tree: T, moves: Mapping[Buffer, Callable[[tuple[Expr, ...]], Load]]) -> T:
    """Send the accesses to some buffers elsewhere. Each move maps subscripts to the new element."""

    def rule(node: Node) -> Node | None:
        if node.names.isdisjoint(moves):
            return node
        if isinstance(node, Load | Store) and node.buffer in moves:
            element = moves[node.buffer](rewrite(node.indices, rule))
            if isinstance(node, Load):
                return element
            return Store(element.buffer, element.indices, rewrite(node.value, rule))
        return None

    return rewrite(tree, rule)


def unchecked(tree: T) -> T:
    """With each check's test in its place, so that it raises nothing. Ranges stay as they are."""

    def rule(node: Node) -> Node | None:
        if isinstance(node, Check):
            return rewrite(node.test, rule)
        return node if node.is_name else None

    return rewrite(tree, rule)


def bodies(statement: Statement) -> tuple[Body, ...]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, For | Parallel | Generic | Once) else ()


def map_bodies(statement: Statement, change: Callable[[Body], Iterable[Statement]]) -> Statement:
    names = ("then", "otherwise") if isinstance(statement, If) else ("body",)
    changes = {
        name: tuple(change(body)) for name, body in zip(names, bodies(statement), strict=False)
    }
    return statement.but(**changes) if changes else statement


def indices_of(statement: Statement) -> tuple[Index, ...]:
    """The variables that a statement loops over."""
    match statement:
        case For():
            return (statement.index,)
        case Parallel():
            return statement.indices
        case Generic():
            return statement.axes
    return ()


def walk(
    body: Iterable[Statement], around: tuple[Statement, ...] = ()
) -> Iterator[tuple[Statement, tuple[Statement, ...]]]:
    """Every statement in order, with those that enclose it."""
    for statement in body:
        yield statement, around
        for inner in bodies(statement):
            yield from walk(inner, (*around, statement))


def written(body: Iterable[Statement]) -> frozenset[Buffer]:
    return frozenset(inner.buffer for inner, _ in walk(body) if isinstance(inner, Store))


def loaded(tree: Any) -> frozenset[Buffer]:
    return frozenset(element.buffer for element in find(tree, Load))


def accumulates_in_place(generic: Generic) -> bool:
    """Whether each element written stays put while the serial axes run."""
    stores = find(generic.body, Store)
    return all(store.target.names.isdisjoint(generic.serial) for store in stores)


def always_evaluated(value: Expr, opaque: type | tuple[type, ...] = ()) -> list[Expr]:
    """The parts of an expression that no conditional can skip, not looking inside `opaque` ones."""
    seen: dict[Expr, None] = {}
    stack = [value]
    while stack:
        part = stack.pop()
        if part not in seen:
            seen[part] = None
            if isinstance(part, Cond):
                stack.append(part.test)
            elif not part.is_name and not isinstance(part, opaque):
                stack += [child for child in part.children[::-1] if isinstance(child, Expr)]
    return list(seen)


def update_of(store: Store) -> tuple[str, tuple[Expr, ...]] | None:
    """The operation and its other operands, if a store combines the element with a value."""
    match store.value:
        case Apply(op, (*factors, own)) if op in ("fma", *DOTS) and own is store.target:
            return "add", tuple(factors)
        case Apply(op, (own, operand)) if op in _UPDATES:
            return (op, (operand,)) if own is store.target else None
    return None


def put(element: Load, value: Expr) -> Store:
    return Store(element.buffer, element.indices, cast(value, element.type))
