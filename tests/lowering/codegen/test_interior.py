"""Clamps, wraps and defaults are confined to the ends of an axis."""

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
    inside = op.ir(x, stage="vector").partition("scf.if")[2].partition("} else {")[0]
    assert "vector.load" in inside
    assert "gather" not in inside
