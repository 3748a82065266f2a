"""Whether Redis and the payload store are fit for the work. The checks write, and leave nothing behind."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from typing import Any

import redis

from jobs.core.errors import RedisUnavailable
from jobs.core.status import Finding
from jobs.core.text import plural
from jobs.inspection.diagnosis import redis_down
from jobs.payloads.files import BODIES, StoreUnavailable
from jobs.payloads.store import Payloads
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


def payload_store(payloads: Payloads, retention: float) -> Iterator[Finding]:
    if not payloads.enabled:
        return
    files, probe = payloads.files, f"{BODIES}/probe-{secrets.token_hex(8)}"
    try:
        files.put(probe, b"probe")
        try:
            files.get(probe)
        finally:
            files.delete(probe)
        written = files.list(BODIES).values()
    except StoreUnavailable as error:
        yield Finding("problem", "payloads", f"{error} Large jobs wait, and cannot be sent.")
        return
    if old := sum(at < time.time() - retention for at in written):
        text = (
            f"The payload store has {plural(old, 'file')} older than dead_retention. Unless jobs or dead "
            "letters that old are waiting, they were left behind and can be deleted."
        )
        yield Finding("note", "old_payloads", text)


def _info(client: Any) -> Any:
    try:
        return client.info()
    except redis.exceptions.NoPermissionError:
        return None
