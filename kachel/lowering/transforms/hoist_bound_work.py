"""Hoist the work that depends on bound inputs alone out of the call."""

from __future__ import annotations

from kachel.ir.expr import ONE, ZERO
from kachel.ir.kernel import Alloc, Kernel, Load, Once, redirect, written
from kachel.ir.nodes import names_in
from kachel.ir.program import Statement
from kachel.lowering.analysis.constants import constant_buffers, is_constant, statements_and_groups


def hoist_bound_work(kernel: Kernel) -> Kernel:
    """Move that work to the front, into a region that runs before the first call.

    Before:  panels = pack(w);  y = x @ panels
    After:   once: (panels = pack(w));  y = x @ panels
    """
    constant = constant_buffers(kernel)
    once: list[Statement] = []
    rest: list[Statement] = []
    for item in statements_and_groups(kernel.body) if constant else ():
        (once if is_constant(item, constant) else rest).extend(item)
    if not written(once):
        return kernel
    kept = [s.buffer for s in once if isinstance(s, Alloc) and s.buffer in names_in(rest)]
    work = Once(tuple(s for s in once if not (isinstance(s, Alloc) and s.buffer in kept)))
    # A scalar lives in a register, so one that is kept between calls becomes an array.
    arrays = {buffer: buffer.but(shape=(ONE,)) for buffer in kept if not buffer.shape}
    moves = {old: lambda _, new=new: Load(new, (ZERO,)) for old, new in arrays.items()}
    allocs = [Alloc(arrays.get(buffer, buffer)) for buffer in kept]
    return kernel.with_body([*allocs, *redirect((work, *rest), moves)])
