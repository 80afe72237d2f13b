"""A printed op, compiled from its text, gives the same bits as the op itself."""

import random

import numpy as np

import kachel
from kachel.dsl.printer import source_of
from tests.fuzz.trial import FAULTS

_SHARE_COMPILED = 0.1
"""The others are only evaluated, which costs far less."""


def outcome(function, arguments):
    """The bits of the results and of the arguments afterwards, or the kind of the fault."""
    arguments = {
        name: np.array(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()
    }
    try:
        results = function(**arguments)
    except (*FAULTS, ValueError) as error:
        return IndexError if isinstance(error, FAULTS) else ValueError
    results = () if results is None else results if isinstance(results, tuple) else (results,)
    arrays = [np.asarray(x) for x in (*results, *arguments.values())]
    return [(x.dtype, x.shape, _with_one_nan(x).tobytes()) for x in arrays]


def _with_one_nan(array):
    return array if array.dtype.kind in "biu" else np.where(array != array, np.nan, array)


def expect_same_when_printed(op, arguments, *, compiled=False):
    """Returns the text."""
    program = op._request((), arguments).call.program
    text = source_of(program, op.definition.signature)
    try:
        printed = kachel.compile(text)
        given = {name: x for name, x in arguments.items() if x is not None}
        assert outcome(printed.reference, given) == outcome(op.reference, arguments)
        assert not compiled or outcome(printed, given) == outcome(op, arguments)
    except Exception as error:
        error.add_note(text)
        raise
    return text


def run_printed(trial):
    compiled = random.Random(f"printed {trial.seed}").random() < _SHARE_COMPILED
    arguments = trial.arrays | trial.program.attributes
    expect_same_when_printed(trial.op, arguments, compiled=compiled and bool(trial.expected))
