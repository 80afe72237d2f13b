"""Loop rerolling: turn steps that are written out many times back into a loop, compiled once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kachel.ir.expr import Const, Index, Named, Param, index
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    groups,
    indices_of,
    map_bodies,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, names_in, substitute, transform
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.transforms.step_constants import (
    at_step,
    constants_in,
    has_formula,
    with_constants,
)

_MIN_SAVED = 8
"""A loop must replace this many statements more than it holds."""
_MAX_BODY = 32
_MIN_FUSED_BODY = 12
"""Steps with buffers of their own go this many to an iteration, where they can still be fused."""


def reroll(kernel: Kernel) -> Kernel:
    """The buffer that one iteration leaves for the next shares the storage of the one it received.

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


@dataclass(frozen=True)
class _Window:
    """Consecutive items of a block, as a candidate for one iteration."""

    pattern: tuple[object, ...]
    """Equal for windows that differ only in the buffers that start or end their lives in them."""
    received: list[Buffer]
    """Used before the window, and for the last time in it."""
    left: list[Buffer]
    """Used for the first time in the window, and after it."""


@dataclass(frozen=True)
class _Loop:
    start: int
    length: int
    trips: int
    shared: dict[Buffer, Buffer]
    """For what the first and the last iteration leave, the buffers that the first received."""

    @property
    def saved(self) -> int:
        return self.length * (self.trips - 1)


class _Block:
    """A block as items, each a statement or a group, without the declarations that can move."""

    def __init__(self, body: Body, constant: frozenset[Buffer]) -> None:
        self.constant = constant
        allocs = [s for s in body if isinstance(s, Alloc) and _can_move(s.buffer)]
        self.declared = [alloc.buffer for alloc in allocs]
        rest = groups(tuple(s for s in body if s not in allocs))
        self.items = [item if isinstance(item, tuple) else (item,) for item in rest]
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
        inside = [b for b in self.declared if self.lives_in(b, start, stop)]
        step = Index(f"step.r{self.items[start][0].digest}", index(loop.trips))
        steps = tuple(self.item_at(step, position, loop) for position in range(start, stop))
        body = _with_allocs(substitute(steps, loop.shared), inside)
        items = (
            *self.items[:start],
            (For(step, body),),
            *substitute(tuple(self.items[start + loop.length * loop.trips :]), loop.shared),
        )
        return _with_allocs(items, [buffer for buffer in self.declared if buffer not in inside])

    def item_at(self, step: Index, position: int, loop: _Loop) -> Body:
        """An item of the first iteration, with the constants of iteration `step`."""
        values = {
            each[0]: at_step(each, step, f"constants.{step.name}.{position}.{number}")
            for number, each in enumerate(self.constants(position, loop))
        }
        return with_constants(self.items[position], values)

    def constants(self, position: int, loop: _Loop) -> Iterator[tuple[Const, ...]]:
        """For each constant of an item of the first iteration, its value in every iteration."""
        copies = self.items[position :: loop.length][: loop.trips]
        return zip(*map(constants_in, copies), strict=True)

    def lives_in(self, buffer: Buffer, start: int, stop: int) -> bool:
        return buffer in self.first and start <= self.first[buffer] and self.last[buffer] < stop

    def loops(self) -> Iterator[_Loop]:
        # A quick test first, as most blocks repeat nothing. Scalar steps are best left unrolled.
        outlines = [(s.depth, len(s.names)) for s, *_ in self.items if find(s, Generic)]
        if len(outlines) - len(set(outlines)) < _MIN_SAVED:
            return
        forms = [_anonymous(item) for item in self.items]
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
        if first.pattern != second.pattern or set(first.left) != set(second.received):
            return None
        order = [first.left.index(buffer) for buffer in second.received]
        shared = {first.left[at]: old for at, old in zip(order, first.received, strict=True)}
        can_share = all(self.last[old] < self.first[new] for new, old in shared.items())
        is_constant = any(written(item) & self.constant for item in self.items[start:][:length])
        if not can_share or is_constant or (shared and length < _MIN_FUSED_BODY):
            return None
        trips = 1
        while (
            window := self.window(start + trips * length, length, forms)
        ).pattern == first.pattern:
            if window.received != [previous.left[at] for at in order]:
                break
            previous, trips = window, trips + 1
        shared |= {previous.left[at]: old for at, old in zip(order, first.received, strict=True)}
        loop = _Loop(start, length, trips, shared)
        series = (each for at in range(start, start + length) for each in self.constants(at, loop))
        return loop if all(map(has_formula, series)) else None

    def window(self, start: int, length: int, forms: list[Body]) -> _Window:
        stop = start + length
        uses = [buffer for buffers in self.buffers[start:stop] for buffer in buffers]
        roles: dict[Buffer, object] = {}
        received, left = [], []
        for number, buffer in enumerate(dict.fromkeys(uses)):
            starts = self.first.get(buffer, -1) >= start
            ends = self.last.get(buffer, stop) < stop
            roles[buffer] = (number, starts, ends) if starts or ends else buffer
            received += [buffer] * (ends and not starts)
            left += [buffer] * (starts and not ends)
        return _Window((*forms[start:stop], *map(roles.__getitem__, uses)), received, left)


def _can_move(buffer: Buffer) -> bool:
    return not buffer.level and not find(buffer.shape, Load)


def _anonymous(item: Body) -> Body:
    """With its constants, variables and buffers numbered in order, and no line numbers."""
    constants = enumerate(constants_in(item))
    item = with_constants(item, {c: Param(f"constant.{n}", c.type) for n, c in constants})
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
