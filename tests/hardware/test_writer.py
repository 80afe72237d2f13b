import re

import pytest

from kachel import hardware
from kachel.hardware.tuned import Choice, Tuned
from kachel.hardware.writer import save

AVX2 = hardware.load("avx2")
CHOICE = Choice("m n", "n", (("m", 4), ("n", 8)), (), (("w", "ahead"),), threaded=True)
OTHER = Choice("k", "", (("k", 2),), (("k", 64),), (), threaded=False)
TABLES = f"""# 1
{AVX2}

# 2
[[tuned]]  # 3
op = 'f'   # 4
arguments = "a"

  [[tuned.statements]] # 5
  statement = "i"
  vector = "i" # 6
  threaded = false
  [tuned.statements.registers]
  i = 8 # 7

  # 8
  [[tuned.statements]]
  statement = "j" # 9
  vector = "j"
  tile = {{ j = 4 }} # 10
  threaded = false

# 11
[[tuned]]
op = "g"
arguments = "a"
# 12"""
INLINE = f"""tuned = [ # 1
  {{ op = "f", arguments = "a", tiles = {{ ms = 2 }} }}, # 2
  {{ op = "g", arguments = "a" }},
]
{AVX2} # 3
"""


@pytest.mark.parametrize("text", [TABLES, INLINE, "\ufeff" + TABLES.replace("\n", "\r\n")])
@pytest.mark.parametrize("op", ["f", "g", "new"])
@pytest.mark.parametrize("statements", [(), (CHOICE,), (OTHER, CHOICE, OTHER)])
def test_a_saved_record_keeps_the_comments_and_the_other_records(tmp_path, text, op, statements):
    path = tmp_path / "mine.toml"
    path.write_bytes(text.encode())
    path.chmod(0o640)
    record = Tuned(op, "a", (("ns", 16),), statements)
    expected = hardware.load(path).with_records(record)
    save(AVX2.with_records(record), path)
    after = path.read_bytes().decode()
    assert set(hardware.load(path).tuned) == set(expected.tuned)
    assert sorted(re.findall(r"# \d+", after)) == sorted(re.findall(r"# \d+", text))
    assert str(AVX2) in after.replace("\r\n", "\n")
    assert after.startswith(text[:12])
    assert (path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o640, [path])
