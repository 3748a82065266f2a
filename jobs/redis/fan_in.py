"""The state of one fan-out, in Redis: which members have ended, and how. Every step may be repeated."""

from __future__ import annotations

import itertools
from typing import Any

import msgspec

from jobs.core import encryption
from jobs.core.arguments import decode_result
from jobs.core.fan_in import DeadMember, Progress, Verdict
from jobs.redis.store import Store

_PAGE = 1000

_OPEN = """
if redis.call('HSETNX', KEYS[1], 'total', ARGV[1]) == 1 then
  redis.call('HSET', KEYS[1], 'then', ARGV[2], 'ttl', ARGV[3], 'succeeded', 0)
  redis.call('PEXPIRE', KEYS[1], ARGV[3])
end
return redis.call('HMGET', KEYS[1], 'total', 'closed')
"""

# A success is final. A death stands only until a replay or another delivery succeeds.
_RECORD = """
local state, succeeded, results, dead, signal = unpack(KEYS)
local index, kind, value, step = unpack(ARGV)
local total, ttl, closed = unpack(redis.call('HMGET', state, 'total', 'ttl', 'closed'))
if not total then return 'unknown' end
if closed then return 'closed' end
if kind == 'passed' then
  redis.call('HSET', state, 'passed:' .. step, 1)
elseif redis.call('HEXISTS', state, 'passed:' .. step) == 0 and redis.call('GETBIT', succeeded, index) == 0 then
  if kind == 'dead' then
    redis.call('HSET', dead, index, value)
  else
    redis.call('SETBIT', succeeded, index, 1)
    redis.call('HINCRBY', state, 'succeeded', 1)
    redis.call('HDEL', dead, index)
    if value ~= 'null' then redis.call('HSET', results, index, value) end
  end
end
local complete = redis.call('HGET', state, 'succeeded') + redis.call('HLEN', dead) >= tonumber(total)
if complete then redis.call('RPUSH', signal, 1) end
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ttl) end
return complete and 'complete' or 'open'
"""

_CLOSE = """
redis.call('HSET', KEYS[1], 'closed', 1)
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ARGV[1]) end
"""


class FanInState:
    def __init__(self, store: Store, id: str) -> None:
        self.id = id
        self._store = store
        self._keys = [
            store.key("fan-out", part, id) for part in ("state", "succeeded", "results", "dead", "signal")
        ]
        self._state, self._succeeded, self._results, self._dead, self._signal = self._keys

    def open(self, total: int, then: bytes, seconds: float) -> tuple[int, bool]:
        """Make it, unless it exists. Returns its number of members, and whether it is closed."""
        known, closed = self._store.run(_OPEN, [self._state], total, then, _millis(seconds))
        return int(known), bool(closed)

    def succeeded(self, index: int, result: str, step: str = "") -> Verdict:
        return self._record(index, "succeeded", result, step)

    def died(self, member: DeadMember) -> Verdict:
        return self._record(member.index, "dead", encryption.encrypt(msgspec.json.encode(member)), member.id)

    def passed(self, index: int, step: str) -> Verdict:
        """A step of a pipeline has handed on, so a repeat of it no longer speaks for the member."""
        return self._record(index, "passed", b"", step)

    def close(self, seconds: float) -> None:
        """The callback is stored. Nothing changes any more, and the results stay for `seconds`."""
        self._store.run(_CLOSE, self._keys, _millis(seconds))

    def delete(self) -> None:
        self._store.call(lambda client: client.delete(*self._keys))

    def wait(self, seconds: float) -> bool:
        """Whether it became complete within that time, which must be below the client's own timeout."""
        return bool(self._store.call(lambda client: client.blpop([self._signal], max(seconds, 0.01))))

    def callback(self) -> str | None:
        then: str | None = self._store.call(lambda client: client.hget(self._state, "then"))
        return then

    def progress(self) -> Progress | None:
        (total, succeeded), failed = self._store.call(
            lambda client: (
                client.pipeline().hmget(self._state, "total", "succeeded").hlen(self._dead).execute()
            )
        )
        return None if total is None else Progress(int(total), int(succeeded), failed)

    def dead(self, limit: int | None = None) -> list[DeadMember]:
        def read(client: Any) -> dict[str, str]:
            return dict(itertools.islice(client.hscan_iter(self._dead, count=_PAGE), limit))

        members = [
            msgspec.json.decode(encryption.decrypt(text), type=DeadMember)
            for text in self._store.call(read).values()
        ]
        return sorted(members, key=lambda member: member.index)

    def results(self) -> dict[int, Any]:
        """By index. Results of None are not kept."""
        found = self._store.call(lambda client: dict(client.hscan_iter(self._results, count=_PAGE)))
        return {int(index): decode_result(text) for index, text in found.items()}

    def successes(self, total: int) -> set[int]:
        words = [word for start in range(0, total, 32) for word in ("GET", "u32", start)]
        bits = self._store.call(lambda client: client.execute_command("BITFIELD", self._succeeded, *words))
        return {index for index in range(total) if bits[index // 32] >> (31 - index % 32) & 1}

    def _record(self, index: int, kind: str, value: str | bytes, step: str) -> Verdict:
        verdict: Verdict = self._store.run(_RECORD, self._keys, index, kind, value, step)
        return verdict


def _millis(seconds: float) -> int:
    return max(round(seconds * 1000), 1)
