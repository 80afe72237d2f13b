"""Forward substitution of the buffers of a checked op that are functions of their subscripts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from kachel.ir import expr as e
from kachel.ir.dependences import changed_in
from kachel.ir.expr import Expr
from kachel.ir.nodes import Node, contains, find, rewrite, substitute
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    Read,
    Reduce,
    Role,
    is_from_table,
)
from kachel.lowering.emit.hoisting import cannot_fail

T = TypeVar("T")

_MAX_NODES = 200


class Stage(NamedTuple):
    definition: Assign
    """The only statement that writes the buffer. It reads only inputs and tables."""
    fill: Expr
    position: int


def constant_fills(body: Body) -> dict[Buffer, Expr]:
    """The block's own buffers that start full of a constant."""
    local = (s for s in body if isinstance(s, Declare) and s.buffer.role is Role.LOCAL)
    return {s.buffer: s.fill for s in local if not s.fill.names}


def find_stages(body: Body, is_wanted: Callable[[Assign], bool]) -> dict[Buffer, Stage]:
    """Those of a block with two axes or more. Each has the earlier ones substituted into it."""
    fills = constant_fills(body)
    writers = Counter(buffer for statement in body for buffer in changed_in(statement))
    stages: dict[Buffer, Stage] = {}
    for at, statement in enumerate(body):
        if not isinstance(statement, Assign) or statement.op or len(statement.axes) < 2:
            continue
        buffer = statement.target.buffer
        is_only_writer = buffer in fills and writers[buffer] == 1
        if is_only_writer and statement.target.subscripts == statement.axes:
            whole = inlined(statement, stages, at)
            if _is_pure(whole) and is_wanted(whole):
                stages[buffer] = Stage(whole, fills[buffer], at)
    return stages


def _is_pure(statement: Assign) -> bool:
    parts = statement.value, statement.condition, [axis.stop for axis in statement.axes]
    # Only among floats can `_hiding_table` keep the zeros of a table from being skipped.
    roles = (Role.INPUT, Role.TABLE) if statement.target.type.is_float else (Role.INPUT,)
    is_fixed = all(read.buffer.role in roles for read in find(parts, Read))
    is_short = len(statement.descendants) <= _MAX_NODES and not contains(parts, Reduce, Block)
    return is_fixed and is_short and cannot_fail(statement)


def inlined(tree: T, stages: Mapping[Buffer, Stage], position: int) -> T:
    """For a statement at that position: with the value of each stage in the place of its reads."""

    def rule(node: Node) -> Node | None:
        stage = stages.get(node.buffer) if isinstance(node, Read) else None
        if not (isinstance(node, Read) and stage and stage.position < position):
            return node if node.is_name else None
        if node.is_inside is not e.TRUE:
            return None
        axes, subscripts = stage.definition.axes, rewrite(node.subscripts, rule)
        places = dict(zip(axes, subscripts, strict=True))
        ranges = (e.within(places[axis], e.ZERO, substitute(axis.stop, places)) for axis in axes)
        test, value = substitute((stage.definition.condition, stage.definition.value), places)
        value = rewrite(value, _hiding_table)
        return e.cast(e.cond(e.cond(e.all_of(ranges), test, e.FALSE), value, stage.fill), node.type)

    return rewrite(tree, rule) if stages else tree


def _hiding_table(node: Node) -> Node | None:
    """A sum skips the zeros of a table, but not those of a buffer that was made from one."""
    if isinstance(node, Expr) and is_from_table(node) and node.type.is_float:
        return e.apply("add", node, e.const(-0.0, node.type))
    return node if node.is_name else None


def without_unread(body: Body, stages: Mapping[Buffer, Stage]) -> Body:
    """Without the stages that nothing reads any more, and the buffers that are only declared."""
    kept, used = [], set[Node]()
    for statement in reversed(body):
        match statement:
            case Assign(target=Read(buffer)) if buffer in stages and buffer not in used:
                pass
            case Declare(buffer, e.Const()) if buffer.role is Role.LOCAL and buffer not in used:
                pass
            case _:
                kept.append(statement)
                used |= statement.names
    return tuple(reversed(kept))
