from tests.fuzz.mutation import try_description, try_source


def test_a_damaged_source_is_accepted_or_refused_clearly():
    assert {try_source(seed) for seed in range(400)} == {True, False}


def test_a_damaged_description_is_accepted_or_refused_clearly(tmp_path):
    assert {try_description(seed, tmp_path) for seed in range(150)} == {True, False}
