"""Compiling on several cores. Other processes fill the disk cache, and this one reads it."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from kachel.runtime import cache
from kachel.runtime.jit.threads import get_num_threads

J = TypeVar("J")
R = TypeVar("R")

_MAX_WORKERS = 7
_JOBS_PER_WORKER = 3
"""Starting a process takes as long as about two jobs."""
_SLOW_SECONDS = 0.2
"""A job that takes longer was not in the cache."""
_COMMAND = "from kachel.runtime.workers import serve; serve()"


def compile_all(function: Callable[[J], R], jobs: Iterable[J]) -> dict[J, R]:
    """What `function` gives for each job. It must be quick once any process has run that job.

    Workers start when a job proves slow. They take jobs from the end, and may fail unnoticed.
    """
    distinct = list(dict.fromkeys(jobs))
    pending, results, workers = deque(distinct), dict[J, R](), list[_Worker]()
    try:
        while (job := _next(pending.popleft)) is not None:
            start = time.monotonic()
            results[job] = function(job)
            if time.monotonic() - start > _SLOW_SECONDS and not workers and cache.is_enabled():
                count = min(get_num_threads() - 1, len(pending) // _JOBS_PER_WORKER, _MAX_WORKERS)
                workers = [_Worker(function, pending) for _ in range(count)]
        for worker in workers:
            worker.join()
    finally:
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

    def __init__(self, function: Callable[[Any], object], pending: deque[Any]) -> None:
        super().__init__(daemon=True)
        self._function, self._pending = function, pending
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _COMMAND],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.start()

    def run(self) -> None:
        if not ((process := self._process) and process.stdin and process.stdout):
            return
        with suppress(OSError), process:
            while process.stdout.read(1) and (job := _next(self._pending.pop)) is not None:
                pickle.dump((self._function, job), process.stdin)
                process.stdin.flush()
            process.kill()

    def stop(self) -> None:
        if self._process:
            self._process.kill()


def serve() -> None:
    """A worker's loop. It writes a byte whenever it is ready for a job."""
    while os.write(1, b"."):
        function, job = pickle.load(sys.stdin.buffer)
        function(job)
