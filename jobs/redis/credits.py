"""How many sends all processes have been allowed under a queue's `max_length`. The count only ever rises."""

from __future__ import annotations

from typing import NamedTuple

from jobs.core.errors import RedisUnavailable
from jobs.redis.store import Store

_KEPT_MILLIS = 60_000
_READ = f"""
redis.call('PEXPIRE', KEYS[1], {_KEPT_MILLIS})
return redis.call('GET', KEYS[1]) or '0'
"""
_CLAIM = f"""
if tonumber(redis.call('GET', KEYS[1]) or 0) + tonumber(ARGV[1]) > tonumber(ARGV[2]) then return 0 end
redis.call('INCRBY', KEYS[1], ARGV[1])
redis.call('PEXPIRE', KEYS[1], {_KEPT_MILLIS})
return 1
"""


class Tally(NamedTuple):
    """Both methods give None while Redis is down."""

    store: Store
    queue: str

    def read(self) -> int | None:
        return self._run(_READ)

    def claim(self, count: int, ceiling: int) -> int | None:
        """Add `count`, unless that would pass `ceiling`. Zero if it would."""
        return self._run(_CLAIM, count, ceiling)

    def _run(self, script: str, *args: int) -> int | None:
        try:
            return int(self.store.run(script, [self.store.key("credits", self.queue)], *args))
        except RedisUnavailable:
            return None
