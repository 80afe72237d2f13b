"""The fast call path repeats a call only when nothing that the checks read has changed."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kachel
from kachel.ir.types import Type
from kachel.runtime.call import abi, caller, dispatcher, host, recorder

A, B = np.arange(8, dtype=np.float32), np.arange(8, dtype=np.float32) * 10


def fingerprint(*args, **kwargs):
    return dispatcher.shared_dispatcher().fingerprint(*args, **kwargs)


def test_calls_that_differ_have_different_fingerprints():
    frozen = A.copy()
    frozen.flags.writeable = False
    unaligned = np.zeros(33, np.uint8)[1:].view(np.float32)
    values = [
        *(A, A[:7], np.zeros(16, "f4")[::2], A.reshape(1, 8), A.view("i4"), frozen, unaligned),
        *(A.view(A.dtype.newbyteorder()), np.zeros(8, "f2"), np.zeros(8, Type.BF16.dtype)),
        *(0, 1, -1, 0.0, -0.0, 1.0, True, False, None, "k", (), (1,), ((1,), 2), ((1, 2),)),
        *(np.float32(1), np.float32(2), np.float64(1), np.int32(1), np.int64(1), np.int64(2)),
    ]
    keys = [fingerprint(value) for value in values] + [fingerprint(k=value) for value in values]
    keys += [fingerprint(), fingerprint(j=1), fingerprint("k", 1)]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert fingerprint(A, k=1000 + len(A)) == fingerprint(B, k=1008)


def test_unusual_arguments_have_no_fingerprint():
    nested = ()
    for _ in range(1000):
        nested = (nested,)
    many_axes = (np.zeros([1] * 64),) * 4
    for value in ([1], 2**64, A.view(np.recarray), object(), nested, (1,) * 1000, many_axes):
        assert fingerprint(value) is None
        assert fingerprint(A, k=value) is None


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda op, a, b: op(a, b), A + B),
        (lambda op, a, b: op(b=b, scale=2.0, a=a), A + 2 * B),
        (lambda op, a, b: op(a, b, shift=np.int64(3), scale=np.float64(-1)), A - B + 3),
        (lambda op, a, b: op(a, out=np.empty_like(a), b=b, scale=3), A + 3 * B),
        (lambda op, a, b: op(a, b, out=None), A + B),
    ],
)
def test_a_repeated_call_is_not_checked_again(add, slow_calls, call, expected):
    op = add.bind()
    call(op, A, A)
    assert_array_equal(call(op, A, B), expected)
    assert slow_calls == ["add"]


def test_bound_ops_and_dynamic_sizes_are_repeated_too(add, slow_calls):
    bound, unbound = add.bind(a=A), add.bind()
    for _ in range(3):
        assert_array_equal(bound(B), A + B)
        for size in (3, 5):
            assert_array_equal(unbound(A[:size], B[:size]), (A + B)[:size])
    assert len(slow_calls) == 3


def test_new_sizes_and_numbers_need_few_checks_and_give_the_same_bits(monkeypatch, rng):
    op = kachel.compile(
        "op cut(x: f32[N + 1, 2], a: f32, *, ends: int[2], scale: float = 1, flip: bool = False)"
        " -> (y: f32[N - ends[0] - ends[1]], total: f32):\n"
        "    dynamic N, ends\n"
        "    require ends[0] < 8, 'too much'\n"
        "    y[i] = x[i + ends[0], 1 if flip else 0] * scale + a\n"
        "    total = sum(x[i, 0] for i in N)\n"
    )
    x, y = rng.standard_normal((99, 3), np.float32)[:, :2], np.empty(99, np.float32)

    def call(op, n, start=2, spare=0):
        out = y[: n - start - 4 + spare], None
        result = op(x[:n], n / 2, ends=(start, np.int64(3)), out=out, scale=n / 8)
        return result.y.tobytes(), result.total

    cases = [(20, 2), (31, 3), (99, 7), (47, 2)]
    expected = [call(op.bind(), *case) for case in cases]
    checks, check = [], caller.Caller.checked
    monkeypatch.setattr(caller.Caller, "checked", lambda *x: checks.append(x) or check(*x))
    assert [call(op, *case) for case in cases] == expected
    assert len(checks) == 2
    with pytest.raises(ValueError, match="too much"):
        call(op, 50, start=8)
    with pytest.raises(ValueError, match=r"must have shape \(44,\)"):
        call(op, 50, spare=1)
    with pytest.raises(ValueError, match="axis 1 of x must be 2"):
        op(x[:50, :1], 1.0, ends=(2, np.int64(3)), out=(y[:44], None), scale=1.0)


def test_new_sizes_still_meet_faults_overlaps_and_arrays_to_copy(add, gather):
    rows = np.arange(7)
    gather(A, rows[:3])
    with pytest.raises(IndexError, match=r"index 5 is out of range\(0, 5\)"):
        gather(A[:5], rows)
    assert_array_equal(gather(A[5::-1], rows[:4]), [5, 4, 3, 2])
    x = np.ones(9, np.float32)
    add(x[:2], x[:2], out=x[3:5])
    with pytest.raises(ValueError, match="overlaps a"):
        add(x[:4], x[:4], out=x[3:7])
    with pytest.raises(ValueError, match="may overlap itself"):
        add(x[:4], x[:4], out=np.lib.stride_tricks.as_strided(x[8:], (4,), (0,)))


def test_attributes_that_can_change_unseen_are_read_each_time(add):
    scale = np.array(1.0)
    for value in (1, 2):
        scale[...] = value
        assert_array_equal(add(A, B, scale=scale), A + value * B)


def test_a_fault_in_a_repeated_call_is_raised(gather):
    rows = np.array([0, 1, 2])
    assert_array_equal(gather(A, rows), A[:3])
    with pytest.raises(IndexError, match="index 8"):
        gather(A, rows + 6)


def test_calls_leak_nothing(add, stats, gather):
    out, rows = np.empty_like(A), np.array([0, 1, 2])

    def calls(count):
        for _ in range(count):
            add(A, B, scale=0.5)
            add(A, B, out=out)
            stats(A)
        gather(A, rows)
        with pytest.raises(IndexError):
            gather(A, rows + 6)
        gc.collect()
        watched = (A, B, out, None, *add._caller.records.exact.values())
        return np.array([sys.getallocatedblocks(), *map(sys.getrefcount, watched)])

    calls(10)
    before = calls(10)
    blocks, *references = calls(20_000) - before
    assert blocks < 100
    assert max(map(abs, references)) < 100


def test_records_are_bounded_and_may_be_dropped_during_a_call(add, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_REPLAYS", 4)
    op, x = add.bind(), np.ones(20_000, np.float32)

    def work(number):
        return all(
            op(x, x, scale=float(number + n // 3))[-1] == 1 + number + n // 3 for n in range(90)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))
    assert len(op._caller.records.exact) <= 8


def test_other_object_layouts_leave_the_slow_path(add, slow_calls, monkeypatch):
    assert abi.offsets_hold()
    monkeypatch.setattr(abi, "TYPE", 0)
    monkeypatch.setattr(host, "shared_dispatcher", dispatcher.shared_dispatcher.__wrapped__)
    op = kachel.Op(add.definition)
    for _ in range(2):
        assert_array_equal(op(A, B), A + B)
    assert len(slow_calls) == 2
