"""LiDAR sweeps, read from a file or made up, and their voxels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import kachel
from kachel.runtime import Op
from kachel.runtime.memory import Array

Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Grid:
    """In metres, along x, y and z."""

    voxel: Triple
    low: Triple
    high: Triple


KITTI = Grid((0.05, 0.05, 0.1), (0, -40, -3), (70.4, 40, 1))
NUSCENES = Grid((0.1, 0.1, 0.2), (-51.2, -51.2, -5), (51.2, 51.2, 3))


@dataclass(frozen=True, eq=False)
class Sweep:
    points: Array
    """x, y, z and an intensity from 0 to 1."""
    grid: Grid

    def voxels(self, scale: int = 1) -> tuple[Array, Array, tuple[int, ...]]:
        """At `scale` times the usual size: (0, z, y, x) of each, its mean point, and the shape."""
        low, size = np.array(self.grid.low, "f4"), scale * np.array(self.grid.voxel, "f4")
        shape = np.round((self.grid.high - low) / size).astype(np.int32)
        coords, features, count = _voxelise()(self.points, low, size, shape)
        return coords[:count], features[:count], tuple(shape[::-1].tolist())


@cache
def _voxelise() -> Op:
    return kachel.load(Path(__file__).with_suffix(".tile"))


def read_sweep(path: Path) -> Sweep:
    """A `.bin` file of KITTI or nuScenes. It has no header, so its values must tell which.

    Read with the wrong number of columns, coordinates land among the intensities.
    """
    data = path.read_bytes()
    values = np.frombuffer(data, "<f4", len(data) // 4).astype(np.float32)
    if not data or (len(data) % 16 and len(data) % 20):
        raise ValueError(f"{path} must hold points of four or five f32s, not {len(data)} bytes")
    bytes_to_unit = np.array([1, 1, 1, 255], "f4")
    if len(data) % 20 == 0 and _are_bytes(values[4::5]) and _are_within(values[3::5], 255):
        return Sweep(values.reshape(-1, 5)[:, :4] / bytes_to_unit, NUSCENES)
    if len(data) % 16 == 0 and _are_within(values[3::4], 1):
        return Sweep(values.reshape(-1, 4), KITTI)
    if len(data) % 16 == 0 and _are_bytes(values[3::4]):
        return Sweep(values.reshape(-1, 4) / bytes_to_unit, KITTI)
    raise ValueError(
        f"{path} must hold points of four or five f32s: x, y, z and an intensity, as in KITTI, "
        "or those and a beam's number, as in nuScenes; its values fit neither"
    )


def _are_bytes(column: Array) -> bool:
    return bool(np.isin(column, range(256)).all())


def _are_within(column: Array, limit: int) -> bool:
    """From 0 to `limit`, or NaN for a missing return."""
    return not ((column < 0) | (column > limit)).any()


def synthetic_sweep(seed: int = 0) -> Sweep:
    """One turn of a 32-beam sensor, 1.8 m above a crossing with cars, people and buildings."""
    random = np.random.default_rng(seed)
    pitch, yaw = np.meshgrid(
        np.radians(np.linspace(-30.7, 10.7, 32)), np.linspace(0, 2 * np.pi, 900, endpoint=False)
    )
    rays = np.stack([np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch)], -1)
    rays = rays.reshape(-1, 3) + 1e-9
    distance = np.where(rays[:, 2] < 0, -1.8 / rays[:, 2], np.inf)
    for x, y, length, width, height in _street(random):
        low = np.array([x - length / 2, y - width / 2, -1.8])
        planes = low / rays, (low + np.array([length, width, height])) / rays
        enters, leaves = np.minimum(*planes).max(axis=1), np.maximum(*planes).min(axis=1)
        distance = np.where(
            (enters > 0) & (enters < leaves), np.minimum(distance, enters), distance
        )
    seen = distance < 70
    hits = rays[seen] * random.normal(distance[seen], 0.02)[:, None]
    return Sweep(np.column_stack([hits, random.random(len(hits))]).astype(np.float32), NUSCENES)


def _street(random: np.random.Generator) -> list[tuple[float, ...]]:
    """Upright boxes: the centre's x and y, then the three sizes."""
    boxes: list[tuple[float, ...]] = []
    for side in (-1, 1):
        for x in (-44, -30, -17, 17, 30, 44):
            boxes.append((x, side * random.uniform(20, 26), 11, 12, random.uniform(4, 12)))
            boxes.append((x + random.uniform(-4, 4), side * random.uniform(10, 13), 0.6, 0.6, 1.75))
        for x in range(-36, 37, 9):
            lane = random.choice([3.2, 7.0])
            if random.random() < 0.6:
                boxes.append((x + random.uniform(-1.5, 1.5), side * lane, 4.4, 1.8, 1.55))
    return boxes
