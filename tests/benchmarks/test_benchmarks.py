"""The benchmarks' verdicts and checks. No time is asserted."""

from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import chart, run
from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work
from benchmarks.report import Result, Table


@pytest.mark.parametrize(
    ("own", "peer", "least", "met"),
    [
        (1.0, 2.0, 0.1, True),
        (1.0, 1.9, 0.5, False),
        (1.0, 1.1, 0.86, True),
        (1.0, 1.1, 0.84, False),
        (1.0, 0.99, 0.9, False),
        (1.0, 1.9, 0.9, False),  # Twice the peer is within the limit, so it is asked for.
    ],
)
def test_when_a_case_is_met(own, peer, least, met):
    seconds = {KACHEL: own, "fast": peer, "slow": 9.0}
    assert Result(Case("case", None), seconds, least=least).met is met


def test_the_command_offers_every_family():
    assert tuple(run.FAMILIES) == command.FAMILIES


@pytest.mark.parametrize(
    ("family", "name"), [("linear", "odd 65x"), ("conv-nets", "1x58x27x29 o58 k3 g58 nhwc")]
)
def test_a_real_case_passes_its_check(family, name):
    (case,) = [case for case in run.FAMILIES[family].cases if name in case.name]
    setup = case.setup()
    contender = setup.contenders[KACHEL]()
    run.check(KACHEL, contender, setup)
    with pytest.raises(AssertionError, match="Kachel is wrong"):
        run.check(KACHEL, Contender(lambda: contender.call() * 1.001), setup)


def test_a_wrong_result_fails_the_run_and_a_missing_peer_does_not(monkeypatch, capsys):
    def case(name, value):
        contenders = {
            KACHEL: lambda: Contender(lambda: np.full(4, value)),
            "Absent": lambda: __import__("no_such_peer"),
        }
        return Case(name, lambda: Setup(contenders, np.ones(4), Work(8, 16, 16)))

    family = Family("Ones.", ("Absent",), [case("right", 1.0), case("wrong", np.nan)])
    monkeypatch.setitem(run.FAMILIES, "ones", family)
    monkeypatch.setattr(run.kachel, "set_num_threads", lambda _: None)
    assert run.run(["ones"], "", 1, quick=True) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(line.startswith("| right |") and " us |" in line for line in lines)
    assert any(line.startswith("| wrong | failed |") for line in lines)
    assert "Absent was left out: No module named 'no_such_peer'." in lines


def test_both_sparse_gradients_are_checked():
    (case,) = [case for case in run.FAMILIES["sparse"].cases if case.name.endswith("4>4 gradients")]
    setup = case.setup()
    contender = setup.contenders[KACHEL]()
    run.check(KACHEL, contender, setup)
    by_row, by_tap = contender.call()
    for wrong in ((by_row * 1.001, by_tap), (by_row, by_tap * 1.001)):
        with pytest.raises(AssertionError, match="Kachel is wrong"):
            run.check(KACHEL, Contender(wrong.__iter__, contender.to_numpy), setup)


def test_the_chart_has_a_dot_for_each_case_with_a_peer():
    table = Table([case := Case("one", None)], [KACHEL, "peer"])
    rows = [table.row(Result(case, {KACHEL: 1, "peer": seconds})) for seconds in (1, 4)]
    found = chart.ratios(["## a<b", table.header(), *rows, table.failure(case)])
    assert found == {"a<b": [1, 4]}
    picture = ElementTree.fromstring("".join(chart.chart(found)))
    assert len(picture.findall("{*}circle")) == 2
