"""Redis, which holds only coordination. A plain job never needs it."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from jobs.core import errors
from jobs.core.errors import ConfigError, RedisUnavailable
from jobs.core.settings import address
from jobs.redis.pipeline import Pipeline

T = TypeVar("T")

REDIS_OUTAGES = (
    redis.ConnectionError,
    redis.TimeoutError,
    redis.ReadOnlyError,
    redis.exceptions.MasterDownError,
    redis.exceptions.OutOfMemoryError,
)
OUTAGES = (*errors.OUTAGES, *REDIS_OUTAGES)
# Redis is up but takes no work: its disk is full, a script hogs it, or it lacks its replicas.
_REFUSALS = ("MISCONF ", "BUSY ", "NOREPLICAS ")
_TIMEOUT = 3.0
_REST = 0.5


def connect(url: str, **options: Any) -> redis.Redis:
    """A client that connects at first use. It tries once more, as a pooled connection may have gone stale."""
    retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
    options.setdefault("max_connections", 2**31)  # The threads are the limit. Its own would be 100.
    try:
        client: redis.Redis = redis.Redis.from_url(
            url, socket_connect_timeout=_TIMEOUT, socket_keepalive=True, retry=retry, **options
        )
    except ValueError as error:
        raise ConfigError(f"redis_url (JOBS_REDIS_URL) cannot be used: {error}") from None
    return client


class Store:
    """One namespace of a Redis server. Replies are text, and every outage is a RedisUnavailable."""

    def __init__(self, url: str, namespace: str, connect: Callable[..., redis.Redis] = connect) -> None:
        self.client = connect(url, socket_timeout=_TIMEOUT, decode_responses=True)
        self.patient = connect(url, socket_timeout=None)  # For commands that block. Its replies are bytes.
        self._pipeline: Pipeline | None = None
        self._namespace = namespace
        self._address = address(url)
        self._problem = ""
        self._resting_until = 0.0

    def key(self, *parts: str) -> str:
        return ":".join((self._namespace, *parts))

    def call(self, action: Callable[[Any], T]) -> T:
        """Run `action` on the client. After a timeout, calls fail at once for a while, to spare threads."""
        if self._resting_until:
            if time.monotonic() < self._resting_until:
                raise RedisUnavailable(self._problem)
            self._resting_until = time.monotonic() + _TIMEOUT  # This caller alone finds out.
        try:
            result = action(self.client)
        except redis.RedisError as error:
            if not isinstance(error, REDIS_OUTAGES) and not str(error).startswith(_REFUSALS):
                self._resting_until = 0.0
                raise
            self._problem = f"Redis at {self._address} is unavailable: {error}"
            self._resting_until = time.monotonic() + _REST if isinstance(error, redis.TimeoutError) else 0.0
            raise RedisUnavailable(self._problem) from error
        self._resting_until = 0.0
        return result

    def run(self, script: str, keys: Sequence[str], *args: str | bytes | float) -> Any:
        """Run a Lua script. A lost reply can make it run twice."""

        def evaluate(client: Any) -> Any:
            via = self._pipeline if self._pipeline and self._pipeline.pid == os.getpid() else client
            try:
                return via.execute_command("EVALSHA", _digest(script), len(keys), *keys, *args)
            except redis.exceptions.NoScriptError:
                return via.execute_command("EVAL", script, len(keys), *keys, *args)

        return self.call(evaluate)

    def batch_scripts(self) -> None:
        """From now on, the scripts of this process's threads share their round trips."""
        self._pipeline = Pipeline(self.client.connection_pool)

    def close(self) -> None:
        self.client.close()
        self.patient.close()


@cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
