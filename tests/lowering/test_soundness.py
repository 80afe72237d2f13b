"""Programs at the edge of what some pass may assume."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import kachel
from kachel import hardware
from tests.language.harness import (
    assert_matches,
    compiled,
    dirty_workspace,
    fenced,
    integers,
    normal,
)
from tests.lowering.support import TWO_CORES


@pytest.mark.parametrize(
    "factor", ["(x[k - 5, n] ?? z[m, n])", "(x[k + 1, n] if w[m, k] > 9 else 1)"]
)
def test_a_guarded_operand_is_not_packed_without_its_guard(factor):
    source = f"""
    op f(x: f32[K, N], z: f32[M, N], w: f32[M, K]) -> (y: f32[M, N]):
        y[m, n] = sum({factor} * w[m, k] for k in K)
    """
    compiled(source).check(fenced(normal(90, 70), "before").T, normal(50, 90), normal(50, 70))


def test_a_range_from_data_is_not_packed_for_every_value_it_could_have():
    op = compiled("""
    op f(x: f32[M, 9, N], w: f32[9, N, O], ids: i64[M]) -> (y: f32[M, O]):
        parallel i in M:
            y[i, o] = sum(x[i, k, n] * w[k, n, o] for k in range(ids[i], 9), n in N)
    """)
    inputs = normal(50, 9, 40), normal(9, 70, 40).swapaxes(1, 2), integers(0, 9, 50, dtype="i8")
    op.check(*inputs)
    assert op.plan(*inputs).to_dict()["workspace_bytes"] < 2**22


@pytest.mark.parametrize("value", ["7 // d[0]", "d[d[0] + 5]"])
def test_lanes_past_the_end_raise_nothing(value):
    source = f"op f(x: i32[N], d: i32[1]) -> (y: i32[N]): y[i] = {value} if x[i] == 0 else x[i]"
    compiled(source).check(integers(1, 5, 21), np.zeros(1, np.int32))


def test_a_statement_with_no_points_raises_nothing():
    op = compiled("""
    op f(x: f32[K], n: i64) -> (y: f32[4]):
        y[m] = sum(x[k + 1] for k in K) for m in n
    """)
    assert not op(normal(5), 0).any()
    with pytest.raises(IndexError):
        op(normal(5), 1)


def test_a_shared_accumulator_over_tiles_that_are_all_whole():
    source = """
    op f(x: f32[P, 16], ids: i32[P]) -> (y: f32[5, 16]):
        parallel ps in tiles(P, size=16):
            y[ids[p], c] += x[p, c] for p in ps
    """
    compiled(source, TWO_CORES).check(normal(16 * 1001, 16), integers(0, 5, 16 * 1001))


@pytest.mark.parametrize("index_type", ["i16", "i32", "i64"])
def test_a_narrow_scatter_takes_every_type_of_index(index_type):
    source = f"op f(x: f16[P], ids: {index_type}[P]) -> (y: f16[5]): y[ids[p]] += x[p]"
    ids = integers(0, 5, 40, dtype=f"int{index_type[1:]}")
    compiled(source).check(normal(40, dtype=np.float16), ids)


def test_a_narrow_update_writes_back_only_what_its_iteration_owns():
    source = """
    op f(x: f16[A], ids: i32[A, K], *, S: int) -> (y: f16[A * S]):
        dynamic S
        require S > 0
        parallel i in A:
            t = x[i]
            y[i * S + ids[i, k] % S] += t for k in K
    """
    op = compiled(source, TWO_CORES)
    inputs = np.full(4, 1 / 64, np.float16), integers(0, 50, 4, 60_000)
    expected = op.reference(*inputs, S=10)
    for _ in range(100):
        np.testing.assert_array_equal(op(*inputs, S=10), expected)


def test_a_buffer_whose_size_is_bound_data():
    op = compiled("""
    op f(x: f32[N], n: i64[1]) -> (y: f32[N]):
        t: f32[n[0]]
        t[j] = j
        y[i] = x[i] + t[i]
    """)
    op.bind(n=np.array([50])).check(normal(20))


def test_a_dynamic_list_attribute_is_a_table():
    op = compiled("""
    op f(x: f32[N], *, pad: int[3]) -> (y: f32[N]):
        dynamic pad
        y[i] = x[i] + pad[i % 3]
    """)
    op.check(normal(20), pad=(5, 17, -30))
    op.check(normal(20), pad=(6, 18, -31))


def test_names_that_the_compiler_also_uses_or_that_are_not_ascii():
    op = compiled("""
    op größe(frame: f32[N], closure: f32[N], é: f32[N], è: f32[N], *, 名: int) -> (tile: f32[N]):
        dynamic 名
        tåble = [1.0, 2.0]
        point: f32[N]
        parallel lane in N:
            point[lane] = frame[lane] + é[lane] * è[lane] + tåble[lane % 2]
        tile[d0] = point[N - 1 - d0] + closure[d0] + 名
    """)
    op.check(*(normal(70_000, seed=seed) for seed in range(4)), 名=3)


def test_merged_axes_do_not_take_the_name_of_a_loop():
    op = compiled("""
    op f(x: f32[12, 3, 4]) -> (y: f32[12, 3, 4]):
        for i_j in 12:
            y[i_j, i, j] = x[i_j, i, j]
    """)
    op.check(normal(12, 3, 4))


@pytest.mark.parametrize("length", [17, 49])
@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.int8])
def test_a_tail_of_one_narrow_lane_stays_inside_its_array(length, dtype):
    op = compiled("""
    op f(x: T[N]) -> (y: T[N]):
        T in (bf16, f16, i8)
        y[i] = x[i] + 1
    """)
    x = fenced(integers(0, 9, length, dtype=dtype))
    assert_matches(op(x, out=fenced(x)), x.astype(np.float32) + 1, exact=True)


def test_offsets_past_32_bits(tmp_path):
    op = compiled("""
    op f(x: u8[N], at: i64[P]) -> (y: u8[P], z: u8[5]):
        y[p] = x[at[p]]
        z[i] = x[i * (N // 4)]
    """)
    x = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=2**32 + 3)
    at = np.arange(5) * (len(x) // 4)
    x[at] = [1, 2, 3, 4, 5]
    y, z = op(np.asarray(x), np.tile(at, 7))
    assert y.tolist() == z.tolist() * 7 == [1, 2, 3, 4, 5] * 7


@pytest.mark.skipif(hardware.host().isa.arch != "x86_64", reason="only x86 can lack them")
def test_f16_converts_exactly_without_its_instructions():
    machine = replace(TWO_CORES, isa=replace(TWO_CORES.isa, features=("sse2",)))
    op = kachel.compile(
        "op f(x: f16[N], v: f32[M]) -> (y: f32[N], w: f16[M]): y[i] = x[i]; w[i] = v[i]",
        hardware=machine,
    )
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        ties = np.append(exact[:-1] / 2 + exact[1:] / 2, np.float32([65520, 1e30, 1e-40]))
        values = np.concatenate([exact, ties, *(np.nextafter(ties, to) for to in (0, np.inf))])
        assert "vcvtph2ps" not in op.ir(every, values, stage="asm")
        y, w = op(every, values)
        assert_matches(y, exact, exact=True)
        assert_matches(w, values.astype(np.float16), exact=True)


def test_a_prefetch_raises_nothing():
    op = compiled("""
    op f(x: f32[Q, M, N], w: f32[M], *, q: int) -> (y: f32[M, 100]):
        dynamic q
        y[m, n] = x[q, m, n] if w[m] > 9 else 0
    """)
    assert not op(np.zeros((3, 3000, 1000), np.float32), normal(3000), q=5).any()


@pytest.mark.parametrize(
    "body",
    [
        "y[n] = sum(x[z, n] for z in range(ends[0], ends[1]))",
        "for z in ends[1]: y[n] += x[z, n]",
        "parallel zs in tiles(ends[1]): y[z] = x[z, 0] for z in zs",
        "parallel n in N: y[n] = x[n, sum(ends[z] for z in ends[1])]",
    ],
)
def test_a_bad_bound_raises_without_running_to_its_end(body):
    op = compiled(f"op f(x: f32[Z, N], ends: i64[2]) -> (y: f32[N]):\n    {body}")
    op.check(normal(20, 20), np.array([0, 2]))
    with pytest.raises(IndexError):
        op(normal(20, 20), np.array([0, 2**60]))


def test_a_long_loop_misses_no_iteration_between_its_stretches():
    op = compiled("op f(x: i64[3], n: i64) -> (y: i64): y = sum(i + x[n % 4] for i in n)")
    count = 2**26 + 5
    assert op(np.zeros(3, np.int64), count) == count * (count - 1) // 2


def test_a_loop_whose_break_is_compiled_out_beside_bound_work():
    op = compiled("""
    op f(x: f32[N], w: f32[N], *, early: bool = False) -> (y: f32[N]):
        scale = sum(w[i] for i in N)
        for i in N:
            y[i] = x[i] * scale
            if early:
                break
    """)
    op.bind(w=normal(9)).check(normal(9))


def test_a_buffer_whose_size_overflows_is_refused():
    op = compiled("""
    op f(x: f32[4], *, n: int) -> (y: f32[4]):
        t: f32[n, n]
        y[i] = t[i, i] + x[i]
    """)
    with pytest.raises(kachel.CompileError, match=r"3:5: t has 2\*\*62 elements"):
        op(normal(4), n=2**40)


def test_the_prefetches_of_a_threaded_scatter_raise_nothing():
    source = """
    op f(v: f32[P], ids: i32[P]) -> (y: f32[90000]):
        y[ids[p]] += (v[p + 3] if p + 3 < P else 2) for p in P
    """
    compiled(source, TWO_CORES).check(normal(100_000), integers(0, 90_000, 100_000))


def test_a_parallel_loop_with_no_tasks_runs_none():
    source = """
    op f(x: f32[N], n: i64) -> (y: f32[4]):
        parallel b in min(n, 4):
            top = max(x[i] + b for i in N)
            y[b] = top
    """
    with dirty_workspace():
        assert not compiled(source, TWO_CORES)(normal(100_000), 0).any()


def test_a_threaded_scatter_may_read_a_table():
    source = """
    op f(v: f32[P], ids: i32[P]) -> (y: f32[90000]):
        shifts = [1, 5, 2]
        y[ids[p]] += v[p] + shifts[p % 3] for p in P
    """
    compiled(source, TWO_CORES).check(normal(100_000), integers(0, 90_000, 100_000))


def test_an_axis_whose_length_is_data_may_be_packed_and_summed_in_registers():
    source = """
    op f(x: f32[K, N], w: f32[K], n: i64) -> (y: f32[N, 4]):
        dynamic K, N
        y[i, j] = sum((x[k, 3 * i + j - 1] ?? 0) * w[k] for k in K) for j in n, i in N
        y[j, i] += sum(f32(i + j) for k in 0 * K) for j in n, r in 24, i in 2
    """
    compiled(source, TWO_CORES).check(normal(33, 17), normal(33), 3)


def test_llvm_survives_a_tail_of_one_lane():
    source = "op f(x: f32[N], k: i32) -> (y: u8[N]): y[i] = i32(x[i]) + k"
    compiled(source, "neon").check(normal(5) * 9, 20)


def test_copies_of_one_body_may_differ_in_their_lanes():
    source = """
    op f(x: f32[4, 9], ids: i32[P]) -> (y: f32[9000, 9]):
        y[ids[p], c] += sum(x[k, c] for k in 4) for p in P if x[0, c] > 0
    """
    compiled(source, TWO_CORES).check(normal(4, 9), integers(0, 9000, 20_000))


def test_a_product_over_a_table_keeps_its_zero_within_a_sum():
    source = """
    C = [0, 1]
    op f(x: f32[N]) -> (y: f32): y = sum(x[i] * prod(f32(C[k]) for k in 2) for i in N)
    """
    assert np.isnan(compiled(source)(np.float32([np.inf])))


@pytest.mark.parametrize("test", ["fma(f32(i), 2, 1) > j", "bitcast(f32(i), i32) > j"])
def test_a_mask_of_any_arithmetic_may_guard_a_sum(test):
    source = f"""
    op f(a: f32[N, N]) -> (y: f32[N, N]):
        y[i, j] = sum(a[i, k] * a[k, j] for k in N) if {test} else 0
    """
    compiled(source).check(normal(9, 9))


def test_a_short_loop_whose_bound_looks_long_is_cut_into_stretches_once():
    source = """
    op f(x: f32[3], starts: i32[N]) -> (y: f32[N]):
        y[i] = sum(x[j] * x[k] for j in range(starts[i], 3), k in min(j + 1, 3))
    """
    compiled(source).check(normal(3), integers(0, 4, 20))


def test_an_edge_may_shorten_a_loop_inside():
    source = """
    op f(x: f32[N]) -> (y: f32[N]):
        y[i] = sum(x[min(i + k, N - 1)] for k in min(i + 1, 3))
    """
    compiled(source).check(normal(200))


@pytest.mark.parametrize("machine", [TWO_CORES, "ascend910b"], ids=["cpu", "ascend"])
def test_a_flag_may_come_from_bound_inputs_or_from_all_cores(machine):
    source = """
    op f(x: f32[N], w: f32[K]) -> (y: f32[2]):
        is_set: bool = any(w[k] > 0 for k in K)
        is_found: bool = False
        parallel i in N:
            is_found |= x[i] > 3
        y[0], y[1] = f32(is_set) + x[0], f32(is_found)
    """
    compiled(source, machine).bind(w=normal(9)).check(normal(400_000))


def test_llvm_never_rounds_an_f64_straight_to_f16():
    """It would for the sign of a remainder, by a function that is not linked."""
    source = "op f(a: f32[N], b: f64[N]) -> (y: f16[N]): y[i] = a[i] % f32(b[i])"
    compiled(source).check(normal(1), normal(1, dtype=np.float64))


def test_a_register_with_no_lane_in_use_is_not_loaded():
    source = """
    op f(x: f64[M, N], rows: i32[P]) -> (y: f32[P, N]):
        y[p, n] = f32(x[rows[p], n] ?? 0)
    """
    x = fenced(normal(3, 12, dtype=np.float64))
    compiled(source, "avx2").check(x, integers(-1, 4, 20))


def test_a_part_of_an_empty_array_is_no_operand():
    source = """
    op f(x: f32[A, A], z: f32[A, C], s: i64[A]) -> (y: f32[A]):
        y[a] = sum(sum(z[a, c] * x[a, k] for k in A) for c in C) for a in range(s[0], A)
    """
    compiled(source).check(normal(9, 9), normal(9, 0), np.zeros(9, np.int64))


def test_a_lane_that_has_left_a_loop_reads_nothing():
    source = """
    op f(x: f32[N]) -> (y: f32[N]):
        parallel i in N:
            for k in range(i, N):
                y[i] = y[i] / 2 + x[k]
    """
    compiled(source).check(fenced(normal(100)))


def test_a_range_that_ends_before_it_starts_is_empty():
    source = """
    op f(x: f32[C, D, E]) -> (y: i64[E]):
        parallel j in E:
            y[j] = argmin(sum(x[c, d // 3, j] for d in D) for c in range(1, C))
    """
    compiled(source).check(normal(0, 16, 2))


def test_an_empty_vector_of_interleaved_channels_checks_nothing():
    source = """
    op f(x: f64[M, C], n: i64) -> (y: f64[M, C]):
        t: f64[M - n, C]
        t[i, j] = sin(x[i + n, j] ?? 0.3) for i in M - n
        y[i, j] = t[i - n, j] for j in C, i in range(n, M)
    """
    x = np.arange(12.0).reshape(3, 4)
    np.testing.assert_allclose(kachel.compile(source, hardware="avx2")(x, 0), np.sin(x))
