"""Results beyond the caches are stored around them, at any alignment."""

from dataclasses import replace

import numpy as np
import pytest

from kachel import hardware
from tests.language.harness import compiled, normal

HOST = hardware.host()
SMALL_CACHES = replace(
    HOST, cores=2, levels=tuple(replace(level, capacity=1 << 18) for level in HOST.levels)
)
SHIFT = "op f(x: f32[M, N], b: f32[N]) -> (y: f32[M, N]): y[i, j] = x[i, j] + b[j]"


@pytest.mark.skipif(HOST.isa.arch != "x86_64", reason="only x86 has such stores")
def test_only_a_large_result_is_streamed_and_any_address_will_do():
    op, x, b = compiled(SHIFT, SMALL_CACHES), normal(300, 1001), normal(1001, seed=1)
    assert "nontemporal" not in op.ir(x[:20], b, stage="vector")
    assert "nontemporal" in op.ir(x, b, stage="vector")
    for start in range(16):
        out = np.empty(x.size + 16, np.float32)[start : start + x.size].reshape(x.shape)
        np.testing.assert_array_equal(op(x, b, out=out), x + b)
