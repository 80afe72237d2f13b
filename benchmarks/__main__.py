"""Check each case's result, then time Kachel and its peers in turns, and print Markdown tables."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from kachel import hardware

FAMILIES = (
    *("linear", "conv", "conv-direct", "conv-plain", "conv-bf16", "conv-nets"),
    *("conv-relu", "conv-bev"),
    *("deform", "deform-grad", "scatter", "targets"),
    *("sparse", "sparse-modules", "sparse-sdk", "sparse-large"),
    *("gradients", "conv-grad"),
    *("attention", "encoder", "weights"),
    *("models", "models-other", "training"),
    *("maths", "sorting", "gallery", "untuned", "torch", "calls"),
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("family", nargs="?", choices=FAMILIES, help="all of them by default")
    parser.add_argument("-k", default="", metavar="SUBSTRING", help="only cases named with it")
    parser.add_argument("--threads", type=int, default=hardware.host().cores, metavar="N")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--points", type=Path, metavar="FILE", help="a KITTI or nuScenes sweep")
    options = parser.parse_args()
    if options.threads < 1:
        parser.error("--threads must be at least 1")

    # The peers read these once, as they load, so nothing above may import NumPy.
    for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
        del os.environ[name]
    for library in ("OPENBLAS", "MKL", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = str(options.threads)
    os.environ["VECLIB_MAXIMUM_THREADS"] = str(options.threads)

    from benchmarks import run, sparse

    try:
        run.FAMILIES.update(sparse.families(options.points))
    except (OSError, ValueError) as error:
        parser.error(f"--points: {error}")
    families = [options.family] if options.family else FAMILIES
    return run.run(families, options.k, options.threads, quick=options.quick)


if __name__ == "__main__":
    sys.exit(main())
