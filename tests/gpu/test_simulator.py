"""The simulator must catch what a GPU would get wrong only now and then."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kachel
from kachel.runtime.gpu.loader import GpuKernels
from kachel.runtime.gpu.simulator import SimulationError, Simulator
from tests.gpu.support import small_gpu
from tests.language.harness import normal

KERNEL = """
module attributes {gpu.container_module} { gpu.module @m {
  gpu.func @k(%y: memref<8xi64>) kernel attributes {known_block_size = array<i32: 4, 1, 1>} {
    %block = gpu.block_id x upper_bound 2
    %t = gpu.thread_id x
    %0 = arith.constant 0 : index
    %3 = arith.constant 3 : index
    %4 = arith.constant 4 : index
    %other = arith.subi %3, %t : index
    %start = arith.muli %block, %4 : index
    %own = arith.addi %start, %t : index
    %word = arith.index_cast %own : index to i64
    %is_first = arith.cmpi eq, %t, %0 : index
    %all = gpu.dynamic_shared_memory : memref<?xi8, SPACE>
    %s = memref.view %all[%0][] : memref<?xi8, SPACE> to SHARED
    BODY
    gpu.return
}}}
"""
STEPS = {
    "put": "memref.store %word, %s[%t] : SHARED",
    "put_other": "memref.store %word, %s[%other] : SHARED",
    "put_first": "memref.store %word, %s[%0] : SHARED",
    "first_puts": "scf.if %is_first { memref.store %word, %s[%0] : SHARED }",
    "add_first": "%old = memref.atomic_rmw addi %word, %s[%0] : (i64, SHARED) -> i64",
    "wait": "gpu.barrier",
    "first_waits": "scf.if %is_first { gpu.barrier }",
    "get": "%v = memref.load %s[%other] : SHARED",
    "get_first": "%v = memref.load %s[%0] : SHARED",
    "get_beyond": "%v = memref.load %s[%4] : SHARED",
    "give": "memref.store %v, %y[%own] : memref<8xi64>",
    "give_anywhere": "memref.store %v, %y[%t] : memref<8xi64>",
    "peek": "%w = memref.load %y[%t] : memref<8xi64>",
    "divide": "%w = arith.divui %3, %t : index",
}


def run(steps, shared_bytes=32):
    text = KERNEL.replace("BODY", "\n".join(STEPS[step] for step in steps.split()))
    text = text.replace("SHARED", "memref<4xi64, SPACE>")
    code = text.replace("SPACE", "#gpu.address_space<workgroup>")
    step = {"kernel": "k", "threads": 4, "shared_bytes": shared_bytes, "arguments": ["y"]}
    device, y = Simulator(), np.empty(8, np.int64)
    (address,) = device.allocate_each([y.nbytes])
    device.launch(code, step, 2, [address])
    device.download(address, y.view(np.uint8))
    return y.tolist()


def test_threads_meet_in_the_shared_memory_of_their_own_block():
    assert run("put wait get give wait put") == [3, 2, 1, 0, 7, 6, 5, 4]
    assert run("put wait add_first wait get give") == [3, 2, 1, 6, 7, 6, 5, 26]


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ("put get", "reads what another has written"),
        ("put wait get put", "writes what another has read"),
        ("put wait get_first first_puts", "writes what another has read"),
        ("put put_other", "writes what another has written"),
        ("put wait add_first get", "meets another's atomic update with a read"),
        ("put wait add_first put", "writes what another has updated"),
        ("put_first", "writes what another writes"),
        ("put wait get give_anywhere", "a race on y"),
        ("put wait get give wait peek", "a race on y: thread 0 of block 1 reads"),
        ("first_waits", "only some threads of a block reach a barrier"),
        ("get", "read where nothing has written"),
        ("put wait get_beyond", "has 4 elements, and none at 4"),
        ("put", "a result has bytes that nothing has written"),
        ("divide", "divided by zero"),
    ],
)
def test_what_a_gpu_does_not_define_is_an_error(steps, complaint):
    with pytest.raises(SimulationError, match=complaint):
        run(steps)


def test_shared_memory_must_be_within_the_launch():
    with pytest.raises(SimulationError, match="no room"):
        run("put", shared_bytes=24)


def test_each_barrier_of_a_contraction_is_needed_and_is_missed():
    source = "op f(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]):\n"
    source += "    y[m, n] = sum(a[m, k] * b[k, n] for k in K)"
    op, arrays = kachel.compile(source, hardware=small_gpu()), (normal(20, 24), normal(24, 17))
    lowering = op._lower(arrays, {})
    kernels = GpuKernels(lowering.text("vector"), lowering.generated.manifest)
    barriers = list(re.finditer("gpu.barrier", kernels.code))
    assert len(barriers) == 2
    for barrier in barriers:
        device = Simulator()
        addresses = device.allocate_each([*(x.nbytes for x in arrays), 20 * 17 * 4])
        for address, array in zip(addresses, arrays, strict=False):
            device.upload(address, array.reshape(-1).view(np.uint8))
        without = kernels.code[: barrier.start()] + kernels.code[barrier.end() :]
        with pytest.raises(SimulationError, match="a race on shared memory"):
            replace(kernels, code=without).run(device, addresses, [])
