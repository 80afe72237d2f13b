"""Signals during a kernel or a compilation. Each is sent in a child process, to that process."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kachel
from kachel import hardware, ops
from tests.runtime.support import exit_code, output_of, start_child

TWO_CORES = replace(hardware.host(), cores=2)
SPIN = """
def spin(n):
    v = i64(1)
    while n != 0:
        v = v * 5 + 1
        n -= 1
    return v
"""
ENDLESS = 2**50
LOOPS = {
    "while": "y[0] = spin(n[0])",
    "lanes": "y[i] = spin(n[i]) for i in N",
    "for": "v = i64(1)\n    for k in range(n[0]):\n        v = v * 5 + k\n    y[0] = v",
    "reduction": "y[0] = sum((k * k) ^ k for k in range(n[0]))",
    "last task": "parallel i in N:\n        t: i64[9]\n        t[8] = spin(n[N - 1 - i])\n"
    "        y[i] = t[8]",
    "nest": "for a in range(min(n[0], 9999)), b in 9999, c in 9999:\n"
    "        y[0] = y[0] * 5 + (a ^ b ^ c)",
}


def in_child(task):
    assert exit_code(start_child(task)) == 0


def ctrl_c_after(seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()


def assert_interrupted(call):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(20)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        ctrl_c_after(0.1)
        call()


def op_of(body):
    return kachel.compile(f"{SPIN}op f(n: i64[N]) -> (y: i64[N]):\n    {body}\n", None, TWO_CORES)


@pytest.fixture(scope="module")
def spin():
    return op_of(LOOPS["while"])


@pytest.mark.parametrize("name", LOOPS)
def test_ctrl_c_stops_a_kernel_and_the_op_still_works(name):
    op, short, long = op_of(LOOPS[name]), np.zeros(64, "i8"), np.zeros(64, "i8")
    long[0] = ENDLESS

    def task():
        kachel.set_num_threads(2)
        expected = op(short)
        assert_interrupted(partial(op, long))
        assert_array_equal(op(short), expected)

    in_child(task)


def test_ctrl_c_stops_a_call_that_python_checks(spin):
    spin(np.zeros(1, "i8"))
    in_child(partial(assert_interrupted, partial(spin, np.array([ENDLESS], ">i8"))))


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_one_huge_statement(threads):
    source = "op f(x: f32[M, K]) -> (y: f32[M]):\n    y[m] = sum(x[m, k] * k * m for k in K)\n"
    op, x = kachel.compile(source, None, TWO_CORES), np.broadcast_to(np.float32(1), (256, 2**36))

    def task():
        kachel.set_num_threads(threads)
        op.plan(x)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupt_in_kernel(partial(op, x))

    in_child(task)


def interrupt_in_kernel(call):
    """For a first call, which compiles: the handler raises only when it runs under a kernel."""

    def handler(_, frame):
        if frame.f_globals["__name__"] == "kachel.runtime.call.host" and time.thread_time() > ready:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    ready = time.thread_time() + 0.05
    signal.alarm(20)
    signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    with pytest.raises(KeyboardInterrupt):
        call()


def test_a_library_op_can_be_interrupted():
    data = np.zeros((4, 4096), "f4")
    indices = np.broadcast_to(np.int32(1), (2**24, 1))
    updates = np.broadcast_to(np.float32(1), (2**24, 4096))
    call = partial(ops.scatter_nd_update, data, indices, updates, reduce="add")
    in_child(partial(interrupt_in_kernel, call))


def test_work_on_bound_inputs_is_not_left_half_done():
    source = """
op f(n: i64[N], x: i64[N]) -> (y: i64[N]):
    t: i64[N]
    for i in N:
        t[i] = max((k * k) % 7 for k in range(n[i]))
    y[i] = t[i] + x[i]
"""
    layer, x = kachel.compile(source).bind(n=np.array([3 * 10**8, 9])), np.ones(2, "i8")

    def task():
        interrupt_in_kernel(partial(layer, x))
        assert layer(x).tolist() == [5, 5]

    in_child(task)


@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_handler_that_does_not_raise_lets_the_kernel_finish(is_ignored):
    """It even calls the op, which needs a workspace of its own."""
    body = "t: i64[N]\n    for i in N:\n        t[i] = n[i]\n    s = spin(n[0])\n"
    op = op_of(body + "    y[i] = t[N - 1 - i] + min(s & 1, 0)")
    short, long, seen = np.arange(64), np.arange(64) + 4 * 10**8, []

    def task():
        op(short)
        signal.signal(
            signal.SIGINT, signal.SIG_IGN if is_ignored else lambda *_: seen.append(op(short))
        )
        ctrl_c_after(0.05)
        assert_array_equal(op(long), long[::-1])
        time.sleep(0.1)
        assert [each.tolist() for each in seen] == [short[::-1].tolist()] * (not is_ignored)

    in_child(task)


def test_a_kernel_on_another_thread_neither_hides_ctrl_c_nor_is_stopped():
    op = op_of(LOOPS["for"])
    op(np.zeros(1, "i8"))

    def task():
        future = ThreadPoolExecutor(1).submit(op, np.array([ENDLESS]))
        assert_interrupted(future.result)
        assert not future.done()

    in_child(task)


def test_a_first_compilation_can_be_interrupted_again_and_again():
    script = """
        import signal, sys
        import numpy as np, kachel

        def interrupt(*_):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = lambda _: None
        source = "op f(x: f32[N]) -> (y: f32):\\n    y = sum(x[i] for i in N)\\n"
        for attempt in range(1, 1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.004 * attempt)
                y = kachel.compile(source)(np.ones(5, "f4"))
                signal.setitimer(signal.ITIMER_REAL, 0)
                break
            except KeyboardInterrupt:
                pass
        print(y, attempt > 1)
    """
    assert output_of(script) == ["5.0", "True"]
