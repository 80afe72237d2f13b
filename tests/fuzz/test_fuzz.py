import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import kachel
from kachel import hardware
from tests.fuzz import exact
from tests.fuzz.large import AtLargeSizes
from tests.fuzz.model import Array
from tests.fuzz.steps import trial_for
from tests.fuzz.trial import Trial
from tests.fuzz.workers import run_seeds


def test_a_program_is_lowered_for_every_description_and_runs():
    command = [sys.executable, "-m", "tests.fuzz", "7", "2"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert result.stdout.endswith("\n2 of 2 programs passed\n"), result.stdout + result.stderr
    machines, lowered = (line.split() for line in result.stdout.splitlines()[:2])
    counts = dict(zip(machines, lowered[1:], strict=True))
    assert all(counts[name] == "2" for name in hardware.builtin_names() if name != "host")


def test_an_error_a_crash_or_a_hang_costs_only_its_own_seed():
    kill = partial(signal.raise_signal, signal.SIGKILL)
    functions = [partial(int, "x"), kill, partial(time.sleep, 99), lambda: [os.getpid()]]
    results = run_seeds(lambda seed: [("ran", "host", functions[seed])], range(4), patience=1)
    error, crash, hang, last = (step for _, (step,) in results)
    assert "ValueError" in error.failure
    assert "ended with status -9" in crash.failure
    assert "hung" in hang.failure
    assert not last.failure
    assert last.notes != [os.getpid()]


def test_the_exact_oracle_wraps_only_where_it_stores():
    lines = [
        "s = 0",
        "for k in range(N):",
        "    s += x[k] ** 2 << 30",
        "y[i] = (x[i + 1] ?? 7) * 3 // 2 for i in range(N)",
        "z = s",
    ]
    outputs, scalars = [Array("y", "u8", ("N",)), Array("z", "i64", ())], [Array("s", "i64", ())]
    y, z = exact.run(lines, {"N": 3}, outputs, scalars, {"x": np.uint8([1, 255, 100])}).outputs
    assert y.tolist() == [382 - 256, 150, 10]
    assert z == 75_026 << 30


def test_a_workspace_out_of_proportion_is_a_failure():
    trial = trial_for(0, "sums")
    plan = trial.op.plan(**trial.arrays, **trial.program.attributes)
    with pytest.raises(AssertionError, match="a workspace of"):
        AtLargeSizes(trial).check_workspace(replace(plan, workspace_bytes=2**40), trial.hardware)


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
