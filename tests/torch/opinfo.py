"""The back end against eager PyTorch, on PyTorch's own samples of its operators.

    python -m tests.torch.opinfo [--evaluate] [--samples N] [--seconds S] [NAME ...]

It takes every operator whose graph uses a rule, with its gradients, in each type. Every other
sample has odd strides. `--evaluate` runs the ops with NumPy, which is quicker than compiling them.
"""

import argparse
import random
import sys
import time
import warnings
from collections import Counter

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import kachel
from kachel.torch.backend.decompositions import decompositions
from kachel.torch.backend.graph import Lowered
from kachel.torch.backend.values import TYPES
from kachel.torch.shapes import DTYPES

TOLERANCES = {torch.float32: 3e-4, torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# Their results are random, unspecified, sparse, or unique only up to a sign.
SKIPPED = """empty rand normal uniform bernoulli multinomial dropout rrelu cauchy exponential
    geometric fractional resize linalg. fft. lowrank sparse svd ormqr"""


def graph_of(function, tensors, tracing):
    """The functional ATen graph that AOTAutograd would give the back end."""
    with enable_python_dispatcher():
        plain = make_fx(function, tracing_mode=tracing)(*tensors)
        functional = torch.func.functionalize(plain)
        with torch.no_grad():
            return make_fx(functional, decompositions(), tracing)(*[x.detach() for x in tensors])


class Evaluated(torch.nn.Module):
    """A region, run by NumPy."""

    def __init__(self, region):
        super().__init__()
        self.kernels, self.tensors, self.counts = region.kernels, region.tensors, region.counts

    def forward(self, *given):
        made = self.tensors[len(given) :]
        tensors = [
            *given,
            *(torch.empty_strided(x.shape, x.strides, dtype=DTYPES[x.type]) for x in made),
        ]

        def view(number, window):
            x = tensors[number]
            strides = [sum(x.stride(axis) * far for axis, far in step) for step in window.steps]
            offset = sum(n * step for n, step in zip(window.start, x.stride(), strict=True))
            return x.as_strided(window.shape, strides, x.storage_offset() + offset)

        for kernel in self.kernels:
            *inputs, output = (view(*argument) for argument in kernel.arguments)
            kachel.compile(kernel.source).reference(*inputs, out=output)
        return tensors[len(given) : sum(self.counts)]


def as_function(info, sample):
    """Of the sample's tensors. It gives the results, and then the gradients of a weighted sum."""
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        x, args, kwargs = pytree.tree_unflatten(
            [given.get(n, x) for n, x in enumerate(leaves)], tree
        )
        results = [y for y in pytree.tree_leaves(info.op(x, *args, **kwargs)) if torch.is_tensor(y)]
        if ends := [y for y in results if y.requires_grad]:
            weights = [
                (torch.arange(y.numel()) % 5 - 1.5).reshape(y.shape).to(y.dtype) for y in ends
            ]
            starts = [x for x in tensors if x.requires_grad]
            results += torch.autograd.grad(ends, starts, weights, materialize_grads=True)
        return [y.detach() for y in results]

    return function, [leaves[n] for n in places]


def check(function, tensors, evaluates=False, tracing="fake"):
    """The rules that the function used. None if PyTorch cannot run it or trace it."""
    try:
        expected = function(*tensors)
        graph = graph_of(function, tensors, tracing)
    except Exception:
        return None
    lowered = Lowered(graph, (), {})
    tags = {tag for node in lowered.reasons for tag in getattr(node.target, "tags", ())}
    if not lowered.kernels or torch.Tag.nondeterministic_seeded in tags:
        return set()
    for name, region in list(lowered.module.named_children()) * evaluates:
        setattr(lowered.module, name, Evaluated(region))
    with torch.no_grad():
        found = lowered.module(*[x.detach() for x in tensors])
    for y, wanted in zip(found, expected, strict=True):
        types = [wanted.dtype, *(x.dtype for x in tensors)] * wanted.is_floating_point()
        tolerance = max((TOLERANCES.get(dtype, 0) for dtype in types), default=0)
        scale = max([1, *wanted[wanted.isfinite()].abs().tolist()]) if tolerance > 1e-3 else 1
        # In f16, PyTorch's own code can overflow on the way to a finite result.
        got = torch.where(wanted.isinf(), wanted, y) if wanted.dtype is torch.float16 else y
        torch.testing.assert_close(
            got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True
        )
    return {node.target for node in graph.graph.nodes if node not in lowered.reasons}


def samples_of(info, count, seed=0):
    """`count` in `f32`, and a few in other types."""
    choose = random.Random(f"{seed} {info.full_name}")
    supported = [dtype for dtype in TYPES if dtype in info.supported_dtypes("cpu")]
    for dtype in [*choose.sample(supported, min(len(supported), count // 2)), torch.float32]:
        if dtype in supported:
            derives = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            torch.manual_seed(seed)
            samples = list(
                info.sample_inputs("cpu", dtype, requires_grad=derives and dtype.is_floating_point)
            )
            chosen = choose.sample(
                samples, min(len(samples), count if dtype is torch.float32 else 1)
            )
            for sample in chosen:
                yield dtype, sample.noncontiguous() if choose.random() < 0.5 else sample


def operators(names=()):
    if names:
        return [info for info in op_db if info.full_name in names]
    return [info for info in op_db if not any(word in info.full_name for word in SKIPPED.split())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--evaluate", action="store_true")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    infos, end = operators(options.names), time.monotonic() + options.seconds
    random.Random(options.seed).shuffle(infos)
    counts = Counter()
    for info in infos:
        counts["operators"] += 1
        idle = 0
        for dtype, sample in samples_of(info, options.samples, options.seed):
            try:
                used = check(*as_function(info, sample), options.evaluate)
                counts["passed" if used else "left to PyTorch"] += 1
                if (idle := 0 if used else idle + 1) > options.samples // 2 + 1:
                    break
            except Exception as error:
                counts["failed"] += 1
                message = " ".join(str(error).split())
                print(info.full_name, dtype, sample.summary())
                print(f"  {type(error).__name__}: {message[:400]}", flush=True)
        if time.monotonic() > end:
            break
    print(", ".join(f"{count} {what}" for what, count in counts.items()))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
