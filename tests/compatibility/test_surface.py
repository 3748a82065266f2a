"""A program written against a release keeps working: nothing that the release offered goes or changes."""

import pytest
from compatibility.release import RELEASES
from compatibility.surface import reading
from compatibility.surface.comparing import breaks

import jobs


def assert_nothing_breaks(today):
    found = [
        f"{release}: {sentence}"
        for release in RELEASES
        for part, facts in today.items()
        for sentence in breaks(release.read("surface")[part], facts)
    ]
    assert not found, "\n".join(found)


def test_names_signatures_options_and_commands_stay(app):
    today = reading.of_the_code(app)
    assert set(today) == {"names", "options", "commands"}
    assert_nothing_breaks(today)


@pytest.mark.slow
def test_routes_and_metrics_stay(app):
    assert_nothing_breaks(reading.of_the_servers(app))


def test_the_pytest_fixture_stays(jobs_harness):
    assert isinstance(jobs_harness, jobs.testing.Harness)


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_the_loss_of_any_fact_is_noticed(release):
    for facts in release.read("surface").values():
        assert facts
        assert breaks(facts, facts) == []
        assert len(breaks(facts, {})) == len(facts)


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        ("def (a)", "def (a, b=1, *, c=2)", True),
        ("def (a)", "def (a=1)", True),
        ("def (a, /)", "def (b)", True),
        ("def (*, a, b)", "def (b, a)", True),
        ("def (**options)", "def (*, a=1, **more)", True),
        ("def (a)", "def (a, b)", False),
        ("def (a)", "def (a, *, b)", False),
        ("def (a)", "def (b)", False),
        ("def (a)", "def (a, /)", False),
        ("def (a)", "def (*, a)", False),
        ("def (a, b)", "def (b, a)", False),
        ("def (a, b=1)", "def (a)", False),
        ("def (a=1)", "def (a=2)", False),
        ("def (a=1)", "def (a)", False),
        ("def (a, **options)", "def (a)", False),
        ("def (*args)", "def (a=1, *args)", False),
        ("def (on=OSError)", "def (on=Other)", False),
        ("def (a)", "async def (a)", False),
        ("class (a)", "def (a)", False),
        ("def ()", "attribute", False),
        ("needs: argument-1", "needs:", True),
        ("needs:", "needs: --queue", False),
        ("gauge {queue}", "gauge {name}", False),
    ],
)
def test_a_change_is_judged_by_whether_old_programs_still_work(old, new, holds):
    assert (breaks({"it": old}, {"it": new}) == []) == holds
