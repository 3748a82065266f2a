"""Pauses and cancellations in Redis, and the stream that tells workers of each change."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jobs.redis.store import Store

CANCEL_SECONDS = 400 * 86400  # Longer than the longest delay.
LINGER_SECONDS = 7 * 86400  # A job that has been dropped may have a twin, from a crash or in another group.
START = "0-0"
_STREAM_LENGTH = 10_000
_PAGE = 10_000


class Changes(NamedTuple):
    position: str
    paused: set[str]
    cancelled: set[str] | None  # None if some were missed.


def paused_queues(store: Store) -> set[str]:
    return set(store.call(lambda client: client.smembers(store.key("paused"))))


def set_paused(store: Store, queue: str, paused: bool) -> None:
    command = "SADD" if paused else "SREM"
    _change(store, (command, store.key("paused"), queue), {"pause" if paused else "resume": queue})


def add_cancel(store: Store, message_id: str) -> None:
    until = _now(store) + CANCEL_SECONDS
    _change(store, ("ZADD", store.key("cancelled"), until, message_id), {"cancel": message_id})


def retire_cancels(store: Store, message_ids: Collection[str]) -> None:
    """These have met their jobs, and need not be kept for long."""
    until = dict.fromkeys(message_ids, _now(store) + LINGER_SECONDS)
    store.call(lambda client: client.zadd(store.key("cancelled"), until, xx=True, lt=True))


def cancels_of(store: Store, message_ids: Sequence[str]) -> dict[str, bool]:
    """Those of these jobs that are cancelled, and whether a worker has obeyed yet."""
    now, key = _now(store), store.key("cancelled")
    ends = zip(message_ids, store.call(lambda client: client.zmscore(key, list(message_ids))), strict=True)
    return {id: end <= now + LINGER_SECONDS for id, end in ends if end is not None and end > now}


def everything(store: Store) -> Changes:
    """The position is taken first, so that a change made meanwhile is read again and never missed."""
    key, now = store.key("cancelled"), _now(store)
    last = store.call(lambda client: client.xrevrange(store.key("control"), count=1))
    store.call(lambda client: client.zremrangebyscore(key, "-inf", now))
    paused = paused_queues(store)
    cancelled = store.call(lambda client: {member for member, _ in client.zscan_iter(key, count=_PAGE)})
    return Changes(last[0][0] if last else START, paused, cancelled)


def changes_since(store: Store, position: str, wait: float) -> Changes:
    """Wait for a change. Both parts are read at one instant, so a resume never overtakes a cancel."""
    stream = store.key("control")
    store.call(lambda client: client.xread({stream: position}, count=1, block=round(wait * 1000)))
    entries, paused = store.call(
        lambda client: (
            client.pipeline().xrange(stream, f"({position}").smembers(store.key("paused")).execute()
        )
    )
    cancelled = {fields["cancel"] for _, fields in entries if "cancel" in fields}
    return Changes(
        entries[-1][0] if entries else position,
        set(paused),
        cancelled if len(entries) < _STREAM_LENGTH else None,
    )


def _change(store: Store, command: tuple[Any, ...], news: dict[str, str]) -> None:
    def write(client: Any) -> None:
        together = client.pipeline()
        together.execute_command(*command)
        together.xadd(store.key("control"), news, maxlen=_STREAM_LENGTH)
        together.execute()

    store.call(write)


def _now(store: Store) -> int:
    return int(store.call(lambda client: client.time())[0])
