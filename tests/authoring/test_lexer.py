import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

from pygments.token import Token

from kachel.authoring.lexer import KachelLexer

ROOT = Path(__file__).parents[2]


def kinds(source):
    return [(text, kind) for kind, text in KachelLexer().get_tokens(source) if text.strip()]


def test_every_source_in_the_project_is_read_whole():
    paths = [*ROOT.glob("kachel/**/*.tile"), *ROOT.glob("examples/*.tile")]
    assert len(paths) > 10
    for path in paths:
        text = path.read_text(encoding="utf-8")
        tokens = list(KachelLexer(stripnl=False).get_tokens(text))
        assert "".join(part for _, part in tokens) == text
        assert [part for kind, part in tokens if kind is Token.Error] == []


def test_each_kind_of_token():
    source = 'op f(x: f32[N]):\n  """a\n# b"""\n  parallel i in N: sum2 = sum(x ?? 1e-3, inf) # c'
    expected = {
        "op": Token.Keyword,
        "f": Token.Name.Function,
        "f32": Token.Keyword.Type,
        '"""a\n# b"""': Token.String,
        "parallel": Token.Keyword,
        "in": Token.Keyword,
        "sum2": Token.Name,
        "sum": Token.Name.Builtin,
        "??": Token.Operator,
        "1e-3": Token.Number,
        "inf": Token.Keyword.Constant,
        "# c": Token.Comment.Single,
    }
    assert expected.items() <= dict(kinds(source)).items()


def test_soft_keywords_can_be_names():
    found = kinds("op = dynamic * inout + parallel[is]")
    assert [kind for text, kind in found if text.isalpha()] == [Token.Name] * 5


def test_updates_packs_views_and_complex_numbers():
    source = """
    op f(inout z: c64[*B, N], b: u16[N] = None):
        dynamic *B
        if b is not None: print(sigmoid(z[0, ::2].real), conj(2.5j))
    """
    expected = {
        **dict.fromkeys(["inout", "dynamic", "is"], Token.Keyword),
        **dict.fromkeys(["c64", "u16"], Token.Keyword.Type),
        **dict.fromkeys(["print", "sigmoid", "conj"], Token.Name.Builtin),
        "None": Token.Keyword.Constant,
        "2.5j": Token.Number,
    }
    found = kinds(source)
    assert expected.items() <= dict(found).items()
    assert Token.Error not in dict(found).values()


def test_the_entry_point_leads_to_the_lexer():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    ((name, value),) = project["entry-points"]["pygments.lexers"].items()
    assert EntryPoint(name, value, "pygments.lexers").load() is KachelLexer
