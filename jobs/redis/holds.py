"""The retry state of ordered jobs that wait unacked, for whichever process gets their partition next.

Without Redis such a job runs early and with a fresh count, but in order.
"""

from __future__ import annotations

from contextlib import suppress

from jobs.core.errors import RedisUnavailable
from jobs.core.job import Job
from jobs.redis.store import Store

_KEPT_SECONDS = 7 * 86400


def save(store: Store, job: Job, state: str, seconds: float) -> None:
    with suppress(RedisUnavailable):
        store.call(
            lambda client: client.set(store.key("hold", job.identity), state, ex=int(seconds) + _KEPT_SECONDS)
        )


def load(store: Store, job: Job) -> str | None:
    with suppress(RedisUnavailable):
        return store.call(lambda client: client.get(store.key("hold", job.identity)))  # type: ignore[no-any-return]
    return None


def delete(store: Store, job: Job) -> None:
    with suppress(RedisUnavailable):
        store.call(lambda client: client.delete(store.key("hold", job.identity)))
