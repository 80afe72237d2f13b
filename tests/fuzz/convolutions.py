"""Random convolutions for Ascend chips. Each plan is checked against the rules, worked out here.

python -m tests.fuzz.convolutions FIRST COUNT [run | function]

With `run`, small layers also run on the host. With `function`, each layer's tiling function is
compiled, and its answers for other sizes are checked.
"""

import math
import sys
from collections import Counter
from random import Random

import numpy as np

import kachel
from benchmarks.tiling import CompiledFunction
from kachel import hardware
from kachel.ir.types import Type
from kachel.ops import convolution
from tests.fuzz.tilings import EXTREMES, TRAPS, assert_answers_are_valid
from tests.language import harness
from tests.lowering.ascend.support import assert_sound

CHIPS = ("ascend910b", "ascend910_93", "ascend950")
TYPES = ("f16", "bf16", "f32", "i8", "f64")

BYTES = """
op conv(x: i8[N, C, H, W], w: i8[O, C, R, S], bias: i32[O] = None, *, stride: int[2],
        dilation: int[2], pad: int[2]) -> (y: i32[N, O, OH, OW]):
    OH = (H + 2 * pad[0] - dilation[0] * (R - 1) - 1) // stride[0] + 1
    OW = (W + 2 * pad[1] - dilation[1] * (S - 1) - 1) // stride[1] + 1
    def at(axis, output, tap):
        return output * stride[axis] + tap * dilation[axis] - pad[axis]
    y[n, o, i, j] = sum(
        (x[n, c, at(0, i, r), at(1, j, s)] ?? 0) * w[o, c, r, s] for c in C, r in R, s in S
    ) + (0 if bias is None else bias[o])
"""
"""The library has no convolution of integers."""


def up(value, multiple):
    return -(-value // multiple) * multiple


class Layer:
    """Seeds take the chips and the types in turn."""

    def __init__(self, seed, *limits):
        choose, between = (random := Random(seed)).choice, random.randint
        self.chip, self.type = hardware.load(CHIPS[seed % 3]), Type(TYPES[seed % 5])
        rank = 2 if self.type is Type.I8 else choose([1, 2, 2, 2, 3])
        self.groups = 1 if self.type is Type.I8 else choose([1, 1, 1, 2])
        self.has_bias = choose([True, True, False])
        self.is_last = self.type is not Type.I8 and choose([False, False, True])
        sides = [1, 3, 3] if rank == 3 else [1, 2, 3, 3, 5, 7, 16]
        self.kernel = [choose(sides) for _ in range(rank)]
        self.stride = [choose([1, 1, 2, side]) for side in self.kernel]
        self.dilation = [choose([1, 1, 1, 2]) for _ in range(rank)]
        self.pad = [between(0, side - 1) for side in self.kernel]
        self.reach = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]
        self.resize(random, *limits)

    def resize(self, random, most_channels=600, most_side=130):
        choose, between, longest = random.choice, random.randint, most_side // len(self.kernel)
        self.channels, self.outputs = (
            choose([between(1, 4), between(1, 40), between(1, most_channels)]) for _ in range(2)
        )
        self.batch, self.image, self.output = choose([1, 2, 8]), [], []
        for reach, stride, pad in zip(self.reach, self.stride, self.pad, strict=True):
            wanted = choose([1, 16, between(1, longest), between(1, longest)])
            self.image.append(max(1, (wanted - 1) * stride + reach - 2 * pad))
            self.output.append((self.image[-1] + 2 * pad - reach) // stride + 1)

    def call(self, make):
        """The op and its arguments. `make` gives an array of a shape and a dtype."""
        dtype, outputs = self.type.dtype, self.groups * self.outputs
        shape = [self.groups * self.channels, *self.image]
        x = make((self.batch, *(shape[1:] + shape[:1] if self.is_last else shape)), dtype)
        w = make((outputs, self.channels, *self.kernel), dtype)
        window = {"stride": tuple(self.stride), "dilation": tuple(self.dilation)}
        if self.type is Type.I8:
            bias = make((outputs,), np.int32) if self.has_bias else None
            return (
                harness.compiled(BYTES, self.chip.name),
                (x, w, bias),
                {**window, "pad": tuple(self.pad)},
            )
        bias = make((outputs,), dtype) if self.has_bias else None
        window |= {"padding": tuple(self.pad), "groups": self.groups, "algorithm": "direct"}
        return convolution.invocation(
            x, w, bias, **window, channels_last=self.is_last, hardware=self.chip.name
        )

    def check(self, tiles, used, copies):
        """`used` has the bytes of each level. L1 holds this many `copies` of the factors."""
        size, taps = self.type.bytes, math.prod(self.kernel)
        block = 32 // size
        channels, step, outputs = tiles.get("c", block), tiles.get("c_L0A", block), tiles["o"]
        rows = [tiles.get(name, 1) for name in "dij"[-len(self.kernel) :]]
        assert channels % block == step % block == outputs % 16 == 0
        assert channels * taps % step == 0
        assert tiles.get("n", 1) == 1
        assert tiles.keys().isdisjoint("trs"), "a window is cut"
        assert rows[-1] % 16 == 0 or self.output[-1] == 1
        assert self.output[-1] % 16 == 0 or math.prod(rows[:-1]) == 1

        rows = [min(tile, extent) for tile, extent in zip(rows, self.output, strict=True)]
        axes = zip(rows, self.stride, self.reach, self.image, strict=True)
        pixels = math.prod(min((n - 1) * stride + reach, side) for n, stride, reach, side in axes)
        channels, step = (min(each, up(self.channels, block)) for each in (channels, step))
        outputs, points = (
            min(outputs, up(self.outputs, 16)),
            math.prod(rows[:-1]) * up(rows[-1], 16),
        )
        bias = outputs * (4 if self.type is Type.I8 else size) * self.has_bias
        step = min(step, channels)
        needed = {
            "L1": copies * ((pixels + outputs * taps) * channels * size + up(bias, 32)),
            "L0A": 2 * points * step * size,
            "L0B": 2 * outputs * step * size,
            "L0C": points * outputs * 4,
        }
        for level, least in needed.items():
            assert least <= used[level] <= self.chip.scratchpads[level].capacity, level


def trial(seed, *, runs=False):
    layer = Layer(seed, 40, 40) if runs else Layer(seed)
    op, args, kwargs = layer.call(np.empty)
    if runs:
        random = np.random.default_rng(seed)
        op, args, kwargs = layer.call(lambda shape, to: random.normal(0, 3, shape).astype(to))
        op.check(*args, **{**kwargs, "out": None})
    return verdict(layer, op.plan(*args, **kwargs))


def answers(seed, count=50):
    """The verdicts on what a layer's tiling function gives for other sizes."""
    layer, random = Layer(seed), Random(f"sizes {seed}")
    names = ["N", "C", "O", *"DHW"[-len(layer.kernel) :]]
    op, args, kwargs = layer.call(np.empty)
    function = op.tiling_function(*args, dynamic=names, **kwargs)
    compiled = CompiledFunction(function, op.name, *TRAPS)
    extremes = [{name: random.choice(EXTREMES) for name in names} for _ in range(1000)]
    assert_answers_are_valid(function, compiled, extremes)
    for _ in range(count):
        layer.resize(random)
        sizes = layer.batch, layer.channels, layer.outputs, *layer.image
        status, data = compiled(dict(zip(names, sizes, strict=True)))
        assert status == 0
        yield verdict(layer, function.plan(data))


def verdict(layer, plan):
    """Where the sum runs: `loader`, `im2col` or `vector`. Raises if the plan breaks a rule."""
    assert_sound(plan)
    if not plan.levels["L0C"].used:
        is_thin = layer.outputs == 1 or layer.batch * math.prod(layer.output) == 1
        assert layer.type is Type.F64 or is_thin or layer.channels * math.prod(layer.kernel) == 1
        return "vector"
    if plan.notes:
        pixels = math.prod([*layer.reach[:-1], layer.reach[-1] + 15 * layer.stride[-1]])
        assert 32 * (pixels + 16 * math.prod(layer.kernel)) > 0.99 * plan.levels["L1"].capacity
        return "im2col"
    used = {name: level.used for name, level in plan.levels.items()}
    layer.check(plan.tiles, used, plan.levels["L1"].buffers["x"].copies)
    return "loader"


if __name__ == "__main__":
    kachel.set_num_threads(1)
    first, count, verdicts = int(sys.argv[1]), int(sys.argv[2]), Counter()
    for seed in range(first, first + count):
        try:
            if "function" in sys.argv:
                verdicts.update(answers(seed))
            else:
                verdicts[trial(seed, runs="run" in sys.argv)] += 1
        except Exception as error:
            verdicts["FAILED"] += 1
            print(f"seed {seed}: {error!r}")
    print(dict(verdicts))
    sys.exit("FAILED" in verdicts)
