"""From a syntax tree to text: the inverse of `parser.py`, with only the parentheses it needs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto

from kachel.dsl import limits, make, syntax
from kachel.dsl.syntax import Syntax
from kachel.errors import CompileError, Source, Where
from kachel.ir.nodes import deep_recursion

RESERVED = frozenset({
    "and", "as", "assert", "break", "continue", "def", "elif", "else", "for", "from", "if",
    "import", "in", "not", "or", "pass", "require", "return", "while",
})  # fmt: skip
_LINE_WIDTH = 96
_SHORT = 4  # So few characters do not get a line of their own.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\n", "\t": "\\t"})


class _Level(IntEnum):
    """Precedence, from the loosest binding to the tightest, as in `grammar.lark`."""

    CONDITIONAL = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    BIT_OR = auto()
    BIT_XOR = auto()
    BIT_AND = auto()
    SHIFT = auto()
    SUM = auto()
    TERM = auto()
    SIGN = auto()
    POWER = auto()
    GUARD = auto()
    PRIMARY = auto()


_BINARY = {
    "or": _Level.OR, "and": _Level.AND, "|": _Level.BIT_OR, "^": _Level.BIT_XOR,
    "&": _Level.BIT_AND, "<<": _Level.SHIFT, ">>": _Level.SHIFT, "+": _Level.SUM, "-": _Level.SUM,
    **dict.fromkeys(("*", "/", "//", "%"), _Level.TERM), "**": _Level.POWER,
}  # fmt: skip

_BREAKS = {", ", *(f" {sign} " for sign in (*_BINARY, "for", "if", "else"))}
_CLOSING_LINE = "\n)"

_Piece = str | Syntax | tuple[Syntax, _Level] | list[Syntax]
"""Text, a node, a node that must bind at least so tightly, or an indented block."""


def is_name(word: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d]\w*", word)) and word not in RESERVED


def unparse(nodes: syntax.Block) -> str:
    """The text of a file with these statements."""
    return _Writer(nodes).text


def located(nodes: syntax.Block, name: str) -> tuple[str, syntax.Block]:
    """That text, and a copy of the tree whose nodes point into it."""
    source = Source(name, unparse(nodes))  # This bounds the size of the copy.
    with deep_recursion():
        copy = make.copied(nodes, {})
    for node, place in _Writer(copy).places:
        node.where = Where(source, *place)
    return source.text, copy


class _Writer:
    """A line is filled greedily, and broken at a space inside brackets."""

    def __init__(self, nodes: syntax.Block) -> None:
        self.places: list[tuple[Syntax, tuple[int, int, int]]] = []
        """The line, column and width of each node."""
        self._widths: dict[Syntax, int] = {}
        self._parts: list[str] = []
        self._line = 1
        self._length = self._column = self._indent = self._brackets = 0
        with deep_recursion():
            for before, node in zip((None, *nodes), nodes, strict=False):
                if before and (_has_block(before) or _has_block(node)):
                    self._write("\n")
                self._write(node, "\n")
        self.text = "".join(self._parts)

    def _width(self, piece: _Piece, depth: int = 0) -> int:
        """With no line broken. Blocks are not counted."""
        if not isinstance(piece, Syntax | tuple):
            return len(piece) if isinstance(piece, str) else 0
        node = piece if isinstance(piece, Syntax) else piece[0]
        if depth > limits.EXPRESSION_DEPTH:
            raise CompileError(f"the source would be nested over {limits.EXPRESSION_DEPTH} deep")
        if node not in self._widths:
            self._widths[node] = sum([self._width(x, depth + 1) for x in _pieces(node)])
        return self._widths[node] + 2 * (isinstance(piece, tuple) and _level(node) < piece[1])

    def _write(self, *pieces: _Piece) -> None:
        for piece, following in zip(pieces, (*pieces[1:], ""), strict=True):
            if isinstance(piece, list):
                self._block(piece)
            elif isinstance(piece, str):
                room = _LINE_WIDTH - self._column - len(piece)
                self._text(piece, self._width(following) > max(room, _SHORT))
            else:
                node, least = (piece, _Level.CONDITIONAL) if isinstance(piece, Syntax) else piece
                if not self._brackets and self._column + self._width(node) > _LINE_WIDTH:
                    least = _Level.PRIMARY
                if _level(node) < least:
                    self._write("(", node, ")")
                else:
                    self._node(node)

    def _block(self, nodes: list[Syntax]) -> None:
        self._indent += 1
        if self._indent > limits.BLOCK_DEPTH:
            raise CompileError(f"blocks would be nested over {limits.BLOCK_DEPTH} deep")
        for statement in nodes or [syntax.Jump(make.NOWHERE, "pass")]:
            self._write("\n", statement)
        self._indent -= 1

    def _text(self, text: str, overflows: bool) -> None:
        if text == _CLOSING_LINE:
            self._brackets -= 1
            self._text("\n", overflows)
            self._put(")")
        elif text == "\n":
            self._put("\n" + "    " * (self._indent + self._brackets))
            self._line, self._column = self._line + 1, 4 * (self._indent + self._brackets)
        elif overflows and self._brackets and text in _BREAKS and self._column > _LINE_WIDTH // 2:
            self._write(*((",", "\n") if text == ", " else ("\n", text.lstrip())))
        else:
            self._put(text)
            self._brackets += (text in ("(", "[")) - (text in (")", "]"))

    def _put(self, text: str) -> None:
        self._parts.append(text)
        self._length, self._column = self._length + len(text), self._column + len(text)
        if self._length > limits.SOURCE_CHARACTERS:
            raise CompileError(
                f"the source would be longer than {limits.SOURCE_CHARACTERS:,} characters:"
                " use a loop, or name the values that are used more than once"
            )

    def _node(self, node: Syntax) -> None:
        line, column, start = self._line, self._column + 1, self._length
        is_long = isinstance(node, syntax.Op) and self._width(node) > _LINE_WIDTH
        self._write(
            *(_op(node, "\n") if isinstance(node, syntax.Op) and is_long else _pieces(node))
        )
        self.places.append((node, (line, column, self._length - start)))


def _pieces(node: Syntax) -> list[_Piece]:
    """Each of these functions gives nothing for a node of another kind."""
    if pieces := _primary(node) or _operation(node) or _statement(node) or _compound(node):
        return pieces
    raise CompileError(f"a {type(node).__name__} cannot be written as source")


def _has_block(node: Syntax) -> bool:
    return isinstance(node, syntax.Op | syntax.Function)


def _level(node: Syntax) -> _Level:
    match node:
        case syntax.Conditional():
            return _Level.CONDITIONAL
        case syntax.Binary():
            return _BINARY[node.op]
        case syntax.Unary():
            return _Level.NOT if node.op == "not" else _Level.SIGN
        case syntax.Compare():
            return _Level.COMPARISON
    return _Level.GUARD if isinstance(node, syntax.Guarded) else _Level.PRIMARY


def _joined(items: Iterable[_Piece], separator: str = ", ") -> Iterator[_Piece]:
    for at, item in enumerate(items):
        yield from (separator, item) if at else (item,)


def _optional(before: str, node: Syntax | None, least: _Level = _Level.CONDITIONAL) -> list[_Piece]:
    return [before, (node, least)] if node else []


def _clauses(clauses: Iterable[Syntax] | None, first: str = " for ") -> Iterator[_Piece]:
    for at, clause in enumerate(clauses or ()):
        yield from (" " if isinstance(clause, syntax.Filter) else ", " if at else first, clause)


def _primary(node: Syntax) -> list[_Piece]:
    level = _level(node)
    match node:
        case syntax.Name(word=word):
            if not is_name(word):
                raise CompileError(f"{word!r} cannot be a name: use letters, digits and _")
            return [word]
        case syntax.Number():
            return [repr(node.value)]
        case syntax.Text():
            return [f'"{"".join(node.parts).translate(_ESCAPES)}"']
        case syntax.Sequence(items=items):
            are_names = len(items) > 1 and all(isinstance(item, syntax.Name) for item in items)
            return ["(", *_joined(items), ")"] if are_names else ["[", *_joined(items), "]"]
        case syntax.Subscript():
            return [(node.base, level), "[", *_joined(node.items), "]"]
        case syntax.Slice(start=start, stop=stop):
            colon = " : " if start and stop and _level(stop) < _Level.PRIMARY else ":"
            return [*_optional("", start), colon, *_optional("", stop), *_optional(":", node.step)]
        case syntax.Starred():
            return ["*", (node.value, level)]
        case syntax.Member():
            return [(node.base, level), ".", node.name]
        case syntax.Call():
            return [(node.function, level), "(", *_joined(node.arguments), ")"]
        case syntax.Keyword():
            return [node.name, "=", node.value]
        case syntax.Generator():
            return [node.value, *_clauses(node.clauses)]
        case syntax.Clause():
            return ["*" * isinstance(node, syntax.Pack), node.name, " in ", (node.over, _Level.OR)]
        case syntax.Filter():
            return ["if ", (node.test, _Level.OR)]
    return []


def _operation(node: Syntax) -> list[_Piece]:
    level = _level(node)
    match node:
        case syntax.Unary():
            return ["not " if node.op == "not" else node.op, (node.operand, level)]
        case syntax.Binary(op="**"):
            return [(node.left, _Level.GUARD), " ** ", (node.right, _Level.SIGN)]
        case syntax.Binary():
            return [_operand(node.left, level), f" {node.op} ", _operand(node.right, level + 1)]
        case syntax.Compare():
            pieces: list[_Piece] = [_operand(node.first, _Level.BIT_OR)]
            for *signs, operand in node.links:
                pieces += f" {' '.join(signs)} ", _operand(operand, _Level.BIT_OR)
            return pieces
        case syntax.Conditional():
            then, test = (node.then, _Level.OR), (node.test, _Level.OR)
            return [then, " if ", test, " else ", node.otherwise]
        case syntax.Guarded(default=syntax.Unary(op="-", operand=syntax.Name() | syntax.Number())):
            return [(node.read, _Level.PRIMARY), " ?? ", node.default]
        case syntax.Guarded():
            return [(node.read, _Level.PRIMARY), " ?? ", (node.default, level)]
    return []


def _operand(node: Syntax, least: int) -> _Piece:
    """`??` binds tightly, which few readers know, so it keeps its parentheses among operators."""
    return node, _Level.PRIMARY if isinstance(node, syntax.Guarded) else _Level(least)


def _statement(node: Syntax) -> list[_Piece]:
    match node:
        case syntax.Assign(chain=(syntax.Sequence(items=(_, _, *_) as targets), value)):
            values = value.items if isinstance(value, syntax.Sequence) else [value]
            return [*_joined(targets), " = ", *_joined(values), *_clauses(node.clauses)]
        case syntax.Assign():
            return [*_joined(node.chain, " = "), *_clauses(node.clauses)]
        case syntax.Update(op=op):
            sign: list[_Piece] = [op] if isinstance(op, str) else [op, "="]
            return [node.target, " ", *sign, " ", node.value, *_clauses(node.clauses)]
        case syntax.Declare():
            place = *_optional(" @ ", node.level), *_optional(" * ", node.copies, _Level.PRIMARY)
            return [node.name, ": ", node.annotation, *place, *_optional(" = ", node.value)]
        case syntax.Evaluate():
            return [node.value]
        case syntax.Require():
            return ["require ", node.test, *_optional(", ", node.message), *_clauses(node.clauses)]
        case syntax.Dynamic():
            names = (
                name if r is None else syntax.Clause(r.where, name, r) for name, r in node.names
            )
            return ["dynamic ", *_joined(names)]
        case syntax.From(aliases=((name, None),)):
            return ["from ", *_joined(node.path, "."), " import ", name]
        case syntax.Jump():
            return [node.word]
        case syntax.Return():
            return ["return", *_optional(" ", node.value)]
    return []


def _compound(node: Syntax) -> list[_Piece]:
    match node:
        case syntax.If():
            return ["if ", node.test, ":", list(node.then), *_otherwise(node.otherwise)]
        case syntax.While():
            return ["while ", node.test, ":", list(node.body)]
        case syntax.For() | syntax.Parallel():
            word = "for " if isinstance(node, syntax.For) else "parallel "
            return [*_clauses(node.clauses, word), ":", list(node.body)]
        case syntax.Parameter():
            marker: list[_Piece] = [node.marker, " "] if node.marker else []
            ends = *_optional(": ", node.annotation), *_optional(" = ", node.default)
            return [*marker, node.name, *ends]
        case syntax.Star():
            return ["*"]
        case syntax.Function():
            head = "def ", node.name, "(", *_joined(node.parameters), ")"
            return [*head, *_optional(" -> ", node.returns), ":", list(node.body)]
        case syntax.Op():
            return _op(node)
    return []


def _otherwise(block: syntax.Block | None) -> list[_Piece]:
    if block and len(block) == 1 and isinstance(block[0], syntax.If):
        return ["\n", "el", block[0]]
    return ["\n", "else:", list(block)] if block else []


def _op(node: syntax.Op, *gap: str) -> list[_Piece]:
    """A long signature has a line break as the `gap` before each argument."""
    head: list[_Piece] = ["op ", node.name, "(", *_joined(node.parameters), ")"]
    if gap:
        lines = [piece for each in node.parameters for piece in (*gap, each, ",")]
        head = ["op ", node.name, "(", *lines, _CLOSING_LINE]
    outputs: list[_Piece] = [" -> ", "(", *_joined(node.outputs), ")"] if node.outputs else []
    return [*head, *outputs, ":", list(node.body)]
