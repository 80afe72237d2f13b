"""Store sinking: the stores in the arms of a branch become one plain store after it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

from kachel.ir.dependences import Access, Dependences, accesses_in, defined_in
from kachel.ir.expr import Apply, known
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Load,
    Store,
    accesses,
    address,
    groups,
    is_in_range,
    map_bodies,
    written,
)
from kachel.ir.nodes import Node, find, names_in, rewrite
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement


def sink_stores(kernel: Kernel) -> Kernel:
    """A masked store is slow, and for narrow or interleaved elements it goes one lane at a time.

    Before:  if x[i] > 0: y[i] = a
    After:   t = y[i];  if x[i] > 0: t = a;  y[i] = t
    """
    numbers = count()

    def block(body: Body, around: tuple[Parallel, ...]) -> Iterator[Statement]:
        for item in groups(body):
            if not isinstance(item, tuple):
                inside = (*around, item) if isinstance(item, Parallel) else around
                yield map_bodies(item, partial(block, around=inside))
            elif any(member.serial for member in item):
                yield from item  # The guards of a sum's tiles are found by their form.
            else:
                for member in item:
                    sinker = _Sinker(member, around, numbers)
                    yield member.but(body=tuple(x for s in member.body for x in sinker.sunk(s)))

    return kernel.with_body(block(kernel.body, ()))


@dataclass
class _Sinker:
    generic: Generic
    around: tuple[Parallel, ...]
    numbers: Iterator[int]

    def sunk(self, branch: Statement) -> Body:
        if not isinstance(branch, If) or find(branch, For):
            return (branch,)
        targets = dict.fromkeys(store.target for store in find(branch, Store) if store.indices)
        scalars = {
            target: Load(Buffer(f"{target.buffer.label}.sunk{next(self.numbers)}", target.type, ()))
            for target in targets
            if self.may_sink(target, branch)
        }

        def move(node: Node) -> Node | None:
            if isinstance(node, Store) and node.target in scalars:
                return Store(scalars[node.target].buffer, (), rewrite(node.value, move))
            return scalars.get(node) if isinstance(node, Load) else None

        old = (t for t in scalars if t in find(branch, Load) or not _always_sets((branch,), t))
        return (
            *(Alloc(scalar.buffer) for scalar in scalars.values()),
            *(Store(scalars[target].buffer, (), target) for target in old),
            rewrite(branch, move),
            *(Store(target.buffer, target.indices, scalar) for target, scalar in scalars.items()),
        )

    def may_sink(self, target: Load, branch: If) -> bool:
        varying = defined_in(self.generic.body) | written([self.generic])
        if find(target.indices, Check) or not names_in(target.indices).isdisjoint(varying):
            return False
        others = (each for each in accesses(branch) if each.buffer is target.buffer)
        if any(x is not target and not known(address(x) - address(target)) for x in others):
            return False
        if _always_sets((branch,), target):
            return True
        is_irregular = any(map(_is_irregular, find(branch, If)))
        return is_irregular and is_in_range(target) and self.owns(target)

    def owns(self, target: Load) -> bool:
        """Whether no other point or thread can write the element, whatever the tests say."""
        shared = [loop for loop in self.around if target.buffer not in defined_in(loop)]
        axes = [*(index for loop in shared for index in loop.indices), *self.generic.axes]
        body = shared[0].body if shared else self.generic.body
        points, write = Dependences(axes, body), Access(target, True, ())
        others = (each for each in accesses_in(body, [target.buffer]) if each.is_write)
        return not any(points.crossed_by(write, other) for other in (write, *others))


def _is_irregular(branch: If) -> bool:
    """A test of data or of a remainder. Other tests hold over long runs, and checks always."""
    remainders = (part for part in find(branch.test, Apply) if part.op == "mod")
    return not find(branch.test, Check) and bool(find(branch.test, Load) or any(remainders))


def _always_sets(body: Body, target: Load) -> bool:
    return any(
        _always_sets(each.then, target) and _always_sets(each.otherwise, target)
        if isinstance(each, If)
        else isinstance(each, Store) and each.target is target
        for each in body
    )
