"""Complete unrolling of short loops, and scalar replacement of the small arrays that they index."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, dropwhile

from kachel.hardware import Hardware
from kachel.ir.dependences import defined_in
from kachel.ir.expr import ONE, Const, Index, index, known
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    Store,
    accesses,
    address,
    as_loops,
    indices_of,
    map_bodies,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, names_in, substitute, transform
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.iteration_counts import loop_indices, trips
from kachel.lowering.analysis.operands import arrays_in

_MAX_EXTENT = 7
"""A longer axis can fill the lanes by itself."""
_MAX_ELEMENTS = 49
_MAX_STORES = 700
"""In the unrolled code of one block."""
_MAX_SHORT, _MAX_FOLDED = 4, 16
"""The stores of a loop that is unrolled to save its overhead; or to fold the entries of a table."""
_MAX_HOISTED = 32
"""Those of one whose loads can then leave the loop around it."""


def unroll_short_loops(kernel: Kernel, hardware: Hardware) -> Kernel:
    """What is left is a loop over scalars, whose iterations can take the lanes.

    Before:  parallel b in B: (t: f32[2];  t[i] = x[b, i] * 2 for i in 2;  y[b] = t[0] * t[1])
    After:   parallel b in B: (t0 = x[b, 0] * 2;  t1 = x[b, 1] * 2;  y[b] = t0 * t1)
    """
    most, numbers = hardware.chooser.threshold("max_unrolled_stores", _MAX_STORES), count()

    def block(body: Body, around: Body) -> Iterator[Statement]:
        for statement in _with_scalars(body, _Unroller(most, numbers), bool(around)) or body:
            allowed = min(most, _allowance(statement, around))
            copies = _Unroller(allowed, numbers).completely(statement) if allowed else None
            inside = partial(block, around=(*around, *[statement] * bool(indices_of(statement))))
            yield from (map_bodies(statement, inside),) if copies is None else copies

    return kernel.with_body(block(kernel.body, ()))


def _allowance(statement: Statement, around: Body) -> int:
    """How many stores it may be unrolled into. One with a parallel axis is left to the tiler."""
    is_serial = isinstance(statement, Generic) and not statement.parallel
    if not (around and (is_serial or isinstance(statement, For))):
        return 0
    tables = [each.indices for each in find(statement, Load) if each.buffer.values]
    if not names_in(tables).isdisjoint(indices_of(statement)):
        return _MAX_FOLDED
    return _MAX_HOISTED if is_serial and _rereads_own_row(statement, around) else _MAX_SHORT


def _rereads_own_row(statement: Statement, around: Body) -> bool:
    """Whether many parallel iterations each compare a row of their own with the same others."""
    match around[-2:]:
        case Parallel(indices, _, ()), For(step) if trips(indices) > _MAX_HOISTED <= trips([step]):
            own = [each for each in arrays_in(statement) if not each.names.isdisjoint(indices)]
            changed = written(around[-1:])
            return bool(own) and all(each.names.isdisjoint({step, *changed}) for each in own)
    return False


class _TooLongError(Exception):
    """A loop has no constant length, or makes too much code."""


@dataclass
class _Unroller:
    budget: int
    """How many more stores and iterations it may write out."""
    numbers: Iterator[int]

    def completely(self, statement: Statement) -> Body | None:
        try:
            return tuple(self.copies((statement,)))
        except _TooLongError:
            return None

    def only(self, body: Body, variables: frozenset[Node]) -> Iterator[Statement]:
        """With the loops over some variables unrolled, and all the loops in those."""
        for statement in body:
            if variables.isdisjoint(indices_of(statement)):
                yield map_bodies(statement, partial(self.only, variables=variables))
            else:
                yield from self.copies((statement,))

    def copies(self, body: Body) -> Iterator[Statement]:
        for statement in as_loops(body):
            match statement:
                case For(loop, inner, None) if loop.step is ONE and not loop.stop.names:
                    if (length := known(loop.stop) or 0) > self.budget:
                        raise _TooLongError
                    for value in range(length):
                        yield from self.copies(
                            substitute(self.renamed(inner), {loop: index(value)})
                        )
                case For():
                    raise _TooLongError
                case If(Const(taken), then, otherwise):
                    yield from self.copies(then if taken else otherwise)
                case _:
                    self.budget -= isinstance(statement, Store)
                    if self.budget < 0:
                        raise _TooLongError
                    yield map_bodies(statement, self.copies)

    def renamed(self, body: Body) -> Body:
        """Each copy of a body declares buffers of its own."""
        own = [alloc.buffer for alloc in find(body, Alloc)]
        if any(buffer.shape and names_in(buffer.shape) for buffer in own):
            raise _TooLongError
        return substitute(body, {b: b.but(name=f"{b.name}.c{next(self.numbers)}") for b in own})


def _with_scalars(body: Body, unroller: _Unroller, is_repeated: bool) -> Body | None:
    """A block with a scalar for each element of its small arrays, if all subscripts unroll."""
    arrays = [alloc.buffer for alloc in find(body, Alloc) if _is_small(alloc.buffer)]
    if not any(Alloc(array) in body for array in arrays):
        return None
    inner = {name for name in defined_in(body) if isinstance(name, Index)}
    elements = accesses(body)
    subscripts = {a: names_in([e.indices for e in elements if e.buffer is a]) for a in arrays}
    arrays = [array for array in arrays if subscripts[array] <= inner]
    variables = frozenset[Node]().union(*(subscripts[array] for array in arrays))
    # A quick estimate, as the blocks that are too long would take longest to write out.
    nests = (loop_indices(around) for each, around in walk(body) if isinstance(each, Store))
    if sum(trips(dropwhile(lambda x: x not in variables, n)) for n in nests) > unroller.budget:
        return None
    try:
        body = tuple(unroller.only(body, variables))
    except _TooLongError:
        return None
    moving: set[Node] = {element.buffer for element in accesses(body) if names_in(element.indices)}
    moving.update(x for name in names_in(body) for x in name.names if x is not name)  # In ranges.
    chosen = {alloc.buffer for alloc in find(body, Alloc) if _is_small(alloc.buffer)} - moving
    outer = [
        around
        for store, around in walk(body)
        if isinstance(store, Store) and store.buffer in chosen
    ]
    if any(isinstance(loop, Generic | Parallel) for around in outer for loop in around):
        return None  # Lanes and threads would each have a copy of a scalar.
    if not (is_repeated or any(isinstance(loop, For) for around in outer for loop in around)):
        return None
    return tuple(_declared(transform(body, partial(_as_scalar, chosen)), chosen))


def _is_small(buffer: Buffer) -> bool:
    extents = [known(extent) or 0 for extent in buffer.shape]
    is_short = min(extents, default=0) > 0 and max(extents) <= _MAX_EXTENT
    return is_short and math.prod(extents) <= _MAX_ELEMENTS and not (buffer.level or buffer.strides)


def _scalars(array: Buffer) -> list[Buffer]:
    size = math.prod(known(extent) or 0 for extent in array.shape)
    return [Buffer(f"{array.name}.at{n}", array.type, ()) for n in range(size)]


def _as_scalar(arrays: set[Buffer], node: Node) -> Node | None:
    if not (isinstance(node, Load | Store) and node.buffer in arrays):
        return None
    scalars = _scalars(node.buffer)
    # One that is out of range is under a test that fails.
    scalar = scalars[(known(address(node)) or 0) % len(scalars)]
    return Load(scalar) if isinstance(node, Load) else Store(scalar, (), node.value)


def _declared(body: Body, arrays: set[Buffer]) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, Alloc) and statement.buffer in arrays:
            yield from map(Alloc, _scalars(statement.buffer))
        else:
            yield map_bodies(statement, partial(_declared, arrays=arrays))
