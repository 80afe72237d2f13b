"""Inlining a checked program: the caller's values go in, and its own names are made unique."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kachel.dsl import limits
from kachel.dsl.checker import complexes, views
from kachel.dsl.checker.context import Context, limit_depth
from kachel.dsl.checker.values import Number, Tensor
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.nodes import Node, find, map_children, rewrite
from kachel.ir.program import (
    Body,
    Buffer,
    Parallel,
    Program,
    Read,
    Statement,
    Swap,
    Tile,
    expand_statements,
)

_MAX_DEPTH = 2 * limits.EXPRESSION_DEPTH + 2 * limits.BLOCK_DEPTH


def splice(
    context: Context,
    program: Program,
    values: Mapping[e.Param, e.Expr],
    arguments: Mapping[Buffer, Tensor | Number],
    where: Where,
) -> None:
    """Append the body of a program, given its sizes and attributes, and its inputs and outputs."""
    inliner = _Inliner(context, values, arguments, where)
    body = inliner.visit(expand_statements(program.body, inliner.copies_for))
    depth = max([statement.depth for statement in body], default=0)
    limit_depth(depth + context.block_depth, where, _MAX_DEPTH)
    for tile in program.tiles:
        size, align, pinned = inliner.visit((tile.size, tile.align, tile.pinned))
        if not (context.is_static(align) and context.is_static(pinned or align)):
            message = "a tile's size= and align= must depend on sizes and attributes alone"
            raise CompileError.at(where, message)
        context.tiles.append(Tile(size, align, pinned, tile.where))
    context.inlined.update(find(body, Statement))
    context.body += body


class _Inliner:
    def __init__(
        self,
        context: Context,
        values: Mapping[e.Param, e.Expr],
        arguments: Mapping[Buffer, Tensor | Number],
        where: Where,
    ) -> None:
        self.context, self.where = context, where
        self.arguments = {buffer.parts: value for buffer, value in arguments.items()}
        self.complex = {buffer.parts for buffer in arguments if buffer.type.is_complex}
        self.done = dict[Node, Node](values.items())

    def copies_for(self, statement: Statement) -> Body | None:
        """Only whole buffers can change places. Views are copied."""
        if not isinstance(statement, Swap):
            return None
        found = [self.arguments[x] for x in statement.targets if x in self.arguments]
        return None if all(isinstance(x, Tensor) and x.is_whole for x in found) else statement.body

    def visit(self, tree: Any) -> Any:
        return rewrite(tree, self._once)

    def _once(self, node: Node) -> Node:
        if node not in self.done:
            self.done[node] = self._translate(node)
        return self.done[node]

    def _translate(self, node: Node) -> Node:
        match node:
            case Read() if node.buffer in self.arguments:
                return self._access(node)
            case Buffer() if node in self.arguments:
                return self._buffers(node)[0]
            case Parallel():
                shared = {x: op for buffer, op in node.accumulated for x in self._buffers(buffer)}
                indices, body = self.visit((node.indices, node.body))
                return Parallel(indices, body, tuple(shared.items()), node.line)
            case e.Named():
                return map_children(node, self._once).but(name=self.context.fresh(node.label))
        return map_children(node, self._once)

    def _buffers(self, buffer: Buffer) -> list[Buffer]:
        if isinstance(value := self.arguments.get(buffer), Tensor):
            return [part.buffer for part in views.parts(value)]
        return [self.visit(buffer)]

    def _access(self, node: Read) -> e.Expr:
        value, part = self.arguments[node.buffer], 0
        subscripts, default, bounds = self.visit((node.subscripts, node.default, node.bounds))
        if node.buffer in self.complex:
            subscripts, part = subscripts[:-1], e.known(subscripts[-1]) or 0
        if not isinstance(value, Tensor):
            return e.cast(complexes.parts(value)[part].expr, node.type)
        read = views.parts(value)[part].at(*subscripts).read(node.where or self.where, default)
        return read.remake(*read.fields()[:-1], (*bounds, *read.bounds))
