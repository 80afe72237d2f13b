"""Whether statements may change places, judged by the buffers that they use."""

from __future__ import annotations

from kachel.ir.kernel import Alloc, written
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Buffer, Print


def commute(one: Body, other: Body) -> bool:
    """Whether neither declares or writes what the other uses. Faults may then come in any order."""
    if find((one, other), Print):
        return False
    return _defined(one).isdisjoint(names_in(other)) and _defined(other).isdisjoint(names_in(one))


def _defined(body: Body) -> frozenset[Buffer]:
    return written(body).union(s.buffer for s in body if isinstance(s, Alloc))
