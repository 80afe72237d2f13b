"""Random graphs through the back end, against eager PyTorch in `f64`.

    python -m tests.torch.graphs FIRST COUNT [SECONDS]

Views, reductions and layers are mixed, and values have several readers. One graph in four is
compiled, half of those with symbolic sizes. NumPy evaluates the ops of the others.
"""

import random
import sys
import time
import traceback
import warnings

import torch
from torch.nn import functional

from tests.torch.opinfo import check


def _fitted(y, x):
    """`y` with the shape of `x`, by views where it has enough elements."""
    flat = y.reshape(-1)
    return (flat if len(flat) >= x.numel() else flat.repeat(x.numel()))[: x.numel()].reshape(
        x.shape
    )


def _step(choose, x, y):
    axis = choose.randrange(x.ndim)
    image = x.reshape(1, x.shape[0], -1, x.shape[-1] if x.ndim > 1 else 1)
    factor = choose.choice([n for n in (1, 2, 3, 4) if x.shape[axis] % n == 0])
    steps = [
        lambda: x.permute(choose.sample(range(x.ndim), x.ndim)),
        lambda: x.unflatten(axis, choose.choice([(factor, -1), (-1, factor)])),
        lambda: x.flatten(max(axis - 1, 0), axis),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.movedim(axis, 0)[
            choose.randrange(2) * (x.shape[axis] > 1) :: choose.choice([1, 2])
        ],
        lambda: x.chunk(2, axis)[-1].unsqueeze(0).expand(2, *[-1] * x.ndim),
        lambda: x.flip(axis).roll(choose.randrange(3), axis),
        lambda: x.unfold(axis, factor, choose.choice([1, 2])),
        lambda: functional.pad(x, (choose.randrange(3), choose.randrange(2)), value=0.5),
        lambda: torch.cat([x, *(_fitted(y, x) * n for n in range(choose.choice([1, 2, 5])))], axis),
        lambda: x * _fitted(y, x).tanh(),
        lambda: x + x.sin() * 0.5,
        lambda: x - x.mean(axis, keepdim=True),
        lambda: x.softmax(axis),
        lambda: x.sum(axis, keepdim=x.ndim == 1).cos(),
        lambda: x.cumsum(axis),
        lambda: x.index_select(axis, torch.arange(3) * 5 % x.shape[axis]),
        lambda: x @ _fitted(y, x.new_empty(x.shape[-1], 4)).sin(),
        lambda: functional.conv2d(
            image, _fitted(y, x.new_empty(2, len(x), 3, 3)).sin(), stride=factor, padding=1
        ),
        lambda: functional.avg_pool2d(image, 3, 2, 1),
    ]
    return choose.choice(steps)()


def trial(seed, evaluates=True, tracing="fake"):
    start = random.Random(seed)
    torch.manual_seed(seed)
    shapes = [start.choices([2, 3, 4, 6], k=start.randint(1, 3)) for _ in range(2)]
    derives = start.random() < 0.3
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=derives) for shape in shapes]

    def function(first, second):
        choose, values = random.Random(seed), [first, second]
        for _ in range(choose.randint(4, 12)):
            x = values[-1] if choose.random() < 0.75 else choose.choice(values)
            y = _step(choose, x, choose.choice(values))
            values.append(y if y.numel() < 2000 and y.ndim < 6 else x * 0.5)
        results = [values[-1] * 2, choose.choice(values[2:])]
        if derives:
            results += torch.autograd.grad(
                results[0].sin().sum(), values[:2], materialize_grads=True
            )
        return [y.detach() for y in results]

    return check(function, tensors, evaluates, tracing)


def main(first, count, seconds=float("inf")):
    warnings.simplefilter("ignore")
    end, passed, failed = time.monotonic() + seconds, 0, []
    for seed in range(first, first + count):
        try:
            passed += bool(trial(seed, seed % 4 > 0, "fake" if seed % 8 else "symbolic"))
        except Exception:
            failed.append(seed)
            print(f"Seed {seed}:", traceback.format_exc(limit=-3), flush=True)
        if time.monotonic() > end:
            break
    print(f"{passed} of {seed + 1 - first} passed; failed: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
