"""A random program's tiling function, with some of its sizes open: compiled, called and obeyed."""

import random
import shutil

from benchmarks.tiling import CompiledFunction
from kachel.errors import NoTilingFunctionError
from tests.language.harness import dirty_workspace

TRAPS = ("-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error")
"""With these, an overflow or a division by zero ends the process."""
EXTREMES = (-(2**63), -1, 0, 1, 2, 17, 1000, 2**20, 2**31, 2**40 - 1, 2**40, 2**63 - 1)


def assert_answers_are_valid(function, compiled, cases):
    """Gives the number of answers that were no refusal."""
    answers = [data for status, data in map(compiled, cases) if not status]
    for data in answers:
        function.validate(data)
    return len(answers)


def run_tiled(trial, chip):
    chooser, op = random.Random(f"tilings {trial.seed}"), trial.op.on(chip)
    arguments = trial.arrays | trial.program.attributes
    call = op._request((), arguments).call
    names = [size.label for size in call.program.sizes if chooser.random() < 0.8]
    if not shutil.which("cc"):
        return []
    try:
        function = op.tiling_function(**arguments, dynamic=names)
        compiled = CompiledFunction(function, op.name, *TRAPS)
    except NoTilingFunctionError:
        return []
    cases = [
        {name: chooser.choice(EXTREMES[1:-1]) for name in function.parameters} for _ in range(30)
    ]
    assert_answers_are_valid(function, compiled, cases)
    status, data = compiled({param.name: value for param, value in call.values.items()})
    assert status == 0
    with dirty_workspace():
        (trial.expect if trial.expected else trial.expect_fault)(function.op(data), arguments)
    return ["ran a tiling function"]
