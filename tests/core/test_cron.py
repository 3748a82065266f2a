from datetime import UTC, datetime
from itertools import islice, pairwise, takewhile
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.core.cron import Interval, Schedule, read_ticks
from jobs.core.errors import ConfigError

NEW_YORK = ZoneInfo("America/New_York")


def at(text):
    return datetime.fromisoformat(text).timestamp()


def ticks_on(day, cron, zone=NEW_YORK):
    start = datetime.fromisoformat(day).replace(tzinfo=zone).timestamp()
    times = (datetime.fromtimestamp(tick, zone) for tick in Schedule(cron, zone).after(start - 1))
    return [f"{time:%H:%M:%S %Z}" for time in takewhile(lambda time: f"{time:%F}" == day, times)]


@pytest.mark.parametrize(
    ("day", "cron", "expected"),
    [
        ("2026-03-08", "30 2 * * *", ["03:00:00 EDT"]),
        ("2026-03-08", "15 30 2 * * *", ["03:00:15 EDT"]),
        ("2026-03-08", "0 2,3 * * *", ["03:00:00 EDT"]),
        ("2026-03-08", "0 12 * * *", ["12:00:00 EDT"]),
        ("2026-11-01", "30 1 * * *", ["01:30:00 EDT"]),
        ("2026-11-01", "15 30 1 * * *", ["01:30:15 EDT"]),
        ("2026-11-01", "0 12 * * *", ["12:00:00 EST"]),
    ],
)
def test_a_daily_tick_comes_once_when_the_clocks_change(day, cron, expected):
    assert ticks_on(day, cron) == expected


@pytest.mark.parametrize("cron", ["0 * * * *", "@hourly", "0 */1 * * *", "0 0-23 * * *", "0 0 * * * *"])
@pytest.mark.parametrize(("day", "hours"), [("2026-03-08", 23), ("2026-11-01", 25)])
def test_an_hourly_tick_comes_every_real_hour(cron, day, hours):
    assert len(ticks_on(day, cron)) == hours
    ticks = islice(Schedule(cron, NEW_YORK).after(at(f"{day}T00:00Z")), 30)
    assert {later - earlier for earlier, later in pairwise(ticks)} == {3600}


@settings(derandomize=True, deadline=None)
@given(
    cron=st.sampled_from(["30 2 * * *", "30 1 * * *", "0 0 * * *", "*/20 * * * *", "10,50 1-3 * * *"]),
    change=st.sampled_from(
        [
            ("America/New_York", "2026-03-08T07:00Z"),
            ("America/New_York", "2026-11-01T06:00Z"),
            ("Europe/Berlin", "2026-10-25T01:00Z"),
            ("America/Havana", "2026-03-08T05:00Z"),
            ("Australia/Lord_Howe", "2026-04-04T15:00Z"),
            ("Australia/Lord_Howe", "2026-10-03T15:30Z"),
        ]
    ),
    offset=st.integers(-8, 8).map(lambda quarters: quarters * 900) | st.integers(-7200, 7200),
)
def test_workers_agree_on_the_next_tick_whenever_they_start(cron, change, offset):
    schedule, moment = Schedule(cron, change[0]), at(change[1]) + offset
    from_long_before = next(tick for tick in schedule.after(at(change[1]) - 86400) if tick > moment)
    assert schedule.next_after(moment) == from_long_before


def test_late_ticks_are_all_due_and_missed_ones_collapse_into_the_latest():
    each_second, noon = Schedule("* * * * * *"), at("2026-06-01T12:00Z")
    assert each_second.due(noon, noon + 0.9) == []
    assert each_second.due(noon, noon + 3.5) == [noon + 1, noon + 2, noon + 3]
    assert each_second.due(noon - 10 * 365 * 86400, noon + 0.5) == [noon]
    assert Schedule("@yearly").due(at("2020-06-01T00:00Z"), noon) == [at("2026-01-01T00:00Z")]


def test_stray_spaces_and_other_case_change_nothing():
    assert Schedule(" 0  9 * * mon\r\n", " america/new_york").next_after(0) == at("1970-01-05T09:00-05:00")
    assert Schedule("@Daily", UTC).next_after(0) == 86400


@pytest.mark.parametrize(
    ("cron", "zone", "complaint"),
    [
        ("* * * *", None, "wrong number of fields"),
        ("61 * * * *", None, "bad minute"),
        ("0 0 30 2 *", None, "bad day-of-month"),
        ("0 0 */20 * 1#2", None, "never comes"),
        (5, None, "must be text"),
        ("@daily", "America/New_Yrok", "Did you mean 'America/New_York'"),
        ("@daily", "../zone", "not the name of a time zone"),
        ("@daily", -5, "not the name of a time zone"),
    ],
)
def test_a_bad_schedule_names_its_fault(cron, zone, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Schedule(cron, zone)


@pytest.mark.parametrize("cron", ["@midnight", " @Daily ", "30 0 0 * * *"])
def test_a_monitor_is_given_five_plain_fields(cron):
    assert Schedule(cron).minutes == "0 0 * * *"


@pytest.mark.parametrize(
    ("weekdays", "expected"),
    [
        ("SAT-SUN", "Sat Sun"),
        ("6-0", "Sat Sun"),
        ("mon-sun", "Mon Tue Wed Thu Fri Sat Sun"),
        ("tue,fri-sun/2", "Tue Fri Sun"),
        ("sun-tue", "Mon Tue Sun"),
        ("sun-sun", "Sun"),
    ],
)
def test_a_range_may_end_on_sunday(weekdays, expected):
    monday = at("2026-06-01T00:00Z")
    ticks = takewhile(lambda tick: tick < monday + 7 * 86400, Schedule(f"0 9 * * {weekdays}").after(monday))
    assert " ".join(f"{datetime.fromtimestamp(tick, UTC):%a}" for tick in ticks) == expected


def test_an_interval_collapses_missed_ticks_and_is_read_back_from_its_text():
    interval, midnight = Interval("1h 30m"), at("2026-06-01T00:00Z")
    assert interval.due(midnight, midnight + 5399.9) == []
    assert interval.due(midnight, midnight + 5400) == [midnight + 5400]
    assert interval.due(midnight, midnight + 20_000) == [midnight + 3 * 5400]
    assert read_ticks(interval.text, "UTC").next_after(midnight) == midnight + 5400
