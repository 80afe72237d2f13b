"""The variants of an op that an exported function chooses among.

Python compiles for each order of magnitude of each dynamic value, or once for a range that the op
states. Where the combinations are few, all are exported. Otherwise the example's is, with general
code for the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.nodes import find, substitute
from kachel.ir.program import trusting_divisors
from kachel.ir.types import Type
from kachel.runtime import specialise
from kachel.runtime.export.interface import Argument, Interface
from kachel.runtime.specialise import (
    MAGNITUDES,
    ArraySpec,
    Limits,
    VariantSpec,
    limits_of,
    params_of,
)

LARGEST = 10**9 - 1
"""The limit of a dynamic value for which no range is given."""
MAX_EXACT = 24
MAX_VARIANTS = 100
_MAX_BOXES = 1000
_NARROW = "give narrower ranges"

Box = Mapping[e.Param, Limits]
"""Limits for each dynamic size and attribute."""


@dataclass(frozen=True)
class Case:
    box: Box
    empty: Mapping[e.Expr, bool]
    """For each of the interface's open extents, whether it is 0."""
    spec: VariantSpec
    is_exact: bool
    """Whether Python has a variant for the same values."""


def ranges_of(interface: Interface, asked: Mapping[str, Limits]) -> Box:
    """The values to accept: whole orders of magnitude or stated ranges, as variants serve."""
    program = interface.program
    names = dict.fromkeys(param.label for param in interface.dynamic)
    for name, (low, high) in asked.items():
        if name not in names:
            known = f"those are {', '.join(names)}" if names else "it has none"
            raise ValueError(f"{name} is not a dynamic value of {program.name}; {known}")
        if not -(2**63) <= low <= high < 2**63:
            raise ValueError(f"the range of {name} must ascend within 64 bits, not {low}:{high}")
    box = {}
    for param in interface.dynamic:
        example = int(interface.example[param])
        usual = min(example, -LARGEST), max(example, LARGEST)
        low, high = asked.get(param.label, usual)
        if param in program.sizes:
            low, high = max(low, 0), max(high, 0)
        box[param] = limits_of(program, param, low)[0], limits_of(program, param, high)[1]
    extents = tuple(extent for argument in interface.arguments for extent in argument.shape)
    if any(map(_overflows, find(_within(extents, box), e.Expr))):
        raise ValueError(f"a shape of {program.name} could overflow 64 bits; {_NARROW}")
    return box


def cases_of(interface: Interface, ranges: Box) -> list[Case]:
    """The variants to export, in the order in which the function tests for them."""
    stated = interface.program.ranges
    magnitudes = [
        [(low, high)] if param in stated else [x for x in MAGNITUDES if low <= x[0] <= high]
        for param, (low, high) in ranges.items()
    ]
    cases = []
    if math.prod(map(len, magnitudes)) <= _MAX_BOXES:
        cases = list(islice(_cases(interface, magnitudes), MAX_EXACT + 1))
    if not 0 < len(cases) <= MAX_EXACT:
        pairs = zip(_limits_of_example(interface), magnitudes, strict=True)
        example = [[limits] * (limits in choices) for limits, choices in pairs]
        signs = [[x] if param in stated else _by_sign(*x) for param, x in ranges.items()]
        if math.prod(map(len, signs)) > _MAX_BOXES:
            raise ValueError(f"{interface.program.name} has too many dynamic values; {_NARROW}")
        general = islice(_cases(interface, signs), MAX_VARIANTS + 1)
        cases = [*_cases(interface, example), *general]
    if not cases:
        raise ValueError(f"{interface.program.name} accepts no values in these ranges")
    if len(cases) > MAX_VARIANTS:
        raise ValueError(f"{interface.program.name} needs over {MAX_VARIANTS} variants; {_NARROW}")
    return cases


def example_case(interface: Interface) -> Case:
    """The variant that serves the example."""
    empty = {extent: not e.value_of(extent, interface.example) for extent in interface.open_extents}
    cases = _cases(interface, [[limits] for limits in _limits_of_example(interface)])
    return next(case for case in cases if case.empty == empty)


def _limits_of_example(interface: Interface) -> list[Limits]:
    return [limits_of(interface.program, x, int(interface.example[x])) for x in interface.dynamic]


def _by_sign(low: int, high: int) -> list[Limits]:
    parts = [(max(low, 1), high), (max(low, 0), min(high, 0)), (low, min(high, -1))]
    return [(start, stop) for start, stop in parts if start <= stop]


def _cases(interface: Interface, choices: Sequence[Sequence[Limits]]) -> Iterator[Case]:
    """Those combinations of limits that some call could have."""
    program = interface.program
    tests = substitute(tuple(each.test for each in program.requires), interface.fixed)
    extents = tuple(interface.open_extents)
    fixed = {param: (int(x.value), int(x.value)) for param, x in interface.fixed.items()}
    for limits in product(*choices):
        box = dict(zip(interface.dynamic, limits, strict=True))
        if e.FALSE in _within(tests, box):
            continue
        is_exact = all(each == limits_of(program, param, each[0]) for param, each in box.items())
        within = dict(zip(extents, trusting_divisors(_within(extents, box)), strict=True))
        for flags in product(*map(_emptiness, within.values())):
            empty = dict(zip(extents, flags, strict=True))
            specs = tuple(_array_spec(each, within, empty) for each in interface.arguments)
            values = tuple(map((fixed | box).get, params_of(program)))
            spec = VariantSpec(id(program), values, specs, frozenset())
            yield Case(box, empty, spec, is_exact)


def _within(tree: tuple[e.Expr, ...], box: Box) -> tuple[e.Expr, ...]:
    values = {
        param: e.index(low) if low == high else param.but(limits=(low, high))
        for param, (low, high) in box.items()
    }
    return substitute(tree, values)


def _emptiness(extent: e.Expr) -> list[bool]:
    low, high = e.span_of(extent)
    return [False] * (high > 0) + [True] * (low <= 0 <= high)


def _array_spec(
    argument: Argument, within: Mapping[e.Expr, e.Expr], empty: Mapping[e.Expr, bool]
) -> ArraySpec:
    """Derived from a small array with the same axis order, and the same extents of 0 and 1."""
    extents = [e.ZERO if empty.get(each) else within.get(each, each) for each in argument.extents]
    lengths = [{0: 0, 1: 1, None: 2}.get(e.known(extents[axis]), 2) for axis in argument.order]
    strides = None
    if list(argument.order) != sorted(argument.order):
        model = np.empty(lengths, np.uint8).transpose(np.argsort(argument.order))
        strides = specialise.strides_of(model, False, [])
    return ArraySpec(strides, tuple(axis for axis, each in enumerate(extents) if each is e.ZERO))


def _overflows(value: e.Expr) -> bool:
    """Whether an index can wrap here, although the limits of its operands are known."""
    if value.type is not Type.INDEX or bounds.is_exact(value):
        return False
    operands = [child for child in value.children if isinstance(child, e.Expr)]
    return all(each.type is Type.INDEX and each.interval != each.type.limits for each in operands)
