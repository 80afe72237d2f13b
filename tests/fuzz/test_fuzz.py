import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("first_seed", [0, 60])
def test_random_programs_match_their_reference(first_seed):
    command = [sys.executable, "-m", "tests.fuzz", str(first_seed), "8"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert result.stdout == "8 of 8 programs passed\n", result.stdout + result.stderr
