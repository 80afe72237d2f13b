"""Derived gradients against autograd: a forward and a backward pass, and convolution's two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kachel
from benchmarks import gallery
from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work, random_array
from benchmarks.gallery import COMPILED
from benchmarks.layers import CORE, Layer
from benchmarks.peers import PYTORCH, pytorch, tensor
from examples.gallery import CASES, SOURCE, Sizes, inputs
from kachel import ops
from kachel.runtime.memory import Array

_LAYERS = Path(__file__).with_name("training.tile")
_NO_GRADIENT = ("nms", "matmul_i8", "nearest")
_UNROLLED_STEPS = 64
"""`torch.compile` unrolls a scan, and takes many minutes for a longer one."""


def _flat(gradients: Sequence[Any]) -> Array:
    """Each is scaled to its largest element, so that a small one is checked too."""
    return np.concatenate([(each / each.abs().max()).numpy().ravel() for each in gradients])


def _step(function: Callable[..., Any], operands: Sequence[Any], trained: int) -> Contender:
    """The first `trained` operands get gradients."""
    torch = pytorch()
    leaves = [x.detach().requires_grad_(n < trained) for n, x in enumerate(operands)]
    shape = function(*operands).shape
    grad = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=leaves[0].dtype)

    def call() -> Any:
        for leaf in leaves:
            leaf.grad = None
        with torch.enable_grad():
            function(*leaves).backward(grad)
        return [leaf.grad for leaf in leaves[:trained]]

    return Contender(call, _flat)


def _against_autograd(
    op: kachel.Op, peer: Callable[..., Any], arrays: Sequence[Array], trained: int, compiles: bool
) -> Setup:
    import kachel.torch as kt

    operands = list(map(tensor, arrays))
    functions: dict[str, Callable[..., Any]] = {KACHEL: kt.register(op), PYTORCH: peer}
    functions |= {COMPILED: pytorch().compile(peer, dynamic=False)} if compiles else {}
    contenders = {name: partial(_step, each, operands, trained) for name, each in functions.items()}
    return Setup(contenders, _flat(contenders[PYTORCH]().call()), tolerance=1e-4)


def _from_gallery(name: str, sizes: Sizes) -> Setup:
    op = kachel.load(SOURCE, name)
    trained = 1 if name == "roi_align" else len(op.definition.float_inputs)  # As in torchvision.
    return _against_autograd(
        op, gallery.function(PYTORCH, name), inputs(name, sizes), trained, True
    )


def _cross_entropy(rows: int, width: int, words: int) -> Setup:
    def peer(x: Any, w: Any, target: Any) -> Any:
        return pytorch().nn.functional.cross_entropy(x @ w.T, target, reduction="none")

    target = np.random.default_rng(2).integers(0, words, rows)
    arrays = random_array(0, rows, width), random_array(1, words, width, terms=width), target
    return _against_autograd(kachel.load(_LAYERS, "cross_entropy"), peer, arrays, 2, True)


def _scan(batch: int, length: int, width: int, states: int) -> Setup:
    def peer(x: Any, step: Any, decay: Any, entry: Any, exit: Any) -> Any:
        state, rows = 0, []
        for x_t, step_t, entry_t, exit_t in zip(
            *(t.unbind(1) for t in (x, step, entry, exit)), strict=True
        ):
            gain = (step_t[:, None] * decay).exp()
            state = gain * state + entry_t[:, :, None] * (step_t * x_t)[:, None]
            rows.append((state * exit_t[:, :, None]).sum(1))
        return pytorch().stack(rows, 1)

    x, step = (random_array(n, batch, length, width) for n in (0, 1))
    entry, exit = (random_array(n, batch, length, states) for n in (2, 3))
    arrays = x, abs(step) / 10, -abs(random_array(4, states, width)), entry, exit
    op = kachel.load(_LAYERS, "selective_scan")
    return _against_autograd(op, peer, arrays, 5, length <= _UNROLLED_STEPS)


def _of_layer(layer: Layer, only: str, channels_last: bool) -> Setup:
    torch, rank = pytorch(), layer.rank
    options = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    x, weight = random_array(0, *layer.x), random_array(1, *layer.weight)
    grad = random_array(
        2, *getattr(torch, f"conv{rank}d")(tensor(x), tensor(weight), **options).shape
    )
    if channels_last:
        x, grad = (gallery.aligned(np.moveaxis(each, 1, -1)) for each in (x, grad))
    theirs = [tensor(each).movedim(-1, 1) if channels_last else tensor(each) for each in (grad, x)]
    theirs.append(tensor(weight))
    window = [[options[name]] * rank for name in ("stride", "padding", "dilation")]
    if channels_last and rank == 1:  # PyTorch has no channels-last form of conv1d.
        theirs = [each[:, :, None] for each in theirs]
        window = [[first, *each] for first, each in zip((1, 0, 1), window, strict=True)]
    if channels_last:
        theirs[2] = theirs[2].movedim(1, -1).contiguous().movedim(-1, 1)
    place = int(only == "weight")
    rest = False, [0] * len(window[0]), layer.groups, [not place, bool(place), False]
    peer = partial(torch.ops.aten.convolution_backward, *theirs, None, *window, *rest)

    def to_numpy(found: Sequence[Any]) -> Array:
        result: Array = (
            found[0].movedim(1, -1) if channels_last and not place else found[place]
        ).numpy()
        return result.reshape((x, weight)[place].shape)

    ours = partial(
        ops.conv_grad, x, weight, grad, **options, channels_last=channels_last, only=only
    )
    contenders: dict[str, Callable[[], Contender]] = {
        KACHEL: partial(Contender, ours, lambda found: found[place]),
        PYTORCH: partial(Contender, peer, to_numpy),
    }
    read, written = grad.nbytes + (weight, x)[place].nbytes, (x, weight)[place].nbytes
    work = Work(2 * grad.size * weight[0].size, read, written)
    return Setup(contenders, to_numpy(peer()), work, tolerance=1e-4)


def _named(name: str, setup: Callable[..., Setup], *sizes: Sizes) -> list[Case]:
    return [Case(f"{name} {'x'.join(map(str, each))}", partial(setup, *each)) for each in sizes]


FAMILIES = {
    "gradients": Family(
        "A forward and a backward pass through autograd. Kachel's backward op is derived.",
        (PYTORCH, COMPILED),
        [
            *(
                Case(f"{name} {'x'.join(map(str, sizes))}", partial(_from_gallery, name, sizes))
                for name, (_, *both) in CASES.items()
                for sizes in both
                if name not in _NO_GRADIENT
            ),
            *_named("cross_entropy", _cross_entropy, (64, 64, 1000), (1024, 512, 16_384)),
            *_named("selective_scan", _scan, (1, 32, 64, 8), (4, 512, 768, 16)),
        ],
        shows_memory=True,
    ),
    "conv-grad": Family(
        "The gradient of the input, and that of the weight, for the layers of `conv`.",
        (PYTORCH,),
        [
            Case(f"{layer} {layout} {only}", partial(_of_layer, layer, only, last), target=1.5)
            for layer in CORE
            for layout, last in [("nchw", False), ("nhwc", True)]
            for only in ("x", "weight")
        ],
    ),
}
