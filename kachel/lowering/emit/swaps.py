"""Buffer rotation: buffers that are swapped become slots of one, and only slot numbers move.

    Before:  for t in T: (b[i] = f(a[i]);  a, b = b, a)
    After:   p, q = 0, 1;  for t in T: (both[q, i] = f(both[p, i]);  p, q = q, p)

An argument is copied into its slot at the start and out of it at the end, so one that is swapped
outside any loop is better served by the swap's own copies.
"""

from __future__ import annotations

from kachel.errors import Where
from kachel.ir import expr as e
from kachel.ir.nodes import Node, find, transform
from kachel.ir.program import (
    Assign,
    Body,
    Buffer,
    Declare,
    For,
    Parallel,
    Read,
    Role,
    Statement,
    Swap,
    expand_statements,
)
from kachel.ir.types import Type
from kachel.lowering.analysis.reordering import SLOT, SLOTS


def rotate_swapped(body: Body) -> Body:
    while swaps := find(body, Swap):
        group = _group(swaps)
        own = [swap for swap in swaps if swap.targets[0] in group]
        is_repeated = not set(own).isdisjoint(find(find(body, For), Swap))
        is_worthwhile = is_repeated or all(buffer.role is Role.LOCAL for buffer in group)
        # A loop that accumulates into a buffer may not otherwise touch it, nor so its other slots.
        shared = {buffer for loop in find(body, Parallel) for buffer, _ in loop.accumulated}
        is_pinned = any(x.level or x in shared or e.ZERO in x.shape for x in group)
        if is_worthwhile and not is_pinned and len({buffer.shape for buffer in group}) == 1:
            body = _Slots(group, body, own[0].where).rewritten(body)
        else:
            body = expand_statements(body, dict[Statement, Body]((x, x.body) for x in own).get)
    return body


def _group(swaps: list[Swap]) -> list[Buffer]:
    """The buffers of the first swap, and all that they are swapped with, however indirectly."""
    group = list(swaps[0].targets)
    for buffer in group:
        found = (other for swap in swaps if buffer in swap.targets for other in swap.targets)
        group += [other for other in dict.fromkeys(found) if other not in group]
    return group


class _Slots:
    def __init__(self, group: list[Buffer], body: Body, where: Where) -> None:
        self.where = where
        self.arguments = [buffer for buffer in group if buffer.role is not Role.LOCAL]
        declared = (each.buffer for each in find(body, Declare) if each.buffer in group)
        self.first = self.arguments[0] if self.arguments else next(declared)
        """Its block encloses those of the others."""
        shape = e.index(len(group)), *self.first.shape
        self.storage = Buffer(f"{self.first.name}{SLOTS}", self.first.type, shape)
        self.slots = {x.name: Buffer(f"{x.name}{SLOT}", Type.INDEX, ()) for x in group}

    def rewritten(self, body: Body) -> Body:
        filled = {each.buffer for each in find(body, Declare)}
        body = transform(expand_statements(body, self._statement), self._access)
        if not self.arguments:
            return body
        loads = [self._copy(x, is_load=True) for x in self.arguments if x not in filled]
        stores = [self._copy(x, is_load=False) for x in self.arguments]
        return (*self._declarations(), *loads, *body, *stores)

    def _declarations(self) -> Body:
        starts = (
            Declare(slot, e.index(n), self.where) for n, slot in enumerate(self.slots.values())
        )
        return Declare(self.storage, e.const(0, self.storage.type), self.where), *starts

    def _statement(self, statement: Statement) -> Body | None:
        match statement:
            case Declare(buffer, fill, where) if buffer.name in self.slots:
                axes, element = self._every_element(buffer, "fill")
                is_first = buffer is self.first and not self.arguments
                before = self._declarations() if is_first else ()
                return *before, Assign(axes, element, None, fill, e.TRUE, where)
            case Swap(targets, sources, copies, where) if targets[0].name in self.slots:
                # The temporaries of its copies lend their names, which nothing else has.
                old = [Buffer(x.buffer.name, Type.INDEX, ()) for x in find(copies, Declare)]
                saves = (
                    Declare(x, self._slot(y), where) for x, y in zip(old, sources, strict=False)
                )
                moves = (
                    Assign((), self._slot(x), None, Read(y, ()), e.TRUE, where)
                    for x, y in zip(targets, old, strict=False)
                )
                return *saves, *moves
        return None

    def _slot(self, buffer: Buffer) -> Read:
        return Read(self.slots[buffer.name], ())

    def _access(self, node: Node) -> Read | None:
        if not (isinstance(node, Read) and node.buffer.name in self.slots):
            return None
        starts = node.buffer.starts or (e.ZERO,) * len(node.subscripts)
        offsets = [at - start for at, start in zip(node.subscripts, starts, strict=True)]
        # The clamp proves the slot in range. The buffer's own bounds keep the text of its errors.
        slot = e.minimum(e.maximum(self._slot(node.buffer), 0), len(self.slots) - 1)
        return node.remake(
            self.storage, (slot, *offsets), node.default, node.where, node.all_bounds
        )

    def _every_element(self, buffer: Buffer, role: str) -> tuple[tuple[e.Index, ...], Read]:
        axes = tuple(e.Index(f"d{n}.{role}.{buffer.name}", x) for n, x in enumerate(buffer.shape))
        starts = buffer.starts or (e.ZERO,) * len(axes)
        return axes, Read(buffer, tuple(map(e.Expr.__add__, starts, axes)), None, self.where)

    def _copy(self, argument: Buffer, is_load: bool) -> Assign:
        axes, outside = self._every_element(argument, "load" if is_load else "store")
        inside = self._access(outside)
        assert inside
        target, value = (inside, outside) if is_load else (outside, inside)
        return Assign(axes, target, None, value, e.TRUE, self.where)
