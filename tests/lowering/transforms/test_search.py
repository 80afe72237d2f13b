from kachel.hardware.chooser import Chooser
from kachel.lowering.transforms.search import descend

OPTIONS = {"m": [64, 32, 16, 8], "n": [64, 32, 16, 8]}
START = {"m": 64, "n": 8}


def cost(sizes):
    return abs(sizes["m"] - 16) + abs(sizes["n"] - 32)


def test_the_search_goes_downhill():
    assert descend(OPTIONS, [START], cost) == {"m": 16, "n": 32}


def test_a_chooser_picks_each_step():
    class First(Chooser):
        def cheapest(self, candidates, _):
            return next(iter(candidates))

    assert descend(OPTIONS, [START], cost, First()) == START
