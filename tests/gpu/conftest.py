import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from kachel.ops.sources import library_op
from tests.gpu.support import CupyArray


@pytest.fixture
def driver():
    """The mock knows only the kernels that are compiled while it is in place."""
    pytest.importorskip("cuda.bindings")
    from tests.gpu.driver import mocked

    library_op.cache_clear()
    with mocked() as mock:
        yield mock


@pytest.fixture
def cupy(driver, monkeypatch):
    def alloc(size):
        return CupyArray.of(driver.adopt(np.zeros(size, np.uint8))).data

    stream = SimpleNamespace(ptr=77)
    cuda = SimpleNamespace(Device=nullcontext, alloc=alloc, get_current_stream=lambda _: stream)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=CupyArray, cuda=cuda))
    return lambda array: CupyArray.of(driver.adopt(array))
