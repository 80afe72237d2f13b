"""The value of an expression in every lane of a scope."""

from __future__ import annotations

import numpy as np

from kachel.dsl.evaluator.arithmetic import Array, apply
from kachel.dsl.evaluator.memory import load
from kachel.dsl.evaluator.reductions import reduce
from kachel.dsl.evaluator.scope import LaneScope
from kachel.dsl.evaluator.statements import run_body
from kachel.errors import Fault
from kachel.ir.expr import Apply, Cond, Const, Expr, Sum
from kachel.ir.program import Block, NonZero, Read, Reduce


def compute(scope: LaneScope, node: Expr) -> Array:
    """Compute one node. Its operands come from `LaneScope.value`, which remembers them."""
    match node:
        case Apply():
            return apply(node.op, list(map(scope.value, node.args)), node.type)
        case Read():
            return load(scope, node)
        case Const():
            return np.array(node.value, node.type.dtype)
        case Sum():
            total = np.array(node.offset)
            for term, factor in node.terms:
                total = total + scope.value(term) * factor
            return np.asarray(total)
        case Cond():
            test = scope.value(node.test)
            if test.all() or not test.any():
                return scope.value(node.then if test.all() else node.otherwise)
            then = scope.where(test).value(node.then)
            return np.where(test, then, scope.where(~test).value(node.otherwise))
        case NonZero():
            divisor = scope.value(node.value)
            scope.fail_where(np.asarray(divisor == 0), Fault.division(node.where))
            return divisor
        case Reduce():
            return reduce(scope.only_for(node), node)
        case Block():
            return run_body(scope.only_for(node), node.body).value(node.value)
    return scope.indices[node]
