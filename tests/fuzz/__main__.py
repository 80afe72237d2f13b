"""Try random programs: `python -m tests.fuzz FIRST_SEED COUNT [SECONDS] [--arm]`.

They run in child processes, so that a stray access or a hang costs only one program.
"""

import faulthandler
import gc
import os
import select
import signal
import sys
import time
import traceback

from tests.fuzz.trial import Trial

MOST_SECONDS = 120
MOST_IN_A_CHILD = 50


def run_all(seeds, deadline, progress):
    """In a child: write a byte for each program that passes, and end at the first that fails."""
    gc.disable()
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    try:
        for seed in seeds:
            (Trial.run_on_arm if "--arm" in sys.argv else Trial.run)(Trial(seed))
            gc.collect()
            os.write(progress, b".")
            if time.monotonic() > deadline:
                break
    except Exception:
        print(traceback.format_exc(limit=-4), flush=True)
        os._exit(1)
    os._exit(0)


def watch(child, progress):
    """The number of programs that pass. Seconds are counted singly, so a pause counts as one."""
    passed = 0
    while True:
        if not any(select.select([progress], [], [], 1)[0] for _ in range(MOST_SECONDS)):
            os.kill(child, signal.SIGALRM)
        if not os.read(progress, 1):
            return passed
        passed += 1


def attempt(seeds, deadline):
    """How many of the first seeds pass, and whether the next one fails."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        run_all(seeds, deadline, writing)
    os.close(writing)
    passed = watch(child, reading)
    os.close(reading)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        seed = seeds.start + passed
        ending = f"seed {seed} ended with status {status}, in a child that began at {seeds.start}"
        print(f"{Trial(seed)}\n{ending}\n", flush=True)
    return passed, bool(status)


def main(first, count, seconds=10**9):
    Trial(0).run()  # What every child needs is loaded once.
    gc.freeze()
    deadline = time.monotonic() + seconds
    seeds, tried, failed = range(first, first + count), 0, 0
    while tried < count and time.monotonic() < deadline:
        passed, fails = attempt(seeds[tried:][:MOST_IN_A_CHILD], deadline)
        tried, failed = tried + passed + fails, failed + fails
    print(f"{tried - failed} of {tried} programs passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*(int(word) for word in sys.argv[1:] if word != "--arm")))
