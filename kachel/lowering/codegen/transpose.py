"""A transposition in registers."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.lowering.codegen.builder import Builder, Value

_BLOCK_BYTES = 16
"""Wide vectors are made of blocks of this size, and a shuffle within blocks is the cheapest."""

_Tagged = tuple[Value, list[int]]
"""A vector, and the row that each of its lanes belongs to."""


def transposed(builder: Builder, columns: list[Value]) -> list[Value]:
    """For each lane, a vector of that lane of every column. Their number is a power of two."""
    lanes, width = columns[0].lanes, len(columns)
    block = min(lanes, _BLOCK_BYTES // columns[0].type.bytes)
    side = min(block, width)
    tagged = [(column, list(range(lanes))) for column in columns]
    groups = [_zipped(builder, tagged[at : at + side], 1, block) for at in range(0, width, side)]
    rows = {}
    for group in zip(*groups, strict=True):
        for value, tags in _zipped(builder, list(group), block, lanes):
            for at in range(0, lanes, width):
                rows[tags[at]] = builder.shuffle(value, value, range(at, at + width))
    return [rows[row] for row in range(lanes)]


def interleaved(builder: Builder, columns: list[Value]) -> Iterator[Value]:
    """The first lane of each column, then the second and so on, as whole vectors."""
    lanes, width = columns[0].lanes, len(columns)
    for start in range(0, lanes * width, lanes):
        result = columns[0]
        for number, column in enumerate(columns):
            places = (divmod(start + lane, width) for lane in range(lanes))
            picks = [lanes + row if at == number else n for n, (row, at) in enumerate(places)]
            result = builder.shuffle(result, column, picks)
        yield result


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
