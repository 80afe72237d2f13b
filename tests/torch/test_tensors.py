"""Any op takes PyTorch's tensors."""

import numpy as np
import pytest

import kachel
from kachel.ir.types import Type
from kachel.runtime import takes_tensors
from kachel.runtime.tensors import dlpack

torch = pytest.importorskip("torch")

SCALE = kachel.compile(
    "op scale(x: T[N], w: T[N]) -> (y: T[N], top: T):\n"
    "    T in (f32, bf16)\n"
    "    y[i] = x[i] * w[i]\n"
    "    top = max(x[i] for i in N)\n"
)


class Foreign:
    """A producer that has nothing but DLPack."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


class Legacy:
    def __init__(self, tensor):
        self.__dlpack__ = lambda stream=None: tensor.__dlpack__()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("run", [SCALE, SCALE.reference], ids=["call", "reference"])
def test_tensors_give_tensors(run, dtype):
    x = torch.arange(5, dtype=dtype)
    for _ in range(2):
        result = run(x, w=x)
        torch.testing.assert_close(result.y, x * x)
        torch.testing.assert_close(result.top, x.max())
        out = torch.zeros_like(x)
        assert run(x, x, out=(out, None)).y is out
        torch.testing.assert_close(out, x * x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("producer", [Foreign, Legacy])
def test_other_producers_are_viewed_in_place_and_give_arrays(producer, dtype):
    x = torch.arange(5, dtype=dtype)
    view = dlpack.view(producer(x[1::2]))
    assert (view.ctypes.data, view.tolist()) == (x[1:].data_ptr(), [1, 3])
    y = SCALE(producer(x), producer(x)).y
    assert isinstance(y, np.ndarray)
    assert y.tolist() == [0, 1, 4, 9, 16]


def test_another_producer_serves_as_out():
    x, y = torch.ones(5), torch.zeros(5)
    out = Foreign(y)
    assert SCALE(x.numpy(), x.numpy(), out=(out, None)).y is out
    assert y.tolist() == [1] * 5


@pytest.mark.parametrize("type", [type for type in Type if type is not Type.INDEX])
def test_every_type_is_viewed_and_nothing_is_copied(type):
    x = torch.ones(4, 6).to(getattr(torch, type.dtype.name)).T[1:]
    same = takes_tensors(lambda array: array)(x)
    assert (same.data_ptr(), same.stride(), same.dtype) == (x.data_ptr(), x.stride(), x.dtype)
    np.testing.assert_array_equal(dlpack.view(Foreign(x)), np.ones((5, 4), type.dtype), strict=True)


def test_a_lazy_conjugate_or_negation_is_read_but_not_written():
    z = torch.full((5,), 1 + 2j).conj()
    assert takes_tensors(lambda array: array.tolist())(z) == [1 - 2j] * 5
    assert SCALE(z.imag, z.real).y.tolist() == [-2] * 5
    with pytest.raises(TypeError, match="cannot write to a lazily conjugated or negated view"):
        SCALE(torch.ones(5), torch.ones(5), out=(z.imag, None))


def test_bind_copies_a_tensor():
    w = torch.full((5,), 2.0)
    bound = SCALE.bind(w=w)
    w.zero_()
    assert bound(torch.ones(5)).y.tolist() == [2] * 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_is_never_dropped_silently(dtype):
    x = torch.ones(5, dtype=dtype)
    w = torch.nn.Parameter(x * 3)
    for lose in (
        lambda: SCALE(x, w),
        lambda: SCALE.reference(x, w=w),
        lambda: SCALE.bind(w=w),
        lambda: SCALE(x, x, out=(w, None)),
    ):
        with pytest.raises(TypeError, match="requires a gradient"):
            lose()
    with torch.no_grad():
        assert SCALE(x, w).y.tolist() == [3] * 5
    assert SCALE.check(x, w) == 0
    assert SCALE.plan(x, w).to_dict()["hardware"] == "host"


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_nor_is_a_forward_gradient():
    x, forward = torch.ones(5), torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        SCALE(x, forward.make_dual(x, x))


def test_autograd_notices_that_out_has_changed():
    saved, w = torch.ones(5), torch.ones(5, requires_grad=True)
    loss = (saved * w).sum()
    SCALE(torch.ones(5), torch.ones(5), out=(saved, None))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert SCALE(saved, saved, out=(torch.empty(5), None)).top == 1


def test_tensors_that_are_not_plain_memory_are_refused():
    x = torch.ones(5)
    for odd in (x.to("meta"), x.to_sparse(), x.to(torch.float8_e5m2fnuz)):
        with pytest.raises(TypeError, match="scale cannot take the tensor in argument 2"):
            SCALE(x, odd)
    with pytest.raises(ValueError, match="overlaps x"):
        SCALE(x, torch.ones(5), out=(x, None))
