"""Runs the in-place check and the race check over an op, with what is known at each place."""

from __future__ import annotations

from collections.abc import Container

from kachel.dsl.checker import inplace, races
from kachel.ir.dependences import Facts, with_facts
from kachel.ir.expr import negate
from kachel.ir.kernel import in_sequence
from kachel.ir.nodes import Node, find, transform
from kachel.ir.program import Assign, Block, Body, For, If, Parallel, Print, Statement


def checked(body: Body, facts: Facts, inlined: Container[Statement]) -> Body:
    """The body, with the buffers that each `parallel` accumulates.

    `facts` are its `require`s. The statements of `inlined` ops have been checked already.
    """

    def block(body: Body, facts: Facts) -> Body:
        return tuple(new for pair in with_facts(body, facts) for new in statement(*pair))

    def statement(node: Statement, facts: Facts) -> Body:
        match node:
            case _ if node in inlined:
                return (node,)
            case Assign():
                return (inplace.checked_assign(node, facts),)
            case inplace.Together():
                return inplace.checked_tuple(node, facts)
            case Parallel():
                *tests, loop = races.checked(node.but(body=block(node.body, facts)), facts)
                assert isinstance(loop, Parallel)
                return *tests, *(in_sequence(loop, loop.body) if find(loop, Print) else (loop,))
            case For():
                return (node.but(body=block(node.body, facts)),)
            case If(test, then, otherwise):
                arms = block(then, (*facts, test)), block(otherwise, (*facts, negate(test)))
                return (If(test, *arms),)
        return (node,)

    def inside(node: Node) -> Node | None:
        return node.but(body=block(node.body, facts)) if isinstance(node, Block) else None

    return block(transform(body, inside), facts)
