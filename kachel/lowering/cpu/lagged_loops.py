"""Vectorise a loop that reads its own target, where it reads far enough behind, or ahead."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.dependences import defined_in
from kachel.ir.kernel import (
    REGISTERS,
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Load,
    Schedule,
    Store,
    address,
    is_in_range,
    join,
    map_bodies,
    put,
    walk,
)
from kachel.ir.nodes import find, replaced, substitute
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.lowering.analysis.dependences import has_plain_body
from kachel.lowering.analysis.iteration_counts import trips

_VECTORS = 2
"""In a block. They are jammed into one, so that all its loads come before its store."""


def vectorise_lagged_loops(kernel: Kernel, hardware: Hardware) -> Kernel:
    """No iteration may read what an earlier one of its block wrote. A lag that is data is tested.

    Before:  for n in N: y[n] = f(y[n - lag], y[n + 1])
    After:   if lag >= 16: (for each whole block ns of 16: y[ns] = f(y[ns - lag], y[ns + 1]))
             for n in the rest: as before
    """

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, For) and (blocks := _in_blocks(statement, hardware)):
                yield from blocks
            else:
                yield statement if isinstance(statement, Generic) else map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


def is_lagged(loop: For, hardware: Hardware) -> bool:
    return bool(_in_blocks(loop, hardware))


def _in_blocks(loop: For, hardware: Hardware) -> Body | None:
    if not has_plain_body(loop):
        return None
    size = hardware.chooser.threshold("lagged_bytes", _VECTORS * hardware.vector.bytes)
    (*others, (store, around)), index = walk(loop.body), loop.index
    if not isinstance(store, Store) or any(isinstance(s, Store) and s.indices for s, _ in others):
        return None
    lanes = max(2, size // max(4, store.buffer.type.bytes))
    direction = affine(address(store), [index]).step(index)
    if direction not in (1, -1) or trips([index]) < 2 * lanes:
        return None
    tests = [e.conjuncts(outer.test) for outer in around if isinstance(outer, If)]
    may_skip = not all(isinstance(test, Check) for each in tests for test in each)
    is_apart = _is_apart(loop, store, direction, lanes)
    if is_apart is e.FALSE or may_skip:
        return None

    blocks = e.cond(is_apart, e.maximum(index.stop, 0) // lanes, e.ZERO)
    block, own = e.Index(f"{index.name}.block", blocks), e.Index(index.name, e.index(lanes))
    name = f"{store.buffer.label}_block.{index.name}"
    new = Load(Buffer(name, store.buffer.type, (own.stop,), level=REGISTERS), (own,))
    compute = replaced(loop.body, store, put(new, store.value))
    steps = compute, (store.but(value=new),)
    position = block * lanes + (own if direction > 0 else -own + (lanes - 1))
    vector = Generic((own,), (Kind.PARALLEL,), (), schedule=Schedule((lanes,), 0, lanes))
    group = join(vector.but(body=body) for body in substitute(steps, {index: position}))
    rest = e.Index(index.name, index.stop - blocks * lanes)
    left = For(rest, substitute(loop.body, {index: blocks * lanes + rest}))
    return For(block, (Alloc(new.buffer), *group)), left


def _is_apart(loop: For, store: Store, direction: int, lanes: int) -> e.Expr:
    """Whether each read is of an old value, or of one written at least `lanes` iterations ago."""
    varying, tests = {*defined_in(loop), store.buffer}, []
    for read in (each for each in find(loop, Load) if each.buffer is store.buffer):
        distance = (address(store) - address(read)) * direction
        is_safe = not find(distance, Check) and all(map(is_in_range, find(distance, Load)))
        if not (is_safe and distance.names.isdisjoint(varying)):
            return e.FALSE
        tests.append(e.negate(e.within(distance, e.ONE, e.index(lanes))))
    fixed = address(store) - loop.index * direction
    return e.all_of(tests) if tests and fixed.names.isdisjoint(varying) else e.FALSE
