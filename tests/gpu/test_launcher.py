"""Calls through `cuda-bindings`, against a mock of the driver."""

import gc
import math
import sys

import numpy as np
import pytest

import kachel
from kachel import ops
from kachel.cli import main
from kachel.runtime.gpu import loader
from kachel.runtime.gpu.loader import GpuError
from tests.gpu.support import CupyArray, has_gpu
from tests.language.harness import assert_matches, integers, normal

SCALE = """
op scale(x: f32[M, N], *, by: float = 2, shift: int = 0) -> (y: f32[M, N], total: f32):
    dynamic M, shift
    y[i, j] = x[i, j] * by + shift
    total = sum(x[i, 0] for i in M)
"""
PICK = "op pick(x: f32[N], at: i32[P]) -> (y: f32[P]): y[p] = x[at[p]]"
REVERSE = """
op reverse(x: f32[M, N]) -> (y: f32[M, N]):
    parallel i in M:
        row: f32[N] @ shared
        row[j] = x[i, j]
        y[i, j] = row[N - 1 - j]
"""


def on_gpu(source):
    return kachel.compile(source, hardware="h100")


def test_with_no_gpu_a_call_says_so_and_plans_still_work(capsys):
    if has_gpu():
        pytest.skip("there is a GPU")
    op, arguments = on_gpu(PICK), (normal(5), integers(0, 5, 9))
    with pytest.raises(GpuError, match=r"there is no NVIDIA GPU here|needs the package"):
        op(*arguments)
    assert op.plan(*arguments).launches[0].threads == 256
    assert ".visible .entry kachel_pick_0" in op.ir(*arguments, stage="asm")
    with pytest.raises(SystemExit, match="1"):
        main(["run", "gaussian_targets", "--hardware", "h100"])
    assert capsys.readouterr().err.startswith("error: ")


def test_a_driver_with_no_device_and_no_bindings(driver, monkeypatch):
    driver.status = type(driver.status).CUDA_ERROR_NO_DEVICE
    with pytest.raises(GpuError, match="no NVIDIA GPU here: cuInit gave CUDA_ERROR_NO_DEVICE"):
        loader.Gpu()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(GpuError, match="needs the package cuda-bindings"):
        loader.Gpu()


def test_numpy_arrays_are_copied_there_and_back(driver):
    op, x = on_gpu(SCALE), normal(30, 40)
    for rows in (x, x[:20]):
        y, total = op(rows, by=-0.5, shift=-3)
        assert_matches(y, rows * np.float32(-0.5) - 3, exact=True)
        assert_matches(total, rows[:, 0].sum())
    assert driver.calls.count("cuModuleLoadData") == 1
    assert driver.streams == {0}


def test_gaps_in_an_output_stay_and_empty_arrays_launch_nothing(driver):
    op, x, whole = on_gpu(SCALE), normal(6, 10), np.ones((6, 10), np.float32)
    op(x[:, ::2], out=(whole[:, ::2], None))
    np.testing.assert_array_equal(whole, np.where(np.arange(10) % 2, 1, 2 * x))
    driver.calls.clear()
    assert on_gpu(PICK)(normal(5), np.zeros(0, np.int32)).shape == (0,)
    assert "cuLaunchKernel" not in driver.calls


def test_a_fault_is_an_exception_and_the_next_call_is_sound(driver):
    op, x = on_gpu(PICK), normal(5)
    with pytest.raises(IndexError, match=r"<source>:1:\d+: index 7 is out of range\(0, 5\)"):
        op(x, np.int32([0, 7, 1]))
    np.testing.assert_array_equal(op(x, np.int32([0, 4, 1])), x[[0, 4, 1]])


def test_more_shared_memory_than_the_default_is_asked_for(driver):
    x = normal(2, 13_000)
    np.testing.assert_array_equal(on_gpu(REVERSE)(x), x[:, ::-1])
    assert driver.functions[0]["most_shared"] == 52_000


@pytest.mark.parametrize("need", ["blocks", "threads", "shared_bytes"])
def test_a_launch_beyond_the_limits_of_the_device_is_refused(driver, need):
    (attribute,) = (key for key in driver.limits if key.name.endswith(loader._LIMITS[need]))
    driver.limits[attribute] = 2
    with pytest.raises(GpuError, match=rf"needs \d+ {need}, and the GPU allows 2"):
        on_gpu(REVERSE)(normal(3, 40))


def test_a_grid_is_within_the_limit_at_any_size():
    x = np.broadcast_to(np.float32(0), (10**10,))
    op = on_gpu("op f(x: f32[N]) -> (y: u8[N]): y[i] = u8(x[i])")
    (launch,) = op.plan(x).launches
    assert 2**30 < launch.blocks * launch.threads < 2**31


def test_the_drivers_refusals(driver):
    op, arguments = on_gpu(PICK), (normal(5), integers(0, 5, 9))
    driver.capacity = 30
    with pytest.raises(MemoryError, match="cuMemAlloc gave CUDA_ERROR_OUT_OF_MEMORY"):
        op(*arguments)
    driver.capacity, driver.sources = 1000, {}
    with pytest.raises(GpuError, match="GPU 0 cannot load code for sm_90a"):
        op(*arguments)


def test_cupy_arrays_are_used_in_place_and_nothing_waits(driver, cupy):
    op, x, y = on_gpu(SCALE), normal(30, 40), cupy(np.zeros((30, 40), np.float32))
    result = op(cupy(x), out=(y, None))
    assert result.y is y
    assert driver.streams == {77}
    assert not {"cuMemAlloc", "cuMemcpyHtoDAsync", "cuStreamSynchronize"} & set(driver.calls)
    driver.wait(77)
    np.testing.assert_array_equal(y.get(), 2 * x)
    assert_matches(result.total.get(), x[:, 0].sum())
    assert op.check(cupy(x)) < 1e-6


def test_what_cannot_be_done_with_a_cuda_tensor(driver, cupy):
    x, other = cupy(normal(3, 4)), cupy(normal(3, 4))
    with pytest.raises(
        TypeError, match='it is on a GPU; move it to the CPU, or give hardware="h100"'
    ):
        kachel.compile(SCALE)(x)
    with pytest.raises(ValueError, match="out= for y overlaps x"):
        on_gpu(SCALE)(x, out=(x, None))
    other.device.id = 1
    with pytest.raises(ValueError, match=r"on both GPU . of cupy and GPU . of cupy"):
        on_gpu(SCALE)(x, out=(other, None))


def test_a_reversed_or_bound_cuda_tensor_goes_through_the_host(driver, cupy):
    x, at = driver.adopt(normal(5)), np.int32([0, 3])
    op = on_gpu(PICK)
    np.testing.assert_array_equal(op(CupyArray.of(x[::-1]), at), x[::-1][at])
    np.testing.assert_array_equal(op.bind(x=cupy(x))(at), x[at])


def test_the_library_takes_and_gives_pytorchs_cuda_tensors(driver, monkeypatch):
    torch = pytest.importorskip("torch")

    class OnGpu(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 0

    def cuda(array):
        return torch.from_numpy(driver.adopt(array)).as_subclass(OnGpu)

    def empty(size, dtype, device):
        assert (dtype, device) == (torch.uint8, torch.device("cuda:0"))
        return cuda(np.zeros(size, np.uint8))

    def finished(tensor):
        assert type(tensor) is OnGpu
        driver.wait(5)
        return tensor.numpy()

    def empty_strided(shape, strides, dtype, device):
        memory = empty(math.prod(shape) * dtype.itemsize, torch.uint8, device)
        return memory.view(dtype).as_strided(shape, strides)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 5, raising=False)
    operands, options = (normal(1, 6, 5, 3), normal(4, 3, 2, 2), normal(4)), {"channels_last": True}
    for _ in range(2):
        y = ops.conv(*map(cuda, operands), **options, hardware="h100")
        assert not {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"} & set(driver.calls)
        assert_matches(finished(y), ops.reference.conv(*operands, **options))

    data, indices = normal(4, 3, 2), np.int32([[1], [3]])
    picked = ops.gather_nd(cuda(data), cuda(indices), hardware="h100")
    np.testing.assert_array_equal(finished(picked), data[[1, 3]])
    with pytest.raises(IndexError, match=r"indices\[1\] is \(4,\)"):
        ops.gather_nd(cuda(data), cuda(indices + 1), hardware="h100")
    with pytest.raises(TypeError, match="requires a gradient"):
        ops.gather_nd(cuda(data).requires_grad_(), cuda(indices), hardware="h100")
    assert driver.streams == {5}


@pytest.mark.parametrize(("is_captured", "loaded"), [(False, 1), (True, 4)])
def test_the_code_of_a_dropped_op_is_unloaded(driver, cupy, is_captured, loaded):
    driver.is_capturing = is_captured
    for shift in range(4):
        op = on_gpu(f"op f(x: f32[N]) -> (y: f32[N]): y[i] = x[i] + {shift}")
        for _ in range(2):
            op(cupy(normal(5)))
        del op
        gc.collect()
    assert len(list(filter(None, driver.modules))) == loaded
