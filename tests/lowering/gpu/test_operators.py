"""The library and the gallery, on the simulator and through NVIDIA's assembler."""

import re

import pytest

import kachel
from kachel.cli.jobs import Choices, job_for
from kachel.ops.catalog import ENTRIES
from tests.gpu.cases import CASES, recording
from tests.gpu.layers import Layer
from tests.gpu.support import assemble, needs_cuda, small_gpu


@pytest.mark.parametrize("name", CASES)
@needs_cuda
def test_it_matches_numpy_and_assembles_with_no_spills(name):
    with kachel.simulate_gpu(), recording() as calls:
        CASES[name]()
    assert calls
    for op, args, kwargs in calls:
        assert assemble(op.ir(*args, **kwargs, stage="asm")) == 0


@pytest.mark.parametrize("name", ENTRIES)
@needs_cuda
def test_a_real_layer_has_no_spills_and_no_atomic_on_floats(name):
    job = job_for(name, "h100", Choices({}, {}, {}, {}), runs=False)
    ptx = job.op.ir(*job.args, **job.kwargs, stage="asm")
    assert assemble(ptx) == 0
    assert not re.search(r"\s(atom|red)\.\S*f(16|32|64)", ptx)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_layer(seed):
    with kachel.simulate_gpu():
        Layer(seed, small_gpu(launch=[1, 100][seed % 2]), scale=12).run()
