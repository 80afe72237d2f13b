import re

import numpy as np
import pytest

import kachel
from benchmarks.plans import SPARSE_GRAD
from examples.staged_conv import LEVELS, SOURCE, TILINGS
from kachel.ops import reference
from tests.language.harness import assert_matches, compiled, integers, normal

STAGED = SOURCE.read_text()
BYTES = [(6144, 3072, 8192, 5120), (4608, 6144, 12288, 20992), (49152, 12288, 65536, 58624)]
REFUSALS = [
    ("L0A", "131,072 bytes needed", "a  16 x 16 x 256 x f16", "ks is pinned to 256", 128),
    ("L0B", "131,072 bytes needed", "b  256 x 256 x f16", "os is pinned to 256", 128),
    ("L0C", "262,144 bytes needed", "acc  16 x 16 x 256 x f32", "hs is pinned to 16", 8),
    ("L1", "1,049,088 bytes needed", "weights  16 x 16 x 1 x 1", "channels is pinned to 512", 240),
    ("L0A", "8 is no multiple of 16", "a  2 x 8 x 16 x f16", "ws is pinned to 8", 16),
]


@pytest.mark.parametrize(("tiling", "sizes"), list(zip(TILINGS, BYTES, strict=False)))
def test_the_bytes_of_a_staged_convolution(tiling, sizes):
    levels = compiled(STAGED, "ascend910b").plan(**tiling.arguments()).levels
    assert tuple(levels[name].used for name in LEVELS) == sizes
    assert levels["UB"].used == 0


@pytest.mark.parametrize(("tiling", "verdict"), list(zip(TILINGS[3:], REFUSALS, strict=True)))
def test_the_refusals_of_a_staged_convolution(tiling, verdict):
    level, problem, buffer, pin, size = verdict
    with pytest.raises(kachel.CompileError) as error:
        compiled(STAGED, "ascend910b").plan(**tiling.arguments())
    assert f"do not fit {level} on ascend910b: {problem}" in str(error.value)
    assert f"\n  {buffer}" in str(error.value)
    assert re.search(rf"{pin} on line \d+; the \w+ size that fits is {size}\b", str(error.value))


def test_what_overfills_l0c_fits_the_newer_chip():
    plan = compiled(STAGED, "ascend950").plan(**TILINGS[5].arguments())
    assert plan.levels["L0C"].used == 262_144


def test_several_rows_need_a_width_that_is_a_multiple_of_16():
    tiling = TILINGS[1]._replace(x=(1, 16, 16, 24))
    with pytest.raises(kachel.CompileError, match="one row at a time, as 24 is no multiple of 16"):
        compiled(STAGED, "ascend910b").plan(**tiling.arguments())


@pytest.mark.parametrize("source", [STAGED, re.sub(r", size=l\d\[\d\]", "", STAGED)], ids=range(2))
def test_a_staged_convolution_matches_numpy_with_pinned_tiles_or_free_ones(source):
    arguments = TILINGS[1].arguments()
    expected = reference.conv(arguments["x"], arguments["w"], padding=1)
    assert_matches(compiled(source, "ascend910b")(**arguments), expected)


def test_the_sparse_gradient_matches_numpy():
    x, w, grad = normal(90, 16), normal(9, 16, 32), normal(100, 32)
    neighbours = integers(-1, 90, 100, 9)
    picked = np.where(neighbours[..., None] < 0, 0, x[neighbours])
    grad_x = np.zeros((91, 16))
    np.add.at(grad_x, neighbours, np.einsum("mo,kco->mkc", grad, w))
    op = kachel.load(SPARSE_GRAD, hardware="ascend910b")
    assert op.plan(x, w, neighbours, grad).cores.used > 1
    result = op(x, w, neighbours, grad)
    assert_matches(result.grad_x, grad_x[:90])
    assert_matches(result.grad_w, np.einsum("mkc,mo->kco", picked, grad))
