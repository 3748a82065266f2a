"""The inbox: a job's key is recorded in the same transaction as its writes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import dramatiq
from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, IntegrityError, connections, transaction
from django.utils import timezone
from dramatiq.middleware import SkipMessage

from jobs.app.runtime import get_broker
from jobs.client.hooks import Middleware
from jobs.contrib.django.database import DjangoDatabase, alias_of
from jobs.core.errors import ConfigError, Error
from jobs.core.job import Job
from jobs.core.outcomes import Done
from jobs.outbox.inbox import prune, read_retention, records_for


def first_time(key: object = None, *, using: str = DEFAULT_DB_ALIAS) -> bool:
    """Record the running job in the open transaction. False if an earlier run has committed.

    `key` defaults to the job's idempotency key, or else its id.
    """
    records = records_for(key)
    if not connections[using].in_atomic_block:
        raise Error("Call first_time() inside transaction.atomic(), together with the writes that it guards.")
    try:
        with transaction.atomic(using):
            for record in records:
                apps.get_model("jobs_queue", "InboxRecord").objects.using(using).create(**record)
    except IntegrityError:
        return False
    return True


def prune_inbox(retention: timedelta | str, *, using: str = DEFAULT_DB_ALIAS) -> int:
    """Delete the records that are older than `retention`, and say how many. Their keys then count as new."""
    before = timezone.now() - read_retention(retention, get_broker().settings)
    return prune(DjangoDatabase(using), connections[using].ops.adapt_datetimefield_value(before))


class Inbox(Middleware):
    actor_options = {"inbox"}

    def after_declare_actor(self, broker: dramatiq.Broker, actor: dramatiq.Actor[Any, Any]) -> None:
        if _alias(actor) and inspect.iscoroutinefunction(inspect.unwrap(actor.fn)):
            raise ConfigError(
                f"{actor.actor_name}: inbox needs a transaction, and Django has none in async code. Make it a "
                "plain def, or call jobs.contrib.django.first_time() inside sync_to_async."
            )

    def applies_to(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        return _alias(actor) is not None

    def call(self, job: Job, proceed: Callable[[], Any]) -> Any:
        alias = _alias(job.actor) if job.actor else None
        assert alias is not None
        with transaction.atomic(alias):
            if first_time(using=alias):
                return proceed()
        job.verdict = Done("duplicate")
        raise SkipMessage("The inbox has this job already.")


def _alias(actor: dramatiq.Actor[Any, Any]) -> str | None:
    return alias_of(actor.options.get("inbox"), f"{actor.actor_name}: inbox")
