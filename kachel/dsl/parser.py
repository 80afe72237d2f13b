"""From text to the syntax tree, by `grammar.lark`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken
from lark.visitors import Transformer_NonRecursive

from kachel.dsl import limits, syntax
from kachel.errors import CompileError, Source, Where

GRAMMAR = Path(__file__).with_name("grammar.lark")

# These are keywords only before a name, so they stay free as names themselves.
SOFT_KEYWORDS = {"op": "_OP", "parallel": "_PARALLEL", "dynamic": "_DYNAMIC"}
_BRACKETS = {"(": ")", "[": "]"}
_ESCAPES = {"n": "\n", "t": "\t", "\n": "", "\\": "\\", '"': '"', "'": "'"}
_TOKEN_WORDS = {
    "_NEWLINE": "end of line",
    "_INDENT": "indented block",
    "_DEDENT": "end of block",
    "$END": "end of file",
    "NAME": "name",
    "NUMBER": "number",
    "STRING": "string",
}


@cache
def grammar() -> Lark:
    text = GRAMMAR.read_text(encoding="utf-8")
    return Lark(text, parser="lalr", lexer="basic", propagate_positions=True)


def parse(text: str, name: str = "<source>") -> syntax.Block:
    """The statements of a source."""
    if len(text) > limits.SOURCE_CHARACTERS:
        raise CompileError(f"{name} is longer than {limits.SOURCE_CHARACTERS:,} characters")
    source = Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    parser: Any = grammar().parse_interactive(source.text + "\n")
    last = Token("_NEWLINE", "", 0, 1, 1)
    try:
        for last in _lay_out(parser.lexer_thread.lex(parser.parser_state), source):
            parser.feed_token(last)
        tree = parser.feed_eof(last)
    except UnexpectedCharacters as error:
        problem = "this string never ends" if error.char in "\"'" else f"stray {error.char!r}"
        where = Where(source, error.line, error.column)
        raise CompileError.at(where, f"syntax error: {problem}") from None
    except UnexpectedToken as error:
        raise _unexpected(error.token, parser.accepts(), source) from None
    return _Builder(source).transform(tree)


def _where(source: Source, token: Token) -> Where:
    return Where(source, token.line or 1, token.column or 1, len(token))


def _lay_out(tokens: Iterable[Token], source: Source) -> Iterator[Token]:
    """Join lines inside brackets and mark indentation, counted from that of the first line."""
    lines = source.text.split("\n")
    indents: list[int] = []
    brackets: list[Token] = []
    starts_line = True
    token = end = Token("_NEWLINE", "", 0, 1, 1)
    tokens = list(tokens)
    for position, (token, following) in enumerate(pairwise([*tokens, end])):
        if token.type == "_NEWLINE":
            if not (starts_line or brackets):
                starts_line, end = True, token
                yield token
            continue
        is_keyword = token in SOFT_KEYWORDS and following.type == "NAME"
        if token == "is" and _tests_for_none(tokens, position + 1):
            token.type = "IS"
        if starts_line:
            is_keyword |= token == "dynamic" and following == "*"
            is_keyword |= token == "parallel" and _opens_clauses(tokens, position + 1)
            where = _where(source, token)
            width = len(lines[where.line - 1][: where.column - 1].expandtabs())
            for kind in _indent(indents, width, where):
                yield Token.new_borrow_pos(kind, "", token if kind == "_INDENT" else end)
            starts_line = False
        if token in _BRACKETS:
            brackets.append(token)
        elif brackets and token in _BRACKETS.values():
            brackets.pop()
        elif brackets and is_keyword:
            break  # A statement starts here, so the bracket is at fault.
        yield token.update(type=SOFT_KEYWORDS[token]) if is_keyword else token
    if brackets:
        message = f"syntax error: this '{brackets[-1]}' is never closed"
        raise CompileError.at(_where(source, brackets[-1]), message)
    yield from (Token.new_borrow_pos("_DEDENT", "", end) for _ in indents[1:])


def _opens_clauses(tokens: list[Token], position: int) -> bool:
    """Whether `(name in`, `*name in` or `(*name in` comes here."""
    words = _words(tokens, position, 4)
    return words[:3:2] in (["(", "in"], ["*", "in"]) or words[:2] + words[3:] == ["(", "*", "in"]


def _tests_for_none(tokens: list[Token], position: int) -> bool:
    """Whether `None` or `not None` comes here. Anywhere else, `is` is a name."""
    words = _words(tokens, position, 2)
    return words[:1] == ["None"] or words == ["not", "None"]


def _words(tokens: list[Token], position: int, count: int) -> list[str]:
    following = (tokens[at] for at in range(position, len(tokens)))
    return list(islice((token for token in following if token.type != "_NEWLINE"), count))


def _indent(indents: list[int], width: int, where: Where) -> list[str]:
    """Move the stack of open blocks to a line of this indentation."""
    if not indents or width > indents[-1]:
        indents.append(width)
        if len(indents) > limits.BLOCK_DEPTH:
            raise CompileError.at(where, f"blocks are nested more than {limits.BLOCK_DEPTH} deep")
        return ["_INDENT"] if len(indents) > 1 else []
    if width not in indents:
        raise CompileError.at(where, "syntax error: this indentation matches no enclosing block")
    closed = len(indents) - 1 - indents.index(width)
    del indents[len(indents) - closed :]
    return ["_DEDENT"] * closed


def _unexpected(token: Token, accepted: set[str], source: Source) -> CompileError:
    ends = {"COLON": "':'", "RPAR": "')'", "RSQB": "']'", "ELSE": "'else'"}
    if "NUMBER" in accepted and "PASS" not in accepted:
        expected = ["an expression"]
    elif "OR" in accepted:
        expected = [word for kind, word in ends.items() if kind in accepted]
    else:
        patterns = {terminal.name: terminal.pattern for terminal in grammar().terminals}
        expected = sorted(
            _with_article(_TOKEN_WORDS[kind])
            if kind in _TOKEN_WORDS
            else repr(patterns[kind].value)
            for kind in accepted
            if kind in _TOKEN_WORDS or (kind in patterns and patterns[kind].type == "str")
        )
    notes = [f"expected {' or '.join(expected)}"] if 0 < len(expected) <= 4 else []
    if expected == ["'else'"]:
        notes.append("a filter needs a 'for' before it")
    if token == "for" and "RPAR" in accepted:
        notes.append("a generator must be the only argument of a call")
    found = repr(str(token)) if token.strip() else _TOKEN_WORDS[token.type]
    return CompileError.at(_where(source, token), f"syntax error: unexpected {found}", *notes)


def _with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


class _Builder(Transformer_NonRecursive[Token, syntax.Block]):
    """Builds the nodes from the leaves up, without recursing, and refuses those nested too deep."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.depths: dict[syntax.Syntax, int] = {}

    def __default__(self, rule: str, children: list[Any], meta: Any) -> Any:
        kind = getattr(syntax, rule.title(), None)
        if not (isinstance(kind, type) and issubclass(kind, syntax.Syntax)):
            return tuple(children)
        where = Where(self.source, meta.line, meta.column, meta.end_pos - meta.start_pos)
        node = kind(where, *children)
        depths = [self.depths.get(child, 1) for child in syntax.children(node)]
        levels = len(node.links) if isinstance(node, syntax.Compare) else 1
        self.depths[node] = levels + max(depths, default=0)
        if self.depths[node] > limits.EXPRESSION_DEPTH:
            raise CompileError.at(where, f"this is nested more than {limits.EXPRESSION_DEPTH} deep")
        return node

    def __default_token__(self, token: Token) -> Any:
        where = _where(self.source, token)
        if token.type == "NAME":
            return syntax.Name(where, str(token))
        if token.type != "NUMBER":
            return _string(token) if token.type == "STRING" else str(token)
        try:
            return _number(str(token), where)
        except ValueError:
            raise CompileError.at(where, "syntax error: this is not a number") from None


def _string(text: str) -> str:
    quotes = 3 if text[:3] in ('"""', "'''") else 1
    return re.sub(r"(?s)\\(.)", lambda x: _ESCAPES.get(x[1], x[0]), text[quotes:-quotes])


def _number(text: str, where: Where) -> syntax.Number:
    """A hexadecimal, octal or binary literal is a bit pattern, and may set the sign bit."""
    if text[:2].lower() in ("0x", "0o", "0b") and 2**63 <= int(text, 0) < 2**64:
        return syntax.Number(where, int(text, 0) - 2**64)
    if text[-1] in "jJ":
        return syntax.Number(where, complex(text))
    is_float = text[:2].lower() != "0x" and not set(text).isdisjoint(".eE")
    return syntax.Number(where, float(text) if is_float else int(text, 0))
