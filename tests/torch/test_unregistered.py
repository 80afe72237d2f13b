import subprocess
import sys

import pytest

pytest.importorskip("torch")

COMPILED_CALLS = """
import kachel, numpy as np
from kachel import ops
op = kachel.compile("op f(x: f32[N]) -> (y: f32[N]):\\n    y[i] = 2 * x[i]")
used, fresh = op.bind(), op.bind()
used(np.ones(3, "f4"))
import torch

def model(x):
    y = used(fresh(x + 1)).sin() + op.bind(x=x)()[0]
    for _ in range(2):
        op(y.cos(), out=y)
    y = y + torch.from_numpy(used(np.ones(3, "f4")))
    return ops.gather_nd(y, torch.tensor([[2], [0]])) + 1

function = torch.compile(model, backend="aot_eager")
for x in torch.arange(3.0), torch.ones(3):
    torch.testing.assert_close(function(x), model(x))
"""


def test_an_op_that_is_not_registered_runs_between_graphs():
    """In a new process, since PyTorch may be imported after an op's first call."""
    command = [sys.executable, "-c", COMPILED_CALLS]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
