"""Compiling on several cores. Other processes fill the disk cache, and this one reads it."""

from __future__ import annotations

import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, TypeVar

from kachel.runtime import cache
from kachel.runtime.jit.threads import get_num_threads

J = TypeVar("J")
R = TypeVar("R")

_MAX_WORKERS = 7
_JOBS_PER_WORKER = 3
"""Starting a process takes as long as about two jobs."""
_PATIENCE_SECONDS = 0.3
"""Jobs that are all done by then were in the cache."""
_COMMAND = "from kachel.runtime.workers import serve; serve()"


def compile_all(function: Callable[[J], R], jobs: Iterable[J]) -> dict[J, R]:
    """What `function` gives for each job. It must be quick once any process has run that job.

    Give the longest jobs first. A worker may fail unnoticed: its job is then done here.
    """
    distinct = list(dict.fromkeys(jobs))
    pending, results, is_over = deque(distinct), dict[J, R](), threading.Event()
    count = min(get_num_threads() - 1, len(distinct) // _JOBS_PER_WORKER, _MAX_WORKERS)
    is_python = bool(sys.executable) and not hasattr(sys, "frozen")  # Not a bundled application.
    count *= is_python and cache.is_enabled()
    workers = [_Worker(function, pending, is_over) for _ in range(count)]
    try:
        while (job := _next(pending.popleft)) is not None:
            results[job] = function(job)
        for worker in workers:
            worker.is_idle.wait()
    finally:
        is_over.set()
        for worker in workers:
            worker.stop()
    return {job: results[job] if job in results else function(job) for job in distinct}


def _next(pop: Callable[[], J]) -> J | None:
    try:
        return pop()
    except IndexError:
        return None


class _Worker(threading.Thread):
    """Feeds one process, a job at a time."""

    def __init__(
        self, function: Callable[[Any], object], pending: deque[Any], is_over: threading.Event
    ) -> None:
        super().__init__(daemon=True)
        self._function, self._pending, self._is_over = function, pending, is_over
        self._process: Popen[bytes] | None = None
        self.is_idle = threading.Event()
        self.is_idle.set()
        self.start()

    def run(self) -> None:
        if self._is_over.wait(_PATIENCE_SECONDS):
            return
        command = [sys.executable, "-P", "-c", _COMMAND]
        settings = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        try:
            with (
                suppress(OSError),
                Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=settings) as process,
            ):
                self._process = process
                self._feed(process.stdin, process.stdout)
                process.kill()
        finally:
            self.is_idle.set()

    def _feed(self, jobs: Any, answers: Any) -> None:
        while answers.read(1) and not self._is_over.is_set():
            self.is_idle.clear()
            if (job := _next(self._pending.popleft)) is None:
                return
            pickle.dump((self._function, job), jobs)
            jobs.flush()

    def stop(self) -> None:
        if self._process:
            self._process.kill()


def serve() -> None:
    """A worker's loop. It writes a byte whenever it is ready for a job."""
    while os.write(1, b"."):
        function, job = pickle.load(sys.stdin.buffer)
        function(job)
