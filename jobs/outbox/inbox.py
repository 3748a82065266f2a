"""What the inbox records of the running job, and for how long."""

from __future__ import annotations

import hashlib
from datetime import timedelta

from jobs.core.durations import format_duration, parse_duration
from jobs.core.errors import ConfigError, Error
from jobs.core.job import running_job
from jobs.core.settings import Settings
from jobs.outbox.database import Connection
from jobs.outbox.table import BATCH_ROWS, delete_by_id, listed

_LONGEST_KEY = 255
# Ids rise with time, so the oldest records are found without an index on their age.
_EXPIRED = f"""
    SELECT id FROM (SELECT id, created_at FROM jobs_inbox WHERE id > :after ORDER BY id LIMIT {BATCH_ROWS}) AS step
    WHERE created_at < :before
"""


def records_for(key: object = None) -> list[dict[str, str]]:
    """The values of the two columns under the unique constraint, for each name that the actor goes by."""
    job = running_job()
    if job is None:
        raise Error("The inbox works only inside a job. Send the job instead of calling its function.")
    if key is None:
        key = job.options.get("idempotency_key") or job.identity.removeprefix(f"{job.queue.name}:")
    names = sorted({job.actor_name, *(job.plan.options.get("aliases") or ())})
    return [{"actor": name, "idempotency_key": _storable(str(key))} for name in names]


def read_retention(value: timedelta | str, settings: Settings) -> timedelta:
    retention = parse_duration(value, "retention")
    if retention.total_seconds() <= settings.dead_retention:
        raise ConfigError(
            f"retention={value!r} must be longer than dead_retention, which is "
            f"{format_duration(settings.dead_retention)}. A replayed dead letter could otherwise be applied twice."
        )
    return retention


def prune(database: Connection, before: object) -> int:
    """Delete the records made before a time, which is given as the database stores it. Each step commits."""
    count = after = 0
    delete = delete_by_id(database, "jobs_inbox")
    while ids := [id for (id,) in database.execute(_EXPIRED, after=after, before=before)]:
        # SQLite may since have given one of the ids to a new record.
        database.execute(f"{delete} WHERE id IN ({listed(ids)}) AND created_at < :before", before=before)
        count, after = count + len(ids), max(ids)
    return count


def _storable(key: str) -> str:
    """Different keys stay different, whatever their length or characters."""
    if len(key) <= _LONGEST_KEY and key.isprintable() and not key.startswith("sha256:"):
        return key
    return "sha256:" + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
