"""How a contraction is paired, tiled, threaded and prepacked."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kachel import hardware
from kachel.ir.kernel import REGISTERS, Alloc, Once, loaded, written
from kachel.ir.program import For, Parallel
from kachel.ir.types import Type
from tests.language.harness import compiled, integers, normal
from tests.lowering.support import TWO_CORES, after, statements

LINEAR = """
op linear(x: T[M, K], w: T[K, N]) -> (y: f32[M, N]):
    T in (f32, bf16)
    y[m, n] = max(sum(x[m, k] * w[k, n] for k in K), 0)
"""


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
