"""Local buffers are stored in as few bits as their values need."""

import re

import numpy as np

from tests.language.harness import compiled, expect


def test_a_buffer_has_the_least_type_that_holds_what_is_used_of_it():
    op = compiled("""
        op mix(x: u8[N]) -> (y: i64[N]):
            half[i] = x[i] >> 1
            centred[i] = x[i] * 3 - 400
            hashed[i] = x[i] * 0x9e3779b9
            large[i] = x[i] << 30
            y[i] = half[i] + (centred[i + 1] ?? (1 << 40)) + u32(hashed[i]) + large[i]
    """)
    x = np.uint8([0, 1, 128, 255])
    wide = np.int64(x)
    centred = np.append(wide[1:] * 3 - 400, 1 << 40)
    expect(op, (x,), wide // 2 + centred + wide * 0x9E3779B9 % 2**32 + (wide << 30))
    buffers = re.findall(r"%([a-z]+) = .*tile.buffer.*memref<4x(\w+)>", op.ir(x, stage="tile"))
    assert dict(buffers) == {"half": "i8", "centred": "i16", "hashed": "i32", "large": "i64"}


def test_a_dynamic_shape_can_hold_narrow_and_unsigned_arithmetic():
    source = """
        op ones(x: f32[N]) -> (y: f32[u8(N) + i32(N) // 2, u32(N) // u32(2), 64 - clz(N)] = 1):
            dynamic N
    """
    expect(source, (np.zeros(5, np.float32),), np.ones((7, 2, 3)))
