"""Merge axes that every access walks as one."""

from __future__ import annotations

from itertools import permutations

from kachel.dialect.operations import native
from kachel.ir.affine import affine
from kachel.ir.expr import ZERO, Apply, Expr, Index, apply, known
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
        length = known(inner.stop)
        if not length:
            continue
        forms = [affine(offset, (outer, inner)) for offset in offsets]
        if all(
            not form.irregular and form.steps.get(outer, 0) == form.steps.get(inner, 0) * length
            for form in forms
        ):
            merged = tuple(_merged(member, outer, inner) for member in group)
            if len(_divisions(merged)) <= len(_divisions(group)):
                return collapse(merged, private)
    return group


def _divisions(group: Group) -> list[Apply]:
    """Those that are computed. In the subscripts of an array they cancel."""

    def blank(node: Node) -> Node | None:
        if isinstance(node, Load) and not node.buffer.values:
            return Load(node.buffer, (ZERO,) * len(node.indices))
        if isinstance(node, Store):
            return Store(node.buffer, (), rewrite(node.value, blank))
        return None

    operations = find(rewrite(tuple(member.body for member in group), blank), Apply)
    return [operation for operation in operations if operation.op in (_QUOTIENT, _REMAINDER)]


def _merged(generic: Generic, outer: Index, inner: Index) -> Generic:
    if inner not in generic.axes:
        return generic
    both = Index(f"{outer.label}_{inner.name}.merged", outer.stop * inner.stop)
    # Unlike `//` and `%`, these are never simplified apart, so an address can always rejoin them.
    halves = {
        outer: native(_QUOTIENT, both, inner.stop),
        inner: native(_REMAINDER, both, inner.stop),
    }

    def bounded(node: Node) -> Expr | None:
        """A bound on the outer axis is one on the merged axis."""
        if not (isinstance(node, Apply) and node.op in ("lt", "le") and outer in node.names):
            return None
        if node.args[0].type is not Type.INDEX or any(
            max(map(abs, a.interval)) > 2**31 for a in node.args
        ):
            return None
        slack = node.args[1] - node.args[0] - (node.op == "lt")
        rest = affine(slack, (outer, inner)).base
        if slack is rest + outer:
            return apply("le", -rest * inner.stop, both)
        return apply("lt", both, (rest + 1) * inner.stop) if slack is rest - outer else None

    kept = [
        (a, kind) for a, kind in zip(generic.axes, generic.kinds, strict=True) if a is not outer
    ]
    return generic.but(
        axes=tuple(both if axis is inner else axis for axis, _ in kept),
        kinds=tuple(kind for _, kind in kept),
        body=substitute(rewrite(generic.body, bounded), halves),
    )
