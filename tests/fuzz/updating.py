"""A random program with its outputs made `inout`, and a range on each of its dynamic sizes."""

import random
import re

import numpy as np
from numpy.lib.stride_tricks import as_strided

import kachel
from kachel.dsl.binding import bind_call
from kachel.dsl.compare import check_outputs
from kachel.runtime.strides import span
from tests.fuzz.trial import FAULTS, laid_out
from tests.language.harness import dirty_workspace


def run_updating(trial):
    program, chooser = trial.program, random.Random(f"updating {trial.seed}")
    outputs = program.written[: len(trial.op.definition.output_names)]
    if not outputs or trial.expected is None:
        return

    def with_ranges(line):
        names = [name + ranged(name) for name in line[1].split(", ")]
        return f"dynamic {', '.join(names)}"

    def ranged(name):
        if (size := program.sizes.get(name)) is None:
            return ""
        low = min(size, chooser.choice([0, 1, size]))
        return f" in range({low}, {size + chooser.choice([1, 9, 5000])})"

    updated = "".join(f"inout {output}, " for output in outputs)
    source = re.sub(r"op fuzzed\((.*)\) -> .*:\n", rf"op fuzzed({updated}\1):\n", program.source)
    if source == program.source:
        return
    source = re.sub(r"dynamic ([\w, ]+)$", with_ranges, source, flags=re.MULTILINE)
    op = kachel.compile(source, "fuzzed", hardware=trial.perturbed(trial.hardware))

    numbers = np.random.default_rng(trial.seed)
    before = {
        output.name: numbers.integers(0, 3, empty.shape).astype(empty.dtype)
        for output, empty in zip(outputs, trial.empty_outputs(), strict=True)
    }
    views = {name: laid_out(array, chooser, 0.3) for name, array in before.items()}
    arguments = trial.arrays | program.attributes
    try:
        op.reference(**arguments, **{name: array.copy() for name, array in before.items()})
    except FAULTS:
        return
    kachel.set_num_threads(3)
    with dirty_workspace():
        assert op(**arguments, **views) is None, source
    check_outputs(bind_call(op.definition, (), arguments | before), list(views.values()))
    for view in (view for view in views.values() if view.size):
        view[...] = filler = np.array(77).astype(view.dtype)
        around = as_strided(view, [span(view) // view.itemsize], [view.itemsize])
        assert (around == filler).all(), f"it wrote between the elements of a view\n{source}"
