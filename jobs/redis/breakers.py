"""The circuit breakers that are open, for those who watch."""

from __future__ import annotations

from dataclasses import dataclass

from jobs.redis.lua import CLOCK
from jobs.redis.store import Store

_LIST = f"""{CLOCK}
local found = {{}}
for _, key in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], text(now), '+inf', 'LIMIT', 0, 1000)) do
  local state = redis.call('HMGET', key, 'name', 'key', 'queue', 'opened', 'probe_at', 'error')
  if state[4] then
    state[4], state[5] = text(now - state[4]), text(math.max(state[5] - now, 0))
    found[#found + 1] = state
  end
end
return found
"""


@dataclass(frozen=True)
class OpenBreaker:
    """Times are in seconds. `name` is the actor's, or the one that several share."""

    name: str
    key: str
    queue: str
    open_for: float
    probe_in: float
    error: str


def index(store: Store) -> str:
    return store.key("breakers")


def open_breakers(store: Store) -> list[OpenBreaker]:
    """Up to a thousand of them."""
    return [
        OpenBreaker(name, key, queue, float(open_for) / 1000, float(probe_in) / 1000, error)
        for name, key, queue, open_for, probe_in, error in store.run(_LIST, [index(store)])
    ]
