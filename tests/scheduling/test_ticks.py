"""Which ticks each rule sends, and what schedules say when there is no database."""

import pytest

import jobs
from jobs.scheduling.ticks import due


@pytest.mark.parametrize(
    ("missed", "now", "ticks", "then"),
    [
        *[(rule, 106.5, [100, 105], 110) for rule in ("latest", "all", "skip")],
        ("latest", 127, [125], 130),
        ("all", 127, [100, 105, 110, 115, 120, 125], 130),
        ("all", 1000, list(range(100, 150, 5)), 150),
        ("skip", 127, [120, 125], 130),
    ],
)
def test_what_is_due(missed, now, ticks, then):
    assert due("@every 5s", "UTC", missed, 100, now) == (ticks, then)


def test_schedules_say_that_they_need_a_database(app):
    app.write("import jobs\n@jobs.actor\ndef digest(): ...")
    message = app.load().digest.message()
    for call in (
        lambda: jobs.schedule("a", message, every="1h"),
        lambda: jobs.unschedule("a"),
        jobs.schedules,
    ):
        with pytest.raises(jobs.ConfigError, match="JOBS_DATABASE_URL"):
            call()
