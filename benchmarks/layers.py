"""The convolution layers that are measured. Each has a bias."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Layer:
    source: str
    x: tuple[int, ...]
    """[N, C, *spatial]."""
    outputs: int
    kernel: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def weight(self) -> tuple[int, ...]:
        return (self.outputs, self.x[1] // self.groups, *[self.kernel] * self.rank)

    @property
    def padding(self) -> int:
        """Odd kernels are centred. Even ones cut the input into patches."""
        return self.dilation * (self.kernel // 2) if self.kernel % 2 else 0

    def __str__(self) -> str:
        words = [self.source, "x".join(map(str, self.x)), f"o{self.outputs}", f"k{self.kernel}"]
        options = {"s": self.stride, "g": self.groups, "d": self.dilation}
        return " ".join([*words, *(f"{key}{value}" for key, value in options.items() if value > 1)])


CORE = [
    Layer("dense", (1, 64, 56, 56), 64, 3),
    Layer("dense", (8, 256, 14, 14), 256, 3),
    Layer("dense", (1, 128, 128, 128), 128, 3),
    Layer("3-D", (1, 32, 32, 64, 64), 32, 3),
    Layer("1-D", (1, 384, 3000), 384, 3),
    Layer("pointwise", (8, 256, 56, 56), 64, 1),
    Layer("strided", (8, 128, 56, 56), 128, 3, stride=2),
    Layer("stem", (1, 3, 224, 224), 64, 7, stride=2),
    Layer("depthwise", (8, 144, 56, 56), 144, 3, groups=144),
    Layer("depthwise", (8, 96, 56, 56), 96, 7, groups=96),
    Layer("grouped", (8, 128, 56, 56), 128, 3, groups=32),
]

_SINGLE_IMAGES = [
    Layer("resnet", (1, 64, 56, 56), 256, 1),
    Layer("resnet", (1, 128, 28, 28), 128, 3),
    Layer("resnet", (1, 512, 28, 28), 1024, 1, stride=2),
    Layer("resnet", (1, 256, 14, 14), 512, 3, stride=2),
    Layer("resnet", (1, 512, 7, 7), 512, 3),
    Layer("resnet", (1, 2048, 7, 7), 512, 1),
    Layer("resnet", (1, 256, 33, 33), 256, 3, dilation=2),
    Layer("mobilenet", (1, 3, 224, 224), 32, 3, stride=2),
    Layer("mobilenet", (1, 96, 112, 112), 96, 3, stride=2, groups=96),
    Layer("mobilenet", (1, 24, 56, 56), 144, 1),
    Layer("mobilenet", (1, 120, 28, 28), 120, 5, groups=120),
    Layer("mobilenet", (1, 960, 7, 7), 960, 3, groups=960),
    Layer("mobilenet", (1, 960, 7, 7), 160, 1),
    Layer("convnext", (1, 3, 224, 224), 96, 4, stride=4),
    Layer("convnext", (1, 96, 56, 56), 192, 2, stride=2),
    Layer("convnext", (1, 384, 14, 14), 384, 7, groups=384),
    Layer("convnext", (1, 384, 14, 14), 1536, 1),
    Layer("yolo", (1, 16, 320, 320), 32, 3, stride=2),
    Layer("yolo", (1, 32, 80, 80), 32, 3),
    Layer("yolo", (1, 256, 19, 19), 512, 3),
    Layer("yolo", (1, 256, 52, 52), 255, 1),
    Layer("unet3d", (1, 1, 32, 64, 64), 32, 3),
    Layer("unet3d", (1, 32, 32, 32, 32), 64, 3, stride=2),
    Layer("unet3d", (1, 128, 8, 16, 16), 128, 3),
    Layer("unet3d", (1, 32, 32, 64, 64), 3, 1),
    Layer("odd", (1, 37, 45, 61), 53, 3),
    Layer("odd", (1, 19, 75, 75), 45, 5, stride=2),
    Layer("odd", (1, 58, 27, 29), 58, 3, groups=58),
    Layer("odd", (1, 30, 11, 21, 19), 30, 3),
]

BIRDS_EYE = [
    Layer("pillars", (1, 64, 248, 216), 64, 3),
    Layer("pillars", (1, 64, 496, 432), 64, 3, stride=2),
    Layer("voxels", (1, 256, 100, 88), 128, 3),
    Layer("voxels", (1, 32, 10, 100, 88), 32, 3),
]

NETWORKS = [replace(layer, x=(batch, *layer.x[1:])) for layer in _SINGLE_IMAGES for batch in (1, 8)]
