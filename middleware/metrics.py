"""Adds each process's sends to totals in Redis, since no scraper reaches a script or one web process of many."""

from __future__ import annotations

import atexit
import logging
import os
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from redis import RedisError

from jobs.client.hooks import Middleware
from jobs.core.background import Periodic
from jobs.core.counters import MOST_TOPICS, OTHER_TOPICS
from jobs.core.envelope import new_id

if TYPE_CHECKING:
    from jobs.app.broker import Broker
    from jobs.client.sender import Send
    from jobs.redis.store import Store


_INTERVAL = 2.0
_AT_EXIT = 0.5

# KEYS: the sends, the unrouted topics, and this process's last batch, so that one whose reply was lost is not
# added twice. ARGV: the batch's number, and then for each count its hash, its field and its increase.
_ADD = f"""
if redis.call('GET', KEYS[3]) == ARGV[1] then return end
redis.call('SET', KEYS[3], ARGV[1], 'EX', 3600)
for i = 2, #ARGV, 3 do
  local hash, field = KEYS[tonumber(ARGV[i])], ARGV[i + 1]
  if hash == KEYS[2] and redis.call('HEXISTS', hash, field) == 0 and redis.call('HLEN', hash) >= {MOST_TOPICS} then
    field = '{OTHER_TOPICS}'
  end
  redis.call('HINCRBY', hash, field, ARGV[i + 2])
end
redis.call('EXPIRE', KEYS[1], 30 * 86400)
"""


def send_totals(store: Store) -> dict[tuple[str, str], int]:
    """By queue and result."""
    fields = store.call(lambda client: client.hgetall(store.key("sends")))
    return {tuple(name.split(" ", 1)): int(count) for name, count in fields.items()}


def unrouted_totals(store: Store) -> dict[str, int]:
    """How many events of each topic found no subscriber, the greatest first."""
    found = store.call(lambda client: client.hgetall(store.key("unrouted")))
    return dict(Counter({topic: int(total) for topic, total in found.items()}).most_common())


class Metrics(Middleware):
    """A send only counts in memory, and never waits for Redis."""

    _reporter: _Reporter | None = None

    def __init__(self) -> None:
        self._starting: dict[object, object] = {}

    def before_send(self, send: Send) -> None:
        reporter = self._reporter
        if reporter is None or not reporter.is_current():
            fresh = _Reporter(self.broker)
            # Of the threads that get here at once, one wins. A lock could be inherited locked by a fork.
            if self._starting.setdefault(reporter, fresh) is fresh:
                self._reporter = fresh
                fresh.start()


class _Reporter:
    """Reports the sends that follow its making, for one process and one set of servers."""

    def __init__(self, broker: Broker) -> None:
        self._broker, self._servers = broker, broker.servers
        self._pid, self._id = os.getpid(), new_id()
        self._batched = self._totals()
        self._batch = Counter[tuple[int, str]]()
        self._number, self._ended = 0, False
        self._timer = Periodic("sends", self._flush, _INTERVAL, first=_INTERVAL)

    def is_current(self) -> bool:
        return self._broker.servers is self._servers and self._pid == os.getpid() and not self._ended

    def start(self) -> None:
        atexit.register(self._timer.stop, _AT_EXIT)
        with suppress(RuntimeError):  # No thread starts while the interpreter shuts down.
            self._timer.start()

    def stop(self) -> None:
        self._ended = True
        self._timer.stop()
        atexit.unregister(self._timer.stop)

    def _flush(self) -> None:
        if not self.is_current():
            self.stop()
            return
        try:
            self._store_batch()  # One may be left from an outage.
            totals = self._totals()
            self._batch, self._batched, self._number = totals - self._batched, totals, self._number + 1
            self._store_batch()
        except RedisError as error:  # A process that only sends may have no rights there.
            logging.getLogger("jobs").debug("The count of sends was not stored: %s", error)

    def _store_batch(self) -> None:
        if self._batch:
            store = self._servers.store
            keys = [store.key("sends"), store.key("unrouted"), store.key("sends", self._id)]
            counts = [part for key, count in self._batch.items() for part in (*key, count)]
            store.run(_ADD, keys, self._number, *counts)
            self._batch = Counter()

    def _totals(self) -> Counter[tuple[int, str]]:
        counters = self._broker.counters
        sends = {(1, f"{queue} {result}"): count for queue, result, count in counters.sends()}
        return Counter(sends | {(2, topic): count for topic, count in counters.unrouted.copy().items()})
