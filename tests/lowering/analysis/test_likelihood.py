import numpy as np

import kachel

SOURCE = """
op scale(x: f32[M, N], w: f32[N, N]) -> (y: f32[M, N]):
    parallel ms in tiles(M):
        y[m, n] = 2 * x[m, n] for m in ms
        if {test}:
            y[m, n] = sum(x[m, k] * w[k, n] for k in N) for m in ms
"""
PLAIN, UNLIKELY = "x[ms.start, 0] > 0", "unlikely(x[ms.start, 0] > 0)"


def test_an_unlikely_branch_is_not_planned_for_but_still_runs():
    x, w = np.ones((256, 128), np.float32), np.ones((128, 128), np.float32)
    plain, marked = (kachel.compile(SOURCE.format(test=test)) for test in (PLAIN, UNLIKELY))
    assert marked.plan(x, w).cycles < plain.plan(x, w).cycles / 4
    assert (marked(x, w) == 128).all()
    assert (marked(-x, w) == -2).all()
