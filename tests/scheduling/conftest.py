import pytest

from jobs.app.runtime import get_broker
from jobs.database.tables import schedules


@pytest.fixture
def rewind():
    """`rewind(seconds, *names)` makes these schedules, or all, as they would be after so long with no worker."""

    def move(seconds, *names):
        update = schedules.update().where(schedules.c.name.in_(names)) if names else schedules.update()
        earlier = {name: schedules.c[name] - seconds for name in ("next_tick", "wake_at")}
        with get_broker().database.transaction() as connection:
            connection.execute(update.values(earlier))

    return move
