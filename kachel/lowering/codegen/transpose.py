"""Shuffles that rearrange several vectors: transposing, interleaving and joining them."""

from __future__ import annotations

from kachel.hardware import Isa
from kachel.ir.types import Type
from kachel.lowering.codegen.builder import Builder, Value

BLOCK_BYTES = 16
"""Wide vectors are made of blocks of this size, and a shuffle within blocks is the cheapest."""
MAX_INTERLEAVED = 4
"""LLVM knows how to interleave up to this many vectors as it stores them, and the reverse."""

_Tagged = tuple[Value, list[int]]
"""A vector, and the row that each of its lanes belongs to."""


def transposed(builder: Builder, columns: list[Value]) -> list[Value]:
    """For each lane, a vector of that lane of every column. Their number is a power of two."""
    lanes, width = columns[0].lanes, len(columns)
    block = min(lanes, BLOCK_BYTES // columns[0].type.bytes)
    side = min(block, width)
    tagged = [(column, list(range(lanes))) for column in columns]
    groups = [_zipped(builder, tagged[at : at + side], 1, block) for at in range(0, width, side)]
    rows = {}
    for group in zip(*groups, strict=True):
        for value, tags in _zipped(builder, list(group), block, lanes):
            for at in range(0, lanes, width):
                rows[tags[at]] = builder.shuffle(value, value, range(at, at + width))
    return [rows[row] for row in range(lanes)]


def concatenated(builder: Builder, vectors: list[Value]) -> Value:
    """Vectors of one length, end to end. The last is repeated up to a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [builder.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return vectors[0]


def masks_gaps(step: int, isa: Isa) -> bool:
    """Whether a store with this stride is best done as a contiguous one, under a mask."""
    return 1 < step <= MAX_INTERLEAVED and "avx512bw" in isa.features


def paired_order(type: Type, lanes: int, isa: Isa) -> list[int] | None:
    """The order that AVX2's shuffles within blocks leave the even elements of two vectors in.

    It is its own inverse. Restoring the order is slow, but as a separate shuffle it sinks through
    arithmetic, where many become one, and cancels against that of an interleaving store.
    """
    if "avx2" not in isa.features or "avx512f" in isa.features or type.bytes < 4:
        return None
    unit = BLOCK_BYTES // 2 // type.bytes
    order = [n + unit * (0, 1, -1, 0)[n // unit % 4] for n in range(lanes)]
    return None if lanes % (4 * unit) else order


def interleaved(builder: Builder, columns: list[Value], isa: Isa) -> Value:
    """The first lane of each column, then the second and so on."""
    lanes, width = columns[0].lanes, len(columns)
    if width == 2 and (order := paired_order(columns[0].type, lanes, isa)):
        first, second = (builder.shuffle(column, column, order) for column in columns)
        return builder.shuffle(first, second, [at + half for at in order for half in (0, lanes)])
    half = 1 << (width - 1).bit_length() - 1
    padded = [*columns, *columns[-1:] * (2 * half - width)]
    halves = concatenated(builder, padded[:half]), concatenated(builder, padded[half:])
    return builder.shuffle(*halves, [n % width * lanes + n // width for n in range(lanes * width)])


def unzipped(builder: Builder, vectors: list[Value], block: int) -> list[Value]:
    """The columns of short rows, which run through the first `block` lanes of each vector in turn.

    The next block of each vector holds the next rows. There are as many vectors as columns.
    """
    if len(vectors) == 1:
        return vectors
    lanes, halves = vectors[0].lanes, []
    even = [
        n - n % block + 2 * n % block + lanes * (2 * (n % block) >= block) for n in range(lanes)
    ]
    for picks in even, [pick + 1 for pick in even]:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        halves.append(unzipped(builder, [builder.shuffle(a, b, picks) for a, b in pairs], block))
    return [column for pair in zip(*halves, strict=True) for column in pair]


def _zipped(builder: Builder, vectors: list[_Tagged], unit: int, span: int) -> list[_Tagged]:
    """Interleave, within each `span` of lanes: the first `unit` of each vector, then the next."""
    lanes, half = vectors[0][0].lanes, len(vectors) // 2
    low = [
        n // span * span + n % span // (2 * unit) * unit + n % unit + n // unit % 2 * lanes
        for n in range(lanes)
    ]
    zips = low, [pick + span // 2 for pick in low]
    for _ in range(half.bit_length()):
        vectors = [
            (builder.shuffle(a, b, picks), [(a_tags + b_tags)[pick] for pick in picks])
            for (a, a_tags), (b, b_tags) in zip(vectors[:half], vectors[half:], strict=True)
            for picks in zips
        ]
    return vectors
