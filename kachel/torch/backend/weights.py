"""Notices when a weight changes, so that its packed copies can be kept until then.

A tensor's version counter misses writes through `.data`. So a weight's storage is marked as copy on
write instead. Any write clears the mark, and copies nothing, as no other storage shares the memory.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kachel.runtime.memory import Array

_is_marked = torch._C._is_cow_tensor
_MAPS = Path("/proc/self/maps")


@dataclass
class Packing:
    """What all of a region's kernels have made of their weights. A call holds it while it runs."""

    arrays: list[Array]
    addresses: list[int]


@dataclass
class Version:
    """A storage between two writes. The first of several keeps what is made of them all."""

    number: int
    packed: dict[Hashable, tuple[list[int], Array]] = field(default_factory=dict)
    """By a kernel and its weights' addresses: their versions, and what it has made of them."""
    packings: WeakKeyDictionary[object, Packing] = field(default_factory=WeakKeyDictionary)


_versions: WeakKeyDictionary[torch.UntypedStorage, Version] = WeakKeyDictionary()
_numbers = count(1)
_latest = 0


def state(weights: Sequence[Tensor]) -> int | None:
    """Equal for two calls only if none of these was written between them. None if one was."""
    return _latest if all(map(_is_marked, weights)) else None


def versions_of(weights: Sequence[Tensor]) -> list[Version | None]:
    """None for one that could change unseen, as through NumPy or in another process.

    One that lies in a mapped file is moved into memory of its own.
    """
    checkpoints: list[range] | None = None
    for weight in weights:
        if not (storage := weight.untyped_storage()).resizable():
            checkpoints = _private_file_maps() if checkpoints is None else checkpoints
            if any(storage.data_ptr() in mapped for mapped in checkpoints):
                storage._swap_data_ptr_(storage.clone())
    return [_version(weight) for weight in weights]


def _private_file_maps() -> list[range]:
    """Where `safetensors` leaves a checkpoint's weights. They cannot be marked there."""
    lines = [line.split() for line in _MAPS.read_bytes().splitlines()] if _MAPS.exists() else []
    spans = [span for span, mode, _, _, inode, *_ in lines if mode == b"rw-p" and inode != b"0"]
    return [range(*(int(end, 16) for end in span.split(b"-"))) for span in spans]


def _version(weight: Tensor) -> Version | None:
    global _latest  # noqa: PLW0603
    storage = weight.untyped_storage()
    # `Tensor.numpy` makes a storage fixed in size, and its array holds one more reference to it.
    has_array = not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > 2
    if has_array or storage.is_shared():
        return None
    if not (_is_marked(weight) and storage in _versions):
        try:
            torch._lazy_clone(weight.detach())
        except RuntimeError:  # Its allocator is not PyTorch's own.
            return None
        _latest = next(_numbers)
        _versions[storage] = Version(_latest)
    return _versions[storage]
