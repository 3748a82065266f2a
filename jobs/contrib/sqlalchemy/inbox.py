"""The inbox: a job's key is recorded in the same transaction as its writes."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session

from jobs.app.runtime import get_broker
from jobs.outbox.database import MYSQL
from jobs.outbox.inbox import prune, read_retention, records_for
from jobs.outbox.sqlalchemy.database import EngineDatabase
from jobs.outbox.sqlalchemy.writer import engine_of

_RECORD = sa.text(
    "INSERT INTO jobs_inbox (actor, idempotency_key, created_at) "
    "VALUES (:actor, :idempotency_key, CURRENT_TIMESTAMP) ON CONFLICT DO NOTHING RETURNING 1"
)
_RECORD_IN_MYSQL = sa.text(
    "INSERT IGNORE INTO jobs_inbox (actor, idempotency_key, created_at) "
    "VALUES (:actor, :idempotency_key, UTC_TIMESTAMP())"
)


def first_time(session: Session | scoped_session[Any] | sa.Connection, key: object = None) -> bool:
    """Record the running job in this transaction. False if an earlier run has committed.

    `key` defaults to the job's idempotency key, or else its id.
    """
    records = records_for(key)
    bind = session if isinstance(session, sa.Connection) else session.get_bind(clause=_RECORD)
    if bind.dialect.name in MYSQL:
        results: Any = (session.execute(_RECORD_IN_MYSQL, record) for record in records)
        return all(result.rowcount for result in results)
    return all(session.execute(_RECORD, record).first() is not None for record in records)


def prune_inbox(engine: object, retention: timedelta | str) -> int:
    """Delete the records that are older than `retention`, and say how many. Their keys then count as new.

    `engine` is what `jobs.configure(outbox=...)` takes.
    """
    before = datetime.now(UTC) - read_retention(retention, get_broker().settings)
    database = EngineDatabase(engine_of(engine, "prune_inbox"))
    return prune(database, before if database.vendor == "postgresql" else f"{before:%Y-%m-%d %H:%M:%S}")
