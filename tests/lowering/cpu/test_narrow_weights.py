"""Narrow weights stay narrow, in any spelling, and sums of integers stay exact."""

import numpy as np
import pytest

from kachel import hardware
from kachel.ir.types import Type
from tests.fuzz.other_ways import CAN_EMULATE_ARM, on_emulated_arm
from tests.fuzz.plans import with_features
from tests.language.harness import assert_matches, compiled, fenced, integers, normal

HEAD = "op f(x: {}[M, 32 * G], w: u8[N, 16 * G], s: f32[N, G]) -> (y: f32[M, N]):\n    y[m, n] = "
LOW, HIGH = "(w[n, 16 * g + j] & 15) - 8", "(w[n, 16 * g + j] >> 4) - 8"
PAIR = f"x[m, 32 * g + 2 * j] * T({LOW}) + x[m, 32 * g + 2 * j + 1] * T({HIGH})"
NIBBLE = "(w[n, k // 2] >> 4 * (k % 2) & 15) - 8"
SPELLINGS = {
    "flat": f"sum(x[m, k] * s[n, k // 32] * f32({NIBBLE}) for k in 32 * G)",
    "nested": f"sum(s[n, g] * sum({PAIR.replace('T', 'f32')} for j in 16) for g in G)",
    "integers": f"sum(s[n, g] * f32(sum({PAIR.replace('T', 'int')} for j in 16)) for g in G)",
}


def layer(spelling, rows, machine="host"):
    """An op, its inputs with rows at each limit, and their product."""
    is_integer = spelling == "integers"
    op = compiled(HEAD.format("i8" if is_integer else "f32") + SPELLINGS[spelling], machine)
    x = integers(-128, 128, rows, 320, dtype="i1" if is_integer else "f4")
    w, s = integers(0, 256, 211, 160, dtype="u1"), normal(211, 10)
    x[0], w[0], w[-1] = -128, 255, 0
    levels = np.stack([w % 16, w // 16], -1).reshape(211, 320) - 8.0
    return op, {"x": fenced(x), "w": fenced(w), "s": s}, x @ (levels * s.repeat(32, 1)).T


@pytest.mark.parametrize(
    ("spelling", "rows"), [("flat", 1), ("flat", 9), ("nested", 2), ("integers", 3)]
)
def test_bound_weights_take_no_more_than_their_own_bytes(spelling, rows):
    op, inputs, expected = layer(spelling, rows)
    x, size = inputs.pop("x"), inputs["w"].nbytes + inputs["s"].nbytes
    assert_matches(op.bind(**inputs)(x), expected)
    last_panel = 32 * 320 * 4  # It may be kept unpacked.
    assert size <= op.bind(**inputs).plan(x).bound_bytes <= 1.25 * size + last_panel


def looked_up(table_type, buffer_type):
    op = compiled(f"""
    op f(x: f32[K], w: u8[N, K // 2]) -> (y: f32[N]):
        LEVELS: {table_type}[4] = [-3, 0, 1, 2]
        unpacked: {buffer_type}[N, K]
        unpacked[n, k] = {buffer_type}(LEVELS[w[n, k // 2] >> 4 * (k % 2) & 3])
        y[n] = sum(x[k] * f32(unpacked[n, k]) for k in K)
    """)
    return op, normal(512), integers(0, 256, 256, 256, dtype="u1")


@pytest.mark.parametrize("table_type", ["f32", "i8"])
def test_weights_that_a_statement_unpacks_are_not_stored(table_type):
    op, x, w = looked_up(table_type, "f32")
    layer = op.bind(w=w)
    assert layer.plan(x).bound_bytes == w.nbytes
    assert_matches(layer(x), op.reference(x, w))


@pytest.mark.parametrize("types", [("f32", "f32"), ("i8", "f32"), ("i8", "i32")])
def test_the_zeros_of_a_buffer_that_was_made_from_a_table_are_not_skipped(types):
    op, x, w = looked_up(*types)
    x[7] = np.nan
    assert np.isnan(op.bind(w=w)(x)).all()


def test_unbound_weights_are_read_where_they_are():
    op, inputs, expected = layer("flat", 1)
    assert_matches(op(**inputs), expected)
    assert op.plan(**inputs).workspace_bytes < 4096


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [
        (hardware.load("avx2"), "vpmaddubsw"),
        (with_features(hardware.load("avx2"), "avxvnni"), "vpdpbusd"),
    ],
)
def test_one_row_of_integers_uses_dot_products(machine, instruction):
    op, inputs, expected = layer("integers", 1, machine)
    assert_matches(op(**inputs), expected)
    assert instruction in op.ir(**inputs, stage="asm")


@pytest.mark.skipif(not CAN_EMULATE_ARM, reason="needs gcc for Arm and qemu-user")
@pytest.mark.parametrize(
    ("left", "right", "features", "instruction"),
    [
        ("i8", "i8", ["dotprod"], "sdot"),
        ("u8", "u8", ["dotprod"], "udot"),
        ("u8", "i8", ["dotprod"], "sdot"),
        ("i8", "u8", ["dotprod", "i8mm"], "usdot"),
        ("bf16", "bf16", ["bf16"], "bfdot"),
    ],
)
def test_the_dot_products_of_arm(left, right, features, instruction):
    result = Type(left).wide
    source = f"""
    op f(a: {left}[M, K], b: {right}[N, K]) -> (y: {result}[M, N]):
        y[m, n] = sum(a[m, k] * b[n, k] for k in K)
    """
    op = compiled(source, with_features(hardware.load("neon"), *features))
    a, b = (
        integers(-128, 128, n, 38).astype(Type(type).dtype) for n, type in ((9, left), (13, right))
    )
    y = np.zeros((9, 13), result.dtype)
    on_emulated_arm(op, {"a": a, "b": b}, (y,))
    np.testing.assert_array_equal(y, a.astype("f8") @ b.astype("f8").T)
    assert f"\t{instruction}" in op.ir(a, b, stage="asm")
