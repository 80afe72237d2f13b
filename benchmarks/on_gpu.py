"""Times public calls on CUDA tensors beside PyTorch's: `python -m benchmarks.on_gpu [FAMILY ...]`.

The cases are those of the other benchmarks. Floats are `f32`, which no side rounds to TF32.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision

import kachel
from benchmarks import deform, scatter
from benchmarks.case import random_array
from benchmarks.gallery import with_pytorch
from benchmarks.gpu import Call, compare
from examples import gallery
from kachel import ops

GPU = "h100"

Cases = Iterator[tuple[str, Call, Call]]

_BATCHES = [deform.Layer((8, 64, 128, 128), 64), deform.Layer((4, 256, 50, 84), 256)]
_PRODUCTS = [(512, 256, 1024), (1000, 1000, 1000), (4096, 4096, 4096)]
_CONVOLUTIONS = [((8, 64, 56, 56), 1), ((8, 256, 14, 14), 1), ((8, 144, 56, 56), 144)]


def _on_gpu(*arrays: Any) -> list[Any]:
    return [torch.from_numpy(array).cuda() for array in arrays]


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    return _on_gpu(*(random_array(seed, *shape) for seed, shape in enumerate(shapes)))


def _deform() -> Cases:
    for layer in deform.LAYERS + _BATCHES:
        *operands, mask = _on_gpu(*layer.data())
        operands += _normal((layer.outputs,))
        options = {**layer.options(), "mask": mask}
        own = partial(ops.deform_conv2d, *operands, **options, hardware=GPU)
        yield str(layer), own, partial(torchvision.ops.deform_conv2d, *operands, **options)


def _deform_grad() -> Cases:
    for layer in deform.LAYERS:
        *operands, mask = arrays = _on_gpu(*layer.smooth_data())
        *inputs, scale = [array.clone().requires_grad_() for array in arrays]
        y = torchvision.ops.deform_conv2d(*inputs, **layer.options(), mask=scale)
        (grad,), options = _normal(y.shape), {**layer.options(), "mask": mask, "hardware": GPU}
        operands.append(grad)
        own = partial(ops.deform_conv2d_grad, *operands, **options)
        peer = partial(torch.autograd.grad, y, [*inputs, scale], grad, retain_graph=True)
        yield str(layer), own, peer


def _scatter() -> Cases:
    def put(shape: tuple[int, ...], rows: Any, updates: Any) -> Any:
        return torch.zeros(shape, device="cuda").index_put_((rows,), updates, accumulate=True)

    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    kinds = [(sizes, "random") for sizes in scatter.CORE + scatter.NEIGHBOURS]
    kinds += [(scatter.CORE[0], kind) for kind in ("sorted", "zipf")]
    for (points, shape), kind in kinds:
        (rows,) = _on_gpu(scatter.rows_of(kind, points, shape[0]))
        (values,) = _normal((points, *shape[1:]))
        own = partial(ops.scatter_nd, rows[:, None], values, shape, hardware=GPU)
        name = f"{points} into {'x'.join(map(str, shape))} {kind}"
        yield name, own, partial(put, shape, rows, values)
    torch.use_deterministic_algorithms(False)


def _dense() -> Cases:
    def layer(x: Any, weight: Any, bias: Any) -> Any:
        return torch.addmm(bias, x, weight).relu_()

    linear = kachel.load(Path(__file__).with_name("linear.tile"), hardware=GPU)
    for m, k, n in _PRODUCTS:
        operands = _normal((m, k), (k, n), (n,))
        yield f"linear {m}x{k}x{n}", partial(linear, *operands), partial(layer, *operands)
    for shape, groups in _CONVOLUTIONS:
        operands = _normal(shape, (shape[1], shape[1] // groups, 3, 3))
        own = partial(ops.conv, *operands, padding=1, groups=groups, hardware=GPU)
        peer = partial(torch.nn.functional.conv2d, *operands, padding=1, groups=groups)
        yield f"conv {'x'.join(map(str, shape))} g{groups}", own, peer


def _gallery() -> Cases:
    for name, (_, _, sizes) in gallery.CASES.items():
        operands = _on_gpu(*gallery.inputs(name, sizes))
        own = partial(kachel.load(gallery.SOURCE, name, GPU), *operands)
        yield name, own, partial(getattr(with_pytorch, name), *operands)


FAMILIES: dict[str, Callable[[], Cases]] = {
    "deform": _deform,
    "deform-grad": _deform_grad,
    "scatter": _scatter,
    "dense": _dense,
    "gallery": _gallery,
}


def main(names: list[str]) -> None:
    if not set(names) <= FAMILIES.keys():
        sys.exit(f"a family is one of {', '.join(FAMILIES)}")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    for name in names or FAMILIES:
        print(f"\n## {name}\n")
        ratios = compare(FAMILIES[name](), rounds=5, repeats=20)
        print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}.")


if __name__ == "__main__":
    main(sys.argv[1:])
