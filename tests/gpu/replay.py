"""Runs the recorded calls of a bundle on the GPU: `python check.py`, in the bundle.

Each runs twice, must give the same bits both times, and must match what NumPy gave or raised.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}


def replay(path):
    op = import_module("kachel_loader").load(path)
    with np.load(path.with_suffix(".npz")) as arrays:
        inputs = [arrays[f"input{n}"] for n in range(len(op.manifest["inputs"]))]
        expected = [arrays[name] for name in arrays if name.startswith("output")]
        error = str(arrays["error"])

    def run():
        results = op(*inputs)
        return results if isinstance(results, tuple) else (results,)

    if error:
        try:
            run()
        except (IndexError, ValueError, ZeroDivisionError) as raised:
            assert repr(raised) == error, f"it raised {raised!r}"  # noqa: PT017
            return
        raise AssertionError("it raised nothing")
    for got, again, right in zip(run(), run(), expected, strict=True):
        assert got.tobytes() == again.tobytes(), "two runs differ"
        if tolerance := TOLERANCES.get(right.dtype.name):
            largest = float(np.abs(right[np.isfinite(right)]).max(initial=0))
            np.testing.assert_allclose(got, right, rtol=tolerance, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(got, right)


def main(folder):
    paths, failures = sorted(folder.glob("*.json")), 0
    for path in paths:
        try:
            replay(path)
        except AssertionError as error:
            failures += 1
            print(f"{path.stem} ({json.loads(path.read_text())['op']}) failed: {error}")
    print(f"{len(paths) - failures} of {len(paths)} calls passed")
    return failures > 0 or not paths


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent / "calls"))
