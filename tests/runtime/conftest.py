import pytest

import kachel
from kachel.runtime.call.host import HostCaller


@pytest.fixture(autouse=True)
def restore_threads():
    before = kachel.get_num_threads()
    yield
    kachel.set_num_threads(before)


@pytest.fixture
def slow_calls(monkeypatch):
    """The name of the op in each call that the fast path declines."""
    calls, call_slowly = [], HostCaller.__call__

    def counted(self, /, *args, **kwargs):
        calls.append(self.definition.name)
        return call_slowly(self, *args, **kwargs)

    monkeypatch.setattr(HostCaller, "__call__", counted)
    return calls


@pytest.fixture(scope="session")
def add():
    return kachel.compile(
        "op add(a: T[N], b: T[N], *, scale: float = 1, shift: int = 0) -> (y: T[N]):\n"
        "    T in (f32, f64, bf16)\n"
        "    dynamic N, shift\n"
        "    y[i] = a[i] + b[i] * scale + shift\n"
    )


@pytest.fixture(scope="session")
def double():
    return kachel.compile(
        "op double(x: f32[M, N]) -> (y: f32[M, N]):\n    y[m, n] = 2 * x[m, n]\n", warn=False
    )


@pytest.fixture(scope="session")
def gather():
    return kachel.compile(
        "op gather(x: f32[N], rows: i64[P]) -> (y: f32[P]):\n"
        "    dynamic N, P\n"
        "    y[p] = x[rows[p]]\n"
    )


@pytest.fixture(scope="session")
def linear():
    return kachel.compile(
        "op linear(x: f32[M, K], w: f32[K, N], bias: f32[N]) -> (y: f32[M, N]):\n"
        "    y[m, n] = max(sum(x[m, k] * w[k, n] for k in K) + bias[n], 0)\n"
    )


@pytest.fixture(scope="session")
def stats():
    return kachel.compile(
        "op stats(x: f32[N]) -> (twice: f32[N], negated: f32[N], count: i64):\n"
        "    twice[i] = 2 * x[i]\n"
        "    negated[i] = -x[i]\n"
        "    count = sum(i64(x[i] > 0) for i in N)\n"
    )
