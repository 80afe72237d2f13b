"""Spread a folder of LiDAR sweeps over a Dask cluster, and run one sparse layer on each.

    python examples/sweeps_on_dask.py [FOLDER] [--scheduler ADDRESS]

With no address it starts a cluster on this machine, and with no folder it makes up some sweeps.
Each worker needs Kachel and must see the folder. An op travels as its source, and is compiled for
the worker's own CPU.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import sweeps
from distributed import Client

import kachel
from kachel import ops

CHANNELS = 16
POOL = """
op pool(x: f32[N, C]) -> (mean: f32[C]):
    dynamic N
    mean[c] = sum(max(x[n, c], 0) for n in N) / max(N, 1)
"""


def describe(path, weight, pool):
    """On a worker: a sweep's numbers of voxels and of pairs, and its mean feature."""
    coords, features, shape = sweeps.read_sweep(path).voxels()
    rules = ops.sparse_rulebook(coords, shape, 3, submanifold=True)
    return len(coords), rules.num_pairs, pool(ops.sparse_conv3d(features, weight, rules))


def spread(client, paths):
    """Print a line for each sweep, and return how many could not be read."""
    for suffix in (".tile", ".py"):
        client.upload_file(str(Path(sweeps.__file__).with_suffix(suffix)), load=suffix == ".py")
    client.run(kachel.set_num_threads, 1)  # Dask already has a task on every core.
    weight = np.random.default_rng(0).standard_normal((3, 3, 3, 4, CHANNELS), np.float32) / 10
    futures = client.map(describe, paths, weight=weight, pool=kachel.compile(POOL))
    failures = 0
    for path, future in zip(paths, futures, strict=True):
        try:
            voxels, pairs, mean = future.result()
        except (OSError, ValueError) as error:
            failures += 1
            print(f"{path.name}: {error}")
        else:
            print(f"{path.name}: {voxels} voxels, {pairs} pairs, norm {np.linalg.norm(mean):.4f}")
    return failures


def made_up(folder):
    for seed in range(8):
        sweeps.synthetic_sweep(seed).points.astype("<f4").tofile(folder / f"synthetic-{seed}.bin")
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="of KITTI or nuScenes .bin files")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="that of a running cluster")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = options.folder or made_up(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        paths = sorted(folder.resolve().glob("*.bin"))
        if not paths:
            parser.error(f"{folder} has no .bin file")
        local = {"host": "127.0.0.1", "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
        client = Client(options.scheduler) if options.scheduler else Client(**local)
        return int(spread(stack.enter_context(client), paths) > 0)


if __name__ == "__main__":
    raise SystemExit(main())
