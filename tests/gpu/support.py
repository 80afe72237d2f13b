"""What the tests of the GPU target share."""

import functools
import re
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kachel import hardware
from kachel.runtime.gpu.loader import Gpu, GpuError

needs_cuda = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's packages are for Linux")


def small_gpu(warp=4, block=16, cores=3, shared=65536, launch=100):
    h100 = hardware.load("h100")
    gpu = replace(h100.gpu, warp=warp, block=block, threads=2 * block, registers=64 * block)
    levels = (replace(h100.levels[0], capacity=shared, reserved=0), h100.levels[1])
    return replace(h100, name="small", cores=cores, levels=levels, gpu=replace(gpu, launch=launch))


@functools.cache
def has_gpu():
    try:
        Gpu()
    except GpuError:
        return False
    return True


def assemble(ptx):
    """The bytes that NVIDIA's assembler spills. It raises if that refuses the module."""
    ptxas = next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas"), "ptxas")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_text(ptx)
        command = [ptxas, "--gpu-name=sm_90a", "--verbose", "module.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    spills = re.findall(r"(\d+) bytes spill", done.stderr)
    assert len(spills) >= 2 * ptx.count(".entry")
    return sum(map(int, spills))


class CupyArray:
    """As much of `cupy.ndarray` as Kachel uses."""

    def __init__(self, shape, dtype, memptr, strides):
        self.shape, self.dtype, self.data, self.strides = shape, dtype, memptr, strides
        self.device = SimpleNamespace(id=0)

    def __dlpack__(self):
        raise AssertionError("only its presence counts")

    @classmethod
    def of(cls, array):
        memptr = SimpleNamespace(ptr=array.ctypes.data, array=array)
        return cls(array.shape, array.dtype, memptr, array.strides)

    def get(self):
        return np.ndarray(self.shape, self.dtype, self.data.array, 0, self.strides)
