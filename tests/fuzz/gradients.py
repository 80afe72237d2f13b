"""Derived gradients of random programs, against central differences in `f64`.

python -m tests.fuzz.gradients FIRST COUNT [SECONDS]
"""

import math
import os
import random
import re
import sys
import time
import traceback
from collections import Counter
from dataclasses import replace

import numpy as np

import kachel
from tests.fuzz.composition import composition
from tests.fuzz.loops import loop_program
from tests.fuzz.programs import random_program
from tests.fuzz.smooth import smooth_program
from tests.fuzz.trial import FAULTS, Trial
from tests.fuzz.triangles import triangle_program

WRITERS = [*[smooth_program] * 12, random_program, loop_program, composition, triangle_program]
_FLOATS = r"\b(f32|f16|bf16|f8e4m3|f8e5m2)\b"
_STEPS = 1e-6, 1e-7, 1e-5
_MAX_ELEMENTS = 20_000
_SHARE_COMPILED, _SHARE_SECOND, _SHARE_SAVED = 0.15, 0.15, 0.2


class UnsuitedError(Exception):
    """The program has no gradient to test at these arguments."""


def _tuple(result):
    return tuple(map(np.asarray, result if isinstance(result, tuple) else (result,)))


def _is_float(value):
    return np.asarray(value).dtype.kind in "fc"


def _like(array, numbers):
    array = np.asarray(array)
    noise = numbers.standard_normal((*array.shape, 2))
    return np.asarray(noise @ [1, 1j] if array.dtype.kind == "c" else noise[..., 0], array.dtype)


def _dot(firsts, seconds):
    return sum(np.vdot(a, b).real for a, b in zip(firsts, seconds, strict=True))


def check_gradient(op, arguments, numbers, inputs=(), *, saved=(), compiled=False):
    """Along a random direction for each input. Returns the backward op and its arguments."""
    outputs = dict(zip(op.definition.output_names, _tuple(op.reference(**arguments)), strict=True))
    floats = [name for name, y in outputs.items() if _is_float(y)]
    if not floats or not all(np.isfinite(outputs[name]).all() for name in floats):
        raise UnsuitedError
    back = op.grad(*inputs, saved=saved)
    seeds = [_like(outputs[name], numbers) for name in floats]
    words = [x for x in back.__signature__.parameters if x not in op.__signature__.parameters]
    given = arguments | dict(zip(words, [*seeds, *map(outputs.get, saved)], strict=True))
    grads = _tuple((back if compiled else back.reference)(**given))

    def loss(name, change):
        moved = arguments | {name: np.asarray(arguments[name] + change)}
        return _dot(seeds, filter(_is_float, _tuple(op.reference(**moved))))

    size = _dot(map(abs, seeds), (abs(outputs[name]) for name in floats))
    for name, grad in zip(inputs or op.definition.float_inputs, grads, strict=True):
        direction, found = _like(arguments[name], numbers), []
        derived, scale = _dot([grad], [direction]), 1 + _dot([abs(grad)], [abs(direction)])
        for step in _STEPS:
            found.append((loss(name, step * direction) - loss(name, -step * direction)) / 2 / step)
            if abs(found[-1] - derived) <= 1e-6 * scale + 1e-14 * size / step:
                break
        else:
            if not np.ptp(found) <= 1e-3 * (1 + abs(found[0])):
                raise UnsuitedError  # It is at a jump.
            raise AssertionError(f"{name}: derived {derived}, but differences give {found}")
    return back, given


def _in_f64(write):
    def written(chooser):
        program = write(chooser)
        inputs = [replace(x, type=re.sub(_FLOATS, "f64", x.type)) for x in program.inputs]
        return replace(program, source=re.sub(_FLOATS, "f64", program.source), inputs=inputs)

    return written


def run(seed):
    """Raises if the gradient is wrong. Otherwise it says what was tested."""
    trial = Trial(seed, _in_f64(WRITERS[seed % len(WRITERS)]))
    chooser, numbers = random.Random(f"gradient {seed}"), np.random.default_rng(seed)
    arrays = {name: _like(x, numbers) if _is_float(x) else x for name, x in trial.arrays.items()}
    sizes = [math.prod(x.extents(trial.program.sizes)) for x in trial.program.written]
    try:
        op = trial.op
    except kachel.CompileError as error:
        raise UnsuitedError from error
    names = op.definition.float_inputs
    if not names or op.definition.updated_names or sum(sizes) > _MAX_ELEMENTS:
        raise UnsuitedError
    arguments = arrays | trial.program.attributes
    try:
        op.reference(**arguments)
    except (*FAULTS, ValueError) as error:
        raise UnsuitedError from error
    inputs = chooser.sample(names, min(len(names), chooser.choice([1, 3, 6])))
    saved = op.definition.float_outputs if chooser.random() < _SHARE_SAVED else ()
    compiled = chooser.random() < _SHARE_COMPILED
    try:
        back, given = check_gradient(op, arguments, numbers, inputs, saved=saved, compiled=compiled)
        if is_twice := chooser.random() < _SHARE_SECOND:
            floats = back.definition.float_inputs
            check_gradient(back, given, numbers, chooser.sample(floats, min(len(floats), 3)))
    except Exception as error:
        if "`while` has no bound" in str(error):  # A constant test has cut off its counter.
            raise UnsuitedError from error
        error.add_note(f"{trial}\nfor {inputs}, saved {saved}, compiled {compiled}")
        raise
    return ["passed", *["compiled"] * compiled, *["derived twice"] * is_twice]


def main(first, count, seconds=math.inf):
    os.environ.update(KACHEL_CACHE_BYTES="0", KACHEL_VERIFY="1")
    counts, end = Counter(passed=0, failed=0), time.monotonic() + seconds
    for seed in range(first, first + count):
        if time.monotonic() > end:
            break
        try:
            with np.errstate(all="ignore"):
                counts.update(run(seed))
        except UnsuitedError:
            counts["had no gradient to test"] += 1
        except Exception:
            counts["failed"] += 1
            print(f"=== seed {seed}\n{traceback.format_exc()}", flush=True)
    print(", ".join(f"{number} {what}" for what, number in counts.items()))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
