"""Half of a symmetric reduction is computed, and what follows it is mirrored."""

import numpy as np
import pytest

from kachel.ir.kernel import Store
from tests.language.harness import compiled, integers
from tests.lowering.support import TWO_CORES, after, statements


def pairwise(statement):
    return compiled(f"op f(x: f32[N, K], c: f32[N, N]) -> (y: f32[N, N]): {statement}", TWO_CORES)


def is_mirrored(op, *inputs):
    stores = statements(after("tile", op, *inputs), Store)
    return len({store.indices for store in stores if store.buffer.label == "y"}) > 1


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (
            "y[i, j] = c[i, j] + sum((x[i, k] - x[j, k]) ** 2 for k in K)",
            lambda x, c: c + ((x[:, None] - x) ** 2).sum(-1),
        ),
        ("y[i, j] += x[i, k] * x[j, k] for k in K", lambda x, _: x @ x.T),
    ],
)
def test_a_symmetric_sum_is_halved(statement, expected):
    op, x, c = pairwise(statement), *(integers(-9, 9, 75, n, dtype=np.float32) for n in (300, 75))
    assert is_mirrored(op, x, c)
    np.testing.assert_array_equal(op(x, c), expected(x, c))


@pytest.mark.parametrize(
    ("term", "is_symmetric"),
    [
        ("abs(x[j, k] - x[i, k])", True),
        ("x[i, k] - x[j, k]", False),
        ("(x[i, k] - x[j, k]) * x[i, k]", False),
        ("x[i, k] * 0.3 * x[j, k]", False),  # It rounds differently from its mirror image.
    ],
)
def test_only_exact_identities_count(term, is_symmetric):
    op = pairwise(f"y[i, j] = sum({term} for k in K)")
    assert is_mirrored(op, *(np.empty((75, n), np.float32) for n in (300, 75))) == is_symmetric
