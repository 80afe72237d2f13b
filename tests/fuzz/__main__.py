"""Try random programs: `python -m tests.fuzz FIRST_SEED COUNT [SECONDS] [--arm]`.

Each runs in a child process, so that a stray access or a hang costs only that one.
"""

import faulthandler
import gc
import os
import signal
import sys
import time
import traceback

from tests.fuzz.trial import Trial

MOST_SECONDS = 120


def passes(seed):
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status:
            print(f"{Trial(seed)}\nseed {seed} ended with status {status}\n", flush=True)
        return not status
    gc.disable()
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(MOST_SECONDS)
    try:
        (Trial.run_on_arm if "--arm" in sys.argv else Trial.run)(Trial(seed))
    except Exception:
        print(traceback.format_exc(limit=-4), flush=True)
        os._exit(1)
    os._exit(0)


def main(first, count, seconds=10**9):
    Trial(0).run()  # What every child needs is loaded once.
    gc.freeze()
    deadline = time.monotonic() + seconds
    results = [passes(seed) for seed in range(first, first + count) if time.monotonic() < deadline]
    print(f"{sum(results)} of {len(results)} programs passed")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(*(int(word) for word in sys.argv[1:] if word != "--arm")))
