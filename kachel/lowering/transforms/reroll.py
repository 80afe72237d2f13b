"""Loop rerolling: turn steps that are written out many times back into a loop, compiled once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from kachel.ir.expr import Const, Expr, Index, Named, Param, cast, index
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    Store,
    accesses,
    indices_of,
    map_bodies,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute, transform
from kachel.ir.program import Body, Buffer, For, Parallel, Role, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.constants import constant_buffers, statements_and_groups
from kachel.lowering.analysis.liveness import movable_buffers

_MIN_SAVED = 8
"""A loop must replace this many statements more than it holds."""
_MAX_BODY = 32
_MIN_FUSED_BODY = 12
"""The fewest statements in an iteration that passes buffers on, so that later passes can fuse."""


def reroll(kernel: Kernel) -> Kernel:
    """An iteration's live-out buffers reuse the storage of its live-in buffers.

    Before:  b = f(a);  c = f(b);  d = f(c);  e = f(d);  y = g(e)
    After:   for step in 2: (b = f(a);  a = f(b));  y = g(a)

    Steps may differ in their constants, which then become functions of `step`.
    """
    constant = constant_buffers(kernel)

    def block(body: Body) -> Body:
        body = tuple(s if isinstance(s, Generic) else map_bodies(s, block) for s in body)
        while len(body) > _MIN_SAVED and (shorter := _Block(body, constant).rerolled()):
            body = shorter
        return body

    return kernel.with_body(block(kernel.body))


class _Window(NamedTuple):
    """Consecutive items of a block, as a candidate for one iteration."""

    pattern: tuple[object, ...]
    """Equal for windows that differ only in buffers whose live ranges start or end in them."""
    live_in: list[Buffer]
    """Used before the window, and for the last time in it."""
    live_out: list[Buffer]
    """Used for the first time in the window, and after it."""


class _Loop(NamedTuple):
    start: int
    length: int
    trips: int
    reused: dict[Buffer, Buffer]
    """Maps the live-out buffers of the first and the last iteration to the first's live-in ones."""

    @property
    def saved(self) -> int:
        return self.length * (self.trips - 1)


class _Block:
    """A block as items, each a statement or a group, without the declarations that can move."""

    def __init__(self, body: Body, constant: frozenset[Buffer]) -> None:
        self.constant = constant
        self.declared = movable_buffers(body)
        allocs = set(map(Alloc, self.declared))
        self.items = statements_and_groups(tuple(s for s in body if s not in allocs))
        inner = [item for item in self.items if not isinstance(item[0], Alloc)]
        own = {*self.declared, *(alloc.buffer for alloc in find(inner, Alloc))}
        self.buffers = [find(item, Buffer) for item in self.items]
        self.first: dict[Node, int] = {}
        self.last: dict[Node, int] = {}
        for position, item in enumerate(self.items):
            for buffer in own.intersection(names_in(item)):
                self.first.setdefault(buffer, position)
                self.last[buffer] = position

    def rerolled(self) -> Body | None:
        """With the loop that saves the most, if there is one."""
        loop = max(self.loops(), key=lambda loop: loop.saved, default=None)
        if not loop or loop.saved < _MIN_SAVED:
            return None
        start, stop = loop.start, loop.start + loop.length
        inside = [b for b in self.declared if start <= self.first.get(b, -1) <= self.last[b] < stop]
        step = Index(f"step.r{self.items[start][0].digest}", index(loop.trips))
        steps = tuple(self.item_at(step, position, loop) for position in range(start, stop))
        body = _with_allocs(substitute(steps, loop.reused), inside)
        items = (
            *self.items[:start],
            (For(step, body),),
            *substitute(tuple(self.items[start + loop.length * loop.trips :]), loop.reused),
        )
        return _with_allocs(items, [buffer for buffer in self.declared if buffer not in inside])

    def item_at(self, step: Index, position: int, loop: _Loop) -> Body:
        """An item of the first iteration, with the constants of iteration `step`."""
        values = {
            each[0]: _at_step(each, step, f"constants.{step.name}.{position}.{number}")
            for number, each in enumerate(self.constants(position, loop))
        }
        return _with_constants(self.items[position], values)

    def constants(self, position: int, loop: _Loop) -> Iterator[tuple[Const, ...]]:
        """For each constant of an item of the first iteration, its value in every iteration."""
        copies = self.items[position :: loop.length][: loop.trips]
        return zip(*map(_constants_in, copies), strict=True)

    def loops(self) -> Iterator[_Loop]:
        # A quick test first, as most blocks repeat nothing. Scalar steps are best left unrolled.
        outlines = [(s.depth, len(s.names)) for s, *_ in self.items if find(s, Generic)]
        if len(outlines) - len(set(outlines)) < _MIN_SAVED:
            return
        forms = [_canonical(item) for item in self.items]
        for length in range(1, min(_MAX_BODY, len(forms) // 2) + 1):
            start = 0
            while start + 2 * length <= len(forms):
                stop = start + length
                repeats = forms[start:stop] == forms[stop : stop + length]
                loop = self.loop_at(start, length, forms) if repeats else None
                yield from [loop] if loop else []
                start += loop.saved if loop else 1

    def loop_at(self, start: int, length: int, forms: list[Body]) -> _Loop | None:
        first = previous = self.window(start, length, forms)
        second = self.window(start + length, length, forms)
        if first.pattern != second.pattern or set(first.live_out) != set(second.live_in):
            return None
        order = [first.live_out.index(buffer) for buffer in second.live_in]
        reused = {first.live_out[at]: old for at, old in zip(order, first.live_in, strict=True)}
        can_reuse = all(self.last[old] < self.first[new] for new, old in reused.items())
        is_constant = any(written(item) & self.constant for item in self.items[start:][:length])
        if not can_reuse or is_constant or (reused and length < _MIN_FUSED_BODY):
            return None
        for trips in count(1):
            window = self.window(start + trips * length, length, forms)
            passed_on = [previous.live_out[at] for at in order]
            if window.pattern != first.pattern or window.live_in != passed_on:
                break
            previous = window
        reused |= dict(zip(passed_on, first.live_in, strict=True))
        loop = _Loop(start, length, trips, reused)
        series = (each for at in range(start, start + length) for each in self.constants(at, loop))
        return loop if all(map(_has_formula, series)) else None

    def window(self, start: int, length: int, forms: list[Body]) -> _Window:
        stop = start + length
        uses = [buffer for buffers in self.buffers[start:stop] for buffer in buffers]
        roles: dict[Buffer, object] = {}
        live_in, live_out = [], []
        for number, buffer in enumerate(dict.fromkeys(uses)):
            starts = self.first.get(buffer, -1) >= start
            ends = self.last.get(buffer, stop) < stop
            roles[buffer] = (number, starts, ends) if starts or ends else buffer
            live_in += [buffer] * (ends and not starts)
            live_out += [buffer] * (starts and not ends)
        return _Window((*forms[start:stop], *map(roles.__getitem__, uses)), live_in, live_out)


def _canonical(item: Body) -> Body:
    """With its constants, variables and buffers numbered in order, and no line numbers."""
    constants = enumerate(_constants_in(item))
    item = _with_constants(item, {c: Param(f"constant.{n}", c.type) for n, c in constants})
    variables = [variable for statement, _ in walk(item) for variable in indices_of(statement)]
    numbers = {name.name: str(n) for n, name in enumerate([*variables, *find(item, Buffer)])}

    def renamed(node: Node) -> Node | None:
        if isinstance(node, Named) and node.name in numbers:
            return node.but(name=numbers[node.name])
        return node.but(line=0) if isinstance(node, Generic | Parallel) else None

    return transform(item, renamed)


def _with_allocs(items: tuple[Body, ...], buffers: list[Buffer]) -> Body:
    """Declare each buffer just before its first use."""
    result: list[Statement] = []
    for item in items:
        used = names_in(item)
        result += [*(Alloc(buffer) for buffer in buffers if buffer in used), *item]
        buffers = [buffer for buffer in buffers if buffer not in used]
    return tuple(result)


def _constants_in(item: Body) -> list[Const]:
    """Those that may differ between steps: floats, and whole subscripts."""
    floats = [value for value in find(item, Const) if value.type in (Type.F32, Type.F64)]
    fixed = (at for element in accesses(item) for at in element.indices if isinstance(at, Const))
    return [*floats, *dict.fromkeys(fixed)]


def _with_constants(item: Body, values: Mapping[Const, Expr]) -> Body:
    """Replace some of `_constants_in(item)`. An integer is replaced only as a whole subscript."""

    def subscript(at: Expr) -> Expr:
        return values.get(at, at) if isinstance(at, Const) else rewrite(at, rule)

    def rule(node: Node) -> Node | None:
        match node:
            case Load(buffer, indices):
                return Load(buffer, tuple(map(subscript, indices)))
            case Store(buffer, indices, value):
                return Store(buffer, tuple(map(subscript, indices)), rewrite(value, rule))
            case Const() if node.type.is_float:
                return values.get(node)
        return node if node.is_name else None

    return rewrite(item, rule)


def _at_step(values: Sequence[Const], step: Index, name: str) -> Expr:
    """An expression for `values[step]`. Floats go in a table of this name."""
    first = values[0]
    if len(set(values)) == 1:
        return first
    if not first.type.is_float:
        return step * (int(values[1].value) - int(first.value)) + first
    entries = tuple(cast(value, Type.F64) for value in values)
    table = Buffer(name, Type.F64, (index(len(entries)),), Role.TABLE, values=entries)
    return cast(Load(table, (step,)), first.type)


def _has_formula(values: Sequence[Const]) -> bool:
    """Whether `_at_step` can give these values: subscripts must be evenly spaced."""
    return values[0].type.is_float or len({b.value - a.value for a, b in pairwise(values)}) < 2
