import logging

import lark
import pytest

from kachel.dsl import parser, syntax
from kachel.errors import CompileError

SOURCE = "op f(x: f32[N]) -> (y: f32[N]):\n    for i in N:\n        y[i] = x[i] + 1\n"


def outline(tree):
    """A tree without its places."""
    if isinstance(tree, syntax.Syntax):
        return type(tree).__name__, *map(outline, list(vars(tree).values())[1:])
    return tuple(map(outline, tree)) if isinstance(tree, tuple) else tree


def test_the_grammar_has_no_conflicts(caplog):
    with caplog.at_level(logging.DEBUG, logger="lark"):
        lark.Lark(parser.GRAMMAR.read_text(), parser="lalr", lexer="basic", debug=True)
        assert not caplog.records
        lark.Lark('start: a\na: a "+" a | "x"', parser="lalr", debug=True)
        assert "conflict" in caplog.text


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + SOURCE,
        SOURCE.replace("\n", "\r\n"),
        SOURCE.replace("    ", "\t"),
        SOURCE.rstrip(),
        SOURCE.replace("\n", "  # note\n\n# note\n"),
        "\n" + "".join(f"      {line}\n" for line in SOURCE.splitlines()) + "  ",
        SOURCE.replace("x[i] + 1", "(x[i,]\n+ 1)").replace("N])", "N],\n)"),
        SOURCE.replace("+ 1", "\\\n+ 0x1"),
        SOURCE.replace("N:\n        ", "N: "),
    ],
)
def test_layout_does_not_matter(variant):
    assert outline(parser.parse(variant)) == outline(parser.parse(SOURCE))


@pytest.mark.parametrize(
    ("plain", "bracketed"),
    [
        ("a + b * c - d", "(a + (b * c)) - d"),
        ("-a ** -b ** c", "-(a ** (-(b ** c)))"),
        ("a | b ^ c & d << e + f", "a | (b ^ (c & (d << (e + f))))"),
        ("not a < b or c and d", "(not (a < b)) or (c and d)"),
        ("a if b else c if d else e", "a if b else (c if d else e)"),
        ("a[i] ?? 0 * w", "(a[i] ?? 0) * w"),
        ("w * a[i] ?? -inf + 1", "(w * (a[i] ?? (-inf))) + 1"),
        ("a[i] ?? b[i] ?? 0 ** 2", "(a[i] ?? (b[i] ?? 0)) ** 2"),
        ("sum(a for i in N for j in M if c)", "sum(a for i in N, j in M if c)"),
        ("1_000 + 0b11 + 0o7 + 0xE", "1000 + 3 + 7 + 14"),
        ("1. + .5 + 1e3", "1.0 + 0.5 + 1000.0"),
        ("0xFFFFFFFFFFFFFFFF", "0xffff_ffff_ffff_ffff"),
    ],
)
def test_expressions_group_as_in_python(plain, bracketed):
    assert outline(parser.parse(f"t = {plain}")) == outline(parser.parse(f"t = {bracketed}"))


def test_soft_keywords_are_names_elsewhere():
    (node,) = parser.parse("op, dynamic = parallel if op else max(max=1)")
    assert syntax.assigned_names(node) == ["op", "dynamic"]


def test_strings_have_escapes_and_join():
    (node,) = parser.parse(r"""require a, 'it\'s' "\n\d" """)
    assert node.message.parts == ("it's", "\n\\d")


def test_an_error_shows_its_line():
    with pytest.raises(CompileError) as error:
        parser.parse(SOURCE.replace("+ 1", "+ * 1"), "f.tile")
    assert str(error.value) == (
        "f.tile:3:23: syntax error: unexpected '*'\n"
        "    3 |         y[i] = x[i] + * 1\n"
        "      |                       ^\n"
        "  expected an expression"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y[i] = x[i] if c", "a filter needs a 'for'"),
        ("t = max(0, x[i] for i in N)", "a generator must be the only argument"),
        ("t = (1 +\n2", "1:5: syntax error: this '\\(' is never closed"),
        ("t = 1)", "unexpected '\\)'"),
        ("t = 1 $ 2", "stray '\\$'"),
        ("t = 'abc", "never ends"),
        ("t = 1__0", "not a number"),
        ("for i in N\n    pass", "expected ':'"),
        ("if a:\nb = 1", "expected an indented block"),
        ("if a:", "expected an indented block"),
        ("a = 1\n  b = 1", "2:3: syntax error: unexpected indent"),
        ("if a:\n    b = 1\n  c = 1", "matches no enclosing block"),
    ],
)
def test_syntax_errors_name_the_cause(text, message):
    with pytest.raises(CompileError, match=message):
        parser.parse(text)


def test_a_long_line_is_cut_around_the_error():
    with pytest.raises(CompileError) as error:
        parser.parse("t = [" + "1, " * 1000 + "$" + ", 1" * 1000)
    _, line, caret = str(error.value).splitlines()
    assert len(line) < 400
    assert line.index("$") == caret.index("^")
