"""A kernel as MLIR text. `reader.py` is its inverse."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kachel.dialect.access import affine
from kachel.dialect.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Load,
    Once,
    Prefetch,
    Store,
    always_evaluated,
    indices_of,
    strides_of,
    written,
)
from kachel.dialect.operations import DOT, literal, spelling, type_name
from kachel.dialect.text import Names, commas, operation, region, string
from kachel.dsl.expr import (
    ONE,
    ZERO,
    Apply,
    Cond,
    Const,
    Expr,
    Index,
    Param,
    Sum,
    index,
    known,
    linear,
)
from kachel.dsl.nodes import Node, find
from kachel.dsl.program import Body, Buffer, For, If, Parallel, Role, Statement
from kachel.dsl.types import Type

CHECK = "kachel.check"

_FUNCTIONS = {CHECK: "(i1, index, index, index, index) -> i1", DOT: "(i32, i32, f32) -> f32"}
_DIVISIONS = ("floordiv", "mod", "arith.divsi", "arith.remsi")


def write(kernel: Kernel) -> str:
    return _Writer().module(kernel)


def memref(buffer: Buffer, shape: Sequence[Expr] | None = None, offset: int | None = 0) -> str:
    """The type of a buffer, or of a view of it."""

    def static(value: Expr) -> object:
        return "?" if known(value) is None else known(value)

    extents = "".join(f"{static(extent)}x" for extent in (buffer.shape if shape is None else shape))
    layout = ""
    if shape is not None or strides_of(buffer) != strides_of(buffer.but(strides=())):
        start = "" if offset == 0 else f", offset: {'?' if offset is None else offset}"
        layout = f", strided<[{commas(map(static, strides_of(buffer)))}]{start}>"
    return f"memref<{extents}{type_name(buffer.type)}{layout}>"


def _has_effects(value: Expr) -> bool:
    """Whether evaluating it where the program does not could fault."""
    return any(
        isinstance(part, Check)
        or (isinstance(part, Load) and part.indices)
        or (
            isinstance(part, Apply)
            and part.op in _DIVISIONS
            and not isinstance(part.args[1], Const)
        )
        for part in find(value, Expr)
    )


class _Writer:
    def __init__(self) -> None:
        self.names = Names()
        self.constants: dict[Const, str] = {}
        self.head: list[str] = []
        self.lines: list[str] = []
        self.values: dict[Node, str] = {}

    def module(self, kernel: Kernel) -> str:
        arguments = [self.argument(buffer, buffer in kernel.bound) for buffer in kernel.arguments]
        arguments += map(self.param, kernel.params)
        for tile in kernel.tiles:
            name = self.bind(tile.param)
            facts = f"name = {string(tile.param.name)}, align = {tile.align}"
            self.lines.append(
                f'{name} = "tile.size"() {{{facts}, pinned = {tile.pinned or 0}}} : () -> index'
            )
        for buffer in kernel.arguments:
            self.describe(buffer)
        tables = [self.table(b) for b in find(kernel.body, Buffer) if b.role is Role.TABLE]
        self.statements(kernel.body)
        head = f"func.func @{string(kernel.name)}(\n    " + ",\n    ".join(arguments) + ")"
        parts = [*tables, region(head, [*self.head, *self.lines, "return"])]
        called = [name for name in _FUNCTIONS if f"func.call @{name}(" in parts[-1]]
        parts += [f"func.func private @{name}{_FUNCTIONS[name]}" for name in called]
        return region("module", parts) + "\n"

    # Names

    def bind(self, node: Param | Index | Buffer) -> str:
        self.values[node] = self.names.new(node.label)
        return self.values[node]

    def let(self, text: str, label: str = "") -> str:
        name = self.names.new(label)
        self.lines.append(f"{name} = {text}")
        return name

    def argument(self, buffer: Buffer, bound: bool) -> str:
        facts = f"kachel.name = {string(buffer.name)}, kachel.{buffer.role}"
        return f"{self.bind(buffer)}: {memref(buffer)} {{{facts}{', kachel.bound' * bound}}}"

    def param(self, param: Param) -> str:
        limits = f", kachel.limits = array<i64: {commas(param.limits)}>" if param.limits else ""
        facts = f"kachel.name = {string(param.name)}{limits}"
        return f"{self.bind(param)}: {type_name(param.type)} {{{facts}}}"

    def describe(self, buffer: Buffer) -> None:
        """Tie the dynamic extents and strides of an argument to the parameters."""
        if any(value.names for value in buffer.shape + buffer.strides):
            sizes, strides = self.mixed(buffer.shape), self.mixed(strides_of(buffer))
            self.values[buffer] = self.let(
                f"memref.reinterpret_cast {self.values[buffer]} to offset: [0], sizes: {sizes}, "
                f"strides: {strides} : {memref(buffer)} to {memref(buffer)}",
                buffer.label,
            )

    def table(self, buffer: Buffer) -> str:
        items = [literal(value) for value in buffer.values if isinstance(value, Const)]
        for extent in reversed(buffer.shape):
            size = known(extent) or 1
            items = [f"[{commas(items[at : at + size])}]" for at in range(0, len(items), size)]
        symbol = f"@{string(buffer.name + '.table')}"
        self.lines.append(f"{self.bind(buffer)} = memref.get_global {symbol} : {memref(buffer)}")
        return f'memref.global "private" constant {symbol} : {memref(buffer)} = dense<{items[0]}>'

    # Expressions

    def mixed(self, values: Sequence[Expr]) -> str:
        return f"[{commas(self.value(v) if known(v) is None else known(v) for v in values)}]"

    def value(self, node: Expr) -> str:
        if isinstance(node, Const):
            return self.constant(node)
        if node not in self.values:
            self.values[node] = self.compute(node)
        return self.values[node]

    def constant(self, node: Const) -> str:
        if node not in self.constants:
            name = self.names.new(f"c{node.value}" if node.type == "index" else "cst")
            type = "" if node.type == "bool" else f" : {node.type}"
            self.head.append(f"{name} = arith.constant {literal(node)}{type}")
            self.constants[node] = name
        return self.constants[node]

    def compute(self, node: Expr) -> str:
        type = type_name(node.type)
        match node:
            case Sum(terms, offset):
                parts = [*terms, *[(ONE, offset)] * bool(offset)]
                first, *rest = sorted(parts, key=lambda part: part[1] < 0)
                total = self.scaled(*first)
                for term, factor in rest:
                    name, part = "addi" if factor > 0 else "subi", self.scaled(term, abs(factor))
                    total = self.let(f"arith.{name} {total}, {part} : index")
                return total
            case Apply(op, args) if op == DOT:
                return self.call(DOT, args)
            case Apply():
                name = spelling(node)
                if isinstance(name, Expr):
                    return self.value(name)
                operands = list(map(self.value, node.args))
                return self.let(operation(name, operands, type_name(node.args[0].type), type))
            case Cond(test, then, otherwise) if _has_effects(then) or _has_effects(otherwise):
                head = f"scf.if {self.value(test)} -> ({type})"
                arms = []
                for choice in (then, otherwise):
                    with self.scope() as lines:
                        lines.append(f"scf.yield {self.value(choice)} : {type}")
                    arms.append(lines)
                return self.let(region(head, arms[0], region(" else", arms[1])))
            case Cond(test, then, otherwise):
                operands = list(map(self.value, (test, then, otherwise)))
                return self.let(f"arith.select {commas(operands)} : {type}")
            case Load():
                return self.let(f"memref.load {self.element(node)}")
            case Check(test, fault, details):
                return self.call(CHECK, (test, index(fault), *(*details, ZERO, ZERO, ZERO)[:3]))
        raise AssertionError(f"{node} is not in scope")

    def call(self, name: str, arguments: Sequence[Expr]) -> str:
        operands = commas(map(self.value, arguments))
        return self.let(f"func.call @{name}({operands}) : {_FUNCTIONS[name]}")

    def scaled(self, term: Expr, factor: int) -> str:
        if factor == 1 or term is ONE:
            return self.value(term * factor)
        return self.let(f"arith.muli {self.value(term)}, {self.value(index(factor))} : index")

    def element(self, access: Load | Store | Prefetch) -> str:
        indices = commas(map(self.value, access.indices))
        return f"{self.values[access.buffer]}[{indices}] : {memref(access.buffer)}"

    # Statements

    @contextmanager
    def scope(self) -> Iterator[list[str]]:
        saved = self.lines, self.values
        self.lines, self.values = [], dict(self.values)
        yield self.lines
        self.lines, self.values = saved

    def forget(self, statement: Statement) -> None:
        """Drop the values that a statement makes stale."""
        if changed := written([statement]):
            self.values = {
                node: name
                for node, name in self.values.items()
                if node.is_name or node.names.isdisjoint(changed)
            }

    def block(self, body: Body) -> list[str]:
        with self.scope() as lines:
            self.statements(body)
        return lines

    def statements(self, body: Body) -> None:
        for statement in body:
            text = self.statement(statement)
            self.lines.append(text)
            self.forget(statement)

    def statement(self, statement: Statement) -> str:
        match statement:
            case Alloc(buffer):
                return self.alloc(buffer)
            case Store():
                return f"memref.store {self.value(statement.value)}, {self.element(statement)}"
            case Prefetch():
                place, type = self.element(statement).split(" : ")
                return f"memref.prefetch {place}, read, locality<3>, data : {type}"
            case If(test, then, otherwise):
                head = f"scf.if {self.value(test)}"
                tail = region(" else", self.block(otherwise)) if otherwise else ""
                return region(head, self.block(then), tail)
            case Once(body):
                return region(
                    "scf.execute_region", [*self.block(body), "scf.yield"], " {kachel.once}"
                )
            case For() | Parallel():
                return self.loop(statement)
            case Generic():
                return self.generic(statement)
        raise AssertionError(statement)

    def alloc(self, buffer: Buffer) -> str:
        extents = [self.value(extent) for extent in buffer.shape if known(extent) is None]
        name, type = self.bind(buffer), memref(buffer)
        facts = f"name = {string(buffer.name)}, level = {string(buffer.level or '')}"
        if not buffer.shape:
            return f"{name} = memref.alloca() {{kachel.name = {string(buffer.name)}}} : {type}"
        if not buffer.strides:
            signature = f"({commas('index' for _ in extents)}) -> {type}"
            facts += f", copies = {buffer.copies}"
            return f'{name} = "tile.buffer"({commas(extents)}) {{{facts}}} : {signature}'
        facts = f"kachel.{facts}, copies = {buffer.copies}".replace(", ", ", kachel.")
        return f"{name} = memref.alloc({commas(extents)}) {{{facts}}} : {type}"

    def loop(self, loop: For | Parallel) -> str:
        indices = indices_of(loop)
        zero = self.value(ZERO)
        stops = commas(self.value(index.stop) for index in indices)
        steps = commas(self.value(index.step) for index in indices)
        self.forget(loop)
        facts = f"kachel.names = [{commas(string(index.name) for index in indices)}]"
        with self.scope() as lines:
            names = commas(map(self.bind, indices))
            self.statements(loop.body)
        if isinstance(loop, Parallel):
            facts += f", kachel.line = {loop.line}"
            if loop.accumulated:
                shared = commas(f"[{string(b.name)}, {string(op)}]" for b, op in loop.accumulated)
                facts += f", kachel.accumulated = [{shared}]"
            zeros = commas(zero for _ in indices)
            head = f"scf.parallel ({names}) = ({zeros}) to ({stops}) step ({steps})"
            return region(head, lines, f" {{{facts}}}")
        if not loop.running:
            head = f"scf.for {names} = {zero} to {stops} step {steps}"
            return region(head, lines, f" {{{facts}}}")
        counter, after = self.names.new(), self.names.new()
        with self.scope() as test:
            within = self.let(f"arith.cmpi slt, {counter}, {stops} : index")
            running = self.compute(Load(loop.running))
            both = self.let(f"arith.andi {within}, {running} : i1")
            test.append(f"scf.condition({both}) {counter} : index")
        advance = [f"{after} = arith.addi {names}, {steps} : index", f"scf.yield {after} : index"]
        body = region(
            " do", [f"^bb0({names}: index):", *lines, *advance], f" attributes {{{facts}}}"
        )
        head = f"{self.names.new()} = scf.while ({counter} = {zero}) : (index) -> index"
        return region(head, test, body)

    def generic(self, generic: Generic) -> str:
        axes, body = generic.axes, generic.body
        self.forget(generic)
        inputs, output = _operands(generic)
        views = [self.view(element, axes) for element in inputs]
        plain = {part for _, _, results in views for part in results}
        outputs = [self.view(output, axes)] if output else []
        if not plain.union(*(results for _, _, results in outputs)) >= set(_dimensions(axes)):
            views.append(self.domain(axes))
        with self.scope() as lines:
            elements = [*inputs, *[None] * (len(views) - len(inputs)), *[output] * len(outputs)]
            arguments = []
            for element in elements:
                name = self.names.new(element.buffer.label if element else "point")
                arguments.append(f"{name}: {type_name(element.type) if element else 'i8'}")
                self.values.update({element: name} if element else {})
            for position, axis in enumerate(axes):
                self.values[axis] = self.let(f"linalg.index {position} : index", axis.label)
            if output and isinstance(store := body[-1], Store):
                self.statements(body[:-1])
                lines.append(f"linalg.yield {self.value(store.value)} : {type_name(output.type)}")
            else:
                self.statements(body)
                lines.append("linalg.yield")
            used = set(re.findall(r"%[\w-]+", " ".join(lines[len(axes) :])))
            lines[: len(axes)] = [line for line in lines[: len(axes)] if line.split()[0] in used]
        dimensions = commas(_dimensions(axes))
        maps = commas(f"affine_map<({dimensions}) -> ({commas(r)})>" for _, _, r in views + outputs)
        kinds = commas('"parallel"' if k is Kind.PARALLEL else '"reduction"' for k in generic.kinds)
        head = f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
        for word, group in (("ins", views), ("outs", outputs)):
            if group:
                names, types, _ = zip(*group, strict=True)
                head += f"\n    {word}({commas(names)} : {commas(types)})"
        head += f"\n    attrs = {{{commas(_facts(generic))}}}"
        return region(head, [f"^bb0({commas(arguments)}):", *lines])

    def view(self, element: Load, axes: tuple[Index, ...]) -> tuple[str, str, list[str]]:
        """The operand for an element: its name, its type and the results of its map."""
        buffer, dimensions = element.buffer, dict(zip(axes, _dimensions(axes), strict=True))
        forms = [affine(subscript, axes) for subscript in element.indices]
        results = [
            " + ".join(
                dimensions[a] + f" * {f.steps[a]}" * (f.steps[a] > 1) for a in axes if a in f.steps
            )
            or "0"
            for f in forms
        ]
        starts = [form.base for form in forms]
        shape = [linear(((a.stop - 1, step) for a, step in f.steps.items()), 1) for f in forms]
        if tuple(shape) == buffer.shape and all(start is ZERO for start in starts):
            return self.values[buffer], memref(buffer), results
        parts = [s * stride for s, stride in zip(starts, strides_of(buffer), strict=True)]
        static = all(known(part) is not None for part in parts)
        type = memref(buffer, shape, known(linear((part, 1) for part in parts)) if static else None)
        ranges = " ".join(map(self.mixed, (starts, shape, [ONE] * len(shape))))
        text = f"memref.subview {self.values[buffer]}{ranges} : {memref(buffer)} to {type}"
        return self.let(text, buffer.label), type, results

    def domain(self, axes: tuple[Index, ...]) -> tuple[str, str, list[str]]:
        """An operand that only has a shape, since `linalg` takes its loop bounds from operands."""
        shape, zeros = tuple(axis.stop for axis in axes), (ZERO,) * len(axes)
        type = memref(Buffer("", Type.I8, shape, strides=zeros), shape)
        point = self.let("memref.alloca() : memref<i8>", "point")
        text = (
            f"memref.reinterpret_cast {point} to offset: [0], sizes: "
            f"{self.mixed(shape)}, strides: {self.mixed(zeros)} : memref<i8> to {type}"
        )
        return self.let(text, "domain"), type, _dimensions(axes)


def _dimensions(axes: tuple[Index, ...]) -> list[str]:
    return [f"d{position}" for position in range(len(axes))]


def _operands(generic: Generic) -> tuple[list[Load], Load | None]:
    """The accesses that `linalg` can describe. The others stay in the body."""
    changed = written(generic.body)

    def is_operand(element: Load) -> bool:
        forms = [affine(subscript, generic.axes) for subscript in element.indices]
        return all(
            not form.irregular
            and all(step > 0 for step in form.steps.values())
            and form.base.names.isdisjoint(changed)
            and not _has_effects(form.base)
            for form in forms
        )

    stores = [statement for statement in generic.body if isinstance(statement, Store)]
    parts = (part for store in stores for part in always_evaluated(store.value))
    loads = [part for part in dict.fromkeys(parts) if isinstance(part, Load) and part.indices]
    inputs = [element for element in loads if element.buffer not in changed and is_operand(element)]
    is_single = [s for s in generic.body[:-1] if isinstance(s, Prefetch)] + stores[:1] == [*generic.body]
    return inputs, stores[0].target if stores and is_single and is_operand(stores[0].target) else None


def _facts(generic: Generic) -> Iterator[str]:
    yield f"kachel.names = [{commas(string(axis.name) for axis in generic.axes)}]"
    yield f"kachel.line = {generic.line}"
    if Kind.ORDERED in generic.kinds:
        yield "kachel.ordered"
    if schedule := generic.schedule:
        yield f"kachel.steps = array<i64: {commas(schedule.steps)}>"
        if schedule.vector is not None:
            yield f"kachel.vector = array<i64: {schedule.vector}, {schedule.lanes}>"
    if generic.joined:
        yield "kachel.joined"
