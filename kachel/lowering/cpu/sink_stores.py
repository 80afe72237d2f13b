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
    indices_of,
    is_in_range,
    map_bodies,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, names_in, rewrite
from kachel.ir.program import Body, Buffer, If, Parallel, Statement


def sink_stores(kernel: Kernel) -> Kernel:
    """A masked store is slow, and for narrow or interleaved elements it goes one lane at a time.

    Before:  if x[i] > 0: y[i] = a
    After:   t = y[i];  if x[i] > 0: t = a;  y[i] = t
    """
    numbers = count()

    def block(body: Body, around: tuple[Parallel, ...]) -> Iterator[Statement]:
        for item in groups(body):
            if isinstance(item, Parallel):
                inner = tuple(block(item.body, (*around, item)))
                yield sunk(item.but(body=inner), around) if not item.accumulated else item
            elif not isinstance(item, tuple):
                yield map_bodies(item, partial(block, around=around))
            elif any(member.serial for member in item):
                yield from item  # The guards of a sum's tiles are found by their form.
            else:
                yield from (sunk(member, around) for member in item)

    def sunk(loop: Generic | Parallel, around: tuple[Parallel, ...]) -> Statement:
        sinker = _Sinker(loop, around, numbers)
        return loop.but(body=tuple(new for old in loop.body for new in sinker.sunk(old)))

    return kernel.with_body(block(kernel.body, ()))


@dataclass
class _Sinker:
    loop: Generic | Parallel
    around: tuple[Parallel, ...]
    numbers: Iterator[int]

    def sunk(self, branch: Statement) -> Body:
        if not isinstance(branch, If) or any(map(indices_of, find(branch, Statement))):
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
        varying = defined_in(self.loop.body) | written([self.loop])
        if find(target.indices, Check) or not names_in(target.indices).isdisjoint(varying):
            return False
        others = (each for each in accesses(branch) if each.buffer is target.buffer)
        *earlier, _ = (each for each, _ in walk((branch,)))
        is_last = not any(isinstance(s, Store) and s.buffer is target.buffer for s in earlier)
        gaps = (address(other) - address(target) for other in others if other is not target)
        if not (is_last or all(map(known, gaps))):
            return False
        if _always_sets((branch,), target):
            return True
        is_irregular = any(map(_is_irregular, find(branch, If)))
        return is_irregular and is_in_range(target) and self.owns(target)

    def owns(self, target: Load) -> bool:
        """Whether no other point or thread can write the element, whatever the tests say."""
        shared = [loop for loop in self.around if target.buffer not in defined_in(loop)]
        axes = [*(index for loop in shared for index in loop.indices), *indices_of(self.loop)]
        body = shared[0].body if shared else self.loop.body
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
