"""Checkpoints: copies of what a statement, or one step of a loop, is about to overwrite."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kachel.dsl.gradient import terms
from kachel.dsl.gradient.terms import Names, assign, element
from kachel.ir import expr as e
from kachel.ir.bounds import extremes
from kachel.ir.dependences import Access, Dependences, accesses_in, changed_in, defined_in
from kachel.ir.expr import Expr, Index
from kachel.ir.kernel import bodies, indices_of
from kachel.ir.nodes import Node, find, names_in, rewrite
from kachel.ir.program import Assign, Body, Buffer, Declare, For

Steps = tuple[Index, Expr]
"""The variable of a loop, and how many of its steps run."""
_Span = tuple[Expr, Expr | None]
"""The first subscript along an axis, and how many there are. None stands for a single one."""


class Checkpoint(NamedTuple):
    declare: Declare
    save: Assign
    restore: Assign

    @property
    def is_whole(self) -> bool:
        return terms.covers_target(self.restore)


def checkpoints(body: Body, buffer: Buffer, names: Names, steps: Steps | None) -> list[Checkpoint]:
    """Of the boxes that `body` may write. With `steps`, each is a tape with a copy for each."""
    found = []
    step = steps[0] if steps else None
    for box in _footprint(body, buffer, step):
        spans = [(start, count) for start, count in box if count]
        axes = [names.axis(count) for _, count in spans]
        offsets = iter(axes)
        live = element(buffer, [start + next(offsets) if count else start for start, count in box])
        ranges = [(e.ZERO if step in start.names else start, count) for start, count in spans]
        ranges = [(e.ZERO, steps[1]), *ranges] if steps else ranges
        starts = tuple(start for start, _ in ranges)
        copy = names.buffer(f"{buffer.label}_{'tape' if steps else 'before'}", buffer.type, ranges)
        kept = element(copy, list(map(Expr.__add__, starts, [step, *axes] if step else axes)))
        inside = (live.is_inside,)
        save, restore = assign(axes, kept, live, inside), assign(axes, live, kept, inside)
        found.append(Checkpoint(terms.zeros(copy), save, restore))
    return found


def worth_taping(body: Body, step: Index) -> list[Buffer]:
    """The buffers of a loop's step that cost more to compute again than to keep for every step.

    They are its contractions, and what it computes from each element of one, as by adding a bias.
    The tapes that turn out to be needless are dead code.
    """
    own = {x.buffer for x in body if isinstance(x, Declare)}
    moving = {step, *defined_in(body), *changed_in(body)}
    products: list[Buffer] = []
    found = []
    for node in (x for x in body if isinstance(x, Assign) and x.target.buffer in own):
        buffer = node.target.buffer
        if terms.covers_target(node) and names_in((buffer.shape, buffer.starts)).isdisjoint(moving):
            products += [buffer] * terms.is_contraction(node)
            is_costly = any(x.shape == buffer.shape and x in node.names for x in products)
            found += [buffer] if is_costly and is_written_once(body, buffer) else []
    return found


def _footprint(body: Body, buffer: Buffer, step: Index | None) -> list[tuple[_Span, ...]]:
    inner = {*defined_in(body), *changed_in(body)}
    variables = [name for name in inner if isinstance(name, Index)]
    inner |= {axis.step for axis in variables if isinstance(axis.step, e.Param)}
    known = _fixed_scalars(body, inner)
    whole = tuple(zip(terms.starts_of(buffer), buffer.shape, strict=True))

    def span(at: Expr, axis: _Span) -> _Span:
        at = rewrite(at, known.get)
        if not terms.cannot_fail(at):
            return axis
        if at.names.isdisjoint(inner):
            return at, None
        ends = extremes(at, variables, trusting=True)
        if not ends or not names_in(ends).isdisjoint(inner) or not terms.cannot_fail(ends):
            return axis
        count = ends[1] + 1 - ends[0]
        is_all = ends[0] is axis[0] and e.same_count(count, axis[1] or count)
        is_clamped = any(x.op in ("min", "max") and x is not count for x in find(count, e.Apply))
        return axis if is_all or step in count.names or is_clamped else (ends[0], count)

    writes = (x for x in find(body, Assign) if x.target.buffer is buffer)
    boxes = dict.fromkeys(
        whole if terms.covers_target(x) else tuple(map(span, x.target.subscripts, whole))
        for x in writes
    )
    return [whole] if whole in boxes else list(boxes)


def _fixed_scalars(body: Body, inner: set[Node]) -> dict[Node, Node]:
    """The integers that a block names once, such as `k = ids[p]`, by their values at its start."""
    known: dict[Node, Node] = {}
    own = {node.buffer for node in body if isinstance(node, Declare)}
    writes = [node.target.buffer for node in find(body, Assign)]
    for at, node in enumerate(body):
        if isinstance(node, Assign) and node.target.buffer in own and not node.target.subscripts:
            is_once = writes.count(node.target.buffer) == 1 and node.op is None
            is_first = node.target.buffer not in terms.read_by(body[:at])
            value = rewrite(node.value, known.get)
            if is_once and is_first and terms.covers_target(node) and value.names.isdisjoint(inner):
                known[node.target] = value
    return known


def is_written_once(body: Body, buffer: Buffer) -> bool:
    """Whether no element is written after it has been used or written.

    Then what the buffer holds at the end serves every read, and nothing of it needs a copy.
    """
    is_flag = any(loop.running is buffer for loop in find(body, For))
    return not is_flag and not any(_overwrites(body, buffer))


def _overwrites(body: Body, buffer: Buffer) -> Iterator[bool]:
    def meets(axes: Sequence[Index], scope: Body, first: list[Access], second: Body) -> bool:
        writes = [access for access in accesses_in(second, [buffer]) if access.is_write]
        if not (first and writes):
            return False
        steps = Dependences(axes, scope)
        return any(steps.precedes(one, other) for one in first for other in writes)

    earlier: list[Access] = []
    for node in (node for node in body if buffer in node.names):
        own = accesses_in((node,), [buffer])
        # Two steps of a loop that nothing uses stand for any two statements of a block.
        yield meets([Index("turn", e.index(2))], body, earlier, (node,))
        earlier += own
        if isinstance(node, Assign) and node.target.buffer is buffer:
            yield terms.collides(node.axes, node.target, node.condition)
            yield buffer in names_in([node.value, node.condition, *node.target.subscripts])
        for inner in bodies(node):
            if axes := indices_of(node):
                yield meets(axes, inner, own, inner)
            yield from _overwrites(inner, buffer)
