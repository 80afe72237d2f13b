"""Steps that are written out many times become a loop."""

from itertools import pairwise

import numpy as np
import pytest

from kachel.ir.kernel import Generic
from kachel.ir.program import For
from tests.language.harness import compiled, dirty_workspace, integers
from tests.lowering.support import TWO_CORES, after, statements

STENCILS = {
    "N": "{new}[i] = ({old}[i - 1] ?? 0) // 3 - ({old}[i + 1] ?? 0) // 5",
    "N, N": "{new}[i, j] = {old}[i, j] + ({old}[i - 1, j] ?? 0) - ({old}[i, j + 1] ?? 0)",
    "N, N, N": "{new}[i, j, k] = {old}[i - 1, j, k] + {old}[i, j, k] for i in range(1, N)",
}


def chain(step, count, shape="N", buffers=None, last=None):
    """Each step has a fresh buffer, unless so many `buffers` take turns."""
    names = ["x", "x", *(f"t{n % (buffers or count)}" for n in range(count - 1)), "y"]
    lines = [f"{name}: i32[{shape}]" for name in dict.fromkeys(names[2:-1])]
    for n, (old, new) in enumerate(pairwise(names[1:])):
        lines.append(step.format(older=names[n], old=old, new=new, n=n + 1, square=n * n % 70))
    header = f"op f(x: i32[{shape}]) -> (y: i32[{shape}]):"
    return compiled("\n    ".join([header, *lines, last or ""]), TWO_CORES)


@pytest.mark.parametrize(("shape", "buffers"), [("N", 2), ("N, N", None), ("N, N, N", 2)])
def test_a_hundred_steps_make_the_code_of_a_few(shape, buffers):
    op = chain(STENCILS[shape], 100, shape, buffers)
    linalg = op.ir(np.empty((16,) * shape.count("N"), np.int32), stage="linalg")
    assert linalg.count("linalg.generic") < 40


@pytest.mark.parametrize(
    ("step", "buffers", "last"),
    [
        (STENCILS["N"], 3, "y[i] += t0[i] + t1[i] - t2[i]"),
        (STENCILS["N"], None, "y[i] += t0[i] - t26[i]"),
        ("{new}[i] = ({old}[i + 1] ?? 1) // 3 - {older}[i] // 5 + x[i]", None, None),
        ("{new}[i] = i32(f32({old}[i - 1] ?? 0) * 0.5 + {n}.25) + x[{n}]", 2, None),
    ],
)
def test_the_loop_gives_the_same_result(step, buffers, last):
    op, x = chain(step, 28, buffers=buffers, last=last), integers(-9, 9, 70)
    assert statements(after("reroll", op, x), For)
    with dirty_workspace():
        np.testing.assert_array_equal(op(x), op.reference(x))


def test_subscripts_that_are_not_evenly_spaced_stay():
    op = chain("{new}[i] = ({old}[i - 1] ?? 0) + x[{square}]", 14, buffers=2)
    x = integers(-9, 9, 70)
    np.testing.assert_array_equal(op(x), op.reference(x))


def test_a_short_chain_stays():
    kernel = after("reroll", chain(STENCILS["N"], 9), integers(-9, 9, 70))
    assert len(statements(kernel, Generic)) == 9
