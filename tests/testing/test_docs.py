"""The examples in the pages on testing, fan-in, workflows and Dramatiq run as they are written."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jobs.testing import Harness

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_example_tests_pass(tmp_path):
    (tmp_path / "test_examples.py").write_text("\n".join(examples("testing.md")))
    declarations, test = examples("workflows.md")
    declarations = declarations.partition("\nrun = ")[0].replace("charge", "take_payment")
    (tmp_path / "test_workflow.py").write_text(f"{declarations}\n{test}")
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "= 6 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("page", "number", "output"),
    [
        ("fan-in.md", 0, "2\nSummer ['small-a.jpg', 'small-b.jpg'] []\n"),
        ("fan-in.md", 1, "[['Steel kettle'], ['A good kettle']] []\n"),
        ("fan-in.md", 2, "Storing 1 readings\n"),
        ("workflows.md", 0, "['label-7-1', 'label-7-2']\n"),
        ("dramatiq.md", 0, "add 3 None\nadd 7 None\n7\n"),
    ],
)
def test_an_example_prints_what_it_should(request, capsys, page, number, output):
    request.addfinalizer(importlib.import_module("jobs.app.runtime").reset)
    with Harness(raise_errors=True) as harness:
        exec(examples(page)[number], {"__name__": "example"})
        harness.drain()
    assert capsys.readouterr().out == output
