"""Loop collapsing: merge two axes that every access walks as one contiguous axis."""

from __future__ import annotations

from itertools import count, permutations

from kachel.dialect.operations import native
from kachel.ir.affine import affine
from kachel.ir.expr import Apply, Expr, Index, apply, index, known
from kachel.ir.kernel import Generic, Group, Kind, Load, Store, accesses, address
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Buffer
from kachel.ir.types import Type

_QUOTIENT, _REMAINDER = "arith.divsi", "arith.remsi"


def collapse(group: Group, private: frozenset[Buffer]) -> Group:
    """Long axes fill vectors and register tiles better. `private` buffers take any layout.

    Before:  y[i, j] = x[i, j]            for i in 56, j in 56
    After:   y[t // 56, t % 56] = x[...]  for t in 3136
    """
    pairs = list(permutations(group[0].parallel, 2))
    pairs += [pair for member in group for pair in permutations(member.axes_of(Kind.REDUCTION), 2)]
    if not pairs:
        return group
    offsets = [address(e) for e in accesses([m.body for m in group]) if e.buffer not in private]
    for outer, inner in pairs:
        if not (length := known(inner.stop)):
            continue
        forms = (affine(offset, (outer, inner)) for offset in offsets)
        if all(not f.irregular and f.step(outer) == f.steps.get(inner, 0) * length for f in forms):
            merged = tuple(_merged(member, outer, inner) for member in group)
            if len(_divisions(merged)) <= len(_divisions(group)):
                return collapse(merged, private)
    return group


def _divisions(group: Group) -> list[Apply]:
    """The divisions that must be computed. In the subscripts of an array they cancel."""

    numbers = count()  # Equal arms would fold a conditional away, with its test.

    def blank(node: Node) -> Node | None:
        if isinstance(node, Load) and not node.buffer.values:
            return Load(node.buffer, (index(next(numbers)),) * len(node.indices))
        if isinstance(node, Store):
            return Store(node.buffer, (), rewrite(node.value, blank))
        return None

    operations = find(rewrite(tuple(member.body for member in group), blank), Apply)
    return [operation for operation in operations if operation.op in (_QUOTIENT, _REMAINDER)]


def _merged(generic: Generic, outer: Index, inner: Index) -> Generic:
    if inner not in generic.axes:
        return generic
    length = inner.stop
    both = Index(f"{outer.label}_{inner.name}.merged", outer.stop * length)
    # Unlike `//` and `%`, these are never simplified apart, so an address can always rejoin them.
    halves = {outer: native(_QUOTIENT, both, length), inner: native(_REMAINDER, both, length)}

    def bounded(node: Node) -> Expr | None:
        """Turn a comparison on the outer axis into one on the merged axis."""
        if not (isinstance(node, Apply) and node.op in ("lt", "le") and outer in node.names):
            return None
        low, high = node.args
        if low.type is not Type.INDEX or max(map(abs, (*low.interval, *high.interval))) > 2**31:
            return None
        slack = high - low - (node.op == "lt")
        rest = affine(slack, (outer, inner)).base
        if slack is rest + outer:
            return apply("le", -rest * inner.stop, both)
        return apply("lt", both, (rest + 1) * inner.stop) if slack is rest - outer else None

    kept = generic.along(tuple(axis for axis in generic.axes if axis is not outer))
    axes = tuple(both if axis is inner else axis for axis in kept.axes)
    return kept.but(axes=axes, body=substitute(rewrite(generic.body, bounded), halves))
