import copy
import pickle

import pytest

import kachel

torch = pytest.importorskip("torch")

import kachel.torch as kt  # noqa: E402
from tests.torch.support import compiled, leaves, opcheck  # noqa: E402

SOURCE = """
op pool(x: T[N], gain: T = 1, *, window: int[2] = 2, power: float) -> (y: T[M], count: i64):
    T in (f32, f64)
    dynamic N
    M = (N - window[0]) // window[1] + 1
    y[i] = gain * exp(power * sum(x[i * window[1] + k] for k in window[0]))
    count = M

op pool_grad(x: T[N], y: T[M], grad_y: T[M], *, window: int[2], power: float) -> (grad_x: T[N]):
    T in (f32, f64)
    dynamic N, M
    grad_x[i * window[1] + k] += power * y[i] * grad_y[i] for i in M, k in window[0]

op lengths(starts: i32[M + 1], extra: i32) -> (y: i32[min(M, 100), 2 if M else 1]):
    dynamic M
    y[i, j] = starts[i + 1] - starts[i] + extra
"""
POOL, POOL_GRAD, LENGTHS = (kachel.compile(SOURCE, x) for x in ("pool", "pool_grad", "lengths"))
pool, lengths = kt.register(POOL, POOL_GRAD), kt.register(LENGTHS)


def pooled(x):
    return pool(x, 0.1, window=(3, 2), power=0.5).y


def test_opcheck_and_gradcheck():
    (x,) = leaves((11,))
    torch.testing.assert_close(pooled(x), 0.1 * (0.5 * x.unfold(0, 3, 2).sum(1)).exp())
    assert torch.autograd.gradcheck(pooled, x)
    opcheck(pool.operator, x, torch.tensor(0.1, dtype=x.dtype), (3, 2), 0.5)
    assert pool(x, power=1.0).count == 5


def test_sizes_stay_symbolic_when_compiled():
    with compiled(pooled, dynamic=True) as function:
        for size in (11, 14, 17):
            (x,) = leaves((size,))
            got, expected = (torch.autograd.grad(f(x).sum(), x) for f in (function, pooled))
            torch.testing.assert_close(got, expected)


def test_a_size_is_solved_for_and_a_condition_is_decided():
    starts = torch.tensor([0, 2, 7, 8]).int()
    opcheck(lengths.operator, starts, torch.tensor(1).int())
    with compiled(lambda starts: lengths(starts, 1) * 2) as function:
        assert function(starts).tolist() == [[6, 6], [12, 12], [4, 4]]
    with pytest.raises(TypeError, match="extra must be an integer, not float"):
        lengths(starts, 1.5)


def test_a_missing_gradient_is_an_error_and_not_a_zero():
    x, gain = leaves((11,), ())
    with pytest.raises(RuntimeError, match="gain requires a gradient, but pool_grad has no"):
        pool(x, gain, window=(3, 2), power=0.5).y.sum().backward()


def test_an_op_may_have_no_input():
    ramp = kt.register(kachel.compile("op ramp(*, n: int) -> (y: i64[n]):\n    y[i] = i"))
    assert torch.equal(ramp(n=3), torch.arange(3))
    opcheck(ramp.operator, 3)


def test_ops_of_one_name_stay_apart():
    source = "op größe(x: f64[N]) -> (y: f64[N]):\n    y[i] = x[i] + {}"
    one, two = (kt.register(kachel.compile(source.format(n))) for n in (1, 2))
    x = torch.zeros(1, dtype=torch.float64)
    assert (one(x).item(), two(x).item()) == (1, 2)


def test_a_function_has_the_name_given_and_can_be_copied():
    named = kt.register(LENGTHS, name="tests::lengths")
    starts = torch.tensor([0, 2, 7, 8]).int()
    expected = torch.ops.tests.lengths(starts, torch.tensor(1).int())
    assert copy.deepcopy(named) is named
    assert torch.equal(pickle.loads(pickle.dumps(lengths))(starts, 1), expected)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="lengths takes 'starts', but pool offers x, gain"):
        kt.register(POOL, LENGTHS)
    with pytest.raises(ValueError, match="pool gives 'y', but pool needs grad_x, grad_gain"):
        kt.register(POOL, POOL)
    with pytest.raises(ValueError, match="pool has bound arguments"):
        kt.register(POOL.bind(power=1.0))
    with pytest.raises(TypeError, match="register takes ops, not str"):
        kt.register(SOURCE)
    with pytest.raises(TypeError, match="missing argument 'power'"):
        pool(torch.ones(3))
