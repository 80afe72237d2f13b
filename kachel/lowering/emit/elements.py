"""Lowers element accesses: bounds checks and division checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count

from kachel.errors import Fault
from kachel.ir import bounds
from kachel.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Index,
    all_of,
    apply,
    cond,
    const,
    factors_of,
    terms_of,
    within,
)
from kachel.ir.kernel import Check, Load, load, strides_of
from kachel.ir.program import Bound, Buffer, NonZero, Read, Role
from kachel.lowering.emit import storage
from kachel.lowering.emit.storage import stored


def subscript_bounds(read: Read) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Each subscript, with the start and the stop of its axis."""
    starts = read.buffer.starts or (ZERO,) * len(read.subscripts)
    for subscript, start, extent in zip(read.subscripts, starts, read.buffer.shape, strict=True):
        yield subscript, start, start + extent


class Elements:
    """Translates reads, divisors and conversions. `value` translates their operands."""

    def __init__(self, value: Callable[[Expr], Expr]) -> None:
        self.value = value
        self.faults: list[Fault] = []
        self.buffers: dict[Buffer, Buffer] = {}
        self.numbers = count()
        self.updated: frozenset[str] = frozenset()
        """The labels of the `inout` arguments."""

    def fresh(self, label: str) -> str:
        return f"{label}.e{next(self.numbers)}"

    def declare(self, buffer: Buffer) -> Buffer:
        shape = tuple(map(self.value, buffer.shape))
        name = self.fresh(buffer.name) if buffer in self.buffers else buffer.name
        self.buffers[buffer] = stored(buffer).but(name=name, shape=shape, starts=())
        return self.buffers[buffer]

    def buffer(self, buffer: Buffer) -> Buffer:
        return self.buffers.get(buffer) or stored(buffer)

    def check(self, test: Expr, fault: Fault, *details: Expr) -> Expr:
        if test is TRUE:
            return TRUE
        if fault not in self.faults:
            self.faults.append(fault)
        return Check(test, self.faults.index(fault) + 1, details)

    def locate(self, read: Read, is_load: bool = False) -> tuple[Load, Expr]:
        """The element, and a test that must hold before it is touched.

        This form is harmless where a thread carries on after a failed check, as a GPU's does.
        A data-dependent subscript is replaced by 0 if it fails its check, so that inner loops need
        no test. An affine one is kept, so that it stays contiguous, and the access is predicated.
        So is a store to an `inout`, whose element 0 the caller still has after the fault.
        """
        buffer = self.buffer(read.buffer)
        may_redirect = (is_load or buffer.label not in self.updated) and all(
            bounds.at_most(ONE, extent) or (buffer.role is not Role.LOCAL and extent is not ZERO)
            for extent in buffer.shape
        )
        indices, tests = [], [self._test(read, bound) for bound in read.bounds]
        for axis, bound in enumerate(subscript_bounds(read)):
            subscript, start, stop = map(self.value, bound)
            offset, extent = subscript - start, buffer.shape[axis]
            test = FALSE if extent is ZERO else within(offset, ZERO, extent)
            if read.default is None:
                # The emitter's own accesses have no place in the source, and are in range.
                fault = read.where and Fault.index(read.where, buffer.label, axis)
                test = self.check(test, fault, subscript, start, stop) if fault else TRUE
                if may_redirect and not (_has_index(offset) or strides_of(buffer)[axis] is ZERO):
                    offset, test = cond(test, offset, ZERO), TRUE
            indices.append(offset)
            tests.append(test)
        return Load(buffer, tuple(indices)), all_of(tests)

    def _test(self, read: Read, bound: Bound) -> Expr:
        """That a subscript of a view is in range."""
        details = [self.value(part) for part in (bound.subscript, bound.start, bound.stop)]
        if read.default is not None or read.where is None:
            return within(*details)
        return self.check(within(*details), Fault.index(read.where, *bound.axis), *details)

    def loaded(self, read: Read, element: Load) -> Expr:
        return storage.from_memory(load(element.buffer, element.indices), read.buffer.type)

    def translate(self, node: Expr) -> Expr | None:
        match node:
            case Read():
                element, inside = self.locate(node, is_load=True)
                value = self.loaded(node, element)
                if node.default is None:
                    return cond(inside, value, const(0, value.type))
                value = storage.convert(value, node.buffer.type, node.type)
                return cond(inside, value, self.value(node.default))
            case NonZero(divisor, where):
                divisor = self.value(divisor)
                test = apply("ne", divisor, const(0, divisor.type))
                one = const(1, divisor.type)
                return cond(self.check(test, Fault.division(where)), divisor, one)
        return storage.translate(node, self.value)


def _has_index(offset: Expr) -> bool:
    return any(isinstance(part, Index) for t, _ in terms_of(offset)[0] for part in factors_of(t))
