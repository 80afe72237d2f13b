"""The dispatcher's test of whether two arrays share a byte. Neither has a negative stride.

Count one array's bytes up from its first and the other's down from its last. They meet if

    sum(stride * k for each axis of both, with 0 <= k < extent) == other's last - one's first

where the bytes of an element are one more axis. A depth-first search, longest stride first, decides
that in a few steps for slices of one array. If it takes more, NumPy is asked.
"""

from __future__ import annotations

from kachel.runtime.call.abi import MAX_RANK, ArrayField
from kachel.runtime.jit.builder import I64, Operand
from kachel.runtime.jit.interrupts import SignalBuilder

_MAX_STEPS = 32
_COUNT, _STEPS, _FIRST = range(3)
"""The words of a list of axes: its length, the steps taken, then each stride and last position."""


class OverlapBuilder(SignalBuilder):
    def array_end(self, array: I64, item_bytes: I64, scratch: I64) -> I64:
        """The address after the last byte of an array that is not empty."""
        scratch[0] = array.field(ArrayField.DATA) + item_bytes
        shape, strides = array.field(ArrayField.SHAPE), array.field(ArrayField.STRIDES)
        with self.loop(array.field(ArrayField.RANK, 32)) as axis:
            scratch[0] += strides[axis] * (shape[axis] - 1)
        return scratch[0]

    def define_overlaps(self) -> None:
        """`distance` is from the first byte of `one` to the last of `other`."""
        self._define_reaches()
        with self.function("overlaps", 4) as (one, other, item_bytes, distance):
            axes, pair = self.stack(_FIRST + 2 * (2 * MAX_RANK + 1)), self.stack(2)
            axes[_COUNT] = axes[_STEPS] = 0

            def add_axis(stride: Operand, last: I64) -> None:
                at = axes[_COUNT] * 2 + _FIRST
                axes[at], axes[at + 1], axes[_COUNT] = stride, last, axes[_COUNT] + 1

            add_axis(1, item_bytes - 2)  # `item_bytes` is that of both arrays together.
            pair[0], pair[1] = one, other
            with self.loop(2) as side, self.loop(pair[side].field(ArrayField.RANK, 32)) as axis:
                array = pair[side]
                last = array.field(ArrayField.SHAPE)[axis] - 1
                with self.when(last):
                    add_axis(array.field(ArrayField.STRIDES)[axis], last)
            found = self.call("reaches", axes, 2**63 - 1, distance)
            with self.when(axes[_STEPS] < _MAX_STEPS):
                self.ret(found)
            answer = self.python("PyObject_Vectorcall", self.external("may_overlap"), pair, 2, 0)
            self.python("Py_DecRef", answer)
            self.ret(answer.equals(self.external("False")).equals(0))

    def _define_reaches(self) -> None:
        """Whether the axes with strides under `above` can move by `distance`. 1 if it gives up."""
        with self.function("reaches", 3) as (axes, above, distance):
            stride, last, rest = self.stack(1), self.stack(1), self.stack(1)
            stride[0] = last[0] = rest[0] = 0
            axes[_STEPS] += 1
            with self.when(distance.equals(0) | (axes[_STEPS] > _MAX_STEPS)):
                self.ret(1)
            with self.loop(axes[_COUNT]) as number:
                step, end = axes[number * 2 + _FIRST], axes[number * 2 + _FIRST + 1]
                with self.when(step < above):
                    rest[0] += step * end
                    with self.when(step > stride[0]):
                        stride[0], last[0] = step, 0
                    with self.when(step.equals(stride[0])):
                        last[0] += end
            with self.when(distance > rest[0]):
                self.ret(0)
            rest[0] -= stride[0] * last[0]
            with self.when(distance // stride[0] < last[0]):
                last[0] = distance // stride[0]
            with self.loop(last[0] + 1) as fewer:
                left = distance - stride[0] * (last[0] - fewer)
                with self.when(left > rest[0]):
                    self.ret(0)
                with self.when(self.call("reaches", axes, stride[0], left)):
                    self.ret(1)
            self.ret(0)
