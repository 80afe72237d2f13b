"""The Python interface."""

import inspect
import pickle
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kachel
from kachel.runtime import variants

FILL = "op fill(x: f32[N], *, k: int = 1) -> (y: f32[N]):\n    y[i] = x[i] + k\n"


def operands(rng, M=9, K=33, N=40):
    return [rng.standard_normal(shape, np.float32) for shape in ((M, K), (K, N), N)]


def test_call_reference_and_check_agree_with_numpy(linear, rng):
    x, w, bias = operands(rng)
    expected = np.maximum(x @ w + bias, 0)
    assert_allclose(linear(x, w, bias), expected, atol=1e-4)
    assert_allclose(linear(x, bias=bias, w=w), expected, atol=1e-4)
    assert_allclose(linear.reference(x, w, bias), expected, atol=1e-4)
    assert 0 <= linear.check(x, w, bias) < 1e-5


def test_load_picks_an_op_by_name(tmp_path):
    path = tmp_path / "two.tile"
    path.write_text(FILL + FILL.replace("fill", "drain").replace("+", "-"))
    assert kachel.load(path, "drain").reference(np.ones(2, np.float32), k=3).tolist() == [-2, -2]
    with pytest.raises(kachel.CompileError, match="fill, drain"):
        kachel.load(path)
    with pytest.raises(TypeError, match="`load` takes a path"):
        kachel.compile(path)


def test_the_reference_needs_no_mlir():
    script = (
        f"import sys, numpy, kachel; op = kachel.compile({FILL!r});"
        "print(op.reference(numpy.ones(1, 'f4')), 'mlir' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[2.] False\n"


def test_several_outputs_make_a_named_tuple_with_numpy_scalars(stats):
    x = np.array([1, -2, 3], np.float32)
    for result in (stats(x), stats(x), stats.reference(x), pickle.loads(pickle.dumps(stats(x)))):
        assert result._fields == ("twice", "negated", "count")
        assert_array_equal(result.twice, 2 * x)
        assert_array_equal(result.negated, -x)
        assert type(result.count) is np.int64
        assert result.count == 2


def test_one_scalar_output_and_scalar_inputs(slow_calls):
    op = kachel.compile(
        "op total(x: f32[N], a: f32 = 2) -> (s: f32):\n    s = a * sum(x[i] for i in N)\n"
    )
    x = np.ones(4, np.float32)
    for _ in range(2):
        results = [op(x), op(x, 3.0), op(x, 4), op(x, np.float32(5)), op(x, np.array(6, "f4"))]
        assert results == [8, 12, 16, 20, 24]
        assert {type(result) for result in results} == {np.float32}
    assert len(slow_calls) == 5


@pytest.mark.parametrize(
    ("count", "names", "message"),
    [(3, [], "too many"), (1, [], "missing.*'b'"), (2, ["a"], "twice"), (2, ["skale"], "unknown")],
)
def test_wrong_arguments(add, count, names, message):
    x = np.ones(3, np.float32)
    with pytest.raises(TypeError, match=message):
        add(*[x] * count, **dict.fromkeys(names, x))


def test_arguments_may_be_called_self_or_out():
    op = kachel.compile(
        "op odd(self: f32[N], out: f32[N]) -> (y: f32[N]):\n    y[i] = self[i] - out[i]\n"
    )
    for value in (1, 2):
        assert op(out=np.full(1, value, "f4"), self=np.full(1, 5, "f4")) == 5 - value


def test_bind_copies_its_arguments(linear, rng):
    x, w, bias = operands(rng, 40, 64, 64)
    expected = np.maximum(x @ w + bias, 0)
    layer = linear.bind(w=w, bias=bias)
    other = linear.bind(w=-w).bind(bias=-bias)
    expected_other = np.maximum(-(x @ w) - bias, 0)
    w[:] = bias[:] = np.nan
    for _ in range(2):
        assert_allclose(layer(x), expected, atol=1e-4)
        assert_allclose(other(x), expected_other, atol=1e-4)
    assert layer.check(x) < 1e-5
    assert list(inspect.signature(layer).parameters) == ["x"]


def test_bind_takes_attributes_and_leading_inputs(add):
    x = np.arange(3, dtype=np.float32)
    bound = add.bind(a=x, scale=2.0)
    assert_array_equal(bound(x + 1, shift=1), 3 * x + 3)
    with pytest.raises(TypeError, match="'scale' is already bound"):
        bound(x, scale=1.0)
    with pytest.raises(TypeError, match="no argument 'a' to bind"):
        bound.bind(a=x)


def test_a_bound_op_frees_its_copies_at_once(add):
    x = np.ones(3, np.float32)
    bound = add.bind(a=x)
    assert bound(x).tolist() == bound(x).tolist() == [2, 2, 2]
    copy = weakref.ref(bound._caller.bound["a"].base)
    del bound
    assert copy() is None


def test_work_on_bound_inputs_is_done_once():
    op = kachel.compile(
        "op scale(x: f32[N], w: f32[N]) -> (y: f32[N]):\n"
        "    top: f32[N]\n"
        "    top[i] = max(w[j] for j in N if j <= i)\n"
        "    y[i] = x[i] * top[N - 1 - i]\n"
    )
    x, w = np.ones(4, np.float32), np.array([1, 3, 2, 4], np.float32)
    bound = op.bind(w=w)
    assert bound.plan(x).bound_bytes >= w.nbytes
    assert bound(x).tolist() == [4, 3, 3, 1]
    bound._caller.bound["w"][:] = 0
    assert bound(x).tolist() == bound(x[::-1]).tolist() == [4, 3, 3, 1]


@pytest.mark.parametrize(
    ("stage", "word"),
    [
        ("tile", "linalg.generic"),
        ("linalg", "linalg."),
        ("vector", "vector."),
        ("llvm", "llvm.func"),
    ],
)
def test_ir(linear, rng, stage, word):
    assert word in linear.ir(*operands(rng), stage=stage)


def test_an_unknown_stage(linear, rng):
    with pytest.raises(ValueError, match="tile, linalg, vector, llvm, asm, not 'ptx'"):
        linear.ir(*operands(rng), stage="ptx")


@pytest.mark.parametrize(
    ("hardware", "present", "absent"),
    [("avx512", "%zmm", "fmla"), ("avx2", "%ymm", "zmm"), ("neon", "fmla", "ymm")],
)
def test_assembly_has_the_instructions_of_the_description(linear, rng, hardware, present, absent):
    op = kachel.Op(linear.definition, hardware)
    arguments = operands(rng, 4, 16, 32)
    text = op.ir(*arguments, stage="asm")
    assert present in text
    assert absent not in text
    assert op.plan(*arguments).to_dict()["hardware"] == hardware
    assert op.check(*arguments) < 1e-5


def test_an_op_that_keeps_recompiling_warns_once(monkeypatch):
    monkeypatch.setattr(variants, "VALUES_BEFORE_WARNING", 2)
    loud, quiet = kachel.compile(FILL), kachel.compile(FILL, warn=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (1, 2, 3):
            loud(np.ones(size, np.float32))
            quiet(np.ones(size, np.float32))
    assert [each.category for each in caught] == [kachel.RecompileWarning]
    assert "`dynamic N`" in str(caught[0].message)
    assert caught[0].filename == __file__


def test_a_kernel_that_leaves_the_cache_still_runs(monkeypatch):
    monkeypatch.setattr(variants, "MAX_KERNELS", 1)
    op, x = kachel.compile(FILL), np.zeros(1, np.float32)
    assert [op(x, k=k)[0] for k in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert len(op._caller.compiler._kernels) == 1


def test_the_first_fault_is_reported_at_any_number_of_threads(gather):
    x, rows = np.ones(5, np.float32), np.zeros(400_000, np.int64)
    assert gather(x, rows).all()
    rows[[150_000, 300_000, 399_999]] = -7, 5, 9
    for threads in (4, 1):
        kachel.set_num_threads(threads)
        with pytest.raises(IndexError, match=r"3:\d+: index -7 is out of range\(0, 5\) .* of x"):
            gather(x, rows)


def test_an_output_too_large_to_allocate():
    op = kachel.compile("op big(x: f32[N], *, n: int) -> (y: f32[n]):\n    y[i] = x[0]\n")
    with pytest.raises(MemoryError):
        op(np.ones(1, np.float32), n=2**55)


def test_a_call_after_a_plan_does_not_plan_again(monkeypatch):
    lowered, lower = [], variants.lower
    monkeypatch.setattr(variants, "lower", lambda *args: lowered.append(args) or lower(*args))
    op, x = kachel.compile("op copy(x: f32[N]) -> (y: f32[N]): y[i] = x[i]"), np.ones(3, "f4")
    assert op.plan(x) == op.plan(x)
    assert op(x).tolist() == [1, 1, 1]
    assert len(lowered) == 1
