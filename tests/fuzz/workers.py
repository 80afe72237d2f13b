"""Run the steps of many seeds in child processes, so that a crash or a hang costs only one seed."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import wait

MAX_SECONDS = 120
"""For one step."""
MAX_IN_A_CHILD = 50
"""Seeds. Machine code is never freed."""
SECONDS_TO_FINISH = 20
"""After the deadline, for the seeds that have begun."""


@dataclass
class Step:
    action: str
    machine: str
    notes: list[str] = field(default_factory=list)
    """What the step's function returned, to be counted."""
    failure: str | None = None


def _serve(steps_for, connection, errors):
    """In a child. For each seed, send each `Step` as it begins and as it ends, and then None."""
    os.dup2(errors.fileno(), 2)
    gc.disable()
    faulthandler.enable(2)
    faulthandler.register(signal.SIGALRM, 2, chain=True)
    while True:
        for action, machine, function in steps_for(connection.recv()):
            connection.send(step := Step(action, machine))
            try:
                step.notes = function() or []
            except Exception:
                step.failure = traceback.format_exc(limit=-12)
            connection.send(step)
        gc.collect()
        connection.send(None)


class _Child:
    def __init__(self, steps_for):
        context = multiprocessing.get_context("fork")
        self.connection, far_end = context.Pipe()
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it.)
        arguments = steps_for, far_end, self.errors
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        far_end.close()
        self.seeds = []

    def begin(self, seed):
        self.seeds.append(seed)
        self.steps, self.running, self.silence = [], None, 0
        self.connection.send(seed)

    def receive(self):
        """Take a message, and tell whether the seed is done."""
        self.silence = 0
        try:
            step = self.connection.recv()
        except (EOFError, ConnectionError):
            self.steps.append(self.running or Step("wrote", "program"))
            self.steps[-1].failure = self.last_words()
            return True
        if step and self.running:
            self.steps.append(step)
        self.running = None if self.running else step
        return step is None

    def last_words(self):
        self.process.join()
        status = self.process.exitcode
        self.errors.seek(0)
        ending = "hung" if status == -signal.SIGALRM else f"ended with status {status}"
        text = self.errors.read().decode(errors="replace")[:6000]
        return f"{text}\nThe child {ending}. It had run the seeds {self.seeds}.\n"

    def close(self):
        self.process.kill()
        self.process.join()
        self.connection.close()
        self.errors.close()


def run_seeds(steps_for, seeds, *, workers=1, seconds=float("inf"), patience=MAX_SECONDS):
    """Yields each seed with its `Step`s, or with None if it was cut short by the time limit."""
    seeds, deadline, busy = iter(seeds), time.monotonic() + seconds, {}

    def give_next_seed(child=None):
        seed = next(seeds, None) if time.monotonic() < deadline else None
        is_worn = child and (len(child.seeds) == MAX_IN_A_CHILD or not child.process.is_alive())
        if child and (is_worn or seed is None):
            child.close()
        if seed is not None:
            child = _Child(steps_for) if is_worn or not child else child
            busy[child.connection] = child
            child.begin(seed)

    try:
        for _ in range(workers):
            give_next_seed()
        while busy and (before := time.monotonic()) < deadline + SECONDS_TO_FINISH:
            ready = wait(busy, min(1, patience))
            waited = min(1, time.monotonic() - before)  # A pause of the machine counts as a second.
            for child in list(busy.values()):
                child.silence += waited
                if child.connection in ready:
                    if child.receive():
                        yield child.seeds[-1], child.steps
                        give_next_seed(busy.pop(child.connection))
                elif child.silence > patience:
                    os.kill(child.process.pid, signal.SIGALRM)
        yield from ((child.seeds[-1], None) for child in busy.values())
    finally:
        for child in busy.values():
            child.close()
