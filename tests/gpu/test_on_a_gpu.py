"""What only a real GPU can show. Without one, all of it is skipped."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kachel
from kachel import hardware, ops
from tests.gpu import fuzz
from tests.gpu.cases import CASES, GPU
from tests.gpu.layers import Layer
from tests.gpu.support import has_gpu
from tests.language.harness import assert_matches, compiled, integers, normal

pytestmark = pytest.mark.skipif(not has_gpu(), reason="there is no GPU")

SCALE = "op scale(x: f32[N], *, by: float = 2) -> (y: f32[N]): y[i] = x[i] * by"
PICK = """
op pick(x: f32[N], at: i64[P]) -> (y: f32[P], z: f32[P]):
    y[p] = x[at[p]]
    z[p] = y[P - 1 - p]
"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", CASES)
def test_an_operator(name):
    CASES[name]()


@pytest.mark.parametrize("seed", range(20))
def test_a_random_layer_and_a_random_program(seed):
    Layer(seed, hardware.load(GPU), scale=200).run()
    threads = kachel.get_num_threads()
    fuzz.trial_for(seed).run()
    kachel.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log", "sin", "cos", "tanh", "erf", "sqrt"])
def test_a_maths_function_is_within_4_ulps(name, dtype):
    x = np.concatenate([np.linspace(1e-3, 20, 50_000), np.geomspace(1e-30, 1e30, 50_000)])
    x = x[x < 80].astype(dtype) if name == "exp" else x.astype(dtype)
    op = compiled(f"op f(x: T[N]) -> (y: T[N]):\n  T in (f32, f64)\n  y[i] = {name}(x[i])", GPU)
    exact = np.vectorize(math.erf)(x) if name == "erf" else getattr(np, name)(np.longdouble(x))
    assert (np.abs(op(x) - exact) <= 4 * np.spacing(np.abs(exact).astype(dtype))).all()


def test_a_shift_by_a_count_out_of_range_gives_zero():
    op = compiled("op f(a: i64[N], b: i64[N]) -> (y: i64[N]): y[i] = (a[i] << b[i]) + a[i]", GPU)
    assert op(np.int64([1, 1, 1]), np.int64([3, 2**32, -(2**63)])).tolist() == [9, 1, 1]


def test_calls_follow_the_current_stream_and_can_be_captured(torch):
    op, x = compiled(SCALE, GPU), torch.ones(1 << 24, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(20):
            x = op(x + 1, by=0.5)
        assert x.min().item() == x.max().item() == 1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        y = op(x, by=3.0)
    x.fill_(5)
    graph.replay()
    assert y.min().item() == y.max().item() == 15


def test_a_graph_keeps_the_bound_input_of_an_op_that_is_gone(torch):
    source = "op add(x: f32[N], b: f32[N]) -> (y: f32[N]): y[i] = x[i] + b[i]"
    op = kachel.compile(source, hardware=GPU).bind(b=np.ones(99, np.float32))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        op(x := torch.ones(99, device="cuda"))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            y = op(x)
        del op
        gc.collect()
        others = [torch.zeros(99, device="cuda") for _ in range(20)]
        graph.replay()
        assert (y + sum(others)).tolist() == [2] * 99


def test_a_fault_reaches_only_its_own_thread(torch):
    op, x = compiled(PICK, GPU), torch.arange(9.0, device="cuda")
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(100):
                at = torch.full((100_000,), (number + turn) % 12, device="cuda")
                if at[0] < 9:
                    assert (op(x, at).z == at).all()
                    continue
                with pytest.raises(IndexError, match=f"index {at[0]} is out"):
                    op(x, at)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_views_and_half_floats_of_pytorch(torch):
    x, weight = (torch.randn(shape, device="cuda") for shape in [(2, 40, 9, 30), (24, 20, 3, 3)])
    for dtype in (torch.float32, torch.bfloat16, torch.float16) * 2:
        operands = x.to(dtype)[:, 1::2, :, 3:], weight.to(dtype)
        y = ops.conv(*operands, padding=1, hardware=GPU)
        expected = torch.nn.functional.conv2d(*(each.double() for each in operands), padding=1)
        assert y.dtype == dtype
        assert (y - expected).abs().max() <= 8 * torch.finfo(dtype).eps * expected.abs().max()


def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    for seed in range(3):
        at, updates = integers(0, 700, 9000, 1, seed=seed), normal(9000, 5, seed=seed)
        with cupy.cuda.Stream(non_blocking=True):
            y = ops.scatter_nd(cupy.asarray(at), cupy.asarray(updates), (700, 5), hardware=GPU)
            assert_matches(y.get(), ops.reference.scatter_nd(at, updates, (700, 5)), exact=True)


def test_more_elements_than_32_bits_can_count(torch):
    op = compiled("op f(x: i8[N]) -> (y: i8[N]): y[i] = x[N - 1 - i] + 1", GPU)
    x = torch.zeros(2**32 + 5, dtype=torch.int8, device="cuda")
    x[3] = 7
    y = op(x)
    assert (y[-4].item(), y[3].item(), y.min().item()) == (8, 1, 1)


def test_calls_leak_no_memory(torch):
    at, updates = torch.randint(99, (5000, 1), device="cuda"), torch.ones(5000, 4, device="cuda")
    used = []
    for _ in range(2):
        for _ in range(1000):
            ops.scatter_nd(at, updates, (99, 4), hardware=GPU)
        used.append(torch.cuda.memory_allocated())
    assert used[0] == used[1]
