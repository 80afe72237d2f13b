"""The launches of a planned kernel: their grids, their memory, and the host's loops around them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from kachel.hardware import Gpu, Hardware
from kachel.ir import bounds
from kachel.ir.expr import FALSE, TRUE, Expr, Index, cond, index, minimum, negate
from kachel.ir.kernel import Alloc, Generic, Kernel, Load, redirect, strides_of, walk
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.iteration_counts import size_of
from kachel.lowering.analysis.workspace import workers_within_budget
from kachel.lowering.codegen.tails import when
from kachel.lowering.gpu.axes import points_of, values_at
from kachel.lowering.gpu.cost import resident_blocks
from kachel.lowering.gpu.cost_record import COSTS
from kachel.lowering.gpu.formulas import is_formula
from kachel.lowering.gpu.placement import shared_bytes
from kachel.lowering.transforms.placement import MAIN_MEMORY

MAX_THREADS = 2**31 - 1
"""In one launch. A thread's number ranks its fault, and has half a word for that."""


class Launch(Parallel):
    """Its indices are the block and the thread. Its body starts as the work of a whole block."""

    loops: tuple[Index, ...] = ()
    """The variables of the host's loops around it."""
    shared: tuple[tuple[str, int], ...] = ()
    """The name and the offset of each buffer in shared memory."""
    shared_bytes: int = 0
    min_resident: int = 1
    """The blocks that must fit one multiprocessor, which limits a thread's registers."""


class GridStrideLoop(For):
    """A loop over the tasks of one block. They share nothing but the block's own buffers."""


def launches_in(kernel: Kernel) -> list[Launch]:
    return [statement for statement, _ in walk(kernel.body) if isinstance(statement, Launch)]


def in_each_launch(kernel: Kernel, run: Callable[[Launch], Body]) -> Kernel:
    """Run a pass that gives one launch a new body."""
    done: dict[Node, Node] = {each: each.but(body=run(each)) for each in launches_in(kernel)}
    return kernel.with_body(rewrite(kernel.body, done.get))


def global_buffers(kernel: Kernel) -> list[Buffer]:
    """All that a call allocates."""
    buffers = (alloc.buffer for alloc in find(kernel.body, Alloc))
    return [buffer for buffer in buffers if buffer.level == MAIN_MEMORY]


def map_to_grid(kernel: Kernel, gpu: Gpu, hardware: Hardware) -> Kernel:
    """A block takes several tasks if there could be more of them than blocks.

    Before:  if test: parallel i in M, j in N: ...
    After:   parallel block in M * N, thread in 256: if test: ... block // N ... block % N ...
    """

    def block(body: Body, test: Expr, host: tuple[Index, ...]) -> Iterator[Statement]:
        for statement in body:
            match statement:
                case Alloc():
                    yield statement
                case Parallel():
                    yield _launch(statement, test, host, kernel, gpu, hardware)
                case For(loop, inner):
                    yield For(loop, tuple(block(inner, test, (*host, loop))))
                case If(holds, then, otherwise):
                    for arm, taken in (then, holds), (otherwise, negate(holds)):
                        yield from block(arm, cond(test, taken, FALSE), host)

    return kernel.with_body(block(kernel.body, TRUE, ()))


def _launch(
    loop: Parallel,
    test: Expr,
    host: tuple[Index, ...],
    kernel: Kernel,
    gpu: Gpu,
    hardware: Hardware,
) -> Launch:
    level, buffers = hardware.levels[0], [alloc.buffer for alloc in find(loop.body, Alloc)]
    offsets, top = {}, 0
    for buffer in (buffer for buffer in buffers if buffer.level == level.name):
        offsets[buffer.name], top = top, top + shared_bytes(buffer, level)
    spilled = [buffer for buffer in buffers if buffer.level == MAIN_MEMORY]
    generics = find(loop.body, Generic)
    thread = Index("thread.gpu", index(gpu.block if generics else 1))

    tasks, most = points_of(loop.indices), MAX_THREADS // gpu.block
    is_known = is_formula(tasks, host)
    if spilled or not is_known:
        most = hardware.cores * resident_blocks(top, gpu, hardware)
    private = {alloc.buffer for alloc in find(generics, Alloc)}
    needed = sum(size_of(b) * (gpu.block if b in private else 1) for b in spilled)
    most = workers_within_budget(kernel, most, needed)
    block = Index("block.gpu", minimum(tasks, most) if is_known else index(most))
    turn = Index("turn.gpu", tasks - block, index(most))
    is_single = is_known and bounds.at_most(tasks, index(most))
    body = substitute(loop.body, values_at(block if is_single else block + turn, loop.indices))

    count = block.stop if is_formula(block.stop) else index(most)
    moves: dict[Buffer, Callable[[tuple[Expr, ...]], Load]] = {}
    allocs: dict[Node, Node] = {}
    for buffer in spilled:  # One array has a part for each block, or for each thread.
        last = (thread,) if buffer in private else ()
        whole = buffer.but(shape=(count, *buffer.shape, *(t.stop for t in last)), strides=())
        whole = whole.but(strides=strides_of(whole))
        moves[buffer], allocs[Alloc(buffer)] = partial(_element, whole, block, last), Alloc(whole)
    body = rewrite(redirect(body, moves), allocs.get)
    body = when(test, body if is_single else (GridStrideLoop(turn, body),))
    tile = max((math.prod(g.schedule.steps) for g in generics if g.schedule), default=1)
    resident = 2 if tile >= COSTS.large_register_tile else 1
    return Launch((block, thread), body, (), loop.line, host, tuple(offsets.items()), top, resident)


def _element(buffer: Buffer, block: Index, last: tuple[Index, ...], at: tuple[Expr, ...]) -> Load:
    return Load(buffer, (block, *at, *last))
