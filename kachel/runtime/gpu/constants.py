"""Copies on the GPU of arrays that never change, such as bound inputs. Replays share them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from kachel.runtime.gpu.arrays import Place
from kachel.runtime.gpu.loader import Gpu
from kachel.runtime.memory import Array


class Copy:
    """It keeps the bytes on the host alive, so that no others get their address."""

    def __init__(self, data: Array, place: Place, gpu: Gpu) -> None:
        self.data, (self.owner, self.address) = data, place.allocate(data.size)
        gpu.upload(self.address, data)


_copies: WeakValueDictionary[tuple[Any, ...], Copy] = WeakValueDictionary()
_captured: set[Copy] = set()


def copy_on(data: Array, place: Place, gpu: Gpu) -> Copy:
    key = data.ctypes.data, data.size, place, place.stream()
    if (copy := _copies.get(key)) is None:
        copy = _copies[key] = Copy(data, place, gpu)
    keep_if_captured([copy], gpu)
    return copy


def keep_if_captured(copies: Sequence[Copy], gpu: Gpu) -> None:
    """A CUDA graph may read them at any later time."""
    if copies and gpu.is_capturing():
        _captured.update(copies)
