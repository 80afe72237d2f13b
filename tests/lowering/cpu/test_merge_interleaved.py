"""Statements that fill an array between them become one."""

import numpy as np
import pytest

from kachel.ir.kernel import Generic
from tests.language.harness import compiled, normal
from tests.lowering.support import TWO_CORES, after, statements, stores


def op_of(width, *lines):
    body = "".join(f"\n    {line} for i in N" for line in lines)
    return compiled(f"op f(x: f32[N]) -> (y: f32[{width} * N]):{body}", TWO_CORES)


@pytest.mark.parametrize("width", [2, 3])
def test_interleaved_results_are_stored_as_whole_vectors(width):
    op = op_of(width, *(f"y[{width} * i + {n}] = x[i] + {n}" for n in range(width)))
    x = normal(64)
    assert stores(after("drop-dead-fills", op, x)) == ["y"] * width
    lines = [
        line for line in op.ir(x, stage="vector").splitlines() if "store" in line and "%y" in line
    ]
    assert [line.rpartition(" ")[2] for line in lines] == [f"vector<{8 * width}xf32>"]
    for x in normal(64), normal(67):
        np.testing.assert_array_equal(op(x), (x[:, None] + np.arange(width, dtype="f4")).ravel())


@pytest.mark.parametrize(
    "second", ["y[2 * i + 2] = -x[i]", "y[3 * i + 1] = -x[i]", "y[2 * i + 1] += x[i]"]
)
def test_statements_that_may_meet_stay_apart(second):
    op, x = op_of(3, "y[2 * i] = x[i]", second), normal(40)
    generics = statements(after("merge-interleaved", op, x), Generic)
    assert all(len(generic.body) == 1 for generic in generics)
    assert op.check(x) == 0
