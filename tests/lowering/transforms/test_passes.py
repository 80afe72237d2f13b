"""The one thing that each shared pass does."""

from dataclasses import replace

import numpy as np
import pytest

import kachel
from kachel.ir.expr import known
from kachel.ir.kernel import Alloc, Generic, groups
from kachel.ir.program import Parallel
from tests.language.harness import compiled, integers, normal
from tests.lowering.support import TWO_CORES, after, statements, stores


def unary(body):
    return "op f(x: f32[M, N]) -> (y: f32[M, N]):\n    " + body.replace("\n", "\n    ")


def test_simplify_removes_an_axis_of_one_point():
    kernel = after("simplify", unary("y[m, n] = x[m, n]"), normal(1, 5))
    assert [axis.label for axis in statements(kernel, Generic)[-1].axes] == ["n"]


@pytest.mark.parametrize(
    ("body", "fills"),
    [
        ("y[m, n] = x[m, n]", 0),
        ("parallel ms in tiles(M):\n    y[m, n] = x[m, n] for m in ms", 0),
        ("for m in M:\n    y[m, n] = x[m, n]", 0),
        ("y[m, 0] = 1\ny[m, n] = x[m, n] for n in range(1, N)", 0),
        ("y[m, n] += x[m, n]", 1),
        ("y[m, n] = x[m, n] for n in N if x[m, n] > 0", 1),
        ("y[m, n] = x[m, n] for n in N - 1", 1),
        ("y[m, 2 * n] = x[m, n] for n in N // 2", 1),
        ("for m in M:\n    y[m, n] = x[m, n]\n    if x[m, 0] > 0: break", 1),
        ("for m in M:\n    y[m, n] = x[m, n] + (y[m + 1, n] ?? 0)", 1),
    ],
)
def test_a_fill_is_dropped_only_if_nothing_can_see_it(body, fills):
    kernel = after("drop-dead-fills", unary(body), normal(6, 8))
    assert stores(kernel).count("y") == body.count("] = ") + body.count("+=") + fills


@pytest.mark.parametrize(("read", "count"), [("t[m, n]", 1), ("t[m, n] + t[m, N - 1 - n]", 2)])
def test_statements_are_fused_only_if_they_meet_point_by_point(read, count):
    source = unary(f"t: f32[M, N]\nt[m, n] = tanh(x[m, n])\ny[m, n] = {read} + 1")
    kernel = after("fuse", source, normal(6, 8))
    assert sum(isinstance(item, tuple) for item in groups(kernel.body)) == count


def test_tile_sizes_become_constants_that_keep_their_alignment():
    source = unary("parallel ms in tiles(M, align=24):\n    y[m, n] = x[m, n] for m in ms")
    kernel = after("solve-tile-sizes", source, normal(4000, 64))
    (loop,) = statements(kernel, Parallel)
    assert not kernel.tiles
    assert loop.indices[0].step.value % 24 == 0


@pytest.mark.parametrize(("length", "is_split"), [(50, False), (500_000, True)])
def test_each_core_gets_its_own_part_of_a_long_accumulation(length, is_split):
    source = """
    op column_sums(x: i32[P, 7]) -> (y: i32[7]):
        parallel p in P:
            y[c] += x[p, c]
    """
    kernel = after("split-reductions", source, integers(0, 7, length, 7))
    buffers = [alloc.buffer for alloc in statements(kernel, Alloc)]
    assert ([2, 7] in [list(map(known, buffer.shape)) for buffer in buffers]) == is_split


def test_a_parallel_loop_over_scalars_runs_along_the_lanes():
    source = unary(
        "parallel m in M, n in N:\n    t = x[m, n]\n    while t < 9: t += 1\n    y[m, n] = t"
    )
    assert not statements(after("vectorise-scalar-loops", source, normal(4, 64)), Parallel)
    assert "vector<16xf32>" in compiled(source, TWO_CORES).ir(normal(4, 64), stage="vector")


def test_work_that_a_call_must_see_earlier_is_not_run_once():
    source = """
    op f(x: f32[N], w: f32[N]) -> (y: f32[N], z: f32[N]):
        t: f32[N]
        t[i] = w[i]
        y[i] = x[i] + t[N - 1 - i]
        t[i] *= 2
        z[i] = x[i] + t[N - 1 - i]
    """
    op = compiled(source).bind(w=normal(9))
    op.check(normal(9, seed=1))
    op.check(normal(9, seed=2))


def test_a_buffer_goes_to_the_nearest_level_that_holds_it():
    source = unary("t: f32[M, N]\nt[m, n] = tanh(x[m, n])\ny[m, n] = t[m, n] - t[M - 1 - m, n]")
    for rows, level in (4, TWO_CORES.levels[0].name), (200_000, "memory"):
        x = np.broadcast_to(np.float32(0), (rows, 256))
        (alloc,) = statements(after("place-buffers", source, x), Alloc)
        assert alloc.buffer.level == level


def test_blocks_that_have_ended_give_their_space_back():
    loop = "for m in M:\n    t[n] = tanh(x[m, n])\n    y[0, n] += t[n] * t[N - 1 - n]\n"
    once, twice = (compiled(unary(loop * count)).plan(normal(3, 1000)) for count in (1, 2))
    assert once.to_dict()["workspace_bytes"] == twice.to_dict()["workspace_bytes"] >= 4000


def test_a_buffer_whose_size_is_data_comes_from_the_heap():
    source = """
    op f(n: i64) -> (y: i64):
        t: i64[n]
        t[i] = i
        y = sum(t[n - 1 - i] for i in n)
    """
    assert compiled(source)(1000) == 499_500
    with pytest.raises(MemoryError, match="no memory for t"):
        compiled(source)(2**55)


def test_pinned_tiles_that_do_not_fit_say_what_would():
    source = (
        "op gather(x: f32[N, C], rows: i32[P]) -> (y: f32[P, C]):\n"
        "    dynamic N\n"
        "    parallel ps in tiles(P, size=256):\n"
        "        picked: f32[ps, C] @ UB * 2\n"
        "        picked[p, c] = x[rows[p], c]\n"
        "        y[p, c] = picked[p, c] for p in ps\n"
    )
    level = replace(TWO_CORES.levels[0], name="UB", capacity=196_608, reserved=16_384)
    op = kachel.compile(source, hardware=replace(TWO_CORES, name="chip", levels=(level,)))
    with pytest.raises(kachel.CompileError) as error:
        op.plan(normal(9, 128), integers(0, 9, 1000))
    assert str(error.value) == (
        "<source>:4:9: the tiles do not fit UB on chip: 262,144 bytes needed, 180,224 free\n"
        "    4 |         picked: f32[ps, C] @ UB * 2\n"
        "      |         ^^^^^^\n"
        "  picked  256 x 128 x f32 x 2 copies = 262,144\n"
        "  ps is pinned to 256 on line 3; the largest size that fits is 176"
    )


def test_a_level_that_the_description_lacks_is_named():
    with pytest.raises(kachel.CompileError, match="has no memory level UB; it has L1"):
        compiled(unary("t: f32[M, N] @ UB\ny[m, n] = t[m, n]"), TWO_CORES).plan(normal(2, 2))
