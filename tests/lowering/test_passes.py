"""The one thing that each pass does."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import kachel
from kachel import hardware
from kachel.ir.kernel import REGISTERS, Alloc, Generic, Once, groups, loaded, written
from kachel.ir.program import For, Parallel
from kachel.ir.types import Type
from tests.language.harness import compiled, integers, normal
from tests.lowering.support import TWO_CORES, after, statements, stores

LINEAR = """
op linear(x: T[M, K], w: T[K, N]) -> (y: f32[M, N]):
    T in (f32, bf16)
    y[m, n] = max(sum(x[m, k] * w[k, n] for k in K), 0)
"""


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


@pytest.mark.parametrize(("read", "count"), [("t[m, n]", 1), ("t[m, N - 1 - n]", 2)])
def test_statements_are_fused_only_if_they_meet_point_by_point(read, count):
    source = unary(f"t: f32[M, N]\nt[m, n] = x[m, n] * 2\ny[m, n] = {read} + 1")
    kernel = after("fuse", source, normal(6, 8))
    assert sum(isinstance(item, tuple) for item in groups(kernel.body)) == count


def test_a_sum_and_its_epilogue_meet_in_registers():
    kernel = after("tile", LINEAR, normal(12, 8), normal(8, 16))
    levels = {alloc.buffer.label: alloc.buffer.level for alloc in statements(kernel, Alloc)}
    assert levels["sum"] == REGISTERS


def test_bf16_products_are_paired_only_where_the_description_allows():
    plain = hardware.load("avx512")
    features = tuple(feature for feature in plain.isa.features if feature != "avx512bf16")
    inputs = normal(32, 32, dtype=bfloat16), normal(32, 32, dtype=bfloat16)
    for extra in (), ("avx512bf16",):
        machine = replace(plain, isa=replace(plain.isa, features=features + extra))
        assert ("kachel.dot" in compiled(LINEAR, machine).ir(*inputs)) == bool(extra)


def test_tile_sizes_become_constants_that_keep_their_alignment():
    source = unary("parallel ms in tiles(M, align=24):\n    y[m, n] = x[m, n] for m in ms")
    kernel = after("solve-tile-sizes", source, normal(4000, 64))
    (loop,) = statements(kernel, Parallel)
    assert not kernel.tiles
    assert loop.indices[0].step.value % 24 == 0


@pytest.mark.parametrize(("length", "parts"), [(50, []), (500_000, [[2, 7]])])
def test_each_core_gets_its_own_part_of_a_long_accumulation(length, parts):
    source = """
    op count(ids: i32[P]) -> (y: i32[7]):
        parallel p in P:
            y[ids[p]] += 1
    """
    kernel = after("split-reductions", source, integers(0, 7, length))
    buffers = [alloc.buffer for alloc in statements(kernel, Alloc)]
    assert [[extent.value for extent in buffer.shape] for buffer in buffers] == parts


def test_a_parallel_loop_over_scalars_runs_along_the_lanes():
    source = unary(
        "parallel m in M, n in N:\n    t = x[m, n]\n    while t < 9: t += 1\n    y[m, n] = t"
    )
    assert not statements(after("vectorise-scalar-loops", source, normal(4, 64)), Parallel)
    assert "vector<8xf32>" in compiled(source, TWO_CORES).ir(normal(4, 64), stage="vector")


@pytest.mark.parametrize(("size", "is_threaded"), [(8, False), (512, True)])
def test_only_long_work_is_threaded(size, is_threaded):
    kernel = after("tile", LINEAR, normal(size, size), normal(size, size))
    assert bool(statements(kernel, Parallel)) == is_threaded


def test_a_bound_operand_is_read_only_before_the_first_call():
    op = compiled(LINEAR, TWO_CORES).bind(w=normal(256, 256).T)
    kernel = after("hoist-bound-work", op, normal(256, 256))
    (once,) = statements(kernel, Once)
    rest = [statement for statement in kernel.body if statement is not once]
    assert loaded(once) == kernel.bound
    assert loaded(rest).isdisjoint(kernel.bound)
    assert written([once]) <= loaded(rest)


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
    source = unary("t: f32[M, N]\nt[m, n] = x[m, n]\ny[m, n] = t[M - 1 - m, n]")
    for rows, level in (4, TWO_CORES.levels[0].name), (200_000, "memory"):
        x = np.broadcast_to(np.float32(0), (rows, 256))
        (alloc,) = statements(after("place-buffers", source, x), Alloc)
        assert alloc.buffer.level == level


def test_blocks_that_have_ended_give_their_space_back():
    loop = "for m in M:\n    t: f32[N]\n    t[n] = x[m, n]\n    y[m, n] += t[N - 1 - n]\n"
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


def test_halving_the_cache_or_the_vector_changes_the_tiles_and_not_the_result():
    wide = replace(hardware.load("avx512"), cores=2)
    levels = tuple(replace(level, capacity=level.capacity // 2) for level in wide.levels)
    narrow = replace(wide, vector=replace(wide.vector, bytes=wide.vector.bytes // 2))
    x, w = (integers(-3, 4, *shape, dtype=np.float32) for shape in [(700, 2100), (2100, 700)])
    tilings = set()
    for machine in wide, replace(wide, levels=levels), narrow:
        op = compiled(LINEAR, machine)
        kernel = after("tile", op, x, w)
        loops = [loop.index for loop in statements(kernel, For)]
        loops += [index for loop in statements(kernel, Parallel) for index in loop.indices]
        tilings.add(tuple((index.label, index.step) for index in loops))
        np.testing.assert_array_equal(op(x, w), np.maximum(x @ w, 0))
    assert len(tilings) == 3


@pytest.mark.parametrize(("type", "columns"), [("i8", 35), ("u8", 9), ("i16", 16)])
def test_products_of_short_integers_are_paired_and_exact(type, columns):
    source = LINEAR.replace("T in (f32, bf16)", f"T in ({type}, i32)").replace("f32", "i32")
    source = source.replace("sum(", "i32(sum(").replace("in K)", "in K))")
    limits = np.iinfo(Type(type).dtype)
    random = np.random.default_rng(0)
    x, w = (
        random.choice([limits.min, limits.max, 3], shape).astype(limits.dtype)
        for shape in [(19, 21), (21, columns)]
    )
    op = compiled(source, "avx2")
    assert "kachel.dot.i16" in op.ir(x, w)
    np.testing.assert_array_equal(op(x, w), np.maximum(x.astype("i4") @ w.astype("i4"), 0))


@pytest.mark.parametrize(
    "element", ["x[min(max(i + s - 1, 0), N - 1)]", "x[(i + s - 1) % N]", "(x[N - i - s] ?? 5)"]
)
@pytest.mark.parametrize("prefix", ["pass", "dynamic N"])
def test_the_inside_of_an_axis_needs_no_gather(element, prefix):
    total = " + ".join(element.replace(" s", f" {s}") for s in range(3))
    op = compiled(f"op f(x: f32[N]) -> (y: f32[N]):\n    {prefix}\n    y[i] = {total}", "avx2")
    x = normal(203)
    op.check(x)
    inside = op.ir(x, stage="vector").partition("scf.if")[2].partition("} else {")[0]
    assert "vector.load" in inside
    assert "gather" not in inside


@pytest.mark.parametrize(
    ("statement", "is_tiled"),
    [
        ("y[i, j] = sum(a[i, k] * b[k, j] for k in N) if j <= i else -inf", True),
        ("y[i, j] = sum(a[i, k] * b[k, j] for k in N) if a[i, j] > 0 else 0", True),
        ("y[i, j] = sum(a[i, k] * b[k, j] for k in range(i + 1))", True),
        ("y[(i + j) // 2, j // 2] += sum(a[i, k] * b[k, j] for k in N) for i in N, j in N", True),
        ("y[i, j] = sum(a[i, k] * b[k, j] for k in N) if i == j else 0", False),
        ("y[i, j] = sum(a[i, k] * b[k, j - 1] for k in N) if j > 0 else 0", False),
        ("y[i // 2, j] += sum(a[i, k] * y[i // 2, j] for k in N) for i in N", False),
    ],
)
def test_a_contraction_is_computed_ahead_where_that_is_safe_and_pays(statement, is_tiled):
    op = compiled(f"op f(a: f32[N, N], b: f32[N, N]) -> (y: f32[N, N] = 1): {statement}")
    a, b = normal(37, 37) / 9, normal(37, 37, seed=1)
    op.check(a, b)
    assert ("scf.for" not in op.ir(a, b, stage="tile")) == is_tiled
