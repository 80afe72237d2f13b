"""Lower a random program at sizes that are too large to run. Lowering needs only the shapes."""

import math
import random
import re
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import as_strided

import kachel
from kachel.ir.kernel import Prefetch
from kachel.ir.nodes import find
from kachel.ir.program import Parallel
from kachel.ir.types import Type
from kachel.runtime.variants import lower

SIZES = [4, 4, 16, 64, 100, 256, 1400, 4096, 30_000, 100_000, 3_000_001]
LONGEST = 2**31 + 5
MAX_ELEMENTS = [2**22, 2**25, 2**25, 2**28, 2**32]
"""In any one array. A program gets one of these limits."""
WORKSPACE_RATIO, WORKSPACE_ALLOWANCE = 4, 2**30
"""A workspace may be so many times the bytes that a program declares, and so many bytes more."""
REFUSALS = re.compile("the tiles do not fit|the tensors do not fit|which no GPU has")


class AtLargeSizes:
    def __init__(self, trial):
        program, chooser = trial.program, random.Random(f"large {trial.seed}")
        self.trial, self.declared = trial, [*program.inputs, *program.written]
        varied = [name for name in program.sizes if name != "E"]  # That is a window's width.
        self.sizes = program.sizes | {name: chooser.choice(SIZES) for name in varied}
        axes = [name for array in self.declared for name in array.shape if name in varied]
        if axes and chooser.random() < 0.7:  # One axis takes all the room that the others leave.
            self.sizes[chooser.choice(axes)] = LONGEST
        most = chooser.choice(MAX_ELEMENTS)
        while self.elements(largest := max(self.declared, key=self.elements)) > most:
            name = max(re.findall("[A-Z]", " ".join(largest.shape)), key=self.sizes.get)
            self.sizes[name] = self.sizes[name] // 3 + 1

    def __str__(self):
        return f"the large sizes are {self.sizes}"

    def elements(self, array):
        return math.prod(array.extents(self.sizes))

    def arguments(self):
        """The arrays have the trial's order of axes. No memory is behind them."""
        arguments = {n: self.sizes.get(n, x) for n, x in self.trial.program.attributes.items()}
        for each in self.trial.program.inputs:
            small, shape = self.trial.arrays[each.name], each.extents(self.sizes)
            strides, stride = [0] * len(shape), small.itemsize
            for axis in sorted(range(len(shape)), key=lambda axis: (small.strides[axis], -axis)):
                strides[axis], stride = stride, stride * shape[axis]
            bits = np.zeros(1, f"V{small.itemsize}")  # `as_strided` cannot name every dtype.
            arguments[each.name] = as_strided(bits, shape, strides).view(small.dtype)
        return arguments

    def lower_for(self, machine, *, only_plan=False):
        """Plans, and lowers to the LLVM dialect. Gives the names of the optimisations applied."""
        request = self.trial.op._request((), self.arguments())
        form = request.spec._replace(bound=frozenset(self.trial.bound))
        lowering = lower(request.call.program, form, machine)
        try:
            plan = lowering.plan(request.params)
            if not only_plan:
                lowering.module()
        except kachel.CompileError as error:
            if (machine.scratchpads or machine.gpu) and REFUSALS.search(str(error)):
                return ["refused as too large"]
            raise
        self.check_workspace(plan, machine)
        return list(_optimisations(lowering.scheduled[0].records, plan))

    def check_workspace(self, plan, machine):
        declared = sum(self.elements(array) * Type(array.type).bytes for array in self.declared)
        used = plan.workspace_bytes + plan.bound_bytes
        assert used <= WORKSPACE_RATIO * declared + WORKSPACE_ALLOWANCE, (
            f"a workspace of {used:,} bytes on {machine.name}, for arrays of {declared:,}"
        )


def _optimisations(steps, plan):
    yield from (new.name for old, new in pairwise(steps) if new.output.body != old.output.body)
    body = steps[-1].output.body
    found = {
        "packing": any(statement.packed for statement in plan.statements),
        "prefetching": find(body, Prefetch),
        "threads": find(body, Parallel),
    }
    yield from (name for name, is_found in found.items() if is_found)
