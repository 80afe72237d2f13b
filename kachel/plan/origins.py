"""Which line of the source each line of a stage's text comes from."""

from __future__ import annotations

import re
from typing import Any

_COMMENT = re.compile(r" *// line (\d+)$")
_ATTRIBUTE = re.compile(r" *attrs = \{kachel\.names = .*kachel\.line = (\d+)")
_LOCATION = re.compile(r'(#loc\d*) = loc\("[^"]*":(\d+):')


def origins(text: str) -> list[int]:
    """Each line's source line, or 0. It is in attributes in early stages, later in comments."""
    lines = text.split("\n")
    found, open_comments = [], [(-1, 0)]
    for line in lines:
        depth, comment = _depth(line), _COMMENT.match(line)
        while open_comments[-1][0] > depth:
            open_comments.pop()
        open_comments += [(depth, int(comment[1]))] if comment else []
        found.append(open_comments[-1][1])
    for at, line in enumerate(lines):
        if match := _ATTRIBUTE.match(line):
            first, last = _generic_around(lines, at)
            found[first : last + 1] = [int(match[1])] * (last + 1 - first)
    return found


def with_origins(module: Any, parsed_from: str) -> str:
    """The text of a module, with `// line` comments carried over by MLIR's locations."""
    before = origins(parsed_from)
    located = module.operation.get_asm(enable_debug_info=True).splitlines()
    places = {m[1]: before[int(m[2]) - 1] for line in located if (m := _LOCATION.match(line))}
    twins = (line for line in located if not line.startswith("#loc"))
    result, previous = [], 0
    for line, twin in zip(str(module).splitlines(), twins, strict=False):
        names = re.findall(r"loc\((#loc\d*)\)$", twin)
        is_op = names and not line.lstrip().startswith("}")
        origin = places.get(names[0], 0) if is_op else 0
        if is_op and origin != previous:
            result.append(f"{' ' * _depth(line)}// line {origin}")
        result.append(line)
        previous = origin
    return "\n".join([*result, ""])


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def _generic_around(lines: list[str], at: int) -> tuple[int, int]:
    """The lines of a `linalg.generic`, from its operands' subviews to its closing brace."""
    first = last = at
    while not lines[first].lstrip().startswith("linalg.generic"):
        first -= 1
    while lines[last] != " " * _depth(lines[first]) + "}":
        last += 1
    while "= memref.subview" in lines[first - 1]:
        first -= 1
    return first, last
