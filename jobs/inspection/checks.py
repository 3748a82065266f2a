"""Whether Redis is fit for the work. The check writes to it, and leaves nothing behind."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import redis

from jobs.core.errors import RedisUnavailable
from jobs.core.status import Finding
from jobs.inspection.diagnosis import redis_down
from jobs.redis.lua import CLOCK
from jobs.redis.store import Store

_PROBE = f"{CLOCK} redis.call('SET', KEYS[1], '', 'PX', 1)"


def redis_server(store: Store) -> Iterator[Finding]:
    """It reads INFO, because hosted servers often disable CONFIG."""
    try:
        store.run(_PROBE, [store.key("probe")])
        info = store.call(_info)
    except RedisUnavailable as error:
        yield redis_down(str(error))
        return
    except redis.ResponseError as error:
        yield Finding("problem", "redis", f"Redis could not be checked: {error}")
        return
    if info is None:
        text = "Redis's eviction policy and persistence were not checked, as our user may not run INFO."
        yield Finding("note", "redis_unchecked", text)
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


def _info(client: Any) -> Any:
    try:
        return client.info()
    except redis.exceptions.NoPermissionError:
        return None
