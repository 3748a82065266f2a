"""The recent decisions of every autoscaler in a namespace, kept in Redis for people to read."""

import msgspec

from jobs.redis.store import Store

LENGTH = 200
_RETENTION = 14 * 86400

_APPEND = """
if redis.call('LINDEX', KEYS[1], 0) ~= ARGV[1] then redis.call('LPUSH', KEYS[1], ARGV[1]) end
redis.call('LTRIM', KEYS[1], 0, ARGV[2] - 1)
redis.call('EXPIRE', KEYS[1], ARGV[3])
"""


class Entry(msgspec.Struct, frozen=True):
    """One decision. `after` differs from `wanted` where busy workers were spared or the platform failed."""

    at: float
    """Seconds since the epoch."""
    target: str
    before: int
    wanted: int
    after: int
    reason: str
    dry_run: bool = False


def record(store: Store, entry: Entry) -> None:
    """Add a decision, and drop the oldest beyond `LENGTH`."""
    store.run(_APPEND, [store.key("autoscale", "decisions")], msgspec.json.encode(entry), LENGTH, _RETENTION)


def recent(store: Store, limit: int = 20) -> list[Entry]:
    """The last decisions, newest first."""
    rows = store.call(lambda client: client.lrange(store.key("autoscale", "decisions"), 0, limit - 1))
    return [msgspec.json.decode(row, type=Entry) for row in rows]
