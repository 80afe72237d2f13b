"""Draw each case's ratio, from saved output of the benchmarks.

python -m benchmarks.chart FILE... > docs/performance.svg
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from statistics import geometric_mean

_LEFT, _ROW, _TOP, _OCTAVE = 120, 34, 46, 80
_TICKS = (0.5, 1, 2, 4, 8, 16, 32, 64, 128)


def ratios(lines: Iterable[str]) -> dict[str, list[float]]:
    """By family."""
    result: dict[str, list[float]] = {}
    for line in lines:
        cells = [cell.strip() for cell in line.split("|")]
        if line.startswith("## "):
            family = result.setdefault(line[3:].strip(), [])
        elif cells[-2:] in (["yes", ""], ["no", ""]):
            family.append(float(cells[-5]))
    return result


def _x(ratio: float) -> float:
    return round(_LEFT + _OCTAVE * math.log2(ratio / _TICKS[0]), 1)


def chart(families: dict[str, list[float]]) -> Iterator[str]:
    width, bottom = _x(_TICKS[-1]) + 50, _TOP + _ROW * len(families)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    yield (
        f'<text x="{_LEFT}" y="22">Speed over the fastest peer. '
        "A dot is a case, and a bar the geometric mean.</text>"
    )
    for tick in _TICKS:
        shade = "#555" if tick in (1, 2) else "#ddd"
        yield f'<path d="M{_x(tick)} {_TOP - 8}V{bottom}" stroke="{shade}"/>'
        yield f'<text x="{_x(tick)}" y="{bottom + 18}" text-anchor="middle">{tick}&#215;</text>'
    for number, (name, values) in enumerate(families.items()):
        y = _TOP + _ROW * number + _ROW // 2
        yield f'<text x="{_LEFT - 12}" y="{y + 4}" text-anchor="end">{escape(name)}</text>'
        for at, value in enumerate(values):
            place = f'cx="{_x(value)}" cy="{y + at * 3 % 7 * 2 - 6}"'
            yield f'<circle {place} r="3" fill="#2f6fd6" opacity="0.55"/>'
        mean = _x(geometric_mean(values))
        yield f'<path d="M{mean} {y - 13}v26" stroke="#e07b1a" stroke-width="3"/>'
    yield "</svg>"


if __name__ == "__main__":
    text = "\n".join(Path(path).read_text(encoding="utf-8") for path in sys.argv[1:])
    print(*chart(ratios(text.splitlines())), sep="\n")
