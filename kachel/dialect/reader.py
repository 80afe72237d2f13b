"""The kernel in a module of the `tile` or the `linalg` stage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlir import ir

from kachel.dialect.context import plain_operations
from kachel.dialect.operations import MEANINGS, as_division, native
from kachel.dsl.limits import SIZE
from kachel.ir.expr import ZERO, Expr, Index, Param, apply, cast, cond, const, index, known
from kachel.ir.kernel import (
    DOTS,
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Load,
    Once,
    Prefetch,
    Schedule,
    Store,
    TileSize,
    strides_of,
)
from kachel.ir.program import Body, Buffer, For, If, Parallel, Role, Statement
from kachel.ir.scalars import UNLIKELY
from kachel.ir.types import Type

_PREDICATES = {
    "arith.cmpi": {0: "eq", 1: "ne", 2: "slt", 3: "sle"},
    "arith.cmpf": {1: "oeq", 4: "olt", 5: "ole", 13: "une"},
}
"""Those that the writer uses, by MLIR's numbers."""

_UNSIGNED = ("arith.extui", "arith.uitofp", "arith.index_castui")


@plain_operations()
def read(module: Any) -> Kernel:
    return _Reader().kernel(module)


@dataclass(frozen=True)
class _View:
    buffer: Buffer | None
    """None for an operand that only has a shape."""
    starts: tuple[Expr, ...]
    shape: tuple[Expr, ...]

    @classmethod
    def of(cls, buffer: Buffer) -> _View:
        return cls(buffer, (ZERO,) * len(buffer.shape), buffer.shape)


def _type(type: Any) -> Type:
    return Type.BOOL if str(type) == "i1" else Type(str(type))


def _mixed(static: Any, dynamic: Any) -> tuple[Expr, ...]:
    """Constants, with the next of the iterator `dynamic` for each that is missing."""
    missing = ir.ShapedType.get_dynamic_size()
    return tuple(next(dynamic) if value == missing else index(value) for value in static)


def _optional(facts: Any, name: str, default: Any = None) -> Any:
    try:
        return facts[name]
    except KeyError:
        return default


def _subscript(expression: Any, axes: tuple[Index, ...]) -> Expr:
    if isinstance(expression, ir.AffineDimExpr):
        return axes[int(expression.position)]
    if isinstance(expression, ir.AffineConstantExpr):
        return index(expression.value)
    left, right = _subscript(expression.lhs, axes), _subscript(expression.rhs, axes)
    return left + right if isinstance(expression, ir.AffineAddExpr) else left * right


class _Reader:
    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self.buffers: dict[str, Buffer] = {}
        self.tables: dict[str, Any] = {}
        self.tiles: list[TileSize] = []
        self.axes: tuple[Index, ...] = ()

    def kernel(self, module: Any) -> Kernel:
        ops = [op.operation for op in module.body.operations]
        self.tables = {op.attributes["sym_name"].value: op for op in ops}
        function = next(op for op in ops if op.name == "func.func")
        block = function.regions[0].blocks[0]
        names, bound, params = [], [], []
        for argument, facts in zip(block.arguments, function.attributes["arg_attrs"], strict=True):
            name = facts["kachel.name"].value
            if isinstance(argument.type, ir.MemRefType):
                role = Role.INPUT if "kachel.input" in facts else Role.OUTPUT
                strides = tuple(map(index, argument.type.get_strides_and_offset()[0]))
                shape = tuple(map(index, argument.type.shape))
                type = _type(argument.type.element_type)
                self.values[argument] = self.declare(
                    Buffer(name, type, shape, role, strides=strides)
                )
                names.append(name)
                bound += [name] * ("kachel.bound" in facts)
            else:
                limits = tuple(facts["kachel.limits"]) if "kachel.limits" in facts else None
                params.append(Param(name, _type(argument.type), limits))
                self.values[argument] = params[-1]
        body, _ = self.block(block)
        return Kernel(
            function.attributes["sym_name"].value,
            tuple(self.buffers[name] for name in names),
            tuple(params),
            frozenset(self.buffers[name] for name in bound),
            tuple(self.tiles),
            body,
        )

    def declare(self, buffer: Buffer) -> _View:
        self.buffers[buffer.name] = buffer
        return _View.of(buffer)

    def block(self, block: Any) -> tuple[Body, list[Any]]:
        """The statements of a block, and the operands of its terminator."""
        body: list[Statement] = []
        *ops, terminator = (op.operation for op in block.operations)
        for op in ops:
            result = self.operation(op, [self.values[operand] for operand in op.operands])
            if isinstance(result, Statement):
                body.append(result)
            if len(op.results):
                value = _View.of(result.buffer) if isinstance(result, Alloc) else result
                self.values[op.results[0]] = value
        return tuple(body), [self.values[operand] for operand in terminator.operands]

    def operation(self, op: Any, operands: list[Any]) -> Expr | Statement | _View:
        name, facts = op.name, op.attributes
        if name.startswith(("arith.", "math.")):
            return self.arithmetic(op, operands)
        if name.startswith("scf."):
            return self.control(op, operands)
        match name:
            case "linalg.generic":
                return self.generic(op, operands)
            case "linalg.index":
                return self.axes[int(facts["dim"].value)]
            case "memref.load":
                return Load(operands[0].buffer, tuple(operands[1:]))
            case "memref.prefetch":
                return Prefetch(operands[0].buffer, tuple(operands[1:]))
            case "memref.store":
                return Store(operands[1].buffer, tuple(operands[2:]), operands[0])
            case "func.call" if facts["callee"].value in (UNLIKELY, *DOTS):
                return native(facts["callee"].value, *operands, type=operands[-1].type)
            case "func.call":
                return Check(operands[0], known(operands[1]) or 0, tuple(operands[2:]))
            case "tile.size":
                size = Param(facts["name"].value, Type.INDEX, (1, SIZE))
                self.tiles.append(
                    TileSize(size, facts["align"].value, facts["pinned"].value or None)
                )
                return size
        return self.memory(op, operands)

    def arithmetic(self, op: Any, operands: list[Expr]) -> Expr:
        name, type = op.name, _type(op.results[0].type)
        if name == "arith.constant":
            return const(op.attributes["value"].value, type)
        if name == "arith.select":
            return cond(*operands)
        if name in _PREDICATES:
            name += f" {_PREDICATES[name][op.attributes['predicate'].value]},"
        # The casts of a kernel extend the sign of everything but a bool.
        is_unsigned = name in _UNSIGNED and operands[0].type is not Type.BOOL
        match None if is_unsigned else MEANINGS.get(name):
            case None:
                return native(name, *operands, type=type)
            case "cast":
                return cast(operands[0], type)
            case meaning:
                return as_division(meaning, operands) or apply(meaning, *operands, type=type)

    def memory(self, op: Any, operands: list[Any]) -> Statement | _View:
        facts, type = op.attributes, op.results[0].type
        element = _type(type.element_type)
        if op.name in ("memref.subview", "memref.reinterpret_cast"):
            dynamic, buffer = iter(operands[1:]), operands[0].buffer
            starts, shape, strides = (
                _mixed(facts[f"static_{word}"], dynamic) for word in ("offsets", "sizes", "strides")
            )
            if op.name == "memref.subview" or buffer is None:
                return _View(buffer, starts, shape)
            return self.declare(buffer.but(shape=shape, strides=strides))
        shape = _mixed(type.shape, iter(operands))
        if op.name == "memref.get_global":
            name = facts["name"].value
            values = _elements(self.tables[name].attributes["initial_value"], element)
            return _View.of(
                Buffer(name.removesuffix(".table"), element, shape, Role.TABLE, values=values)
            )
        prefix = "" if op.name == "tile.buffer" else "kachel."
        if prefix + "name" not in facts:
            return _View(None, (), ())
        buffer = Buffer(facts[prefix + "name"].value, element, shape)
        if shape:
            level, copies = facts[prefix + "level"].value or None, facts[prefix + "copies"].value
            buffer = buffer.but(
                level=level, copies=copies, strides=strides_of(buffer) if prefix else ()
            )
        self.declare(buffer)
        return Alloc(buffer)

    def control(self, op: Any, operands: list[Any]) -> Expr | Statement:
        blocks = [region.blocks[0] for region in op.regions if len(region.blocks)]
        if op.name == "scf.execute_region":
            return Once(self.block(blocks[0])[0])
        if op.name == "scf.if":
            arms = [self.block(block) for block in blocks]
            if len(op.results):
                return cond(operands[0], *(values[0] for _, values in arms))
            return If(operands[0], *(body for body, _ in arms))
        names = [name.value for name in op.attributes["kachel.names"]]
        running = None
        if op.name == "scf.while":
            within, flag, *_ = blocks[0].operations
            advance = blocks[1].operations[len(blocks[1].operations) - 2]
            operands = [ZERO, *(self.values[o.operands[1]] for o in (within, advance))]
            running = self.values[flag.operands[0]].buffer
        stops, steps = operands[len(names) : 2 * len(names)], operands[2 * len(names) :]
        indices = tuple(map(Index, names, stops, steps))
        self.values.update(zip(blocks[-1].arguments, indices, strict=True))
        body, _ = self.block(blocks[-1])
        if op.name != "scf.parallel":
            return For(indices[0], body, running, "kachel.reduction" in op.attributes)
        pairs = _optional(op.attributes, "kachel.accumulated", ())
        accumulated = tuple((self.buffers[name.value], how.value) for name, how in pairs)
        return Parallel(indices, body, accumulated, op.attributes["kachel.line"].value)

    def generic(self, op: Any, views: list[_View]) -> Generic:
        facts, block = op.attributes, op.regions[0].blocks[0]
        maps = [list(attribute.value.results) for attribute in facts["indexing_maps"]]
        stops = {
            result.position: extent
            for results, view in zip(maps, views, strict=True)
            for result, extent in zip(results, view.shape, strict=True)
            if isinstance(result, ir.AffineDimExpr)
        }
        names = [name.value for name in facts["kachel.names"]]
        self.axes = axes = tuple(Index(name, stops[at]) for at, name in enumerate(names))
        for argument, results, view in zip(block.arguments, maps, views, strict=True):
            if view.buffer:
                pairs = zip(view.starts, results, strict=True)
                element = Load(
                    view.buffer, tuple(start + _subscript(r, axes) for start, r in pairs)
                )
                self.values[argument] = element
        body, yielded = self.block(block)
        body += tuple(Store(element.buffer, element.indices, value) for value in yielded)
        serial = Kind.ORDERED if "kachel.ordered" in facts else Kind.REDUCTION
        kinds = tuple(
            Kind.PARALLEL if "parallel" in str(k) else serial for k in facts["iterator_types"]
        )
        schedule = None
        if "kachel.steps" in facts:
            vector, lanes = _optional(facts, "kachel.vector", (None, 1))
            schedule = Schedule(tuple(facts["kachel.steps"]), vector, lanes)
        return Generic(
            axes, kinds, body, facts["kachel.line"].value, schedule, "kachel.joined" in facts
        )


def _elements(attribute: Any, type: Type) -> tuple[Expr, ...]:
    if attribute.is_splat:
        return (const(attribute.get_splat_value().value, type),) * len(attribute)
    return tuple(const(value, type) for value in attribute)
