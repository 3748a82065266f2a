"""What Redis knows of jobs that may kill their process: each one's mark, and whose turn it is on a host.

A mark says in what company a job last ran without ending: `running` beside any others, `among 250` in a round of
that size, or alone, as the number of its deaths. `overran` says that it held the GIL past its time limit.
"""

from __future__ import annotations

import socket
from collections.abc import Sequence

from jobs.redis.leases import Lease, new_token
from jobs.redis.lua import CLOCK
from jobs.redis.store import Store

OVERRAN = "overran"
_AMONG = "among "
_MARK_SECONDS = 7 * 86400
_TURN_MS = 3_000

_ACCUSE = f"""
local mark = redis.call('GET', KEYS[1])
if mark ~= '{OVERRAN}' and not tonumber(mark) then redis.call('SET', KEYS[1], 0, 'EX', ARGV[1]) end
"""
# ARGV of these three: a lease's token and term. KEYS: the host's shared rounds, then the leases of a job alone.
_SHARE = f"""{CLOCK}
redis.call('ZADD', KEYS[1], text(now + ARGV[2]), ARGV[1])
keep(KEYS[1], tonumber(ARGV[2]))
return 1
"""
_TURN_TOGETHER = f"if redis.call('EXISTS', KEYS[2]) > 0 then return 0 end {_SHARE}"
_TURN_ALONE = f"""{CLOCK}
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', text(now))
if redis.call('EXISTS', unpack(KEYS)) > 0 then return 0 end
for index = 2, #KEYS do redis.call('SET', KEYS[index], ARGV[1], 'PX', ARGV[2]) end
return 1
"""


def deaths(mark: str | None) -> int | None:
    """How often the job has died alone. None if it is not yet due to run alone."""
    return int(mark) if mark and mark.isdecimal() else None


def company(mark: str | None) -> int | None:
    """How many jobs the round had in which it died. None if it has not been in one."""
    if mark and mark.startswith(_AMONG):
        return int(mark.removeprefix(_AMONG))
    return 1 if mark == OVERRAN or deaths(mark) is not None else None


def next_mark(mark: str | None, round_size: int) -> str:
    return f"{_AMONG}{round_size}" if round_size > 1 else str((deaths(mark) or 0) + 1)


def read(store: Store, identities: Sequence[str]) -> list[str | None]:
    keys = [store.key("poison", each) for each in identities]
    return list(store.call(lambda client: client.mget(keys)))


def write(store: Store, identity: str, mark: str | None) -> None:
    key = store.key("poison", identity)
    store.call(lambda client: client.set(key, mark, ex=_MARK_SECONDS) if mark else client.delete(key))


def mark_running(store: Store, identity: str) -> str | None:
    """Returns the mark that it has already, which stays."""
    key = store.key("poison", identity)
    found: str | None = store.call(
        lambda client: client.set(key, "running", ex=_MARK_SECONDS, nx=True, get=True)
    )
    return found


def accuse(store: Store, identity: str) -> None:
    """Have it run alone from now on."""
    store.run(_ACCUSE, [store.key("poison", identity)], _MARK_SECONDS)


def take_turn(store: Store, identities: Sequence[str]) -> list[Lease]:
    """The leases of a round, or none if it must wait.

    A killer may take its whole host down, so no other round runs there beside a job whose deaths are counted.
    """
    host, token, label = socket.gethostname(), new_token(), "a turn to try quarantined jobs"
    shared, alone = store.key("together-on", host), [store.key("alone-on", host)]
    if len(identities) > 1:
        script, leases = _TURN_TOGETHER, [Lease(store, shared, label, _TURN_MS, token, _SHARE)]
    else:
        alone.append(store.key("alone", identities[0]))
        script, leases = _TURN_ALONE, [Lease(store, key, label, _TURN_MS, token) for key in alone]
    granted = store.run(script, [shared, *alone], token, _TURN_MS)
    return [lease.keep() for lease in leases] if granted else []
