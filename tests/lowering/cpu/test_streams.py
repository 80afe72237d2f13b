"""How reductions and stencils go over memory."""

from dataclasses import replace

import numpy as np
import pytest

import kachel
from examples.gallery import SOURCE
from kachel.ir.affine import affine
from kachel.ir.expr import known
from kachel.ir.kernel import Generic, Load, address
from kachel.ir.nodes import find
from kachel.ir.program import Parallel
from tests.language.harness import compiled, integers, normal
from tests.lowering.support import TWO_CORES, after, statements

SMALL_CACHES = replace(
    TWO_CORES,
    levels=tuple(replace(each, capacity=each.capacity // 32) for each in TWO_CORES.levels),
)


def gallery(name, hardware=TWO_CORES):
    return kachel.load(SOURCE, name, hardware)


def strides(op, x):
    """Of the loads of `x`, along each axis of the statement that has them."""
    (generic,) = (g for g in statements(after("tile", op, x), Generic) if g.serial)
    (element,) = (e for e in find(generic, Load) if e.buffer.label == "x")
    return affine(address(element), generic.axes).steps.values()


@pytest.mark.parametrize(("name", "axis"), [("sum_middle", 1), ("sum_last", 2)])
def test_an_uncached_array_is_summed_as_interleaved_streams(name, axis):
    x = normal(12, 448, 100)
    assert set(strides(gallery(name), x)) <= {1, 100, 448 * 100}
    op = gallery(name, SMALL_CACHES)
    assert 100 not in strides(op, x)
    np.testing.assert_allclose(op(x), x.sum(axis), atol=1e-3)


@pytest.mark.parametrize("rows", [1, 5, 449, 1021])
@pytest.mark.parametrize(("name", "axis"), [("sum_first", 0), ("sum_middle", 1), ("sum_last", 2)])
def test_streams_of_unequal_length_cover_their_axis(name, axis, rows):
    x = integers(-9, 9, 2500 // rows + 1, rows, 75).astype(np.float32)
    np.testing.assert_array_equal(gallery(name, SMALL_CACHES)(x), x.sum(axis))


def test_the_rows_of_a_stencil_share_loads_and_start_on_whole_vectors():
    op, u = gallery("heat_step"), normal(7, 9, 104)
    (generic,) = statements(after("tile", op, u), Generic)
    assert 3 in generic.schedule.steps
    assert "vector<1xf32>" in op.ir(u, stage="vector")  # Of a row of 102, 7 points come first.
    assert op.check(u) < 1e-6


def test_rows_that_are_read_again_stay_in_the_nearest_cache():
    op, inputs = gallery("layer_norm"), (normal(512, 1024), normal(1024), normal(1024))
    (loop,) = statements(after("solve-tile-sizes", op, *inputs), Parallel)
    assert known(loop.indices[0].step) * 4096 <= TWO_CORES.levels[0].capacity
    assert op.check(*inputs) < 1e-5


def test_a_chain_of_stencils_keeps_its_rows_whole():
    op, x = gallery("edges"), normal(96, 128)
    assert "j" not in op.plan(x).tiles
    assert op.check(x) < 1e-5


def test_a_strided_window_reads_no_uncached_rows_of_one_page_side_by_side():
    source = """
        op depthwise(x: f32[2 * H + 1, 2 * W + 1, C], w: f32[3, 3, C]) -> (y: f32[H, W, C]):
            y[i, j, c] = sum(x[2 * i + r, 2 * j + s, c] * w[r, s, c] for r in 3, s in 3)
    """
    op, inputs = compiled(source, SMALL_CACHES), (normal(41, 57, 96), normal(3, 3, 96))
    (generic,) = (g for g in statements(after("tile", op, *inputs), Generic) if g.serial)
    steps = dict(zip((axis.label for axis in generic.axes), generic.schedule.steps, strict=True))
    assert steps["j"] == 1
    assert op.check(*inputs) < 1e-5


def test_rows_share_the_arithmetic_that_does_not_change_with_them():
    source = """
        op turn(x: f32[H, T], angle: f32[T]) -> (y: f32[H, T]):
            y[h, t] = x[h, t] * exp(angle[t])
    """
    op, (x, angle) = compiled(source, TWO_CORES), (normal(10, 75), normal(75))
    (generic,) = statements(after("tile", op, x, angle), Generic)
    assert generic.schedule.steps == (4, 8)
    np.testing.assert_allclose(op(x, angle), x * np.exp(angle), rtol=1e-6)


def test_a_value_that_stays_in_registers_is_not_packed():
    op, inputs = gallery("forces"), (normal(300, 3), normal(300))
    assert "position_packed" not in op.ir(*inputs)
    assert op.check(*inputs) < 1e-5


def test_rows_of_unequal_length_do_not_go_along_the_lanes():
    source = """
        op spmv(starts: i64[M + 1], at: i32[P], v: f32[P], x: f32[N]) -> (y: f32[M]):
            y[i] = sum((v[p] ?? 0) * (x[at[p] ?? 0] ?? 0) for p in range(starts[i], starts[i + 1]))
    """
    op = compiled(source, TWO_CORES)
    inputs = (
        np.sort(integers(0, 500, 65, dtype=np.int64)),
        integers(0, 90, 500),
        normal(500),
        normal(90),
    )
    assert "vector.gather" not in op.ir(*inputs, stage="vector")
    assert op.check(*inputs) < 1e-5
