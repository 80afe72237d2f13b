"""Simplification and proofs against brute force, with numbers large enough to wrap."""

import operator
import random

import pytest

from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.expr import span_of
from kachel.ir.nodes import substitute
from kachel.ir.types import Type

SIZES = [e.Param(name, Type.INDEX, (0, 2**56)) for name in "MN"]
SMALL, FREE = e.Param("S", Type.INDEX, (1, 9)), e.Param("a", Type.INDEX)
ROW = e.Index("i", SIZES[0], SMALL)
INDICES = [ROW, e.Index("j", ROW.length), e.Index("k", SMALL), e.Index("l", e.index(7))]
INDICES += [e.Index("m", FREE + SIZES[1]), e.Index("n", e.index(20), e.index(3))]
HUGE = [2**31, 2**32 + 1, 2**56, 2**61, 2**62, 2**63 - 1, -(2**62), -(2**63)]
OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "min": min,
    "max": max,
    "and": operator.and_,
    "abs": lambda value, _: abs(value),
}


def wrap(value):
    return (value + 2**63) % 2**64 - 2**63


def random_point(chance):
    while True:
        point = {size: chance.choice([1, 2, 3, 5, 8, 13, 2**33, 2**56]) for size in SIZES}
        point |= {SMALL: chance.randint(1, 9), FREE: chance.choice([-3, -1, 0, 1, 4, *HUGE])}
        for index in INDICES:
            values = range(0, e.value_of(index.stop, point), e.value_of(index.step, point))
            if not values:
                break
            point[index] = chance.choice([values[0], values[-1], chance.choice(values)])
        else:
            return point


def random_expression(chance, depth, points):
    """An expression, and its value at each point by plain arithmetic."""
    if not depth or chance.random() < 0.15:
        if chance.random() < 0.7:
            name = chance.choice([*SIZES, SMALL, FREE, *INDICES])
            return name, [point[name] for point in points]
        number = chance.choice(HUGE) if chance.random() < 0.1 else chance.randint(-4, 8)
        return e.index(number), [number] * len(points)
    op = chance.choice([*OPERATIONS, "add", "sub", "floordiv"])
    left, lefts = random_expression(chance, depth - 1, points)
    right, rights = random_expression(chance, depth - 1, points)
    if op in ("floordiv", "mod") and (0 in rights or chance.random() < 0.7):
        number = chance.choice([1, 2, 3, 4, 8, -2, 2**31, 2**62])
        right, rights = e.index(number), [number] * len(points)
    node = e.apply(op, left) if op == "abs" else e.apply(op, left, right)
    return node, [wrap(OPERATIONS[op](*pair)) for pair in zip(lefts, rights, strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_simplified_expressions_keep_their_values_and_bounds(seed):
    chance = random.Random(seed)
    points = [random_point(chance) for _ in range(12)]
    for _ in range(500):
        node, values = random_expression(chance, 4, points)
        assert [e.value_of(node, point) for point in points] == values, node
        low, high = span_of(node)
        assert low <= min(values) <= max(values) <= high, node
        constants = {name: e.index(value) for name, value in points[0].items()}
        assert substitute(node, constants) is e.index(values[0])


@pytest.mark.parametrize("seed", range(4))
def test_what_is_proved_is_true(seed):
    chance = random.Random(seed)
    points = [random_point(chance) for _ in range(40)]
    proved = 0
    for _ in range(1000):
        (left, lefts), (right, rights) = (random_expression(chance, 2, points) for _ in range(2))
        for op in ("lt", "le", "eq"):
            if isinstance(test := e.apply(op, left, right), e.Const):
                proved += 1
                assert set(map(getattr(operator, op), lefts, rights)) == {test.value}, (left, right)
    assert proved > 200


@pytest.mark.parametrize("seed", range(2))
def test_extremes_hold_every_value(seed):
    chance = random.Random(seed)
    points = [random_point(chance) for _ in range(30)]
    found = 0
    for _ in range(400):
        node, values = random_expression(chance, 3, points)
        ends = bounds.extremes(node, INDICES[1:4])
        if ends and all(bounds.is_exact(part) for part in (node, *ends)):
            found += 1
            for point, value in zip(points, values, strict=True):
                assert e.value_of(ends[0], point) <= value <= e.value_of(ends[1], point), node
    assert found > 50


def test_a_wrap_inside_a_value_leaves_it_without_extremes():
    assert bounds.extremes(e.minimum(INDICES[3] * 2**62, 3), INDICES) is None


def test_a_high_power_is_not_multiplied_out():
    power = FREE
    for _ in range(60):
        power *= power
    assert e.value_of(power, {FREE: 3}) == wrap(pow(3, 2**60, 2**64))


def test_the_proofs_that_tiling_needs():
    row, member, tap, _, _, _ = INDICES
    assert bounds.at_most(row + member, SIZES[0], gap=1)
    assert bounds.at_most(member, SMALL, gap=1)
    assert (INDICES[3] * 9 + tap) // 9 is INDICES[3]
    assert (row + 1) * SMALL is SMALL * row + SMALL


@pytest.mark.parametrize("number", [-129, -1, 0, 200, 2**24 + 1, 2**40 + 3, 0.1, -3e9, 70000.0])
def test_chains_of_casts_keep_their_values(number):
    for first in Type:
        source = e.const(number, first)
        param = e.Param("p", first)
        for second in Type:
            for third in Type:
                expected = e.cast(e.cast(source, second), third)
                value = e.value_of(e.cast(e.cast(param, second), third), {param: source.value})
                assert e.const(value, third) is expected, (first, second, third)
