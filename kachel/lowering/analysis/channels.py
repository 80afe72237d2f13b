"""Interleaved channels: a short axis that is innermost in memory, as in RGB or complex data."""

from __future__ import annotations

from kachel.ir.expr import Apply, Expr, Index, ceil_div, index, known
from kachel.ir.kernel import Load, address
from kachel.ir.nodes import find, substitute
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.analysis.operands import LONGEST_SHUFFLED_STEP, Access, instructions
from kachel.lowering.analysis.profile import GroupProfile

MAX_CHANNELS = 8

_SPAN = 840
"""A multiple of every small divisor."""
_SHUFFLE_COST = 4
"""In instructions: what a vector costs if it is strided, rather than contiguous."""


def channel_axis(work: GroupProfile, vector: Index) -> Index | None:
    """The axis whose few values lie side by side in the results, between steps along `vector`."""
    targets = [operand.access for operand in work.operands if operand.is_target]
    for axis in work.parallel if targets and vector in work.parallel else ():
        is_short = 1 < (known(axis.stop) or 0) <= MAX_CHANNELS
        if is_short and all(is_dense(target, vector, axis) for target in targets):
            return axis
    return None


def spread_of(access: Access, vector: Index | None) -> int | None:
    """How many vectors of memory hold one vector of an access, or None if it is gathered.

    A subscript such as `j // 2` has no fixed step, but it only needs a shuffle.
    """
    step = access.step(vector)
    if step is None and vector:
        moving = [at for at in access.element.indices if vector in at.names]
        parts = [part for part in find(moving, Apply) if vector in part.names]
        if not find(moving, Load) and all(p.op == "floordiv" and known(p.args[1]) for p in parts):
            offset = address(access.element)
            far, near = (substitute(offset, {vector: index(at)}) for at in (_SPAN, 0))
            distance = known(far - near)
            step = distance and ceil_div(abs(distance), _SPAN)
    return abs(step) if step is not None and abs(step) <= LONGEST_SHUFFLED_STEP else None


def is_dense(access: Access, vector: Index, channel: Index) -> bool:
    return (access.step(vector), access.step(channel)) == (known(channel.stop), 1)


def stays_interleaved(work: GroupProfile, vector: Index, channel: Index) -> bool:
    """Whether lanes should hold the channels as memory does, rather than a vector each.

    That saves shuffles, but repeats for each channel the work that they have in common.
    """
    if channel in work.unrolled:
        return False
    gain, channels = 0, known(channel.stop) or 1
    is_long = trips(work.serial) > MAX_CHANNELS
    for access in {a.element: a for o in work.operands for a in o.accesses}.values():
        step, spread = access.step(vector), spread_of(access, vector)
        if is_dense(access, vector, channel):
            gain += _SHUFFLE_COST * channels
        elif is_long and access.step(channel) is None and access.element.names & {*work.serial}:
            return False  # Every term of the sum would need a shuffle.
        elif spread is None and access.step(channel) is not None:
            return False  # The channels share a gather.
        elif spread and access.step(channel) == 0:
            gain -= _SHUFFLE_COST * (channels - (step != 1))
        elif spread and abs(access.step(channel) or 0) > channels:
            return False  # It has a plane for each channel.
    subscripts = set(find([e.indices for e in find([p.generic for p in work.parts], Load)], Expr))
    parts = [
        e for e in find([part.generic.body for part in work.parts], Expr) if e not in subscripts
    ]
    shared = [e for e in parts if vector in e.names and channel not in e.names and find(e, Load)]
    is_tested = any(e.type == "bool" and e.names == {channel} for e in parts)
    return not is_tested and gain > sum(map(instructions, shared)) * (channels - 1)
