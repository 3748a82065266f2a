"""How a race is scheduled, judged and written down."""

import pytest

from benchmarks.publishing import DOCS, rewrite
from benchmarks.race.__main__ import merge, schedule
from benchmarks.race.contenders import CONTENDERS, PEERS
from benchmarks.race.report import markdown
from benchmarks.race.rows import GROUPS, heats
from benchmarks.race.targets import TARGETS, verdicts

FIGURES = ("rate", "cpu", "memory", "p50", "p99", "early", "late")


def test_runs_are_interleaved_and_each_starts_with_another_contender():
    turns = list(schedule({"drain": ["jobs", "pika"], "million": ["jobs"]}, runs=2))
    assert [(row, name) for _, row, name in turns] == [
        *[("drain", name) for name in ("jobs", "pika", "pika", "jobs")],
        ("million", "jobs"),
    ]


def test_a_row_brings_along_what_its_target_needs():
    assert heats(("guarded",), ("jobs",), {}) == {"drain": ["dramatiq"], "guarded": ["jobs"]}
    assert heats(("guarded",), ("jobs",), {"drain": {"dramatiq": {}}}) == {"guarded": ["jobs"]}


def test_a_rerun_replaces_only_what_it_measured():
    old = {"bulk": {"jobs": {"rate": [1, 2]}, "pika": {"rate": [3, 4]}}, "send": {"jobs": {"rate": [5]}}}
    merged = merge(old, {"bulk": {"jobs": {"rate": [9]}}})
    assert merged == old | {"bulk": {"jobs": {"rate": [9]}, "pika": {"rate": [3, 4]}}}


def test_the_whole_race_judges_every_target():
    entrants = heats(GROUPS, tuple(CONTENDERS), {})
    results = {
        row: {name: dict.fromkeys(FIGURES, (1.0,)) for name in names} for row, names in entrants.items()
    }
    assert [verdict.target for verdict in verdicts(results)] == TARGETS


def test_a_ratio_compares_the_same_run_and_a_miss_is_marked():
    results = {"bulk": {"jobs": {"rate": [900, 4000, 2000]}, "dramatiq": {"rate": [100, 200, 250]}}}
    assert "| at least 10x | 9x (8 to 20) | **no** |" in markdown(results)


def test_the_best_peer_is_the_quickest_and_only_a_full_field_has_one():
    row = {name: {"p50": [5.0]} for name in PEERS} | {"jobs": {"p50": [3.0]}, "taskiq": {"p50": [2.0]}}
    (verdict,) = verdicts({"latency": row})
    assert (verdict.rival, verdict.ratio, verdict.reached) == ("taskiq", 1.5, False)
    del row["repid"]
    assert verdicts({"latency": row}) == []


@pytest.mark.parametrize(
    ("page", "section"),
    [("benchmarks", "figures"), ("faults", "figures"), ("sizing", "figures"), ("sizing", "plan")],
)
def test_publishing_replaces_only_its_own_section(tmp_path, page, section):
    original = (DOCS / f"{page}.md").read_text()
    (copy := tmp_path / "page.md").write_text(original)
    rewrite(copy, section, "first")
    rewrite(copy, section, "second")
    before, after = copy.read_text().split("\nsecond\n")
    assert original.startswith(before) and original.endswith(after)
