"""Loop versioning for runs whose length changes between steps, as in the levels of an FFT."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir import expr as e
from kachel.ir.dependences import defined_in
from kachel.ir.kernel import Group, Kernel, accesses, groups, map_bodies
from kachel.ir.nodes import Node, rewrite, substitute
from kachel.ir.program import Body, If, Statement
from kachel.lowering.transforms.simplify import simplified

_SHORT = 4, 2, 1
_MAX_LEVELS = 64


def version_short_runs(kernel: Kernel) -> Kernel:
    """A run that is shorter than a vector gets a copy of its own, with the lanes across the runs.

    Before:  generic g, r in run: y[2 * run * g + r] = ...
    After:   if run == 1: (generic g: y[2 * g] = ...)  elif run == 2: ...  else: as before
    """

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if not isinstance(item, tuple):
                yield map_bodies(item, block)
                continue
            result: Body = item
            for value, constant in _cases(run) if (run := _run_length(item)) else ():
                if (test := e.apply("eq", value, constant)) is not e.FALSE:
                    result = (If(test, _with_value(item, value, constant), result),)
            yield from result

    return kernel.with_body(block(kernel.body))


def _cases(run: e.Expr) -> list[tuple[e.Expr, e.Expr]]:
    """Values to test for. If a short loop decides the run, its variable fixes other extents too."""
    level = next(iter(run.names))
    if isinstance(level, e.Index) and run.names == {level} and level.interval[1] < _MAX_LEVELS:
        levels = map(e.index, range(level.interval[1] + 1))
        cases = [(level, n) for n in levels if e.known(substitute(run, {level: n})) in _SHORT]
        if 0 < len(cases) <= len(_SHORT):
            return list(cases)
    return [(run, e.index(length)) for length in _SHORT]


def _with_value(group: Group, value: e.Expr, constant: e.Expr) -> Body:
    """Buffers and outer variables stay as they are, even if their extents use the value."""
    own = {name for name in defined_in(group) if isinstance(name, e.Index)}

    def rule(node: Node) -> Node | None:
        if node is value:
            return constant
        return node if node.is_name and node not in own else None

    return simplified(rewrite(group, rule))


def _run_length(group: Group) -> e.Expr | None:
    """The extent of one axis, if it is known only inside a loop and scales another's stride."""
    axes, offsets = group[0].parallel, [at for each in accesses(group) for at in each.indices]
    products = [e.factors_of(term) for at in offsets for term, _ in e.terms_of(at)[0]]
    scales = {factor for each in products if set(each) & set(axes) for factor in each}
    runs = (axis.stop for axis in axes if axis.stop in scales)
    return next((run for run in runs if not all(isinstance(n, e.Param) for n in run.names)), None)
