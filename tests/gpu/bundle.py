"""Export the GPU's tests and benchmark to a folder: `python -m tests.gpu.bundle FOLDER`.

There, `python check.py` needs NumPy and `cuda-bindings`, and `python benchmark.py` also PyTorch
and torchvision. Neither needs Kachel, MLIR or a CUDA toolkit.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

import kachel
from benchmarks import gpu as benchmark
from kachel.ops import deform, scatter
from kachel.runtime.export.gpu import export, save
from tests.gpu import replay
from tests.gpu.cases import CASES, GPU, recording


def record(op, args, kwargs, folder, name):
    """With the inputs, and NumPy's outputs or the simulator's exception."""
    save(export(op, args, kwargs), folder, name)
    arrays = {f"input{n}": x for n, x in enumerate(op._request(args, kwargs).inputs)}
    kwargs, error = {key: value for key, value in kwargs.items() if key != "out"}, ""
    try:
        results = op.reference(*args, **kwargs)
    except (IndexError, ValueError, ZeroDivisionError):
        results = ()
        try:
            op(*args, **kwargs)
        except (IndexError, ValueError, ZeroDivisionError) as raised:
            error = repr(raised)
    results = results if isinstance(results, tuple) else (results,)
    arrays |= {f"output{n}": y for n, y in enumerate(results)}
    np.savez_compressed(folder / f"{name}.npz", **arrays, error=error)


def layers():
    def zeros(*shape):
        return np.zeros(shape, np.float32)

    for name, (shape, outputs) in benchmark.LAYERS.items():
        batch, channels, *image = shape
        operands = zeros(*shape), zeros(batch, 18, *image), zeros(outputs, channels, 3, 3)
        options = {"stride": 1, "padding": 1, "dilation": 1, "mask": zeros(batch, 9, *image)}
        yield name, deform.invocation(*operands, zeros(outputs), **options, hardware=GPU)
    for name, (points, rows, columns) in benchmark.SCATTERS.items():
        operands = np.zeros((points, 1), np.int64), zeros(points, columns), (rows, columns)
        yield name, scatter.invocation(*operands, out_of_range="raise", hardware=GPU)


def bundle(folder, cases=CASES):
    with kachel.simulate_gpu():
        for name, case in cases.items():
            with recording() as calls:
                case()
            for number, call in enumerate(calls):
                record(*call, folder / "calls", f"{name}_{number}")
    for name, invocation in layers():
        save(export(*invocation), folder / "layers", name)
    shutil.copy(folder / "layers" / "kachel_loader.py", folder)
    shutil.copy(replay.__file__, folder / "check.py")
    shutil.copy(benchmark.__file__, folder / "benchmark.py")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    bundle(target := Path(sys.argv[1]))
    size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    print(f"{target}: {size / 1e6:.1f} MB")
