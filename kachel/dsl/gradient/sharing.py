"""Stores what several updates of one statement's adjoint would each compute.

Before:  grad_x[i + 1] += g[i] / y[i];  grad_x[i] -= g[i] / y[i]
After:   slope[i] = g[i] / y[i];  grad_x[i + 1] += slope[i];  grad_x[i] -= slope[i]
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from kachel.dsl.gradient import terms
from kachel.dsl.gradient.flatten import COSTLY, stage_for
from kachel.dsl.gradient.terms import Names
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Expr
from kachel.ir.kernel import always_evaluated
from kachel.ir.nodes import find, replaced
from kachel.ir.program import Assign, Body, Read

_SLOW = frozenset({*COSTLY, "div", "sqrt"})


def with_shared_factors(
    statement: Assign, updates: list[Assign], names: Names
) -> tuple[Body, list[Assign]]:
    """The statements that store them, and the updates that are left."""
    stages: Body = ()
    axes = statement.axes
    while axes and (part := next(_candidates(statement, updates), None)):
        label = f"{statement.target.buffer.label}_slope"
        if not (stage := stage_for(statement, axes, label, part.type, names)):
            break
        stages += terms.zeros(stage.buffer), terms.assign(axes, stage, part, (statement.condition,))
        updates = [replaced(update, part, stage) for update in updates]
    return stages, updates


def _candidates(statement: Assign, updates: list[Assign]) -> Iterator[Expr]:
    """The largest first. Each can be evaluated at every point, and uses every variable."""
    uses = Counter(x for update in updates for x in dict.fromkeys(always_evaluated(update.value)))
    slow = (
        x
        for x, count in uses.items()
        if count > 1 and any(y.op in _SLOW and terms.has_data(y.args[-1]) for y in find(x, Apply))
    )
    # With one factor that has data, the gather for a shifted read is a padded stencil.
    shifted = (_variable_part(x.value) for x in updates if _is_shifted(x, statement))
    formulas = (x for x in shifted if len(find(x, Read)) > 1)
    for part in sorted([*formulas, *slow], key=lambda x: -len(x.descendants)):
        is_own = part.type.is_float and set(statement.axes) <= part.names
        if is_own and terms.cannot_fail(part):
            yield part


def _variable_part(value: Expr) -> Expr:
    """Without its sign and its constant factors."""
    match value:
        case Apply("neg", (inner,)):
            return _variable_part(inner)
        case Apply("mul", (e.Const(), inner) | (inner, e.Const())):
            return _variable_part(inner)
    return value


def _is_shifted(update: Assign, statement: Assign) -> bool:
    """Whether each subscript is a variable plus a constant, but they do not cover the buffer."""
    sums = [e.terms_of(at)[0] for at in update.target.subscripts]
    is_plain = sorted(x.name for x in statement.axes) == sorted(
        getattr(term, "name", "") for each in sums for term, _ in each
    )
    return is_plain and terms.whole_axes(update.target) is None
