"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0001", None


def _where(condition: str) -> dict[str, Any]:
    return {"postgresql_where": sa.text(condition), "sqlite_where": sa.text(condition)}


def upgrade() -> None:
    op.create_table(
        "jobs_counters",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "name"),
    )
    op.create_table(
        "jobs_declared_limits",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("keyed", sa.Boolean(), nullable=False),
        sa.Column("value", sa.Text(), nullable=True),
        sa.Column("has_keys", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "kind", "actor", "queue"),
    )
    op.create_table(
        "jobs_held",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("line", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.Column("headers", sa.LargeBinary(), nullable=False),
        sa.Column("held_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.Column("redelivered", sa.Boolean(), nullable=False),
        sa.Column("taker", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "jobs_held_expiring",
        "jobs_held",
        ["expires_at"],
        **_where("expires_at IS NOT NULL AND taker IS NULL"),
    )
    op.create_index("jobs_held_job", "jobs_held", ["job_id"])
    op.create_index("jobs_held_taken", "jobs_held", ["taker", "line"], **_where("taker IS NOT NULL"))
    op.create_index("jobs_held_waiting", "jobs_held", ["line", "position", "id"], **_where("taker IS NULL"))
    op.create_table(
        "jobs_history",
        sa.Column("id_hash", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("arguments", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("sent_at", sa.Double(), nullable=False),
        sa.Column("attempts", sa.BigInteger(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("duration", sa.Double(), nullable=True),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("due_at", sa.Double(), nullable=True),
        sa.Column("body", sa.LargeBinary(), nullable=True),
        sa.Column("retry_state", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id_hash", "queue", "at"),
    )
    op.create_index("jobs_history_at", "jobs_history", ["namespace", "at"])
    op.create_index("jobs_history_not_done", "jobs_history", ["namespace", "at"], **_where("state <> 'done'"))
    op.create_table(
        "jobs_limits",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=True),
        sa.Column("revision", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "kind", "name", "key"),
    )
    op.create_index("jobs_limits_revision", "jobs_limits", ["namespace", "revision"])
    op.create_table(
        "jobs_lines",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("gate", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("turn", sa.Double(), nullable=False),
        sa.Column("wake_at", sa.Double(), nullable=True),
        sa.Column("blocked_by", sa.Text(), nullable=True),
        sa.Column("taker", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "jobs_lines_blocked", "jobs_lines", ["blocked_by", "turn"], **_where("wake_at IS NOT NULL")
    )
    op.create_index("jobs_lines_empty", "jobs_lines", ["id"], **_where("size = 0"))
    op.create_index("jobs_lines_key", "jobs_lines", ["namespace", "queue", "key", "turn"])
    op.create_index(
        "jobs_lines_open",
        "jobs_lines",
        ["namespace", "queue", "turn"],
        **_where("size > 0 AND wake_at IS NULL"),
    )
    op.create_index("jobs_lines_parked", "jobs_lines", ["wake_at"], **_where("wake_at IS NOT NULL"))
    op.create_index("jobs_lines_taken", "jobs_lines", ["taker"], **_where("taker IS NOT NULL"))
    op.create_table(
        "jobs_schedules",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.Column("ticks", sa.Text(), nullable=False),
        sa.Column("timezone", sa.Text(), nullable=False),
        sa.Column("missed", sa.Text(), nullable=False),
        sa.Column("next_tick", sa.BigInteger(), nullable=False),
        sa.Column("last_tick", sa.BigInteger(), nullable=True),
        sa.Column("wake_at", sa.Double(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("namespace", "name"),
    )
    op.create_index("jobs_schedules_due", "jobs_schedules", ["namespace", "wake_at"])
    op.create_table(
        "jobs_takers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
