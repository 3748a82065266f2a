import subprocess
import sys

import pytest

from benchmarks import ROOT


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("faults --sagas 250 --seed 1", "5 faults"),
        ("idle --size 0.01", "| 1,000 |"),
        ("wide --size 0.02", "| 200 |"),
        ("loop --size 0.02", "| 20 |"),
        ("dbos --size 0.02 --rounds 1 --set-ups jobs", "| `jobs` |"),
    ],
)
def test_a_small_run_of_each_command(arguments, expected):
    command = [sys.executable, "-m", "benchmarks.workflows", *arguments.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and expected in done.stdout, done.stdout + done.stderr
