"""Keep a statement that follows a fault from updating the caller's arrays.

Code carries on after a fault, which is harmless while it writes only outputs and buffers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

from kachel.ir.expr import Index
from kachel.ir.kernel import Check, Kernel, Poll, groups, map_bodies, written
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Buffer, For, If, Statement


def stop_after_faults(kernel: Kernel, updated: Collection[Buffer]) -> Kernel:
    """A poll that counts no work only looks for a fault. Threaded loops and groups get none.

    Before:  cache[length, d] = row[d];  length += 1
    After:   cache[length, d] = row[d];  poll(0);  length += 1
    """
    names = {buffer.name for buffer in updated}

    def block(body: Body, may_have_failed: bool) -> Iterator[Statement]:
        for item in groups(body):
            part = item if isinstance(item, tuple) else (item,)
            is_update = any(buffer.name in names for buffer in written(part))
            if is_update and may_have_failed:
                yield Poll(0)
            has_checks = _has_checks(part)
            may_have_failed = has_checks or (may_have_failed and not is_update)
            if is_update and has_checks and isinstance(item, For | If):
                # The test or the bound may have failed, or else an earlier iteration.
                yield map_bodies(item, partial(block, may_have_failed=True))
            else:
                yield from part

    return kernel.with_body(block(kernel.body, may_have_failed=False))


def _has_checks(body: Body) -> bool:
    stops = [name.stop for name in names_in(body) if isinstance(name, Index)]
    return bool(find([body, stops], Check))
