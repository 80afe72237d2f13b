"""Statements as syntax."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kachel.dsl import make, syntax
from kachel.dsl.checker import ranges
from kachel.dsl.checker.values import Range, Scalar, Strength, Tensor
from kachel.dsl.printer import jumps
from kachel.dsl.printer.expressions import SIGNS, Expressions, held
from kachel.dsl.printer.phrases import Oracle, Phrase, type_name
from kachel.dsl.printer.variables import Span, span_of
from kachel.dsl.syntax import Syntax
from kachel.errors import CompileError
from kachel.ir import expr as e
from kachel.ir import program as p
from kachel.ir.nodes import Node, find, names_in
from kachel.ir.types import Type

_HERE = make.NOWHERE
_ENDLESS = 2**62


class Statements(Expressions):
    def __init__(self, oracle: Oracle, program: p.Program) -> None:
        super().__init__(oracle, program.body)
        self._tilings: Mapping[e.Expr, p.Tile] = {tile.size: tile for tile in program.tiles}
        self.scope.tile_sizes.update(self._tilings)
        self._bounds: dict[Syntax, tuple[p.Buffer, e.Expr]] = {}
        """The checker's copies of the bounds of loops, where those are data."""

    def statements(self, body: p.Body) -> None:
        body = jumps.with_flags_at_loops(body)
        last_write = {buffer: at for at, node in enumerate(body) for buffer in _written_by(node)}
        last_use = {name: at for at, node in enumerate(body) for name in node.names}
        at = 0
        while at < len(body):
            match body[at : at + 2]:
                case (p.Declare(flag, e.TRUE), p.For() as loop) if flag is loop.running:
                    if last_use[flag] > at + 1 or not self._loop_with_jumps(loop):
                        self._statement(body[at])
                        self._statement(loop)
                    at += 2
                case (p.Declare(buffer), p.Assign((), target, None, value, e.TRUE)) if (
                    _is_plain_scalar(buffer) and target.buffer is buffer not in value.names
                ):
                    self._scalar(buffer, value, last_write[buffer] > at + 1)
                    at += 2
                case (p.Declare(buffer, fill), *_) if _is_plain_scalar(buffer):
                    self._scalar(buffer, fill, buffer in last_write)
                    at += 1
                case _:
                    self._statement(body[at])
                    at += 1
            if isinstance(body[at - 1], p.For | p.Parallel):
                self._inline_bounds(last_use, at)

    def block(self, body: p.Body) -> syntax.Block:
        with self.scope.block() as nodes:
            self.statements(body)
        return tuple(nodes)

    def name_constants(self, roots: Sequence[Node], label: str = "t") -> None:
        """Name what several places use and reads no data, which the checker puts back in them."""

        def can_name(part: e.Expr) -> bool:
            return not ranges.has_data(part) and self.scope.is_visible(part)

        for part in self.shared(roots, can_name):
            self.let(part, label)

    def _statement(self, node: p.Statement) -> None:
        result: Syntax
        match node:
            case p.Declare():
                result = self._declaration(node)
            case p.Assign():
                self.name_constants([node])
                with self.scope.clauses():
                    result = self._assignment(node)
            case p.Require():
                result = syntax.Require(_HERE, self.test(node.test), make.text(node.message), None)
            case p.Print():
                parts = [make.text(x) if isinstance(x, str) else self.test(x) for x in node.parts]
                result = syntax.Evaluate(_HERE, make.call("print", *parts))
            case p.Swap():
                sides = [
                    [self.scope.known[x].node for x in s] for s in (node.targets, node.sources)
                ]
                result = make.assignment(make.sequence(sides[0]), "=", make.sequence(sides[1]))
            case p.If(test, (), otherwise) if otherwise:
                result = syntax.If(_HERE, self.test(e.negate(test)), self.block(otherwise), None)
            case p.If(test, then, otherwise):
                result = syntax.If(_HERE, self.test(test), self.block(then), self.block(otherwise))
            case jumps.Jump("return"):
                result = syntax.Return(_HERE, None)
            case jumps.Jump():
                result = syntax.Jump(_HERE, node.word)
            case p.Parallel():
                result = self._loop(syntax.Parallel, node.indices, _with_continue(node.body))
            case p.For(index, body, running):
                stop = (
                    [p.If(e.negate(p.Read(running, ())), (jumps.Jump("break"),))] if running else []
                )
                result = self._sequential([index], (*stop, *_with_continue(body)))
            case _:
                raise CompileError(f"a program cannot hold a {type(node).__name__}")
        self.scope.body.append(result)

    def _scalar(self, buffer: p.Buffer, value: e.Expr, is_variable: bool) -> None:
        """A name takes the type of its first value, unless that is weak: then it is declared."""
        self.name_constants([value])
        forms = self.closed(value)
        first, name = forms[-1].scalar, make.name(self.scope.fresh(buffer.label))
        is_typed = first.expr.type is buffer.type and not (is_variable and first.kind.is_weak)
        if is_typed and not (is_variable and isinstance(value, e.Const) and len(forms) > 1):
            node = make.assignment(name, "=", forms[-1].node)
        else:
            stored = self.oracle.stored(forms, buffer.type)
            node = syntax.Declare(_HERE, name, type_name(buffer.type), None, None, stored)
            first = self.oracle.cast(forms[-1], buffer.type).scalar
            if buffer.type is Type.INDEX and forms[-1].scalar.kind.strength is Strength.WEAK:
                first = forms[-1].scalar
        self.scope.body.append(node)
        if not is_variable and buffer.label == "bound" and buffer.type is Type.INDEX:
            self._bounds[node] = buffer, value
        variable = Scalar(p.Read(buffer, ()), first.kind.strength)
        self.scope.known[buffer] = Phrase(name, variable if is_variable else held(first))

    def _inline_bounds(self, last_use: Mapping[Node, int], end: int) -> None:
        """Move copied bounds back into the loop just printed, if only its first range uses them."""
        body = self.scope.body
        while len(body) > 1 and body[-2] in self._bounds:
            (buffer, value), loop = self._bounds[body[-2]], body[-1]
            if not (isinstance(loop, syntax.For | syntax.Parallel) and last_use[buffer] < end):
                return
            words, (first, *others) = make.words_in(self.scope.known[buffer].node), loop.clauses
            uses = [x for x in syntax.walk(loop) if isinstance(x, syntax.Name) and x.word in words]
            needs_def = self.shared([value], lambda _: True) or find(value, p.Block)
            if needs_def or len(uses) != 1 or uses[0] not in syntax.walk(first):
                return
            loop.clauses = make.copied(first, {uses[0]: self.index(value)}), *others
            del body[-2]

    def _declaration(self, node: p.Declare) -> Syntax:
        buffer = node.buffer
        extents = [self.range(_span(axis)) for axis in Tensor(buffer).axes]
        is_zero = node.fill is e.const(0, buffer.type)
        fill = None if is_zero else self.oracle.stored(self.closed(node.fill), buffer.type)
        name = make.name(self.scope.fresh(buffer.label))
        strength = Strength.WEAK if buffer.type is Type.INDEX else Strength.TYPED
        self.scope.known[buffer] = Phrase(name, Tensor(buffer, strength))
        level = make.name(buffer.level) if buffer.level else None
        copies = make.number(buffer.copies) if buffer.copies > 1 else None
        annotation = make.subscript(type_name(buffer.type), *extents)
        return syntax.Declare(_HERE, name, annotation, level, copies, fill)

    def _assignment(self, node: p.Assign) -> Syntax:
        if not node.axes and node.condition is not e.TRUE:
            then = self.block((node.but(condition=e.TRUE),))
            return syntax.If(_HERE, self.test(node.condition), then, None)
        starts = {axis: _start_on_target(axis, node.target) for axis in node.axes}
        clauses = [self.clause(axis, start) for axis, start in starts.items()]
        target, tests = self.element(node.target, is_whole=True), self.filter(node.condition)
        op, value = node.op or "", node.value
        if op == "add" and isinstance(value, e.Apply) and value.op == "neg":
            op, (value,) = "sub", value.args
        sign = f"{SIGNS.get(op, op)}="
        right = self.oracle.stored(self.closed(value), node.target.type, sign, value.type)
        is_implied = [start is not None for start in starts.values()]
        is_implied[-1:] = [x and not tests for x in is_implied[-1:]]
        needed = _needed_clauses(clauses, is_implied, target)
        return make.assignment(target, sign, right, (*needed, *tests))

    def _loop_with_jumps(self, loop: p.For) -> bool:
        """Print a nest that one `break` leaves as one loop, if all uses of its flag are jumps."""
        running, header = loop.running, list[e.Expr]()
        inner: p.Body = (loop,)
        while True:
            match inner:
                case (p.For(index, inner_body, flag),) if flag is running:
                    header, inner = [*header, index], inner_body
                case (p.If(test, (p.For(running=flag),) as then, ()),) if flag is running:
                    header, inner = [*header, test], then
                case _:
                    break
        goes_on: e.Expr = e.TRUE
        match inner:
            case (p.If(test, then, (stop,)),) if _is_while(header, inner):
                if jumps.clears(stop, running) and running not in test.names:
                    goes_on, inner = test, then
        restored = jumps.with_jumps(inner, "continue", running)
        if restored is not None:
            self.scope.body.append(self._sequential(header, restored, goes_on))
        return restored is not None

    def _sequential(self, header: Sequence[e.Expr], body: p.Body, test: e.Expr = e.TRUE) -> Syntax:
        if _is_while(header, body):
            return syntax.While(_HERE, self.test(test), self.block(body))
        return self._loop(syntax.For, header, body)

    def _loop(
        self, kind: type[syntax.For | syntax.Parallel], header: Sequence[e.Expr], body: p.Body
    ) -> Syntax:
        """The header has the loop's variables and filters."""
        clauses: list[syntax.Clause | syntax.Filter] = []
        with self.scope.clauses():
            for part in header:
                if not isinstance(part, e.Index):
                    clauses += self.filter(part)
                else:
                    clauses.append(self.clause(part) if part.step is e.ONE else self._tiles(part))
            return kind(_HERE, tuple(clauses), self.block(body))

    def _tiles(self, index: e.Index) -> syntax.Clause:
        if (tiling := self._tilings.get(index.step)) is None:
            raise CompileError(f"the step of '{index.label}' is not the size of one of the tiles")
        span = self.span(index)
        options = {"align": tiling.align} if tiling.align is not e.ONE else {}
        match tiling.pinned:
            case e.Apply("max", (size, tiling.align)) | (e.Expr() as size):
                options["size"] = size
        keywords = {word: self.index(value) for word, value in options.items()}
        over = make.call("tiles", self.range(span), **keywords)
        word = self.bind(index, span)
        name, symbol = make.name(word), self.variables.bound[index].symbol
        start = Phrase(make.member(name, "start"), Scalar(symbol, Strength.POSITION))
        self.scope.known[symbol] = start
        self.scope.known[index.length] = Phrase(
            make.call("len", name), Scalar(index.length, Strength.WEAK)
        )
        self.tiles[index.length] = span.start + index, name
        return make.clause(word, over)


def _with_continue(body: p.Body) -> p.Body:
    restored = jumps.with_jumps(body, "continue")
    return body if restored is None else restored


def _is_while(header: Sequence[e.Expr], body: p.Body) -> bool:
    match header:
        case [e.Index(stop=e.Const(value=count)) as turn]:
            return count == _ENDLESS and turn not in names_in(body)
    return False


def _is_plain_scalar(buffer: p.Buffer) -> bool:
    return not buffer.shape and buffer.level is None and buffer.copies == 1


def _written_by(node: p.Statement) -> set[p.Buffer]:
    return {write.target.buffer for write in find(node, p.Assign)}


def _span(axis: Range) -> Span:
    """The range that a buffer was declared with, whose length the checker keeps from below 0."""
    match axis.count:
        case e.Apply("max", (count, e.ZERO)):
            if span := span_of(axis.start, count):
                return span
    return span_of(axis.start, axis.count) or Span(axis.start, axis.stop)


def _start_on_target(index: e.Index, target: p.Read) -> e.Expr | None:
    """The start of the axis that a variable would get with no clause, if it covers that axis."""
    for subscript, axis in zip(target.subscripts, Tensor(target.buffer).axes, strict=True):
        if subscript is axis.start + index:
            return axis.start if axis.count is index.stop and not target.bounds else None
    return None


def _needed_clauses(
    clauses: list[syntax.Clause], is_implied: list[bool], target: Syntax
) -> list[syntax.Clause]:
    """Leave out the implied ones, if the variables then keep their order."""
    words = [clause.name.word for clause in clauses]
    left = [
        word for word in dict.fromkeys(x.word for x in syntax.free_names(target)) if word in words
    ]
    if words[: len(left)] != left:
        return clauses
    return [clause for clause, implied in zip(clauses, is_implied, strict=True) if not implied]
