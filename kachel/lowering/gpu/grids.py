"""The launches of a planned kernel: their grids, their memory, and the host's loops around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from kachel.hardware import Gpu, Hardware
from kachel.ir import bounds
from kachel.ir.expr import FALSE, TRUE, Expr, Index, cond, index, minimum, negate
from kachel.ir.kernel import Alloc, Generic, Kernel, Load, redirect, strides_of, walk
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, If, Parallel
from kachel.lowering.analysis.iteration_counts import size_of
from kachel.lowering.codegen.tails import when
from kachel.lowering.gpu.axes import points_of, values_at
from kachel.lowering.gpu.barriers import Round
from kachel.lowering.gpu.cost import resident_blocks
from kachel.lowering.gpu.formulas import is_formula
from kachel.lowering.gpu.placement import shared_bytes
from kachel.lowering.transforms.placement import MAIN_MEMORY

MAX_THREADS = 2**31 - 1
"""In one launch. A thread's number ranks its fault, and has half a word for that."""
_MIN_WORKSPACE = 512 << 20
"""Fewer blocks run if their buffers would take more than this, and more than the arguments."""


@dataclass(frozen=True)
class Launch:
    block: Index
    thread: Index
    loops: tuple[Index, ...]
    """The variables of the host's loops around it."""
    shared: dict[str, int]
    """The offset of each buffer in shared memory."""
    shared_bytes: int
    workspace: tuple[Buffer, ...]
    """With a part for each block."""
    line: int
    body: Body
    """That of one block."""


@dataclass(frozen=True)
class Repeat:
    """A loop on the host."""

    index: Index
    steps: tuple[Launch | Repeat, ...]


Steps = tuple[Launch | Repeat, ...]


def launches_in(steps: Steps) -> Iterator[Launch]:
    for step in steps:
        yield from launches_in(step.steps) if isinstance(step, Repeat) else (step,)


def global_buffers(kernel: Kernel, steps: Steps) -> list[Buffer]:
    """All that a call allocates."""
    outside = (
        statement.buffer
        for statement, around in walk(kernel.body)
        if isinstance(statement, Alloc) and not any(isinstance(s, Parallel) for s in around)
    )
    return [*outside, *(buffer for launch in launches_in(steps) for buffer in launch.workspace)]


def steps_of(kernel: Kernel, gpu: Gpu, hardware: Hardware) -> Steps:
    """A block takes several tasks if there could be more of them than blocks."""

    workspace = max(_MIN_WORKSPACE, sum(map(size_of, kernel.arguments)))

    def block(body: Body, test: Expr, host: tuple[Index, ...]) -> Iterator[Launch | Repeat]:
        for statement in body:
            match statement:
                case Parallel():
                    yield _launch(statement, test, host, workspace, gpu, hardware)
                case For(loop, inner):
                    yield Repeat(loop, tuple(block(inner, test, (*host, loop))))
                case If(holds, then, otherwise):
                    for arm, taken in (then, holds), (otherwise, negate(holds)):
                        yield from block(arm, cond(test, taken, FALSE), host)

    return tuple(block(kernel.body, TRUE, ()))


def _launch(
    loop: Parallel, test: Expr, host: tuple[Index, ...], room: int, gpu: Gpu, hardware: Hardware
) -> Launch:
    level, buffers = hardware.levels[0], [alloc.buffer for alloc in find(loop.body, Alloc)]
    offsets, top = {}, 0
    for buffer in (buffer for buffer in buffers if buffer.level == level.name):
        offsets[buffer.name], top = top, top + shared_bytes(buffer, level)
    spilled = [buffer for buffer in buffers if buffer.level == MAIN_MEMORY]
    thread = Index("thread.gpu", index(gpu.block if find(loop.body, Generic) else 1))

    tasks, most = points_of(loop.indices), MAX_THREADS // gpu.block
    is_known = is_formula(tasks, host)
    if spilled or not is_known:
        most = hardware.cores * resident_blocks(top, gpu, hardware)
    private = {alloc.buffer for alloc in find(find(loop.body, Generic), Alloc)}
    needed = sum(size_of(b) * (gpu.block if b in private else 1) for b in spilled)
    most = max(1, min(most, room // needed)) if needed else most
    block = Index("block.gpu", minimum(tasks, most) if is_known else index(most))
    turn = Index("turn.gpu", tasks - block, index(most))
    is_single = is_known and bounds.at_most(tasks, index(most))
    body = substitute(loop.body, values_at(block if is_single else block + turn, loop.indices))

    count = block.stop if is_formula(block.stop) else index(most)
    moves: dict[Buffer, Callable[[tuple[Expr, ...]], Load]] = {}
    workspace = []
    for buffer in spilled:
        last = (thread,) if buffer in private else ()
        whole = buffer.but(shape=(count, *buffer.shape, *(t.stop for t in last)), strides=())
        workspace.append(whole.but(strides=strides_of(whole)))
        moves[buffer] = partial(_element, workspace[-1], block, last)
    renamed: dict[Node, Node] = {
        Alloc(a): Alloc(b) for a, b in zip(spilled, workspace, strict=True)
    }
    body = rewrite(redirect(body, moves), renamed.get)
    body = when(test, body if is_single else (Round(turn, body),))
    return Launch(block, thread, host, offsets, top, tuple(workspace), loop.line, body)


def _element(buffer: Buffer, block: Index, last: tuple[Index, ...], at: tuple[Expr, ...]) -> Load:
    return Load(buffer, (block, *at, *last))
