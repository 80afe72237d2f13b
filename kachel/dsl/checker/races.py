"""The race check of `parallel`: each element has one owning iteration, or is a reduction."""

from __future__ import annotations

from functools import reduce

from kachel.errors import CompileError, Where
from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.dependences import (
    Access,
    Dependences,
    Facts,
    accesses_in,
    changed_in,
    defined_in,
)
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Assign, Body, Buffer, Parallel, Read, Reduce, Require


class RaceError(CompileError):
    """Two iterations of a `parallel` loop may touch one element."""


def checked(loop: Parallel, facts: Facts) -> Body:
    """The loop, if it cannot race, after the tests of any offsets on which that depends."""
    inner, iterations = defined_in(loop.body), Dependences(loop.indices, loop.body)
    updates: dict[Buffer, list[Assign]] = {}
    for write in find(loop.body, Assign):
        if write.target.buffer not in inner:
            updates.setdefault(write.target.buffer, []).append(write)
    every = accesses_in(loop.body, updates, facts)
    accumulated, tests = [], {}
    for buffer, writes in updates.items():
        accesses = [access for access in every if access.buffer is buffer]
        if not (conflict := iterations.first_conflict(accesses)):
            continue
        if not (obstacle := _why_not_accumulated(writes, accesses)):
            accumulated.append((buffer, writes[0].op))
        elif offsets := _offsets(loop, accesses):
            tests[offsets] = _require_ascending(offsets, loop, writes[0].where)
        else:
            axis, *_ = *iterations.crossed_by(*conflict), *loop.indices
            raise _race(axis, buffer, *obstacle)
    return *tests.values(), loop.but(accumulated=tuple(accumulated))


def _why_not_accumulated(writes: list[Assign], accesses: list[Access]) -> tuple[str, Where] | None:
    for write in writes:
        if write.op is None or write.op != writes[0].op:
            problem = "it is assigned here" if write.op is None else "it is updated in two ways"
            return problem, write.where
    for read, is_write, _ in accesses:
        if isinstance(read, Read) and not is_write:
            return "it is read", read.where or writes[0].where
    return None


def _race(axis: e.Index, buffer: Buffer, problem: str, where: Where) -> CompileError:
    subject = f"the iterations of the parallel loop over '{axis.label}' race on '{buffer.label}'"
    notes = [
        "iterations can share what they write only by updating it, with one of += *= max= min=",
        f"to keep their order, use a plain loop: for {axis.label} in ...:",
        f"to read the old values, read a copy: old = {buffer.label}"
        if buffer.shape
        else "a scalar declared inside the loop is private to each iteration",
    ]
    return RaceError.at(where, f"{subject}: {problem}", *notes)


def _offsets(loop: Parallel, accesses: list[Access]) -> Buffer | None:
    """An array that bounds segments, which are apart so long as it never decreases."""
    known = {*defined_in(loop.body), *changed_in(loop.body)}
    reads = [read for read in find(loop.body, Read) if read.type.is_integer and read.subscripts]
    for buffer in dict.fromkeys(read.buffer for read in reads if read.buffer not in known):
        ends = {access.subscripts for access in accesses_in(loop.body, [buffer])}
        iterations = Dependences(loop.indices, loop.body, ascending=[buffer])
        if len(ends) > 1 and not iterations.first_conflict(accesses):
            return buffer
    return None


def _require_ascending(offsets: Buffer, loop: Parallel, where: Where) -> Require:
    """Test the box of offsets that the loop can read. The others may hold anything."""
    inner = {*defined_in(loop), *changed_in(loop)}
    variables = [name for name in inner if isinstance(name, e.Index)]
    reads = [access.subscripts for access in accesses_in(loop.body, [offsets])]
    axes, first = [], []
    for axis, subscripts in enumerate(zip(*reads, strict=True)):
        low = offsets.starts[axis] if offsets.starts else e.ZERO
        high = low + offsets.shape[axis] - 1
        hull = [
            ends for at in subscripts if (ends := bounds.extremes(at, variables, trusting=True))
        ]
        if len(hull) == len(subscripts) and names_in(hull).isdisjoint(inner):
            low = e.maximum(low, reduce(e.minimum, (end[0] for end in hull)))
            high = e.minimum(high, reduce(e.maximum, (end[1] for end in hull)))
        count = e.maximum(high, low - 1) - low + (axis < len(offsets.shape) - 1)
        axes.append(e.Index(f"{loop.indices[0].name}.{offsets.name}.{axis}", count))
        first.append(low + axes[-1])
    pair = (Read(offsets, (*first[:-1], first[-1] + step), None, where) for step in (0, 1))
    is_ordered = e.apply("le", *(e.cast(read, offsets.type.wide) for read in pair))
    message = f"the offsets in '{offsets.label}' decrease, so the segments of this loop may overlap"
    return Require(Reduce("and", tuple(axes), is_ordered), message, where)
