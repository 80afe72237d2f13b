"""One training step of a SECOND-style sparse backbone on a LiDAR sweep, with random weights.

    python examples/lidar_backbone.py [--points FILE.bin] [--picture birds_eye.png]

It prints the time of each layer, and draws the sweep from above under the CenterPoint heat map
that the step trains towards. A sweep has no labels, so clusters of a car's or a person's size
stand in for the boxes.
"""

import argparse
import statistics
import struct
import time
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
from sweeps import read_sweep, synthetic_sweep

import kachel
from kachel import ops

SUBMANIFOLD = {"kernel_size": 3, "submanifold": True}
HALVING = {"kernel_size": 3, "stride": 2, "padding": 1}
# Each rulebook, with the output channels of the layers that share it.
STAGES = [
    ("subm1", SUBMANIFOLD, [16, 16]),
    ("down2", HALVING, [32]),
    ("subm2", SUBMANIFOLD, [32, 32]),
    ("down3", HALVING, [64]),
    ("subm3", SUBMANIFOLD, [64, 64]),
    ("down4", HALVING, [64]),
    ("subm4", SUBMANIFOLD, [64, 64]),
    ("out", {"kernel_size": (3, 1, 1), "stride": (2, 1, 1)}, [128]),
    ("head", {"kernel_size": 1, "submanifold": True}, [2]),
]
STRIDE = 8
"""How many voxels wide a cell of the last layer is."""
PIXELS = 1024
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

relu, relu_grad, heat_loss = (
    kachel.load(Path(__file__).with_suffix(".tile"), name)
    for name in ("relu", "relu_grad", "heat_loss")
)


def random_weights(channels):
    """Scaled for the few taps at which a voxel has a neighbour."""
    random, weights = np.random.default_rng(0), {}
    for stage, options, widths in STAGES:
        kernel = np.broadcast_to(options["kernel_size"], 3)
        for number, width in enumerate(widths):
            scale = np.float32(1 / np.sqrt(channels * np.sqrt(kernel.prod())))
            shape = (*kernel, channels, width)
            weights[f"{stage}.{number}"] = scale * random.standard_normal(shape, np.float32)
            channels = width
    return weights


def training_step(coords, features, shape, weights, heatmap, timed):
    """The loss, each weight's gradient and each layer's rulebook."""
    tape = []
    x = features
    for stage, options, widths in STAGES:
        rules = timed(f"{stage}.0", "rulebook", ops.sparse_rulebook, coords, shape, **options)
        coords, shape = rules.out_coords, rules.out_shape
        for name in (f"{stage}.{number}" for number in range(len(widths))):
            tape.append((name, x, rules))
            y = timed(name, "forward", ops.sparse_conv3d, x, weights[name], rules)
            x = relu(y)

    loss, grad = heat_loss(y, coords, heatmap)
    gradients = {}
    for name, x, rules in reversed(tape):
        arguments = x, weights[name], grad, rules
        grad, gradients[name] = timed(name, "backward", ops.sparse_conv3d_grad, *arguments)
        relu_grad(x, grad)
    return loss, gradients, {name: rules for name, _, rules in tape}


def find_objects(points):
    """Boxes around the clusters that stand on the ground, and 1 for those of a person's size."""
    points = points[(np.abs(points[:, :3]) < 200).all(axis=1)]
    patches = np.unique(points[:, :2] // 4, axis=0, return_inverse=True)[1].ravel()
    ground = np.full(len(points), np.inf)
    np.minimum.at(ground, patches, points[:, 2])
    heights = points[:, 2] - ground[patches]
    cells = defaultdict(list)
    for row in np.flatnonzero(heights > 0.3):
        cells[tuple(points[row, :2] // 0.5)].append(row)

    boxes = []
    while cells:
        cell, rows = cells.popitem()
        edge = [cell]
        for x, y in edge:
            for near in ((x + i, y + j) for i in (-1, 0, 1) for j in (-1, 0, 1)):
                if near in cells:
                    rows += cells.pop(near)
                    edge.append(near)
        low, high = points[rows, :3].min(axis=0), points[rows, :3].max(axis=0)
        if len(rows) >= 12 and 0.9 < heights[rows].max() < 2.3 and max(high - low) < 6:
            boxes.append([*(low + high) / 2, *(high - low + 0.2), 0])
    boxes = np.array(boxes, np.float32).reshape(-1, 7)
    return boxes, (boxes[:, 3:5].max(axis=1) < 1.2).astype(np.int32)


def target_heatmap(sweep, shape):
    boxes, classes = find_objects(sweep.points)
    size = (-(-shape[2] // STRIDE), -(-shape[1] // STRIDE))
    targets = ops.gaussian_targets(
        boxes,
        stride=STRIDE,
        overlap=0.1,
        min_radius=2,
        voxel_size=sweep.grid.voxel[:2],
        range_min=sweep.grid.low[:2],
        map_size=size,
    )
    return ops.draw_heatmap(
        targets.center, targets.radius, classes, targets.mask, num_classes=2, map_size=size
    )


def birds_eye(coords, shape, heatmap):
    """RGB, with x to the right and y up: voxels by height, cars in orange and people in green."""
    zoom = PIXELS / max(shape[1:])
    height, width = (int(np.ceil(zoom * size)) for size in shape[1:])
    top = np.zeros((height, width))
    rows, columns = (zoom * coords[:, 2:].T).astype(int)
    np.maximum.at(top, (rows, columns), 0.4 + 0.6 * coords[:, 1] / shape[0])

    def enlarged(values, pixels):
        places = (np.arange(pixels) + 0.5) / zoom / STRIDE - 0.5
        return np.interp(places, np.arange(len(values)), values)

    heat = np.apply_along_axis(enlarged, 1, heatmap, height)
    heat = np.apply_along_axis(enlarged, 2, heat, width)
    colours = np.array([(255, 110, 0), (0, 230, 110)])
    image = (12, 14, 24) + top[..., None] * (190, 215, 255) + np.tensordot(heat, colours, (0, 0))
    return image.clip(0, 255).astype(np.uint8)[::-1]


def png(image):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", image.shape[1], image.shape[0], 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    return PNG_SIGNATURE + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def print_times(times, weights, rulebooks):
    steps = ("rulebook", "forward", "backward")
    medians = {key: 1e3 * statistics.median(seconds) for key, seconds in times.items()}
    print(f"{'layer':8}{'channels':>11}{'outputs':>9}{'pairs':>9}", *(f"{s:>9}" for s in steps))
    for name, rules in rulebooks.items():
        channels = "{} > {}".format(*weights[name].shape[3:])
        cells = (f"{medians[name, s]:9.2f}" if (name, s) in medians else " " * 9 for s in steps)
        print(f"{name:8}{channels:>11}{rules.num_outputs:9}{rules.num_pairs:9}", *cells)
    totals = (sum(ms for (_, other), ms in medians.items() if other == step) for step in steps)
    print(f"{'all, in milliseconds':37}", *(f"{total:9.2f}" for total in totals))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=Path, help="a KITTI or nuScenes sweep; else one is made")
    parser.add_argument("--picture", type=Path, default=Path("birds_eye.png"))
    options = parser.parse_args()
    if options.picture.is_file() and options.picture.read_bytes()[:8] not in (b"", PNG_SIGNATURE):
        parser.error(f"--picture: {options.picture} is not a picture, and will not be overwritten")
    try:
        sweep = read_sweep(options.points) if options.points else synthetic_sweep()
    except (OSError, ValueError) as error:
        parser.error(f"--points: {error}")

    coords, features, shape = sweep.voxels()
    print(f"{len(sweep.points)} points in {len(coords)} voxels of a grid of {shape}")
    weights, heatmap = random_weights(features.shape[1]), target_heatmap(sweep, shape)
    times = defaultdict(list)

    def timed(layer, step, function, *args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        times[layer, step].append(time.perf_counter() - start)
        return result

    print("compiling each layer, then taking the median of the steps", flush=True)
    for _ in range(9):
        loss, gradients, rulebooks = training_step(coords, features, shape, weights, heatmap, timed)
    print_times(times, weights, rulebooks)
    print(f"loss {loss:.4f}; the first layer's gradient has norm", end=" ")
    print(f"{np.linalg.norm(gradients['subm1.0']):.4f}")
    try:
        options.picture.write_bytes(png(birds_eye(coords, shape, heatmap)))
    except OSError as error:
        parser.error(f"--picture: {error}")
    print(f"saved {options.picture}")


if __name__ == "__main__":
    main()
