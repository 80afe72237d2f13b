"""Packed copies take about as much memory as their source."""

import numpy as np
import pytest

from tests.language.harness import compiled
from tests.lowering.support import TWO_CORES

PRODUCT = "y[i, j] = sum(x[k, i] * x[k, j] for k in N)"


@pytest.mark.parametrize("header", ["", "dynamic N, M"])
@pytest.mark.parametrize(
    "statement",
    [
        f"{PRODUCT} for i in M, j in i + 1",
        f"for i in M: {PRODUCT} for j in i + 1",
        f"for rows in tiles(M, size=8): {PRODUCT} for i in rows, j in rows.stop",
        "y[i, j] += x[k, i] * x[k, j] for i in M, j in i + 1, k in N",
        "for i in M: y[i, j] = sum(x[k, i] * x[k, j] for k in min(i + 1, N))",
    ],
)
def test_a_triangle_is_not_packed_for_every_row(statement, header):
    source = f"op f(x: f64[N, M]) -> (y: f64[M, M]):\n    {header}\n    {statement}"
    op, x = compiled(source, TWO_CORES), np.empty((1800, 1400))
    plan = op.plan(x)
    assert max(plan.workspace_bytes, *(use.used for use in plan.levels.values())) < 4 * x.nbytes
