"""Clamps, wraps and defaults are confined to the ends of an axis."""

import numpy as np
import pytest

from tests.language.harness import compiled, normal


@pytest.mark.parametrize(
    "element", ["x[min(max(i + s - 1, 0), N - 1)]", "x[(i + s - 1) % N]", "(x[N - i - s] ?? 5)"]
)
@pytest.mark.parametrize("size", [203, 256])
@pytest.mark.parametrize("prefix", ["pass", "dynamic N"])
def test_the_inside_of_an_axis_needs_no_gather(element, prefix, size):
    total = " + ".join(element.replace(" s", f" {s}") for s in range(3))
    op = compiled(f"op f(x: f32[N]) -> (y: f32[N]):\n    {prefix}\n    y[i] = {total}", "avx2")
    x = normal(size)
    op.check(x)
    inside = op.ir(x, stage="vector").partition("scf.for")[2].partition("} else {")[0]
    assert "vector.load" in inside
    assert "gather" not in inside


def test_the_ends_of_a_ring_are_peeled_and_need_no_gather():
    op = compiled("op f(x: f32[N]) -> (y: f32[N]): y[i] = x[(i - 1) % N] - x[(i + 1) % N]", "avx2")
    x = normal(64)
    np.testing.assert_array_equal(op(x), np.roll(x, 1) - np.roll(x, -1))
    code = op.ir(x, stage="vector")
    assert not any(word in code for word in ("gather", "from_elements"))
    assert "scf.if" not in code.partition("scf.for")[2].partition("}")[0]


def test_only_the_vectors_on_the_diagonal_are_masked():
    source = "op f(a: f32[N, N]) -> (y: f32[N]): y[i] = sum(a[i, j] for j in N if j != i)"
    op, a = compiled(source, "avx2"), normal(200, 200)
    np.testing.assert_allclose(op(a), a.sum(1) - a.diagonal(), atol=1e-4)
    code = op.ir(a, stage="vector")
    assert code.count("arith.addf") > 1.5 * code.count("arith.select")


def test_a_loop_over_packed_panels_has_an_inside_too():
    source = """
    op f(a: f32[M, K], b: f32[K, N], x: f32[M, N]) -> (y: f32[M, N]):
        y[i, j] = sum(a[i, k] * max(b[k, j], 0) for k in K) + x[i, max(j - 1, 0)]
    """
    a, b, x = normal(8, 20), normal(20, 200), normal(8, 200)
    wanted = a @ b.clip(0) + np.pad(x, ((0, 0), (1, 0)), "edge")[:, :-1]
    np.testing.assert_allclose(compiled(source, "avx2")(a, b, x), wanted, atol=1e-4)
