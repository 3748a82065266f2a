"""How many jobs the guards hold back. They wait in the broker's delays, which cannot be counted by queue.

Each is noted with the time at which it comes due, and counts until then. So no crash leaves a count wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from jobs.core.errors import RedisUnavailable
from jobs.core.job import Job
from jobs.core.outcomes import Defer
from jobs.redis.lua import CLOCK
from jobs.redis.store import Store

if TYPE_CHECKING:
    from jobs.app.broker import Broker

# `hold` takes the wait in milliseconds, and gives it back in seconds. Delays are rounded up to `step`.
HOLD = f"""{CLOCK}
local function hold(reason, wait)
  if ARGV[1] == '' then return text(wait / 1000) end
  local name = ARGV[1] .. ':' .. reason
  local held = KEYS[1] .. ':' .. name
  local span = math.ceil(wait / step) * step
  redis.call('ZREMRANGEBYSCORE', held, '-inf', text(now))
  redis.call('ZADD', held, text(now + span), ARGV[2])
  redis.call('SADD', KEYS[1], name)
  keep(held, span)
  keep(KEYS[1], span)
  return text(wait / 1000)
end
"""

_NOTE = f"{HOLD} return hold(ARGV[3], tonumber(ARGV[4]))"
_COUNT = f"""{CLOCK}
local counts = {{}}
for _, name in ipairs(redis.call('SMEMBERS', KEYS[1])) do
  local count = redis.call('ZCOUNT', KEYS[1] .. ':' .. name, '(' .. text(now), '+inf')
  if count > 0 then counts[#counts + 1] = {{name, count}} end
end
return counts
"""


def index(store: Store) -> str:
    return store.key("throttled")


def ask(broker: Broker, script: str, job: Job, keys: Sequence[str], *args: str | float) -> Any:
    """Run a script that begins with HOLD. Its own keys start at KEYS[2], and its own arguments at ARGV[3]."""
    store, step = broker.store, broker.backend.delay_step
    queue = "" if job.held else job.queue.name  # The database counts its own.
    return store.run(_with_step(script, step), [index(store), *keys], queue, job.id, *args)


@cache
def _with_step(script: str, seconds: float) -> str:
    return f"local step = {seconds * 1000}{script}"


def note(broker: Broker, job: Job, outcome: Defer) -> None:
    """Count a job that was held back by other means."""
    with suppress(RedisUnavailable):
        ask(broker, _NOTE, job, [], outcome.reason, outcome.after * 1000)


def throttled_by_reason(store: Store) -> dict[str, dict[str, int]]:
    """For each queue that has any, the jobs held back by each guard."""
    queues: dict[str, dict[str, int]] = {}
    for name, count in store.run(_COUNT, [index(store)]):
        queue, _, reason = name.rpartition(":")
        queues.setdefault(queue, {})[reason] = count
    return queues


def throttled_counts(store: Store) -> dict[str, int]:
    return {queue: sum(reasons.values()) for queue, reasons in throttled_by_reason(store).items()}
