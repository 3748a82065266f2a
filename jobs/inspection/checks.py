"""Whether Redis is fit for the work. The check writes to it, and leaves nothing behind."""

from __future__ import annotations

from collections.abc import Iterator

import redis

from jobs.core.errors import RedisUnavailable
from jobs.core.status import Finding
from jobs.inspection.diagnosis import redis_down
from jobs.redis.store import Store


def redis_server(store: Store) -> Iterator[Finding]:
    """It reads INFO, because hosted servers often disable CONFIG."""
    try:
        store.call(lambda client: client.set(store.key("probe"), "", px=1))
        info = store.call(lambda client: client.info())
    except RedisUnavailable as error:
        yield redis_down(str(error))
        return
    except redis.ResponseError as error:
        yield Finding("problem", "redis", f"Redis could not be checked: {error}")
        return
    if info.get("maxmemory") != 0 and (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        text = (
            f"Redis may evict our keys, as its maxmemory-policy is {policy}: a job could then succeed twice, "
            "pass a limit or run after its cancel. Set maxmemory-policy to noeviction."
        )
        yield Finding("problem", "eviction", text)
    if info.get("aof_enabled") == 0:
        text = (
            "Redis keeps no append-only file, so a crash forgets recent idempotency keys, cancels and pauses. "
            "Set appendonly to yes."
        )
        yield Finding("note", "persistence", text)
