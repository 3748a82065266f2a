"""Workers' heartbeats in Redis. Each one also brings the counts gathered since the one before."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain

import msgspec

from jobs.core.status import Worker
from jobs.redis.store import Store

SILENCE = 10
KEPT_MINUTES = 62
MONTH = 30 * 86400

# The sequence number keeps a beat that is sent again, after a lost reply, from being counted twice.
# HSET comes first, so that a full Redis refuses every beat: it refuses a script only at its first write.
_BEAT = """
local workers, seen, sequence, totals = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local id, time = ARGV[1], redis.call('TIME')
redis.call('HSET', workers, id, ARGV[2])
if tonumber(redis.call('GET', sequence) or 0) < tonumber(ARGV[3]) then
  local minute = KEYS[5] .. math.floor(time[1] / 60)
  for i = 8, #ARGV, 2 do
    redis.call('HINCRBY', i < 8 + 2 * ARGV[7] and totals or minute, ARGV[i], ARGV[i + 1])
  end
  redis.call('EXPIRE', minute, ARGV[5])
  redis.call('EXPIRE', totals, ARGV[6])
  redis.call('SET', sequence, ARGV[3], 'EX', ARGV[5])
end
redis.call('ZADD', seen, ARGV[2] == '' and 0 or time[1] + time[2] / 1e6, id)
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', seen, '-inf', time[1] - ARGV[4] - 1)) do
  redis.call('HDEL', workers, gone)
  redis.call('ZREM', seen, gone)
end
redis.call('EXPIRE', workers, ARGV[5])
redis.call('EXPIRE', seen, ARGV[5])
"""
_decode = msgspec.json.Decoder(Worker).decode


def beat(
    store: Store,
    worker_id: str,
    worker: Worker | None,
    sequence: int,
    totals: Mapping[str, int],
    minute: Mapping[str, int],
) -> None:
    """Without a `worker`, this is the process's last word."""
    keys = [
        ("workers",),
        ("workers", "seen"),
        ("workers", "sequence", worker_id),
        ("totals",),
        ("minute", ""),
    ]
    store.run(
        _BEAT,
        [store.key(*parts) for parts in keys],
        worker_id,
        msgspec.json.encode(worker) if worker else "",
        sequence,
        SILENCE,
        KEPT_MINUTES * 60,
        MONTH,
        len(totals),
        *chain.from_iterable(chain(totals.items(), minute.items())),  # type: ignore[arg-type]
    )


def live_workers(store: Store) -> list[Worker]:
    """It also writes, because a Redis that takes no heartbeats would pass for one with no workers."""
    _, (now, micros), records, seen = store.call(
        lambda client: (
            client.pipeline(transaction=False)
            .set(store.key("probe"), "", px=1)
            .time()
            .hgetall(store.key("workers"))
            .zrange(store.key("workers", "seen"), 0, -1, withscores=True)
            .execute()
        )
    )
    live = [
        msgspec.structs.replace(_decode(records[worker_id]), seen_at=at)
        for worker_id, at in seen
        if now + micros / 1e6 - at <= SILENCE and records.get(worker_id)
    ]
    return sorted(live, key=lambda worker: (worker.host, worker.parent_pid, worker.pid))
