"""A scalar that one iteration of a parallel loop sets keeps its value."""

import numpy as np
import pytest

from tests.language.harness import compiled, normal


@pytest.mark.parametrize("loop", ["for", "parallel"])
@pytest.mark.parametrize("scalar", ["t", "y"])
def test_a_scalar_that_one_iteration_sets(loop, scalar):
    source = f"""
    op f(x: f32[N]) -> (y: f32, z: f32[N]):
        t = 0.0
        {loop} i in N:
            if i == N - 3:
                {scalar} = x[i]
            z[i] = exp(x[i])
        y += t
    """
    x = normal(100_000)
    y, z = compiled(source)(x)
    assert y == x[-3]
    np.testing.assert_allclose(z, np.exp(x), rtol=1e-6)
