import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kachel
from kachel import hardware
from kachel.runtime.jit import threads
from tests.runtime import support

PRELUDE = """
import os, signal, sys
from dataclasses import replace
import numpy as np

def run(threads):
    import kachel
    from kachel.hardware import host
    global op
    source = "op f(x: f32[N]) -> (y: f32[N]):\\n    y[i] = x[i] * 2\\n"
    op = globals().get("op") or kachel.compile(source, hardware=replace(host(), cores=2))
    if threads:
        kachel.set_num_threads(threads)
    x = np.ones(2_000_000, "f4")
    assert op.plan(x).cores.used == 2
    assert (op(x) == 2).all() and (op(x) == 2).all()

def in_child(threads):
    if not (child := os.fork()):
        signal.alarm(60)
        run(threads)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def has_libomp():
    return sys.modules["kachel.runtime.jit.threads"]._libomp.cache_info().currsize == 1
"""


needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def output_of(script, **variables):
    return support.output_of(PRELUDE, script, **variables)


@pytest.mark.skipif("OMP_NUM_THREADS" in os.environ, reason="that sets the default")
def test_the_number_of_threads():
    assert kachel.get_num_threads() == hardware.host().cores
    kachel.set_num_threads(np.int64(3))
    assert kachel.get_num_threads() == 3
    for count in (0, -1, 10**6):
        with pytest.raises(ValueError, match="from 1 to 1024"):
            kachel.set_num_threads(count)
    with pytest.raises(TypeError):
        kachel.set_num_threads(2.0)


def test_every_number_of_threads_gives_the_same_bits(linear, rng, slow_calls):
    arguments = [rng.standard_normal(shape, np.float32) for shape in ((150, 300), (300, 170), 170)]
    results = []
    kachel.set_num_threads(2)
    threads.team()  # An earlier test may have imported PyTorch, whose threads are then taken up.
    for count in (1, 2, 5):
        kachel.set_num_threads(count)
        results += [linear(*arguments), linear(*arguments)]
    assert len(slow_calls) == 3
    assert all(np.array_equal(result, results[0]) for result in results)


def test_calls_from_many_python_threads(linear, rng):
    x, w, bias = (rng.standard_normal(shape, np.float32) for shape in ((150, 300), (300, 170), 170))
    scales = [np.float32(2**n) for n in range(4)] * 10
    layer = kachel.Op(linear.definition).bind(w=w)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: layer(x * scale, bias * scale) / scale, scales))
    for result in results:
        assert_array_equal(result, layer(x, bias))


def test_openmp_is_loaded_only_for_several_threads_and_survives_a_fork():
    script = """
        run(1); print(has_libomp())
        run(2); print(has_libomp())
        in_child(None)
        run(None)
    """
    assert output_of(script) == ["False", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="only there does libomp use /dev/shm")
def test_the_file_of_a_killed_process_does_no_harm_and_none_is_left():
    script = """
        path = f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}"
        open(path, "w").close()
        run(2); print(os.path.exists(path))
    """
    assert output_of(script) == ["False"]


@needs_torch
def test_the_runtime_of_pytorch_is_shared_except_after_a_fork():
    script = """
        import torch
        torch.set_num_threads(2)
        torch.ones(4_000_000).sum()
        in_child(2)
        run(2); print(has_libomp())
        in_child(None)
    """
    assert output_of(script) == ["False"]


@pytest.mark.parametrize(("value", "count"), [("1", 1), (" 3,2", 3), ("0", None), ("many", None)])
def test_omp_num_threads_is_the_default(value, count):
    script = "import kachel; print(kachel.get_num_threads())"
    assert output_of(script, OMP_NUM_THREADS=value) == [str(count or hardware.host().cores)]


@needs_torch
@needs_linux
def test_a_late_import_of_pytorch_leaves_one_pool():
    script = """
        def count():
            return len(os.listdir("/proc/self/task"))

        run(2)
        import torch
        torch.set_num_threads(2)
        torch.ones(4_000_000).sum()
        before = count()
        run(None); print(before - count())
        in_child(None)
    """
    assert output_of(script) == ["1"]


@needs_torch
@needs_linux
def test_a_thread_that_openmp_has_bound_still_finds_all_cores():
    script = "import torch, kachel; print(kachel.hardware.host().cores)"
    assert output_of(script, OMP_PROC_BIND="true") == [str(hardware.host().cores)]
