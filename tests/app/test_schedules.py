"""Declaring schedules: intervals, arguments, and what is refused."""

from datetime import date, datetime, timedelta
from itertools import pairwise

import dramatiq
import pytest

import jobs


def test_an_interval_ticks_evenly_with_typed_arguments(harness):
    seen = []

    @jobs.actor(every="90m", cron_args=["eu"], cron_kwargs={"since": date(2026, 1, 2)})
    def sync(region: str, since: datetime | date):
        seen.append((harness.now, region, since))

    harness.cron = True
    harness.run_for("6h")
    assert [each[1:] for each in seen] == [("eu", date(2026, 1, 2))] * 4
    assert {later[0] - earlier[0] for earlier, later in pairwise(seen)} == {timedelta(minutes=90)}


def test_a_dramatiq_actor_gets_arguments_from_cron(harness):
    seen = []
    dramatiq.actor(lambda n: seen.append(n), actor_name="hourly", cron="@hourly", cron_args=(7,))
    harness.cron = True
    harness.run_for("2h")
    assert seen == [7, 7]


@pytest.mark.parametrize(
    ("cron", "warning"),
    [
        (
            "*/90 * * * *",
            'ticks hourly, since a step starts afresh after 60. For an interval, use every="90m"',
        ),
        ("*/90 * * * * *", 'every="90s"'),
        ("0 */36 * * *", 'every="36h"'),
        ("0 0 */45 * *", 'every="45d"'),
        ("0 0 1 */18 *", "ticks yearly"),
        ("*/60 */24 * * *", None),
    ],
)
def test_a_step_longer_than_its_field_gets_one_warning(harness, caplog, cron, warning):
    jobs.actor(lambda: None, actor_name="report", cron=cron)
    assert [warning in each for each in caplog.messages] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"every": 90}, "Add a unit"),
        ({"every": "0s"}, "whole number of seconds"),
        ({"every": "1.5s"}, "whole number of seconds"),
        ({"every": "1h", "cron": "@daily"}, "not both"),
        ({"every": "1h", "timezone": "Europe/Paris"}, "timezone= goes with cron="),
        ({"cron_args": [1]}, "go with cron= or every="),
        ({"every": "1h"}, "needs a default"),
        ({"every": "1h", "cron_args": [1, 2]}, "do not fit"),
        ({"every": "1h", "cron_args": "1"}, "takes a list"),
        ({"every": "1h", "cron_kwargs": {1: 1}}, "a dict"),
        ({"every": "1h", "cron_args": ["one"]}, "does not fit its annotation int"),
    ],
)
def test_a_bad_schedule_is_refused(harness, options, complaint):
    def report(n: int): ...

    with pytest.raises(jobs.ConfigError, match=complaint):
        jobs.actor(report, **options)
