"""How many workflow runs there are. A database that hangs costs the caller little time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from jobs.app.broker import Broker
from jobs.core import background
from jobs.core.errors import DatabaseUnavailable
from jobs.core.status import StuckRuns

if TYPE_CHECKING:
    from jobs.database.engine import Database
    from jobs.database.runs import Totals

T = TypeVar("T")
_PATIENCE = 3


def stuck(broker: Broker) -> list[StuckRuns]:
    """It reads no other run, so every snapshot can afford it."""
    if not broker.settings.database_url:
        return []
    database = broker.database
    from jobs.database import runs

    counts = _in_time(database, lambda: runs.counts(database, ["stopped", "compensation_failed"]))
    return [StuckRuns(*group, counts[group]) for group in sorted(counts)]


def totals(broker: Broker) -> Totals:
    database = broker.database
    from jobs.database import runs

    return _in_time(database, lambda: runs.totals(database))


def _in_time(database: Database, read: Callable[[], T]) -> T:
    try:
        return background.start("runs", read).result(_PATIENCE)
    except TimeoutError:
        raise DatabaseUnavailable(
            f"The database at {database.address} has not answered for {_PATIENCE} s."
        ) from None
