"""The job search and a job's page. Arguments leave as text, since JavaScript would round large integers."""

from __future__ import annotations

import re
import shlex
from datetime import datetime, timedelta
from typing import cast

from jobs.app.runtime import get_broker
from jobs.core.durations import parse_duration
from jobs.core.errors import ConfigError, Error
from jobs.core.history import State
from jobs.core.text import shorten
from jobs.dashboard.actions import Name, Order, Progress
from jobs.dashboard.records import Row, json_text, plain, version_of
from jobs.history import Attempt, JobRecord, reschedule, search, show
from jobs.history.searching import is_off

FILTERS = ("actor", "queue", "state", "arguments", "since", "until")
_MOST = 100
_PREVIEW = 200
_WAITING = ("delayed", "held")


class RunOrder(Order, frozen=True):
    id: Name
    version: Name


def find(actor: str, queue: str, state: str, arguments: str, since: str, until: str) -> Row:
    """With the history off, only held jobs can be found."""
    wanted, span = _pairs(arguments), (_moment("Since", since), _moment("Until", until))
    history = not is_off(get_broker().database)
    if not (history or state):
        state = "held"
    found = []
    if history or state == "held":
        found = search(
            actor=actor.strip() or None,
            queue=queue.strip() or None,
            state=cast(State, state) or None,
            arguments=wanted,
            since=span[0],
            until=span[1],
            limit=_MOST + 1,
        )
    rows = [
        plain(job) | {"arguments": shorten(json_text(job.arguments, 0), _PREVIEW)} for job in found[:_MOST]
    ]
    return {"history": history, "state": state, "jobs": rows, "more": len(found) > _MOST}


def one(job_id: str) -> Row:
    """An event has a copy in each group."""
    found = show(job_id)
    copies = [
        plain(job) | {"arguments": json_text(job.arguments), "history": [*map(plain, runs)]}
        for job, runs in found
    ]
    return {"history": not is_off(get_broker().database), "copies": copies, "version": _version(found)}


def run_now(order: RunOrder, _: Progress) -> str:
    if _version(found := show(order.id)) != order.version:
        states = " and ".join(sorted({job.state for job, _ in found})) or "no longer waiting"
        raise Error(f"Job {order.id} has changed since you saw it, and is {states}. Nothing was done.")
    if reschedule(order.id) == "held":
        return f"Job {order.id} is tried next. Its limits, a pause and its order still apply."
    return f"Job {order.id} is queued."


def _version(found: list[tuple[JobRecord, list[Attempt]]]) -> str:
    waits = (job for job, _ in found if job.state in _WAITING)
    return version_of([(job.queue, job.state, job.attempts, job.updated_at, job.due_at) for job in waits])


def _pairs(text: str) -> dict[str, str]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        given = list(words)
    except ValueError:
        raise ConfigError(
            """Arguments: a quote is not closed. Write, for example: name="O'Neil"."""
        ) from None
    pairs: dict[str, str] = {}
    for word in given:
        name, equals, value = word.partition("=")
        if not (name and equals):
            raise ConfigError(
                f'Arguments: {word!r:.80} is not NAME=VALUE, as in: order_id=123 city="New York"'
            )
        if pairs.setdefault(name, value) != value:
            raise ConfigError(f"Arguments: {name} has two values, and no job could match both.")
    return pairs


def _moment(label: str, text: str) -> datetime | timedelta | None:
    if not (text := text.strip()):
        return None
    try:
        if not re.match(r"\d{4}-", text):
            return parse_duration(text, label)
        if (moment := datetime.fromisoformat(text)).tzinfo is not None:
            return moment
    except ValueError:
        pass
    raise ConfigError(
        f"{label}: {text!r:.80} is neither a duration, such as 2h, nor a time with a zone, such as 2030-01-31T09:00Z."
    )
