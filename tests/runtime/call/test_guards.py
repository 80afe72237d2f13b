"""A replay runs the variant that Python would choose, on the same frame, or else declines.

The kernels here only note their frames, so that nothing is compiled and calls can be many.
"""

import ctypes
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import kachel
from kachel.lowering.codegen.frame import MemorySizes, Slot
from kachel.runtime.specialise import variant_of
from kachel.runtime.variants import Compiler

SPACE = np.zeros(1 << 16, np.float32)
CALLS = 250


class Spy:
    """Stands for a `HostKernel`."""

    prepare, prints, is_brief, memory = None, False, False, MemorySizes()

    def __init__(self, program, spec, runs):
        self.program, buffers = program, program.inputs + program.outputs
        count = len(variant_of(program, spec).params)

        def run(packed):
            frame = ctypes.cast(packed[0][0], ctypes.POINTER(ctypes.c_int64))
            slots = frame[Slot.ARGUMENTS : Slot.ARGUMENTS + len(buffers) + count]
            inputs = [
                address if x.shape else ctypes.string_at(address, x.type.bytes)
                for x, address in zip(program.inputs, slots, strict=False)
            ]
            start = SPACE.ctypes.data
            given = [x for x in inputs if isinstance(x, bytes) or 0 <= x - start < SPACE.nbytes]
            runs.append((spec, given, slots[len(buffers) :]))

        self.callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))(run)
        self.address = ctypes.cast(self.callback, ctypes.c_void_p).value


@pytest.fixture
def outcome(monkeypatch):
    runs, spies = [], {}

    def kernel(_, program, spec):
        return spies.get(spec) or spies.setdefault(spec, Spy(program, spec, runs))

    def of(op, args, kwargs):
        runs.clear()
        try:
            result = op(*args, **kwargs)
        except (ValueError, TypeError, ZeroDivisionError) as error:
            return type(error), str(error), list(runs)
        return np.shape(result), list(runs)

    monkeypatch.setattr(Compiler, "kernel", kernel)
    return of


def view(draw, *shape, start=None):
    """Mostly dense or sliced, sometimes transposed, strided, broadcast or overlapping."""
    order = list(range(len(shape)))
    if draw.random() < 0.2:
        draw.shuffle(order)
    strides, reach = [0] * len(shape), 4
    for axis in reversed(order):
        strides[axis] = reach = reach * draw.choice([1] * 14 + [2]) + draw.choice([0] * 6 + [12])
        reach *= max(1, shape[axis])
    if shape and draw.random() < 0.05:
        strides[draw.randrange(len(shape))] = draw.choice([0, 4, 6, -4])
    start = draw.randrange(100, 30_000) if start is None else start
    return as_strided(SPACE[start:], shape, strides)


def length(draw):
    return draw.choice([0, 1, 1, *range(2, 14)])


def slices(draw):
    n, h = length(draw), draw.choice([1, 2, 2])
    k = view(draw, h, n, 3)
    near = (k.ctypes.data - SPACE.ctypes.data) // 4 + draw.randrange(-4, 9)
    other = view(draw, h, n + (draw.random() < 0.05), 3, start=draw.choice([None, near]))
    return (k, other), {"out": view(draw, n, h)} if draw.random() < 0.3 else {}


def arithmetic(draw):
    kinds = [int, int, np.int64, np.int32]
    a, b = draw.randrange(-12, 13), draw.choice([-3, 0, 2, 3, 5, 9, 2**62])
    kwargs = {"a": draw.choice(kinds)(a), "pad": (b, draw.randrange(2, 9))}
    kwargs["r"] = draw.choice([draw.random(), draw.random(), -0.5, 0.25, 2, float("nan")])
    return (view(draw, draw.randrange(1, 30)),), kwargs


def scalars(draw):
    def number(*kinds):
        kind = draw.choice(kinds)
        if kind in (int, float, complex):
            return kind(draw.choice([-300, -1, 0, 7, 255, 256, 2**31, 2**60 + 1]))
        return np.array(draw.choice([-1, 0, 99, 1000])).astype(kind)[()]

    integers, reals = (int, np.int16, np.uint64), (float, np.float32, int, np.uint32)
    z = draw.choice([complex(draw.random(), -2), 1.5, np.complex64(draw.randrange(2))])
    position = draw.randrange(4)
    args = [1, 1, 1.0, 1.0]
    args[position] = number(*integers) if position < 2 else number(*reals)
    return (*args, z, z, draw.choice([0.5, 0.5, 0.1])), {}


SLICES = """
op f(inout k: f32[H, S, D], v: f32[H, S, D]) -> (y: f32[S, H]):
    {}
    y[s, h] = k[h, s, 0]
"""
ARITHMETIC = """
op f(x: f32[2 * N + 1], *, a: int, pad: int[2], r: float) -> (y: f32[{}]):
    dynamic N, a, pad
    require 0 <= r < 1 and r != 0.25 or a == 3
    require a % 5 != 1 or N > pad[1]
    y[i] = 0
"""
SCALARS = """
op f(a: u8, b: i32, c: f32, d: f64, e: c64, f: c128, g: f16) -> (y: f32):
    y = 0
"""


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        (SLICES.format("dynamic S"), slices),
        (SLICES.format("dynamic S in range(13), H in range(1, 3)"), slices),
        (SLICES.format("dynamic S in range(1, 13)"), slices),
        (ARITHMETIC.format("max(N + a // pad[0], 1) * (4 if a < 0 else pad[0])"), arithmetic),
        (ARITHMETIC.format("(N << pad[1]) - (a >> 1)"), arithmetic),
        (SCALARS, scalars),
    ],
    ids=["magnitudes", "two ranges", "one range", "arithmetic", "shifts", "scalars"],
)
def test_replays_agree_with_python(source, arguments, outcome, slow_calls):
    op, draw, replays = kachel.compile(source), random.Random(0), 0
    for _ in range(CALLS):
        args, kwargs = arguments(draw)
        slow_calls.clear()
        got = outcome(op, args, kwargs)
        if not slow_calls:
            replays += 1
            assert got == outcome(op.bind(), args, kwargs), (args, kwargs)
    assert op._caller.records.general
    assert replays


def test_views_of_one_array_are_declined_exactly_if_they_overlap(outcome, slow_calls):
    op = kachel.compile("""
op f(inout a: f32[A, B], b: T[C, D]):
    T in (f32, u8, f64)
    dynamic A in range(1, 99), B in range(1, 99), C in range(1, 99), D in range(1, 99)
    a[i, j] = 0
""")
    draw, replays = random.Random(1), 0

    def part(array):
        steps = [draw.choice([1, 2, 2, 3, 6]) for _ in array.shape]
        cuts = [sorted(draw.sample(range(extent + 1), 2)) for extent in array.shape]
        return array[tuple(slice(*cut, step) for cut, step in zip(cuts, steps, strict=True))]

    for _ in range(CALLS):
        whole = SPACE[: 9 * 14].reshape(9, 14)
        a, b = part(whole), part(whole.view(draw.choice(["f4", "f4", "u1", "f8"])))
        first = outcome(op, (a, b), {})
        slow_calls.clear()
        assert outcome(op, (a, b), {}) == first
        assert (first[0] is ValueError) == bool(slow_calls) == np.shares_memory(a, b)
        replays += not slow_calls
    assert replays > CALLS // 2
