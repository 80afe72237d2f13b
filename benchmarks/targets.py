"""CenterPoint's targets and heatmap for one sample, set as for nuScenes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work
from benchmarks.peers import NUMBA, NUMPY
from kachel import ops
from kachel.ops.catalog import ENTRIES
from kachel.runtime.memory import Array

_ENTRY = ENTRIES["gaussian_targets"]
_CLASSES, _SIDE = 10, 128


def _both(library: Any, boxes: Array, classes: Array) -> tuple[Array, ...]:
    targets = library.gaussian_targets(
        boxes,
        stride=8,
        overlap=0.1,
        min_radius=2,
        voxel_size=(0.1, 0.1),
        range_min=(-51.2, -51.2),
        map_size=(_SIDE, _SIDE),
    )
    center, radius, mask, _, _ = targets
    size = (_SIDE, _SIDE)
    heatmap = library.draw_heatmap(
        center, radius, classes, mask, num_classes=_CLASSES, map_size=size
    )
    return *targets, heatmap


def _with_numpy(boxes: Array, classes: Array) -> tuple[Array, ...]:
    """No loop over boxes: those of one radius share a stamp, which `maximum.at` puts down."""
    targets = ops.reference.gaussian_targets(boxes, **_ENTRY.settings)
    heatmap = np.zeros((_CLASSES, _SIDE, _SIDE), np.float32)
    valid = targets.mask.view(bool)
    for radius in np.unique(targets.radius[valid]).tolist():
        chosen = valid & (targets.radius == radius)
        steps = np.arange(-radius, radius + 1)
        line = np.exp(steps * steps * (-18 / (2 * radius + 1) ** 2)).astype(np.float32)
        x = targets.center[chosen, 0, None, None] + steps
        y = targets.center[chosen, 1, None, None] + steps[:, None]
        inside = (x >= 0) & (x < _SIDE) & (y >= 0) & (y < _SIDE)
        cells = (classes[chosen, None, None] * _SIDE + y) * _SIDE + x
        stamps = np.broadcast_to(np.outer(line, line), cells.shape)
        np.maximum.at(heatmap.reshape(-1), cells[inside], stamps[inside])
    return *targets, heatmap


def _loop(boxes: Any, classes: Any) -> tuple[Any, ...]:
    """For Numba. It has the settings as constants, and one thread: boxes overlap."""
    count, width = boxes.shape
    center, radius = np.empty((count, 2), np.int32), np.empty(count, np.int32)
    mask, ind = np.zeros(count, np.uint8), np.zeros(count, np.int64)
    rows = np.zeros((count, width + 1), np.float32)
    heatmap = np.zeros((_CLASSES, _SIDE, _SIDE), np.float32)
    low, voxel, stride, o = np.float32(-51.2), np.float32(0.1), np.float32(8), np.float32(0.1)
    for b in range(count):
        cx, cy = (boxes[b, 0] - low) / voxel / stride, (boxes[b, 1] - low) / voxel / stride
        wide, long = boxes[b, 3] / voxel / stride, boxes[b, 4] / voxel / stride
        x, y, s, p = int(cx), int(cy), wide + long, wide * long
        r1 = s + math.sqrt(s * s - 4 * p * (1 - o) / (1 + o))
        r2 = 2 * s + math.sqrt(4 * s * s - 16 * p * (1 - o))
        r3 = -2 * o * s + math.sqrt(4 * o * o * s * s + 16 * o * (1 - o) * p)
        r = max(int(min(r1, r2, r3) / 2), 2)
        center[b, 0], center[b, 1], radius[b] = x, y, r
        if not (wide > 0 and long > 0 and 0 <= x < _SIDE and 0 <= y < _SIDE):
            continue
        mask[b], ind[b] = 1, y * _SIDE + x
        rows[b, 0], rows[b, 1], rows[b, 2] = cx - x, cy - y, boxes[b, 2]
        for column in range(3, 6):
            rows[b, column] = math.log(boxes[b, column])
        rows[b, 6], rows[b, 7] = math.sin(boxes[b, 6]), math.cos(boxes[b, 6])
        for column in range(7, width):
            rows[b, column + 1] = boxes[b, column]
        scale, plane = np.float32(-18 / (2 * r + 1) ** 2), heatmap[classes[b]]
        for i in range(max(y - r, 0), min(y + r + 1, _SIDE)):
            for j in range(max(x - r, 0), min(x + r + 1, _SIDE)):
                bump = math.exp(np.float32((j - x) ** 2 + (i - y) ** 2) * scale)
                plane[i, j] = max(plane[i, j], bump)
    return center, radius, mask, ind, rows, heatmap


@cache
def _compiled_loop() -> Callable[..., Any]:
    import numba

    compiled: Callable[..., Any] = numba.njit(_loop, error_model="numpy")
    return compiled


def _joined(results: Sequence[Array]) -> Array:
    return np.concatenate([result.ravel() / max(abs(result).max(), 1) for result in results])


def _setup(count: int, peer: str) -> Setup:
    random = np.random.default_rng(0)
    boxes = _ENTRY.makers["boxes"]({"N": count, "D": 9}, _ENTRY.settings, np.dtype("f4"), random)
    classes = random.integers(0, _CLASSES, count)

    def with_peer() -> Contender:
        function = _compiled_loop() if peer == NUMBA else _with_numpy
        return Contender(partial(function, boxes, classes), _joined)

    own = partial(Contender, partial(_both, ops, boxes, classes), _joined)
    expected = _both(ops.reference, boxes, classes)
    work = Work(0, boxes.nbytes, sum(result.nbytes for result in expected))
    return Setup({KACHEL: own, peer: with_peer}, _joined(expected), work)


FAMILY = Family(
    f"gaussian_targets, then draw_heatmap of {_CLASSES}x{_SIDE}x{_SIDE}. "
    "A case is met at 2 times a Numba loop, or 10 times vectorised NumPy.",
    (NUMBA, NUMPY),
    [
        Case(f"{count} boxes against {peer}", partial(_setup, count, peer), target)
        for count in (30, 500, 5000)
        for peer, target in ((NUMBA, 2), (NUMPY, 10))
    ],
    shows_memory=True,
)
