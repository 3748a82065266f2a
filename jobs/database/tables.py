"""The tables as they are now. Each change needs a migration, which the release before it can work beside.

Times are seconds since the epoch.
"""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

REVISION = "0003"
VERSION_TABLE = "jobs_version"
Serial = BigInteger().with_variant(Integer, "sqlite")

metadata = sa.MetaData()


def partial_index(name: str, *columns: str, where: str) -> sa.Index:
    return sa.Index(name, *columns, postgresql_where=sa.text(where), sqlite_where=sa.text(where))


# The held jobs of one queue and key that the same limits apply to.
lines = sa.Table(
    "jobs_lines",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("namespace", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("gate", Text, nullable=False),
    Column("size", Integer, nullable=False),  # Its jobs that no process has taken.
    Column("turn", Double, nullable=False),
    Column("wake_at", Double),  # Set while it is parked.
    Column("blocked_by", Text),  # The limit that parked it, until it is next served.
    Column("taker", Text),  # The process that alone may serve it, if order matters.
    sa.Index("jobs_lines_key", "namespace", "queue", "key", "turn"),
    partial_index("jobs_lines_open", "namespace", "queue", "turn", where="size > 0 AND wake_at IS NULL"),
    partial_index("jobs_lines_parked", "wake_at", where="wake_at IS NOT NULL"),
    partial_index("jobs_lines_blocked", "blocked_by", "turn", where="wake_at IS NOT NULL"),
    partial_index("jobs_lines_taken", "taker", where="taker IS NOT NULL"),
    partial_index("jobs_lines_empty", "id", where="size = 0"),
)

held = sa.Table(
    "jobs_held",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("line", BigInteger, nullable=False),
    Column("position", BigInteger, nullable=False),  # In its line. Equals go by id.
    Column("job_id", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Column("headers", LargeBinary, nullable=False),
    Column("held_at", Double, nullable=False),
    Column("expires_at", Double),  # From then on it leaves out of turn. Zero if it was cancelled.
    Column("redelivered", Boolean, nullable=False),
    Column("taker", Text),
    sa.Index("jobs_held_job", "job_id"),
    partial_index("jobs_held_waiting", "line", "position", "id", where="taker IS NULL"),
    partial_index("jobs_held_taken", "taker", "line", where="taker IS NOT NULL"),
    partial_index("jobs_held_expiring", "expires_at", where="expires_at IS NOT NULL AND taker IS NULL"),
    sqlite_autoincrement=True,
)

# The processes that take held jobs. What a silent one has taken goes back.
takers = sa.Table(
    "jobs_takers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("seen_at", Double, nullable=False),
)

# Numbers that only rise: the turn that each queue now serves, the revision of the limits, and ended runs.
counters = sa.Table(
    "jobs_counters",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
)

# The limits, weights and pauses set at run time. One that was cleared has no value.
limits = sa.Table(
    "jobs_limits",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text),
    Column("revision", Double, nullable=False),
    sa.Index("jobs_limits_revision", "namespace", "revision"),
)

# What the code has declared, so that a process without it can tell which limits can be set.
declared_limits = sa.Table(
    "jobs_declared_limits",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("actor", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("queue", Text, primary_key=True),
    Column("keyed", Boolean, nullable=False),
    Column("value", Text),
    Column("has_keys", Boolean, nullable=False),
)

# One row for each attempt, and one for a job that waits, runs, or ended without one. Its latest is its state.
history = sa.Table(
    "jobs_history",
    metadata,
    Column("id_hash", BigInteger, primary_key=True, autoincrement=False),  # Of the namespace and the id.
    Column("queue", Text, primary_key=True),  # An event has the same id in every group.
    Column("at", Double, primary_key=True),
    Column("namespace", Text, nullable=False),
    Column("arguments", Text, nullable=False),  # A JSON object.
    Column("job_id", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("sent_at", Double, nullable=False),
    Column("attempts", BigInteger, nullable=False),
    Column("worker", Text),
    Column("duration", Double),  # Set if the row is an attempt's. The others go once there is a later one.
    Column("reason", Text),
    Column("error", Text),
    Column("due_at", Double),
    Column("body", LargeBinary),  # Of a job in the broker's delays, so that a copy can be sent.
    Column("retry_state", Text),
    sa.Index("jobs_history_at", "namespace", "at"),
    partial_index("jobs_history_not_done", "namespace", "at", where="state <> 'done'"),
)

# The schedules set at run time.
schedules = sa.Table(
    "jobs_schedules",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("actor", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Column("ticks", Text, nullable=False),  # A cron expression, or an interval as "@every 15m".
    Column("timezone", Text, nullable=False),
    Column("missed", Text, nullable=False),
    Column("next_tick", BigInteger, nullable=False),  # The first that the broker has not confirmed.
    Column("last_tick", BigInteger),
    Column("wake_at", Double),  # Its next tick, or the end of a claim on that. Empty while it is paused.
    Column("error", Text),  # Why its next tick could not be sent.
    sa.Index("jobs_schedules_due", "namespace", "wake_at"),
)

# The runs of workflows. `core/runs.py` explains the columns of this table and the next.
runs = sa.Table(
    "jobs_runs",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("namespace", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("workflow", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("wake_at", Double),
    Column("expires_at", Double),
    Column("epoch", Integer, nullable=False, server_default="0"),
    Column("generation", Integer, nullable=False, server_default="0"),
    Column("open_steps", Integer, nullable=False, server_default="0"),
    Column("length", Integer, nullable=False, server_default="0"),
    Column("size", BigInteger, nullable=False, server_default="0"),
    Column("spares", Integer, nullable=False, server_default="0"),
    Column("patches", Text, nullable=False, server_default="[]"),
    Column("waits_for", Text),
    Column("ends_as", Text),
    Column("failed_from", Integer),
    Column("failed_to", Integer),
    Column("parent", Text),
    Column("error", Text),
    Column("crashes", Integer, nullable=False, server_default="0"),
    sa.Index("jobs_runs_id", "namespace", "id", unique=True),
    sa.Index("jobs_runs_started", "namespace", "started_at"),
    partial_index("jobs_runs_due", "namespace", "wake_at", where="wake_at IS NOT NULL"),
    partial_index("jobs_runs_expiring", "namespace", "expires_at", where="expires_at IS NOT NULL"),
    partial_index("jobs_runs_not_done", "namespace", "state", "workflow", where="state <> 'done'"),
)

steps = sa.Table(
    "jobs_steps",
    metadata,
    Column("run", BigInteger, primary_key=True, autoincrement=False),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("arguments", Text),
    Column("sensitive", Text, nullable=False, server_default=""),
    Column("job_id", Text),
    Column("due_at", Double),
    Column("ended_at", Double),
    Column("result", Text),
    Column("reason", Text),
    Column("error", Text),
    Column("body", LargeBinary),
    Column("copy", Text),  # The send that has claimed it.
    Column("attempts", Integer, nullable=False, server_default="0"),
    Column("started_at", Double),  # Of its latest attempt.
    Column("failures", Text, nullable=False, server_default=""),
)

# The signals that no wait has taken yet.
signals = sa.Table(
    "jobs_signals",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("run", BigInteger, nullable=False),
    Column("name", Text, nullable=False),
    Column("value", Text, nullable=False),
    Column("sent_at", Double, nullable=False),
    sa.Index("jobs_signals_run", "run", "id"),
    sqlite_autoincrement=True,
)

fan_ins = sa.Table(
    "jobs_fan_ins",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("total", Integer, nullable=False),
    Column("succeeded", Integer, nullable=False, server_default="0"),
    Column("failed", Integer, nullable=False, server_default="0"),
    Column("callback", Text, nullable=False),
    Column("closed", Boolean, nullable=False, server_default=sa.false()),
    Column("patience", Double, nullable=False),  # How long it outlives the latest end of a member.
    Column("expires_at", Double, nullable=False),
    sa.Index("jobs_fan_ins_expiring", "namespace", "expires_at"),
)

# How each member has ended. A row with a `step` is a job of the member's pipeline that has handed on.
fan_in_members = sa.Table(
    "jobs_fan_in_members",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("member", Integer, primary_key=True, autoincrement=False),
    Column("step", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("value", Text, nullable=False),
)

# The dead letters that the broker would have deleted by now, or soon.
dead_letters = sa.Table(
    "jobs_dead_letters",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("namespace", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Column("headers", LargeBinary, nullable=False),
    Column("expires_at", Double, nullable=False),
    sa.Index("jobs_dead_letters_queue", "namespace", "queue", "id"),
    sqlite_autoincrement=True,
)
