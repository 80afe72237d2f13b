"""Updates of a narrow target round once, and a few of them need no wide copy of it."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kachel import ops
from tests.language.harness import compiled, integers, normal

TYPES = {"u8": np.uint8, "i8": np.int8, "f16": np.float16, "bf16": bfloat16}


def scatter(type, statement, header="", values="T"):
    source = f"""
        op f(ids: i32[P, 2], v: {values.replace("T", type)}[P], *, n: int) -> (y: {type}[n, n] = 1):
            {header}
            {statement}
    """
    return compiled(source)


@pytest.mark.parametrize("type", ["u8", "bf16"])
@pytest.mark.parametrize(
    "statement",
    [
        "y[ids[p, 0], ids[p, 1]] += v[p] for p in P",
        "y[ids[p, 0], ids[p, 1]] max= v[p] for p in P",
        "y[ids[p, 0], c] *= v[p] for p in P, c in n if v[p] != 0",
        "parallel p in P: y[ids[p, 0], ids[p, 1]] += v[p]",
        "parallel p in P:\n                if p != 3: y[ids[p, 0], ids[p, 1]] += v[p]",
    ],
)
def test_a_few_updates_take_little_memory(type, statement):
    inputs = integers(0, 9, 40, 2), np.ones(40, TYPES[type])
    assert scatter(type, statement).plan(*inputs, n=10_000).workspace_bytes < 10**7


@pytest.mark.parametrize(
    ("type", "values", "statement"),
    [
        ("bf16", "T", "y[ids[p, 0] + k, ids[p, 1]] -= v[p] for p in P, k in 2 if p != 3"),
        ("u8", "T", "y[ids[p, 0], ids[p, 1]] += v[p] * 9 for p in P"),
        ("i8", "T", "y[ids[p, 0], ids[p, 1]] max= v[p] * 9 for p in P"),
        ("i8", "T", "y[ids[p, 0], ids[p, 1]] += 50 for p in P if y[ids[p, 0], ids[p, 1]] > 0"),
        ("f16", "f64", "y[ids[p, 0], ids[p, 1]] += v[p] for p in P"),
        ("f16", "T", "parallel q in 3: y[ids[p, 0], ids[p, 1]] += v[p] for p in P"),
    ],
)
def test_repeated_updates_round_once(type, values, statement):
    op = scatter(type, statement, "dynamic P, n", values)
    ids = integers(0, 5, 900, 2) * 24
    v = integers(0, 99, 900).astype(TYPES[type] if values == "T" else np.float64)
    for side in (101, 999):  # With a wide copy, and with a table.
        np.testing.assert_array_equal(op(ids, v, n=side), op.reference(ids, v, n=side))
    ids[[7, 8], 1] = -5, 5000
    with pytest.raises(IndexError, match="-5"):
        op(ids, v, n=999)


def test_scatter_nd_of_halves_into_a_large_result():
    indices, updates = integers(0, 30, 3000, 2) * 33, normal(3000, dtype=np.float16)
    expected = np.zeros((1000, 1000), np.float32)
    np.add.at(expected, tuple(indices.T), updates)
    y = ops.scatter_nd(indices, updates, (1000, 1000))
    np.testing.assert_array_equal(y, expected.astype(np.float16))
