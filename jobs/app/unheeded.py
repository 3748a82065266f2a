"""Options that are accepted, so that programs keep running, though nothing reads them. Each gets one warning."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import dramatiq

from jobs.client.hooks import Middleware
from jobs.core.options import FOR_THE_ACTOR, JOB_OPTIONS
from jobs.core.spelling import CELERY_SEND, advice, misspelt

if TYPE_CHECKING:
    from jobs.app.broker import Broker

log = logging.getLogger("jobs")

_NOT_FOR_JOBS = {
    "at": " Use with_options(at=...), or delay.",
    "broker_priority": " Use priority=-1, which overtakes the backlog.",
}
_OWN = " If the option is your own, list it in the actor_options of a middleware."


class Unheeded:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._warned: set[tuple[str, str]] = set()

    def warn(self, owner: str, name: str, fix: str) -> None:
        if (owner, name) not in self._warned:
            self._warned.add((owner, name))
            log.warning("%s: %s has no effect.%s", owner, name, fix)

    def check_actor(self, actor: dramatiq.Actor[Any, Any]) -> None:
        name, options = actor.actor_name, actor.options
        if options.get("pipe_target") is not None:
            self.warn(name, "pipe_target", " Join messages into a pipeline, as in a.message() | b.message().")
        self._check_retries(name, options, options)

    def check_job(self, message: dramatiq.Message[Any], actor: dramatiq.Actor[Any, Any] | None) -> None:
        """Any option that is not near one of ours is the application's own, and travels."""
        for name, value in message.options.items():
            if name in JOB_OPTIONS or value is None:
                continue
            if name == "eta" and isinstance(value, int | float) and value <= self._broker.clock() * 1000:
                continue  # It is left from an earlier delay of this message.
            # A time zone means nothing to us without a schedule, and applications pass their user's.
            of_actors = name in self._broker.actor_options and name != "timezone"
            fix = FOR_THE_ACTOR if of_actors else _misnamed(str(name))
            if fix and not self._is_claimed(name):
                self.warn(message.actor_name, name, fix + _OWN)
        self._check_retries(message.actor_name, message.options, actor.options if actor else {})

    def _check_retries(self, name: str, given: Mapping[str, Any], of_actor: Mapping[str, Any]) -> None:
        if given.get("max_retries") is not None and of_actor.get("retry_when") is not None:
            self.warn(name, "max_retries", " retry_when alone decides, so have it count the retries.")

    def _is_claimed(self, name: str) -> bool:
        theirs = (each for each in self._broker.middleware if not isinstance(each, Middleware))
        return any(name in each.actor_options for each in theirs if not _is_dramatiqs(each))


@lru_cache(maxsize=1024)
def _misnamed(name: str) -> str:
    if name in CELERY_SEND:
        return advice(name, (), CELERY_SEND)
    meant = misspelt(name, JOB_OPTIONS)
    return f" Did you mean {meant!r}?" if meant else _NOT_FOR_JOBS.get(name, "")


def _is_dramatiqs(middleware: object) -> bool:
    return type(middleware).__module__.startswith("dramatiq.")
