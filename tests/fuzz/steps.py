"""All that the fuzzer does with one seed."""

import random
from functools import partial

from kachel import hardware
from tests.fuzz.composition import composition
from tests.fuzz.integers import integer_program
from tests.fuzz.large import AtLargeSizes
from tests.fuzz.long_sums import long_sum
from tests.fuzz.loops import loop_program
from tests.fuzz.pipelines import pipeline_program
from tests.fuzz.pixels import pixel_program
from tests.fuzz.printing import run_printed
from tests.fuzz.programs import large_program, random_program
from tests.fuzz.sequences import sequence_program
from tests.fuzz.tilings import run_tiled
from tests.fuzz.transformers import quantised_program, softmax_program
from tests.fuzz.trial import Trial
from tests.fuzz.triangles import triangle_program
from tests.fuzz.updating import run_updating
from tests.gpu.support import has_gpu

WRITERS = {
    "general": random_program,
    "integers": integer_program,
    "large": large_program,
    "sums": long_sum,
    "composition": composition,
    "loops": loop_program,
    "pipelines": pipeline_program,
    "pixels": pixel_program,
    "triangles": triangle_program,
    "sequences": sequence_program,
    "softmax": softmax_program,
    "quantised": quantised_program,
}
MIX = [*WRITERS, "integers", "large", "integers", *WRITERS, "integers", "large"]
"""The kinds of program that consecutive seeds get. A general one costs as much as five others."""
DESCRIPTIONS = [hardware.load(name) for name in hardware.builtin_names() if name != "host"]


def trial_for(seed, kind=None):
    return Trial(seed, WRITERS[kind or MIX[seed % len(MIX)]])


def describe(trial):
    return f"{trial}\n{AtLargeSizes(trial)}"


def steps_of(trial, *, everywhere=False):
    """Each step's action, its machine and its function, which raises if it finds a fault.

    Machine code costs more than all else. So a program runs on one built-in description besides
    its own machine and a GPU, unless `everywhere`.
    """
    choose, large = random.Random(f"steps {trial.seed}").choice, AtLargeSizes(trial)
    chip = choose([machine for machine in DESCRIPTIONS if machine.scratchpads])
    for machine in DESCRIPTIONS:
        # A chip's code is only a stand-in for the host to run, so one chip's is enough.
        only_plan = bool(machine.scratchpads) and machine is not chip and not everywhere
        yield "lowered", machine.name, partial(large.lower_for, machine, only_plan=only_plan)
    if trial.program.oracle:
        yield "ran", "evaluator", trial.run_reference
    yield "ran", "printed", partial(run_printed, trial)
    yield "ran", "random", trial.run
    if trial.seed % 2:
        yield "ran", "updating", partial(run_updating, trial)
    turn = choose([chip, *(m for m in DESCRIPTIONS if not (m.scratchpads or m.gpu))])
    for machine in DESCRIPTIONS:
        if has_gpu() if machine.gpu else everywhere or machine is turn:
            yield "ran", machine.name, partial(_run_on, trial, machine)
    if everywhere or turn is chip:
        yield "ran", "tiled", partial(run_tiled, trial, chip)


def steps_on_arm(trial):
    yield "ran", "qemu", trial.run_on_arm


def _run_on(trial, machine):
    trial.run_on(machine)
    if machine.gpu or machine.scratchpads or hardware.for_host(machine) != machine:
        return []
    return ["ran its own instructions"]
