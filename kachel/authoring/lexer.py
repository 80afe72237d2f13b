"""A Pygments lexer. Its tokens come from the grammar, and its built-in names from the checker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from kachel.dsl import parser
from kachel.dsl.checker.builtins import SCOPE
from kachel.dsl.checker.values import Builtin, DType

_PATTERNS = {terminal.name: terminal.pattern for terminal in parser.grammar().terminals}
_LITERALS = [pattern.value for pattern in _PATTERNS.values() if pattern.type == "str"]
_NAME, _NUMBER, _STRING = (_PATTERNS[name].to_regexp() for name in ("NAME", "NUMBER", "STRING"))


def _words(names: Iterable[str], then: str = "") -> Any:
    return words(sorted(names), suffix=rf"\b{then}")


def _built_in(kind: type) -> list[str]:
    return [word for word, value in SCOPE.values.items() if isinstance(value, kind)]


class KachelLexer(RegexLexer):
    name = "Kachel"
    aliases = ("kachel", "tile")
    filenames = ("*.tile",)
    mimetypes = ("text/x-kachel",)

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"\s+|\\\n", Whitespace),
            (r"#.*", Comment.Single),
            (_STRING, String),
            (_NUMBER, Number),
            (
                rf"(op|def)([ \t]+)({_NAME})(?=[ \t]*\()",
                bygroups(Keyword, Whitespace, Name.Function),
            ),
            (_words(filter(str.isalpha, _LITERALS)), Keyword),
            (_words(parser.SOFT_KEYWORDS, then=rf"(?=[ \t]+\(?\s*\*?{_NAME})"), Keyword),
            (rf"inout(?=\s+{_NAME}\s*[:,)=])|is(?=\s+(not\s+)?None\b)", Keyword),
            (_words(_built_in(DType)), Keyword.Type),
            (_words(_built_in(Builtin)), Name.Builtin),
            (_words(_built_in(object)), Keyword.Constant),
            (_NAME, Name),
            (r"[()\[\],:;.]", Punctuation),
            (r"\?\?|[-+*/%&|^~<>=@]+|!=", Operator),
        ]
    }
