"""Times exported kernels against PyTorch's on a GPU: `python benchmark.py`, in a bundle.

`python -m tests.gpu.bundle FOLDER` copies this file there, with the kernels for its tables. It
needs PyTorch and torchvision with CUDA, and nothing of Kachel but the loader beside it.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

LAYERS = {
    "deform_64": ((1, 64, 128, 128), 64),
    "deform_64_batch": ((8, 64, 128, 128), 64),
    "deform_256": ((2, 256, 29, 50), 256),
}
"""The input's shape and the output channels. Each has 3 x 3 taps, padding, a mask and a bias."""
SCATTERS = {
    "scatter_80": (400_000, 32_400, 80),
    "scatter_1": (4_000_000, 1_000_000, 1),
    "scatter_512": (50_000, 50_000, 512),
}
"""The points, and the rows and columns of the result."""
TARGET = 2

Call = Callable[[], Any]


class Bench:
    def __init__(self, folder: Path, device: str = "cuda") -> None:
        self.folder, self.device = folder, device
        self.torch, self.loader = import_module("torch"), import_module("kachel_loader")

    def normal(self, *shape: int) -> Any:
        return self.torch.randn(shape, device=self.device)

    def allocate(self, size: int) -> tuple[Any, int]:
        memory = self.torch.empty(size, dtype=self.torch.uint8, device=self.device)
        return memory, memory.data_ptr()

    def own(self, name: str, inputs: Sequence[Any], **attributes: int) -> Call:
        """The shapes are checked once. A call allocates its output and its workspace."""
        op, torch = self.loader.load(self.folder / f"{name}.json"), self.torch
        params, (shape,) = op.arguments([x.shape for x in inputs], **attributes)

        def call() -> Any:
            y = torch.empty(shape, device=self.device)
            with self.loader.Gpu(0, torch.cuda.current_stream().cuda_stream, self.allocate) as gpu:
                op.run(gpu, [x.data_ptr() for x in (*inputs, y)], params)
            return y

        return call

    def deform(self, name: str, shape: tuple[int, ...], outputs: int) -> tuple[Call, Call]:
        peer, (batch, channels, *image) = import_module("torchvision.ops").deform_conv2d, shape
        x, offset = self.normal(*shape), 2 * self.normal(batch, 18, *image)
        weight, bias = self.normal(outputs, channels, 3, 3), self.normal(outputs)
        mask = self.normal(batch, 9, *image)
        views = offset.view(batch, 1, 9, 2, -1), mask.view(batch, 1, 9, -1)
        own = self.own(name, [x, *views, weight.view(1, outputs, channels, 9), bias.view(1, -1)])
        return own, lambda: peer(x, offset, weight, bias, padding=(1, 1), mask=mask)

    def scatter(self, name: str, points: int, rows: int, columns: int) -> tuple[Call, Call]:
        torch, updates = self.torch, self.normal(points, columns)
        ids = torch.randint(rows, (points,), device=self.device)
        extents = torch.tensor([rows], device=self.device)

        def peer() -> Any:
            zeros = torch.zeros(rows, columns, device=self.device)
            return zeros.index_put_((ids,), updates, accumulate=True)

        return self.own(name, [ids[:, None], extents, updates], ROWS=rows), peer

    def cases(self) -> Iterator[tuple[str, Call, Call]]:
        self.torch.manual_seed(0)
        for name, layer in LAYERS.items():
            yield name, *self.deform(name, *layer)
        self.torch.use_deterministic_algorithms(True)
        self.torch.utils.deterministic.fill_uninitialized_memory = False
        for name, sizes in SCATTERS.items():
            yield name, *self.scatter(name, *sizes)

    def run(self, rounds: int = 7, repeats: int = 20) -> bool:
        return min(compare(self.cases(), rounds, repeats)) >= TARGET


def compare(cases: Iterable[tuple[str, Call, Call]], rounds: int, repeats: int) -> list[float]:
    """Each is checked against its peer, and then timed in turns with it. Returns the ratios."""
    torch = import_module("torch")

    def seconds(call: Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    def flat(call: Call) -> list[Any]:
        result = call()
        torch.cuda.synchronize()
        return [y.flatten().double() for y in (result if isinstance(result, tuple) else [result])]

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'case':<42}{'Kachel':>12}{'peer':>12}{'ratio':>8}")
    ratios: list[float] = []
    for name, *calls in cases:
        for got, expected in zip(*map(flat, calls), strict=True):
            if not (got - expected).abs().max() <= 1e-4 * expected.abs().max():
                raise AssertionError(f"{name} differs from its peer")
        turns = [list(map(seconds, calls)) for _ in range(rounds)]
        own, peer = map(statistics.median, zip(*turns, strict=True))
        ratios.append(peer / own)
        print(f"{name:<42}{own * 1e6:9.0f} us{peer * 1e6:9.0f} us{ratios[-1]:8.2f}", flush=True)
    return ratios


if __name__ == "__main__":
    sys.exit(not Bench(Path(__file__).parent / "layers").run())
