import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kachel
from kachel.runtime import empty, memory
from kachel.runtime.jit.linker import Linked
from kachel.runtime.memory import address


@pytest.mark.parametrize("shape", [(), (0, 9), (3,), (1025,), (300, 301)])
def test_empty(shape):
    array = empty(shape, "f4")
    assert (array.shape, array.dtype) == (shape, np.float32)
    assert array.flags.c_contiguous
    assert array.flags.writeable
    assert array.nbytes <= memory.SMALL_BYTES or address(array) % 64 == 0


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x.T[3:].view("i4"), memoryview])
def test_a_block_is_recycled_only_when_nothing_refers_to_it(keep, monkeypatch):
    monkeypatch.setattr(memory, "_pool", memory._Pool())
    array = empty((100, 100), "f4")
    first, kept = address(array), keep(array)
    del array
    second = empty((100, 100), "f4")
    assert address(second) != first
    del kept
    assert address(empty((9_999,), "i4")) == first


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "_pool", memory._Pool())
    monkeypatch.setattr(memory, "POOL_BYTES", 1 << 20)
    arrays = [empty((size,), "u1") for size in range(5_000, 1_500_000, 9_000)]
    for count in range(len(arrays)):
        empty((arrays[count].size,), "u1")
        assert sum(size * len(each) for size, each in memory._pool.blocks.items()) <= 1 << 20


def test_threads_never_share_a_block():
    def work(number):
        for _ in range(300):
            array = empty((5_000,), "i8")
            array[:] = number
            if (array != number).any():
                return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_each_thread_keeps_a_workspace_up_to_a_cap(monkeypatch):
    monkeypatch.setattr(memory, "thread_state", memory._Local())
    monkeypatch.setattr(memory, "WORKSPACE_BYTES", 10_000)
    mine = memory.workspace(3_000)
    with ThreadPoolExecutor(1) as pool:
        assert address(pool.submit(memory.workspace, 3_000).result()) != address(mine)
    large = memory.workspace(20_000)
    assert len(large) >= 20_000
    assert address(mine) % memory.ALIGNMENT == address(large) % memory.ALIGNMENT == 0
    assert memory.workspace(100) is mine


@pytest.mark.parametrize("shape", [(2**60,), (2**40, 2**40), (0, 2**62, 8)])
def test_too_much_is_a_memory_error(shape):
    with pytest.raises(MemoryError):
        empty(shape, "u1")


def test_an_op_that_is_dropped_frees_its_code():
    op = kachel.compile("op gone(x: f32[N]) -> (y: f32[N]):\n    dynamic N\n    y[i] = x[i]\n")
    for size in (3, 3, 4):
        op(np.ones(size, np.float32))
    [kernel] = op._caller.compiler._kernels.values()
    assert isinstance(kernel._code.owner, Linked)
    watched = [weakref.ref(kernel._code.owner), weakref.ref(kernel.program.body[0])]
    del op, kernel
    gc.collect()
    assert [each() for each in watched] == [None, None]
