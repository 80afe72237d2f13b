"""Which values of a graph are stored. Each is one kernel's result; the rest are computed there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from kachel.torch.backend.values import Kind, Value

MAX_VALUES = 32
"""In one kernel. It keeps expressions within the language's limits, and compile times short."""


@dataclass(eq=False)
class Group:
    """The values of one kernel."""

    root: Value
    members: list[Value] = field(default_factory=list)
    shared: set[Value] = field(default_factory=set)
    """Those that it reads more than once."""

    def takes(self, value: Value) -> bool:
        """A layer gets a pointwise epilogue. With more, equal layers would seldom share code."""
        kinds = [x.kind for x in self.members if x.kind is not Kind.VIEW and not x.is_constant]
        if value.kind is Kind.LAYER:
            return set(kinds) <= {Kind.POINTWISE}
        return len(kinds) < MAX_VALUES and (value.kind is Kind.POINTWISE or Kind.LAYER not in kinds)


def in_order(results: Iterable[Value]) -> list[Value]:
    """These and all that they depend on, each after its inputs."""
    done: dict[Value, None] = {}
    pending = list(results)[::-1]
    while pending:
        if missing := [x for x in pending[-1].inputs if x not in done]:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def fuse(results: Collection[Value]) -> dict[Value, Group]:
    """A group for each stored value. A value joins the group that has all its readers, if one does.

    Views cost nothing, and work on weights alone is done once, so every reader gets its own copy.
    """
    groups: dict[Value, Group] = {}
    readers: defaultdict[Value, list[Group]] = defaultdict(list)
    in_memory: set[Value] = set()
    depth: defaultdict[Value, int] = defaultdict(int)
    for value in reversed(in_order(results)):
        if value.kind is Kind.GIVEN:
            continue
        homes = list(dict.fromkeys(readers[value]))
        is_view = value.kind is Kind.VIEW
        is_free = is_view or (value.is_constant and value.kind is Kind.POINTWISE)
        joins = len(homes) == 1 and value not in in_memory and homes[0].takes(value)
        if value in results or depth[value] > 2 * MAX_VALUES or not (is_free or joins):
            groups[value] = Group(value)
            homes, readers[value], depth[value] = [groups[value]], [groups[value]], 0
            in_memory.discard(value)
        for group in homes:
            group.members.append(value)
            if not is_view and readers[value].count(group) > 1:
                group.shared.add(value)
        for operand in value.inputs:
            repeats = [group for group in homes if is_view and readers[value].count(group) > 1]
            readers[operand] += homes + repeats
            depth[operand] = max(depth[operand], depth[value] + 1)
        in_memory.update(value.operands if is_view and value in in_memory else value.in_memory)
    return groups
