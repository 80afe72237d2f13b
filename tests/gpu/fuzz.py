"""Random programs and layers on random GPUs: `python -m tests.gpu.fuzz FIRST COUNT [ptx|real]`.

They are simulated, most programs under random plans. With `ptx`, each program's PTX is assembled
as well. With `real`, they run on the GPU instead, and the layers are larger.
"""

import math
import random
import signal
import sys
import traceback
from collections import Counter
from contextlib import nullcontext

import kachel
from kachel import hardware
from tests.fuzz.composition import composition
from tests.fuzz.integers import integer_program
from tests.fuzz.loops import loop_program
from tests.fuzz.programs import random_program
from tests.fuzz.trial import Trial
from tests.fuzz.updating import run_updating
from tests.gpu.layers import Layer
from tests.gpu.support import assemble, small_gpu

MAX_SECONDS = 5
WRITERS = [
    integer_program,
    random_program,
    random_program,
    integer_program,
    composition,
    loop_program,
]


def trial_for(seed, *, is_erratic=False):
    """A small program gets a GPU so small that it takes several blocks, tiles and sorts."""
    trial = Trial(seed, WRITERS[seed % len(WRITERS)])
    choose = random.Random(seed).choice
    warp = choose([2, 4, 8])
    trial.is_erratic, trial.asks_upstream = is_erratic and trial.is_erratic, False
    trial.hardware = small_gpu(
        warp=warp,
        block=warp * choose([1, 2, 4]),
        cores=choose([1, 2, 5]),
        shared=choose([512, 65536]),
        launch=choose([1, 100, 20000]),
    )
    if math.prod(trial.program.sizes.values()) > 20_000:
        trial.hardware = hardware.load("h100")
    return trial


def run(trial, mode):
    with nullcontext() if mode == "real" else kachel.simulate_gpu():
        trial.run()
        if isinstance(trial, Trial) and trial.seed % 4 == 1:
            run_updating(trial)
    if mode == "ptx" and isinstance(trial, Trial):
        op = kachel.compile(trial.program.source, hardware=trial.hardware)
        assemble(op.ir(**trial.arrays, **trial.program.attributes, stage="asm"))


def main(first, count, mode=""):
    def give_up(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    verdicts = Counter()
    for seed in range(int(first), int(first) + int(count)):
        trial, verdict = trial_for(seed, is_erratic=mode != "real"), "passed"
        if mode == "real" and seed % 2:
            trial.hardware = hardware.load("h100")
        if seed % 5 == 0:
            trial = Layer(seed, trial.hardware, scale=8 + (trial.hardware.gpu.block * 3) // 4)
        try:
            signal.alarm(MAX_SECONDS * (10 if mode == "real" else 1))
            run(trial, mode)
        except TimeoutError:
            verdict = "took too long"
        except Exception:
            verdict = "failed"
            print(f"{trial}\nseed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
        signal.alarm(0)
        verdicts[verdict] += 1
    print(", ".join(f"{number} {verdict}" for verdict, number in verdicts.items()))
    return verdicts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
