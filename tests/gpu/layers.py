"""Random calls of the library and of matrix products, which random programs are too small for."""

import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from ml_dtypes import bfloat16

import kachel
from kachel.hardware.chooser import Chooser
from kachel.ir.expr import round_up
from tests.gpu.cases import same
from tests.language.harness import integers, normal

FLOATS = [np.float32, np.float32, np.float16, bfloat16, np.float64]


@dataclass(frozen=True)
class Noisy(Chooser):
    noise: random.Random

    def estimate(self, cycles):
        return cycles * self.noise.uniform(1, 5)


class Layer:
    """Its sizes are up to about `scale`, and its contractions get any of their shapes."""

    def __init__(self, seed, hardware, scale):
        self.random, self.scale = random.Random(seed), scale
        self.hardware = replace(hardware, chooser=Noisy(self.random))
        self.same = partial(same, hardware=self.hardware)
        self.dtype = self.random.choice(FLOATS)
        self.run = self.random.choice([self.product, self.conv, self.deform, self.scatter])

    def __str__(self):
        return f"{self.run.__name__} in {np.dtype(self.dtype)} on {self.hardware.name}"

    def size(self, part=1):
        size = self.random.randint(1, max(2, self.scale // part))
        return self.random.choice([size, round_up(size, 4), round_up(size, 16)])

    def normal(self, *shape):
        return normal(*shape, dtype=self.dtype, seed=self.random.randrange(99))

    def product(self):
        choose = self.random.choice
        value = choose(["sum(%s * %s for k in K)", "max(%s + %s for k in K)"])
        source = f"""
            op f(a: T[B, M, K], b: T[K, N]) -> (y: T[B, M, N] = 1):
                T in (f32, f16, bf16, f64)
                {choose(["pass", "dynamic M", "dynamic K", "dynamic B, N"])}
                t: T[K, N]
                t[k, n] = b[k, n]
                y[i, m, n] {choose(["=", "+="])} {value % ("a[i, m, k]", choose("bt") + "[k, n]")}
        """
        m, k, n = self.size(), self.size() * choose([1, 9]), self.size()
        a, b = self.normal(choose([1, 3]), m, k), choose([self.normal(k, n), self.normal(n, k).T])
        kachel.compile(source, hardware=self.hardware).check(a, b)

    def conv(self):
        groups, taps = self.random.choice([1, 1, 2]), self.random.choice([1, 3])
        x = self.normal(self.random.randint(1, 3), groups * self.size(4), *self.image())
        weight = self.normal(groups * self.size(2), x.shape[1] // groups, taps, taps)
        self.same("conv", x, weight, padding=1, groups=groups, stride=self.random.choice([1, 2]))

    def image(self):
        return [self.random.randint(1, max(3, self.scale // 8)) for _ in range(2)]

    def deform(self):
        groups, parts, batch = (self.random.choice([1, 1, 2, 3]) for _ in range(3))
        channels, image = groups * parts * self.size(16), self.image()
        x, mask = self.normal(batch, channels, *image), self.normal(batch, 9 * parts, *image)
        weight = self.normal(groups * self.size(4), channels // groups, 3, 3)
        offset = self.normal(batch, 18 * parts, *image) * self.dtype(2)
        offset.flat[0] = self.random.choice([0, np.nan, np.inf, -6e4])
        options = {"mask": mask, "padding": 1}
        self.same("deform_conv2d", x, offset, weight, self.normal(len(weight)), **options)
        grad = self.normal(batch, len(weight), *image)
        self.same("deform_conv2d_grad", x, offset, weight, grad, **options)

    def scatter(self):
        points, columns = self.size() * self.size(), self.random.choice([1, 3, self.size()])
        rows = self.random.choice([1, self.size(), self.size() * self.size()])
        self.dtype = self.random.choice([self.dtype, np.int32, np.int64, np.int8])
        at, updates = integers(-1, rows, points, 1), self.normal(points, columns) * self.dtype(9)
        self.same("scatter_nd", at, updates, (rows, columns), out_of_range="skip", exact=True)
        reduce = self.random.choice([None, "add", "max", "min"])
        data = self.normal(rows, columns)
        self.same("scatter_nd_update", data, at, updates, reduce=reduce, exact=True)
