"""The text of expressions, each written once in the block that first needs it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kachel.dialect.operations import literal, spelling, type_name
from kachel.dialect.text import Names, commas, operation, region
from kachel.ir.expr import ONE, ZERO, Apply, Cond, Const, Expr, Index, Param, Sum, index, known
from kachel.ir.kernel import DOTS, Across, Check, Load, Prefetch, Store, strides_of, written
from kachel.ir.nodes import Node
from kachel.ir.program import Buffer, Statement
from kachel.ir.scalars import UNLIKELY

CHECK = "kachel.check"
FUNCTIONS = {
    CHECK: "(i1, index, index, index, index) -> i1",
    UNLIKELY: "(i1) -> i1",
    **{name: f"(i32, i32, {part.wide}) -> {part.wide}" for name, (part, _) in DOTS.items()},
}

_DIVISIONS = ("floordiv", "mod", "arith.divsi", "arith.remsi")


def memref(buffer: Buffer, shape: Sequence[Expr] | None = None, offset: int | None = 0) -> str:
    """The type of a buffer, or of a view of it."""

    def static(value: Expr) -> object:
        return "?" if known(value) is None else known(value)

    extents = "".join(f"{static(extent)}x" for extent in (buffer.shape if shape is None else shape))
    layout = ""
    if shape is not None or strides_of(buffer) != buffer.row_major:
        start = "" if offset == 0 else f", offset: {'?' if offset is None else offset}"
        layout = f", strided<[{commas(map(static, strides_of(buffer)))}]{start}>"
    return f"memref<{extents}{type_name(buffer.type)}{layout}>"


class Values:
    def __init__(self) -> None:
        self.names = Names()
        self.constants: dict[Const, str] = {}
        self.head: list[str] = []
        """The lines that define the constants."""
        self.lines: list[str] = []
        self.variables: dict[Node, str] = {}
        self.known: ChainMap[Expr, str] = ChainMap()
        """What each enclosing block has computed, innermost first."""
        self.readers: dict[Node, list[Expr]] = {}
        """The known values that depend on each buffer."""
        self.faulting: dict[Expr, bool] = {}

    @contextmanager
    def scope(self) -> Iterator[list[str]]:
        saved = self.lines, self.known
        self.lines, self.known = [], self.known.new_child()
        yield self.lines
        self.lines, self.known = saved

    def bind(self, node: Param | Index | Buffer) -> str:
        self.variables[node] = self.names.new(node.label)
        return self.variables[node]

    def let(self, text: str, label: str = "") -> str:
        name = self.names.new(label)
        self.lines.append(f"{name} = {text}")
        return name

    def remember(self, node: Expr, name: str) -> None:
        self.known[node] = name
        for buffer in node.names:
            if isinstance(buffer, Buffer):
                self.readers.setdefault(buffer, []).append(node)

    def forget(self, statement: Statement) -> None:
        """Drop the values that a statement makes stale."""
        for buffer in written([statement]):
            for node in self.readers.pop(buffer, ()):
                for block in self.known.maps:
                    block.pop(node, None)

    def may_fault(self, node: Expr) -> bool:
        """Whether it is unsafe to evaluate where the program does not."""
        if node not in self.faulting:
            match node:
                case Check() | Load(indices=(_, *_)):
                    result = True
                case Apply(op, (_, divisor)) if op in _DIVISIONS and known(divisor) is None:
                    result = True
                case _:
                    parts = () if node.is_name else node.children
                    result = any(self.may_fault(part) for part in parts if isinstance(part, Expr))
            self.faulting[node] = result
        return self.faulting[node]

    def __call__(self, node: Expr) -> str:
        if isinstance(node, Const):
            return self.constant(node)
        if node.is_name:
            return self.variables[node]
        if node not in self.known:
            self.remember(node, self.compute(node))
        return self.known[node]

    def mixed(self, values: Sequence[Expr]) -> str:
        return f"[{commas(self(v) if known(v) is None else known(v) for v in values)}]"

    def element(self, access: Load | Store | Prefetch) -> str:
        return f"{self.variables[access.buffer]}[{commas(map(self, access.indices))}]"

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
            case Sum():
                return self.total(node)
            case Apply(op, args) if op in FUNCTIONS:
                return self.call(op, args)
            case Apply(_, args):
                name = spelling(node)
                if isinstance(name, Expr):
                    return self(name)
                operands = list(map(self, args))
                return self.let(operation(name, operands, type_name(args[0].type), type))
            case Cond(test, then, otherwise) if self.may_fault(then) or self.may_fault(otherwise):
                head = f"scf.if {self(test)} -> ({type})"
                return self.let(region(head, self.arm(then), region(" else", self.arm(otherwise))))
            case Cond(test, then, otherwise):
                choices = commas(map(self, (test, then, otherwise)))
                return self.let(f"arith.select {choices} : {type}")
            case Load(buffer):
                return self.let(f"memref.load {self.element(node)} : {memref(buffer)}")
            case Across(op, value):
                return self.let(
                    f'"tile.across"({self(value)}) {{op = "{op}"}} : ({type}) -> {type}'
                )
            case Check(test, fault, details):
                return self.call(CHECK, (test, index(fault), *(*details, ZERO, ZERO, ZERO)[:3]))
        raise AssertionError(node)

    def arm(self, node: Expr) -> list[str]:
        with self.scope() as lines:
            lines.append(f"scf.yield {self(node)} : {type_name(node.type)}")
        return lines

    def call(self, name: str, arguments: Sequence[Expr]) -> str:
        return self.let(f"func.call @{name}({commas(map(self, arguments))}) : {FUNCTIONS[name]}")

    def total(self, node: Sum) -> str:
        parts = [*node.terms, *[(ONE, node.offset)] * bool(node.offset)]
        first, *rest = sorted(parts, key=lambda part: part[1] < 0)
        total = self.scaled(*first)
        for term, factor in rest:
            name, part = "addi" if factor > 0 else "subi", self.scaled(term, abs(factor))
            total = self.let(f"arith.{name} {total}, {part} : index")
        return total

    def scaled(self, term: Expr, factor: int) -> str:
        if factor == 1 or term is ONE:
            return self(term * factor)
        return self.let(f"arith.muli {self(term)}, {self(index(factor))} : index")
