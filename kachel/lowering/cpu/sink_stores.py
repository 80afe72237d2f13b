"""Store sinking: the stores in the arms of a branch become one plain store after it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from kachel.ir.dependences import Access, Dependences, accesses_in, defined_in
from kachel.ir.expr import Apply, Index, known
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
    walk,
    written,
)
from kachel.ir.nodes import Node, contains, find, names_in, rewrite
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.dependences import has_plain_body
from kachel.lowering.analysis.iteration_counts import loop_indices


def sink_stores(kernel: Kernel) -> Kernel:
    """A masked store is slow, and for narrow or interleaved elements it goes one lane at a time.

    Before:  if x[i] > 0: y[i] = a
    After:   t = y[i];  if x[i] > 0: t = a;  y[i] = t

    The same holds for a loop that updates one element, inside a statement or a `parallel` loop.
    """
    used = {name.name.rpartition(".")[2] for name in find(kernel.body, Buffer)}
    suffixes = (f"sunk{n}" for n in count() if f"sunk{n}" not in used)

    def block(body: Body, around: tuple[Parallel, ...]) -> Iterator[Statement]:
        for item in groups(body):
            if isinstance(item, tuple):
                # The guards of a sum's tiles are found by their form.
                is_sum = any(member.serial for member in item)
                yield from item if is_sum else (sunk(member, around) for member in item)
                continue
            inside = (*around, item) if isinstance(item, Parallel) else around
            new = map_bodies(item, partial(block, around=inside))
            is_plain = isinstance(new, For) and has_plain_body(new)
            yield sunk(new, around) if is_plain or isinstance(new, Parallel) else new

    def sunk(loop: Any, around: tuple[Parallel, ...]) -> Statement:
        sinker = _Sinker(loop, around, suffixes)
        return sinker.loop.but(body=tuple(new for old in loop.body for new in sinker.sunk(old)))

    return kernel.with_body(block(kernel.body, ()))


@dataclass
class _Sinker:
    loop: For | Generic | Parallel
    around: tuple[Parallel, ...]
    suffixes: Iterator[str]

    def sunk(self, inner: Statement) -> Body:
        if not isinstance(inner, If | For) or contains(inner, Generic, Parallel):
            return (inner,)
        targets = dict.fromkeys(store.target for store in find(inner, Store) if store.indices)
        scalars = {
            target: Load(Buffer(f"{target.buffer.label}.{next(self.suffixes)}", target.type, ()))
            for target in targets
            if self.may_sink(target, inner)
        }

        def move(node: Node) -> Node | None:
            if isinstance(node, Store) and node.target in scalars:
                return Store(scalars[node.target].buffer, (), rewrite(node.value, move))
            return scalars.get(node) if isinstance(node, Load) else node if node.is_name else None

        old = (t for t in scalars if t in find(inner, Load) or not _always_sets((inner,), t))
        return (
            *(Alloc(scalar.buffer) for scalar in scalars.values()),
            *(Store(scalars[target].buffer, (), target) for target in old),
            rewrite(inner, move),
            *(Store(target.buffer, target.indices, scalar) for target, scalar in scalars.items()),
        )

    def may_sink(self, target: Load, inner: If | For) -> bool:
        varying = defined_in(self.loop.body) | written([self.loop])
        if find(target.indices, Check) or not names_in(target.indices).isdisjoint(varying):
            return False
        ranges = [name.stop for name in defined_in(inner) if isinstance(name, Index)]
        if target.buffer in names_in(ranges) or target.buffer in defined_in(inner):
            return False
        threads = (loop for loop in (self.loop, *self.around) if isinstance(loop, Parallel))
        if any(target.buffer in dict(loop.accumulated) for loop in threads):
            return False
        others = (each for each in accesses(inner) if each.buffer is target.buffer)
        *earlier, _ = (each for each, _ in walk((inner,)))
        stored = {each.buffer for each in earlier if isinstance(each, Store)}
        is_last = not ranges and target.buffer not in stored
        gaps = (address(other) - address(target) for other in others if other is not target)
        if not (is_last or all(map(known, gaps))):
            return False
        if _always_sets((inner,), target):
            return True
        is_sum = any(loop.is_reduction for loop in find(inner, For))
        pays = not is_sum and (ranges or any(map(_is_irregular, find(inner, If))))
        return bool(pays) and is_in_range(target) and self.owns(target)

    def owns(self, target: Load) -> bool:
        """Whether no other point or thread can write the element, whatever the tests say."""
        every = [*self.around, *([] if isinstance(self.loop, For) else [self.loop])]
        shared = [loop for loop in every if target.buffer not in defined_in(loop)]
        body = shared[0].body if shared else ()
        points, write = Dependences(loop_indices(shared), body), Access(target, True, ())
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
