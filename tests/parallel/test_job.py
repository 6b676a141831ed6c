"""Two real processes. They start once, and ``two_ranks.py`` has the cases."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.parallel.two_ranks import CASES, a_rank_that_dies_ends_the_job


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_gloo_ranks(device, tmp_path):
    command = [sys.executable, "-m", "tests.parallel.two_ranks", tmp_path, device]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    files = sorted(tmp_path.glob("rank*.json"))
    assert done.returncode == 0 and len(files) == 2, done.stderr
    first, second = (json.loads(file.read_text()) for file in files)
    failures = [text for each in (first, second) for text in each.values() if text != "passed"]
    assert not failures, "\n".join(failures)
    assert list(first) == [case.__name__ for case in CASES[device]], done.stderr
    assert list(second) == [n for n in first if n != a_rank_that_dies_ends_the_job.__name__]
