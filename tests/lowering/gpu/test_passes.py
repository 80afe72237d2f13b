"""What the passes for a GPU decide, and the language's promises there."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from ml_dtypes import bfloat16

import kachel
from kachel import hardware
from kachel.dialect.context import parse
from kachel.runtime.gpu.simulator.memory import ShadowMemory
from tests.gpu.support import needs_cuda, small_gpu
from tests.language.harness import compiled, integers, normal

SMALL = small_gpu()
MATMUL = """
op matmul(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]):
    y[m, n] = sum(a[m, k] * b[k, n] for k in K)
"""
SEGMENTS = """
op segments(values: T[P, C], ids: i64[P], *, rows: int) -> (y: T[rows, C]):
    T in (f32, bf16)
    dynamic P, rows
    y[ids[p], c] += values[p, c] for p in P if ids[p] >= 0
"""


@pytest.fixture(autouse=True)
def simulated():
    with kachel.simulate_gpu():
        yield


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@needs_cuda
def test_a_contraction_has_tiles_in_shared_memory_and_in_registers():
    op, arrays = compiled(MATMUL, "h100"), (zeros(2048, 512), zeros(512, 2048))
    plan = op.plan(*arrays)
    assert plan.statements[0].registers == {"m": 8, "n": 8}
    assert set(plan.levels["shared"].buffers) == {"a_packed", "b_packed"}
    assert plan.launches[0].blocks >= 132
    assert f"{plan.launches[0].blocks} x 256 threads" in str(plan)
    assert "132" in plan.to_html()
    assert "ld.shared.v4" in op.ir(*arrays, stage="asm")
    for _, text in op.passes(*arrays):
        assert parse(text).operation.verify()


@pytest.mark.parametrize(
    ("statement", "most"),
    [
        ("y[i, j] = x[i, j]", 4),
        ("y[j, i] = x[j, i] + 1 for i in N, j in N", 4),
        ("y[i, j] = x[j, i]", 8),
        ("y[0, j] = sum(x[i, j] for i in N)", 4),
        ("y[0, i] = sum(x[i, j] for j in N)", 4),
    ],
)
def test_a_warp_reads_few_transactions(statement, most, monkeypatch):
    """32 neighbouring elements are 4 transactions, and 32 scattered ones are 32."""
    counts, load = [], ShadowMemory.load

    def counting(memory, at, stamps):
        if memory.name == "x":
            counts.extend(len(set(warp // 8)) for warp in at.reshape(-1, 32))
        return load(memory, at, stamps)

    monkeypatch.setattr(ShadowMemory, "load", counting)
    one_core = replace(hardware.load("h100"), cores=1)
    compiled(f"op f(x: f32[N, N]) -> (y: f32[N, N]): {statement}", one_core).check(normal(256, 256))
    assert 0 < max(counts) <= most


@pytest.mark.parametrize("points", [1, 300])
def test_an_indexed_update_adds_in_input_order(points):
    op, values = compiled(SEGMENTS, SMALL), normal(points, 3)
    ids = integers(-2, 40, points, dtype="i8")
    ids[::2] = 7
    expected = np.zeros((41, 3), np.float32)
    np.add.at(expected, ids[ids >= 0], values[ids >= 0])
    np.testing.assert_array_equal(op(values, ids, rows=41), expected)
    assert (len(op.plan(values, ids, rows=41).launches) > 2) == (points > 1)


def test_a_sorted_update_rounds_once_and_raises_for_its_first_bad_point():
    op, ids = compiled(SEGMENTS, SMALL), integers(0, 5, 100, dtype="i8")
    op.check(normal(100, 2, dtype=bfloat16), ids, rows=5)
    ids[[41, 90]] = 5, 6
    with pytest.raises(IndexError, match=r"index 5 is out of range\(0, 5\) on axis 0 of y"):
        op(normal(100, 2, dtype=bfloat16), ids, rows=5)


UPDATES = [
    "y[a[p], c] = v[p, c] for p in P",
    "y[a[p] % 4, b[p]] -= v[p, 0] for p in P if v[p, 1] > 0",
    "y[a[p] - b[p], c] max= v[p, c] for p in P if a[p] >= b[p] and c != b[p]",
    "y[(a[p] + q) % R, c] = y[(a[p] + q) % R, c] * 0.5 + v[p, c] for p in P, q in 2",
]


@pytest.mark.parametrize("statement", UPDATES)
def test_a_sorted_update(statement):
    head = "op f(a: i32[P], b: i32[P], v: f32[P, C], *, R: int) -> (y: f32[R, C] = 1): "
    op, arrays = compiled(head + statement, SMALL), (integers(0, 9, 40), integers(0, 3, 40))
    arrays += (normal(40, 3),)
    np.testing.assert_array_equal(op(*arrays, R=9), op.reference(*arrays, R=9))
    assert "counts" in op.ir(*arrays, R=9)


SUMS = {
    "y[m, n] += a[m, k] * b[k, n] for k in K": True,
    "y[m, n] = max(a[m, k] - b[K - 1 - k, n] for k in K) + sum(a[m, k] for k in 2)": True,
    "y[m, n] = sum((a[m, k + s - 1] ?? 2) * b[k, n] for k in K, s in 3)": True,
    "y[m, n] = sum(f32(m * n) if a[m, k] > 1 + b[k, n] else 0 for k in K)": False,
}


@pytest.mark.parametrize("statement", SUMS)
def test_a_contraction_with_tails(statement):
    op = compiled(f"op f(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N] = 1): {statement}", SMALL)
    arrays = normal(19, 17), normal(17, 21)
    op.check(*arrays)
    assert bool(op.plan(*arrays).statements) == SUMS[statement]


LOOPS = {
    "on the host": """
        for t in 3:
            y[i, j] += x[(i + t) % M, j]
            y[i, 0] = y[M - 1 - i, 1]
    """,
    "under a branch on data": """
        total = sum(x[i, j] for i in M, j in N)
        if total > 0:
            y[i, j] = x[i, j] / total
        else:
            y[i, j] = -total
    """,
    "until data end it": """
        y[i, j] = abs(x[i, j])
        while max(y[i, j] for i in M, j in N) > 1:
            y[i, j] = y[i, j] / 2
    """,
    "with a buffer too large for shared memory": """
        parallel i in M:
            wide: f32[N, 2000]
            wide[j, k] = x[i, j] for k in 2
            y[i, j] = wide[N - 1 - j, 1]
    """,
    "that accumulates": """
        parallel i in M, j in N:
            y[i, 0] += x[i, j]
        parallel i in M, j in N:
            y[i32(abs(x[i, j])) % M, 1] += 1
    """,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop(name):
    head = "    op f(x: f32[M, N]) -> (y: f32[M, N]):"
    op = compiled(head + LOOPS[name], SMALL)
    for sign in (1, -1):
        op.check(sign * normal(13, 10))
    manifest = op._lower((normal(13, 10),), {}).generated.manifest
    assert any("for" in step for step in manifest["steps"]) == (name == "on the host")


def test_a_fault_ends_a_loop_that_would_never_end_and_skips_later_launches():
    op = compiled(
        """
        op chase(next: i32[N]) -> (y: i32[N], z: i32[N]):
            parallel b in 2:
                at: i32[N // 2]
                at[i] = b * (N // 2) + i
                while max(at[i] for i in N // 2) != -1:
                    at[i] = next[at[i]] if at[i] != -1 else -1
                y[b] = at[0]
            z[i] = next[next[i] + 50]
        """,
        SMALL,
    )
    following = np.zeros(40, np.int32)
    following[[3, 25]] = 99, 98
    with pytest.raises(IndexError, match="index 99 is out of range"):
        op(following)


def test_a_buffer_whose_size_is_data_has_a_limit():
    op = compiled(
        """
        op f(n: i64) -> (y: i64):
            t: i64[n]
            t[i] = i
            y = t[n - 1]
        """,
        "h100",
    )
    assert op(1000) == 999
    with pytest.raises(MemoryError, match="no memory for t"):
        op(10**6)


def test_a_buffer_whose_size_has_no_bound_is_sized_by_the_call():
    source = """
        op f(x: f32[N], *, s: int) -> (y: f32):
            dynamic s
            require s > 0, "s must be positive"
            t: f32[len(range(0, N, s))]
            t[i] = x[i * s]
            y = t[len(t) - 1]
    """
    assert compiled(source, "h100")(np.arange(50, dtype="f4"), s=6) == 48


def test_updates_of_integers_are_atomic_and_need_no_sort():
    head = "op f(a: i32[P], v: i64[P, C]) -> (y: i64[9, C] = 5): "
    arrays = integers(0, 9, 300), integers(-99, 99, 300, 3, dtype="i8")
    for update in ("+=", "max=", "min=", "&=", "|="):
        op = compiled(head + f"y[a[p], c] {update} v[p, c] for p in P", SMALL)
        op.check(*arrays)
        assert len(op.plan(*arrays).launches) == 2


def test_a_filter_keeps_its_points_out_of_the_sort():
    """Otherwise one thread would go through all that a filter turns away from its row."""
    source = "op f(a: i32[P], v: f32[P]) -> (y: f32[4]): y[a[p]] += v[p] for p in P if v[p] > 0"
    values = np.float32([-1] * 299 + [3])
    with patch.object(ShadowMemory, "load", autospec=True, side_effect=ShadowMemory.load) as load:
        assert compiled(source, SMALL)(zeros(300, dtype="i4"), values).tolist() == [3, 0, 0, 0]
    assert sum(call.args[0].name == "v" for call in load.call_args_list) < 50


@pytest.mark.parametrize("rows", [9, 2])
def test_few_results_share_their_terms_among_blocks(rows):
    source = MATMUL.replace("    y[", "    dynamic M\n    y[")
    op, arrays = compiled(source, small_gpu(cores=9)), (normal(rows, 700), normal(700, 5))
    op.check(*arrays)
    assert "_parts" in op.ir(*arrays)
    assert op.plan(*arrays).launches[0].blocks > rows // 2


def test_small_launches_are_merged_unless_one_needs_the_other():
    head = "op f(x: f32[N], z: f32[M]) -> (y: f32[N], w: f32[M]):\n  y[i] = x[i] + 1\n  w[j] = "
    for value, launches in (("z[j] * 2", 1), ("y[N - 1 - j]", 2)):
        op, arrays = compiled(head + value, SMALL), (normal(50), normal(21))
        op.check(*arrays)
        assert len(op.plan(*arrays).launches) == launches


@pytest.mark.parametrize("columns", [64, 67])
def test_a_thread_takes_several_points(columns):
    op = compiled("op f(x: f32[M, N]) -> (y: f32[M, N]): y[i, j] = x[i, j] * i + j", SMALL)
    op.check(x := normal(9, columns))
    (launch,) = op.plan(x).launches
    assert launch.blocks * launch.threads < x.size / 3


def test_a_buffer_that_no_gpu_could_hold_is_refused():
    source = "op f(x: f32[N]) -> (y: f32):\n  t: f32[N, N, N]\n  t[0, 0, 1] = 1\n  y = t[0, 1, 0]"
    with pytest.raises(kachel.CompileError, match="t takes 4,000,000,000,000,000 bytes"):
        compiled(source, "h100")(zeros(100_000))


def test_pinned_buffers_must_fit_shared_memory():
    source = """
        op f(x: f32[M, N]) -> (y: f32[M, N]):
            parallel rows in tiles(M):
                t: f32[rows, N] @ shared
                t[i, j] = x[i, j]
                y[i, j] = t[i, N - 1 - j] for i in rows
    """
    op = compiled(source, "h100")
    assert op.plan(zeros(1000, 20_000)).tiles["rows"] <= 2
    with pytest.raises(
        kachel.CompileError, match="do not fit shared on h100: 240,000 bytes needed"
    ):
        op.plan(zeros(2, 60_000))


def test_buffers_whose_size_is_data_do_not_multiply_into_gigabytes():
    source = """
    op f(x: f32[E, C], first: i32[D]) -> (y: f32[E, D]):
        y[e, d] = sum(x[e, c] for c in C) * d for d in D, e in range(first[d], E)
    """
    plan = compiled(source, "h100").plan(np.zeros((3, 4096), "f4"), np.zeros(327_311, "i4"))
    assert plan.workspace_bytes < 2**30


BATCHED = """
op f(ids: u8[P], v: f32[P]) -> (y: f32[200] = 1):
    dynamic P
    y[ids[p]] = y[ids[p]] * 0.5 + v[p] for p in P
"""


def test_a_sorts_workspace_does_not_grow_with_the_points():
    arrays = (np.broadcast_to(np.zeros(1, dtype), 2**31) for dtype in ("u1", "f4"))
    assert compiled(BATCHED, "h100").plan(*arrays).workspace_bytes < 2**30


def test_batches_keep_input_order_and_raise_for_the_first_bad_point():
    op = compiled(BATCHED, small_gpu(warp=8, block=32, launch=1))
    ids, values = integers(0, 200, 4200, dtype="u1"), normal(4200)
    assert "batch" in op.ir(ids, values)
    np.testing.assert_array_equal(op(ids, values), op.reference(ids, values))
    ids[[4000, 4100]] = 201, 202
    with pytest.raises(IndexError, match="index 201 is out of range"):
        op(ids, values)


def test_a_sum_over_a_range_that_is_data_takes_no_more_room_than_its_target():
    source = """
    op f(x: f32[C, B], counts: i16[1]) -> (y: f32[C, B]):
        y[i, j] = max(sum(x[k, i] * x[k, j] for k in C), 0) for i in counts[0], j in B
    """
    plan = compiled(source, "h100").plan(np.zeros((16, 100_000), "f4"), np.zeros(1, "i2"))
    assert plan.workspace_bytes < 2**30


def test_sums_whose_number_is_data_get_no_copy_for_each_core():
    source = """
    op f(x: i16[A, E, E], n: i64) -> (y: i64[E, E]):
        y[i, j] = 2 * sum(x[a, i, j] for a in A) for j in n, i in E
    """
    plan = compiled(source, "h100").plan(np.zeros((4_000_000, 5, 5), "i2"), np.int64(3))
    assert plan.workspace_bytes < 2**30
