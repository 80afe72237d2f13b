"""Merge axes that every access walks as one."""

from __future__ import annotations

from itertools import permutations

from kachel.dialect.access import affine
from kachel.dialect.kernel import Generic, Kind, Load, Store, accesses, address
from kachel.dsl.expr import ZERO, Index, known
from kachel.dsl.nodes import Node, names_in, rewrite, substitute
from kachel.dsl.program import Buffer


def collapse(group: tuple[Generic, ...], private: frozenset[Buffer]) -> tuple[Generic, ...]:
    """Long axes fill vectors and register tiles better. `private` buffers take any layout.

    Before:  y[i, j] = x[i, j]            for i in 56, j in 56
    After:   y[t // 56, t % 56] = x[...]  for t in 3136
    """
    pairs = list(permutations(group[0].parallel, 2))
    pairs += [pair for member in group for pair in permutations(member.axes_of(Kind.REDUCTION), 2)]
    if not pairs:
        return group
    used_bare = _outside_subscripts(group)
    offsets = [address(e) for e in accesses([m.body for m in group]) if e.buffer not in private]
    for outer, inner in pairs:
        length = known(inner.stop)
        if not length or outer in used_bare or inner in used_bare:
            continue
        forms = [affine(offset, (outer, inner)) for offset in offsets]
        if all(
            not form.irregular and form.steps.get(outer, 0) == form.steps.get(inner, 0) * length
            for form in forms
        ):
            return collapse(tuple(_merged(member, outer, inner) for member in group), private)
    return group


def _outside_subscripts(group: tuple[Generic, ...]) -> frozenset[Node]:
    """The names used other than in the subscripts of an argument or a buffer."""

    def blank(node: Node) -> Node | None:
        if isinstance(node, Load) and not node.buffer.values:
            return Load(node.buffer, (ZERO,) * len(node.indices))
        if isinstance(node, Store):
            return Store(node.buffer, (), rewrite(node.value, blank))
        return None

    return names_in(rewrite(tuple(member.body for member in group), blank))


def _merged(generic: Generic, outer: Index, inner: Index) -> Generic:
    if inner not in generic.axes:
        return generic
    both = Index(f"{outer.label}_{inner.name}.merged", outer.stop * inner.stop)
    kept = [
        (a, kind) for a, kind in zip(generic.axes, generic.kinds, strict=True) if a is not outer
    ]
    return generic.but(
        axes=tuple(both if axis is inner else axis for axis, _ in kept),
        kinds=tuple(kind for _, kind in kept),
        body=substitute(generic.body, {outer: both // inner.stop, inner: both % inner.stop}),
    )
