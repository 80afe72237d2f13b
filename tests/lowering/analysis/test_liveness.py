from kachel.ir.expr import ONE, ZERO, Index, index
from kachel.ir.kernel import Alloc, Load, Store
from kachel.ir.program import Buffer, For, Parallel
from kachel.ir.types import Type
from kachel.lowering.analysis.liveness import live_declarations, live_ranges, use_counts

A, B, C = (Buffer(name, Type.INDEX, (index(4),)) for name in "abc")
SCALAR, LOOP = Buffer("s", Type.INDEX, ()), Index("i", index(4))


def copy(target, source):
    return Store(target, (ZERO,), Load(source, (ONE,)))


def test_a_declaration_lasts_to_the_end_of_its_block():
    body = Alloc(A), Alloc(SCALAR), Parallel((LOOP,), (Alloc(B),)), Alloc(C)
    stacks = list(live_declarations(body))
    assert [[each.buffer for each in live] for live in stacks] == [[A], [A, B], [A, C]]
    assert [live[-1].is_in(Parallel) for live in stacks] == [False, True, False]


def test_a_live_range_ends_at_the_last_use():
    body = Alloc(A), Alloc(B), Alloc(C), copy(B, A), For(LOOP, (copy(C, B),))
    a, b, c = live_ranges(body)
    assert (a.overlaps(b), b.overlaps(c), a.overlaps(c)) == (True, True, False)
    assert [use_counts(body)[buffer] for buffer in (A, B, C)] == [1, 2, 1]
