"""Advice for an option or a setting that we do not have: Celery's name for one of ours, or a misspelling."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping

from jobs.core.text import suggest

_EITHER = {
    "queue": "use queue_name",
    "routing_key": "use queue_name",
    "exchange": "use queue_name",
    "expires": 'use max_age, as in max_age="60s"',
    "soft_time_limit": 'use time_limit, as in time_limit="30s"',
    "ignore_result": "pass nothing: a result is kept only with store_results=True",
    "serializer": "pass nothing: a job is JSON",
    "compression": "pass nothing: a job is not compressed",
}
CELERY_SEND = _EITHER | {
    "countdown": 'use delay, as in delay="60s"',
    "eta": "use with_options(at=...), or delay",
    "task_id": "use message_id",
    "link": "use on_success",
    "link_error": "use on_dead, or on_failure for every failed attempt",
    "retry": "pass nothing: a send keeps trying for send_timeout, and a job has max_retries",
    "retry_policy": "pass nothing: a send keeps trying for send_timeout, and a job has max_retries",
}
CELERY_TASK = _EITHER | {
    "name": "use actor_name",
    "bind": "call jobs.current() inside the job",
    "base": "use middleware, or on_success, on_failure and on_dead",
    "autoretry_for": "pass nothing, as any exception is retried, or use retry_when",
    "dont_autoretry_for": "use throws",
    "retry_kwargs": "use max_retries",
    "default_retry_delay": 'use min_backoff, as in min_backoff="3m"',
    "retry_backoff": 'use min_backoff, as in min_backoff="1s"',
    "retry_backoff_max": 'use max_backoff, as in max_backoff="10m"',
    "retry_jitter": "pass nothing: every backoff has jitter",
    "acks_late": "pass nothing: a job is always acked after it has run",
    "reject_on_worker_lost": "pass nothing: the job of a lost worker always runs again",
    "track_started": "use track=True",
    "pydantic": "pass nothing: annotations always restore models",
}
CELERY_SETTINGS = {
    "backend": "use redis_url",
    "result_backend": "use redis_url",
    "broker_use_ssl": "use an amqps:// broker_url, with broker_ca_file and broker_cert_file",
    "broker_connection_timeout": "use send_timeout",
    "result_expires": "give the actor result_ttl",
    "task_routes": "give the actor queue_name",
    "task_default_queue": "give the actor queue_name",
    "task_time_limit": "give the actor time_limit",
    "task_soft_time_limit": "give the actor time_limit",
    "task_acks_late": CELERY_TASK["acks_late"],
    "task_serializer": CELERY_TASK["serializer"],
    "task_always_eager": "use jobs.testing.Harness",
    "beat_schedule": "give the actor cron and timezone",
    "timezone": "give the actor cron and timezone",
    "imports": "name the modules, as in: jobsctl worker shop.tasks",
    "worker_concurrency": "start the worker with --processes and --threads",
    "worker_max_tasks_per_child": "start the worker with --max-jobs",
    "worker_max_memory_per_child": "start the worker with --max-memory",
    "worker_prefetch_multiplier": "pass nothing: the prefetch follows the jobs' duration",
}
# Fair guesses, which are also words that an application has options of its own by.
_GUESSES = {
    "id": "message_id",
    "job_id": "message_id",
    "timeout": "time_limit",
    "retries": "max_retries",
    "redis": "redis_url",
}


def advice(name: str, known: Collection[str], celery: Mapping[str, str]) -> str:
    """A sentence that leads from a name that we do not have to the right one, or nothing."""
    if name in celery:
        return f" In place of Celery's {name}, {celery[name]}."
    return suggest(_GUESSES[name] if _GUESSES.get(name, "") in known else name, known)


def misspelt(name: str, known: Collection[str]) -> str | None:
    """The name that was meant. It is stricter than `advice`, as this one may well be the application's own."""
    alike = [each for each in known if each[:1] == name[:1].lower()]
    return next(iter(difflib.get_close_matches(name.lower(), alike, n=1, cutoff=0.8)), None)
