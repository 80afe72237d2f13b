"""Which values of a graph are stored. Each is one kernel's result; the rest are computed there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kachel.torch.backend.sizes import product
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
    layer: Value | None = None
    """The one whose epilogue it is."""
    size: int = 0
    has_reduction: bool = False

    def takes(self, value: Value, layer: Value | None) -> bool:
        """`layer` is the one whose result leads to the value, point by point.

        A layer keeps its whole epilogue, and no more. That lets equal layers share their code.
        """
        if layer and self.layer is not layer:
            is_pointwise = product(value.shape) == product(self.root.shape)
            return not self.layer and not self.has_reduction and is_pointwise
        return self.size < MAX_VALUES and not (self.layer and value.kind is Kind.REDUCTION)

    def add(self, value: Value, layer: Value | None) -> None:
        self.members.append(value)
        if value.kind is not Kind.VIEW and not value.is_constant:
            self.size += 1
            self.layer = self.layer or layer
            self.has_reduction |= value.kind is Kind.REDUCTION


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
    """A group for each stored value, the last first."""
    values, layers = in_order(results), dict[Value, Value]()
    ends = set(_groups(values, results, None))  # An epilogue ends where it is stored or reduced.
    reduced: set[Value] = set()
    for value in reversed(values):
        if value.kind is Kind.REDUCTION or (value.kind is Kind.VIEW and value in reduced):
            reduced.update(value.operands)
    ends |= reduced
    for value in values:
        sources = [x for x in value.operands if x in layers and x not in ends]
        if value.kind is Kind.LAYER:
            layers[value] = value
        elif sources and product(sources[0].shape) == product(value.shape):
            layers[value] = layers[sources[0]]
    return _groups(values, results, layers)


def _groups(
    values: Sequence[Value], results: Collection[Value], layers: Mapping[Value, Value] | None
) -> dict[Value, Group]:
    """A value joins the group that has all its readers. With no `layers`, any group takes any.

    Views cost nothing, and work on weights alone is done once, so every reader gets its own copy.
    """
    groups: dict[Value, Group] = {}
    readers: defaultdict[Value, list[Group]] = defaultdict(list)
    in_memory: set[Value] = set()
    depth: defaultdict[Value, int] = defaultdict(int)
    for value in reversed(values):
        if value.kind is Kind.GIVEN:
            continue
        homes = list(dict.fromkeys(readers[value]))
        is_view = value.kind is Kind.VIEW
        is_free = is_view or (value.is_constant and value.kind is Kind.POINTWISE)
        layer = layers.get(value) if layers else None
        joins = len(homes) == 1 and (
            value.is_constant
            or (value not in in_memory and (layers is None or homes[0].takes(value, layer)))
        )
        is_whole = value.statements and value.kind is Kind.REDUCTION  # So its layout is chosen.
        if value in results or is_whole or depth[value] > 2 * MAX_VALUES or not (is_free or joins):
            groups[value] = Group(value)
            homes, readers[value], depth[value] = [groups[value]], [groups[value]], 0
            in_memory.discard(value)
        for group in homes:
            group.add(value, layer)
            if not is_view and readers[value].count(group) > 1:
                group.shared.add(value)
        for operand in value.inputs:
            repeats = [group for group in homes if is_view and readers[value].count(group) > 1]
            readers[operand] += homes + repeats
            depth[operand] = max(depth[operand], depth[value] + 1)
        in_memory.update(value.operands if is_view and value in in_memory else value.in_memory)
    return groups
