import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kachel
from tests.fuzz.trial import Trial


@pytest.mark.parametrize("first_seed", [0, 60])
def test_random_programs_match_their_reference(first_seed):
    command = [sys.executable, "-m", "tests.fuzz", str(first_seed), "8"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert result.stdout == "8 of 8 programs passed\n", result.stdout + result.stderr


@pytest.mark.parametrize(
    ("statement", "is_excused"),
    [
        ("y[i] = 1 if x[k[i]] > 0 and i >= 4 else 2", True),
        ("y[i] = 1 if b[k[i]] and x[k[k[i]]] > 0 and i >= 4 else 2", True),
        ("y[i] = 1 if x[k[i]] > 5 else 2", False),
        ("y[k[i]] = 2 for i in N", False),
    ],
)
def test_only_a_read_that_nothing_uses_may_fail_to_raise(statement, is_excused):
    head = "op f(x: f32[N], b: bool[N], k: i32[N]) -> (y: f32[N] = 2): "
    trial = Trial(0)
    trial.arrays = {"x": np.ones(3, "f4"), "b": np.ones(3, bool), "k": np.int32([0, 7, 1])}
    trial.program = replace(trial.program, source=head + statement, attributes={})
    with nullcontext() if is_excused else pytest.raises((AssertionError, kachel.CompileError)):
        trial.expect_fault(kachel.compile(head + "y[i] = 2"), trial.arrays)
