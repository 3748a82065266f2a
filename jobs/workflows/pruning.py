"""Deleting the runs and fan-outs whose retention is over."""

from __future__ import annotations

from jobs.database import fan_ins, runs
from jobs.database.engine import Database


def prune(database: Database) -> None:
    for delete_some in (runs.prune, fan_ins.prune):
        while delete_some(database):
            pass
