"""Calls that leave the caller's `inout` arrays alone, for checking and timing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kachel.dsl.printing import silenced
from kachel.runtime.call.caller import Caller
from kachel.runtime.call.results import as_tuple
from kachel.runtime.memory import Array
from kachel.runtime.strides import copy_with_strides
from kachel.runtime.tensors.views import Args, Kwargs, is_on_gpu
from kachel.runtime.timing import Timing, measure


class Trial:
    """The arguments of a call, with a copy in the place of each `inout` array."""

    def __init__(self, caller: Caller, args: Args, kwargs: Kwargs) -> None:
        fetched = {id(x): np.asarray(x) for x in caller.updated(args, kwargs) if is_on_gpu(x)}
        args, kwargs = _replaced(args, kwargs, fetched)
        self.call, _ = caller.checked(args, kwargs)
        """It has the caller's own arrays, which nothing may write to."""
        named = caller.named(args, kwargs)
        self._originals = [named[buffer.name] for buffer in self.call.program.updated]
        self._copies = list(map(copy_with_strides, self._originals))
        copies = dict(zip(map(id, self._originals), self._copies, strict=True))
        self._args, self._kwargs = _replaced(args, kwargs, copies)

    def results(self, op: Callable[..., Any]) -> list[Array]:
        """The outputs of one call, and then the arrays that it has updated."""
        self._reset()
        return [*map(np.asarray, as_tuple(op(*self._args, **self._kwargs))), *self._copies]

    @silenced()
    def measure(self, op: Callable[..., Any], seconds: float) -> Timing:
        """Each call starts from the caller's values. Restoring them is not timed."""
        call = partial(op, *self._args, **self._kwargs)
        return measure(call, seconds, self._reset if self._copies else None)

    def _reset(self) -> None:
        for copy, original in zip(self._copies, self._originals, strict=True):
            copy[...] = original


def _replaced(args: Args, kwargs: Kwargs, by_id: dict[int, Array]) -> tuple[Args, Kwargs]:
    named = {name: by_id.get(id(value), value) for name, value in kwargs.items()}
    return tuple([by_id.get(id(value), value) for value in args]), named
