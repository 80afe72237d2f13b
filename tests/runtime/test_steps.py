"""Many kernels in one call, and compiling them in other processes."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import kachel
from kachel.ir.types import Type
from kachel.runtime import memory
from kachel.runtime.steps import Job, Step, Steps, Strided, compiled
from kachel.runtime.workers import compile_all

ROW = Strided(Type.I64, (4,), (1,))
PICK = Job("op pick(x: i64[N]) -> (y: i64[N]): y[i] = x[x[i]]", (ROW, ROW), ())


def picks(count):
    """From the first address to the second, through the two halves of the scratch memory."""
    places = [(0, 0), *((2, 32 * (n % 2)) for n in range(count - 1)), (1, 0)]
    return Steps([Step(*compiled(PICK), places[n : n + 2], None) for n in range(count)], 2, 128)


def test_steps_pass_results_through_scratch_memory():
    x, y = np.array([1, 2, 0, 3]), np.zeros(4, np.int64)
    picks(3)([memory.address(x), memory.address(y)])
    assert y.tolist() == [2, 0, 1, 3]


def test_no_step_runs_after_a_fault():
    x, y = np.array([1, 2, 0, 4]), np.full(4, -1)
    with pytest.raises(IndexError, match="4"):
        picks(3)([memory.address(x), memory.address(y)])
    assert (y == -1).all()


def test_a_signal_is_handled_between_short_steps():
    long_row = Strided(Type.F32, (1 << 18,), (1,))
    job = Job("op f(x: f32[N]) -> (y: f32[N]): y[i] = sin(x[i])", (long_row, long_row), ())
    short = Step(*compiled(job), [(0, 0), (1, 0)], None)
    steps = Steps([*[short] * 40_000, Step(*compiled(PICK), [(2, 0), (3, 0)], None)], 4, 0)
    arrays = [*np.zeros((2, 1 << 18), np.float32), np.arange(4), np.zeros(4, np.int64)]
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(KeyboardInterrupt):
            steps(list(map(memory.address, arrays)))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not arrays[3].any()


def _first_to_run(job):
    """The process that did a job. The first job waits until a worker has done another."""
    folder, number = job
    if number == 0:
        deadline = time.monotonic() + 60
        while not any(Path(folder).glob("*.job")) and time.monotonic() < deadline:
            time.sleep(0.01)
    if not (path := Path(folder, f"{number}.job")).exists():
        path.write_text(str(os.getpid()))
    return int(path.read_text())


def test_a_worker_takes_jobs_while_this_process_is_busy(tmp_path, monkeypatch):
    monkeypatch.setenv("KACHEL_CACHE_BYTES", "")
    jobs, before = [(str(tmp_path), number) for number in range(4)], kachel.get_num_threads()
    kachel.set_num_threads(2)
    try:
        done = compile_all(_first_to_run, jobs * 2)
    finally:
        kachel.set_num_threads(before)
    assert list(done) == jobs
    assert done[jobs[0]] == os.getpid() != done[jobs[1]]
