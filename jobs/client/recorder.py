"""The way into the history: a bounded buffer, and a thread that writes it to the database in batches."""

from __future__ import annotations

import atexit
import logging
import os
import socket
import threading
from bisect import bisect_left
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any

from dramatiq import Actor, Message

from jobs.core import background
from jobs.core.errors import DatabaseUnavailable, InvalidJob, RedisUnavailable
from jobs.core.history import Entry, drop_sensitive_body, pack_arguments, shown_arguments
from jobs.core.logs import OutageLog
from jobs.core.queues import WorkQueue
from jobs.core.text import describe
from jobs.redis.store import Store

if TYPE_CHECKING:
    from jobs.client.sender import Send
    from jobs.database.engine import Database

log = logging.getLogger("jobs.history")

MOST_BYTES = 64 * 2**20
_OVERHEAD = 1024  # What an entry takes in memory, apart from its arguments, its error and any body.
_BATCH_BYTES = 4 * 2**20
_INTERVAL = 0.25
_REST = 1.0
_AT_EXIT = 2.0
_UNCHANGING = frozenset((str, int, float, bool, type(None)))


def dropped_total(store: Store) -> int:
    """How many entries all processes have dropped."""
    return int(store.call(lambda client: client.get(store.key("history", "dropped"))) or 0)


class Recorder:
    """Noting an entry never waits and never fails. With the buffer full, the entry is dropped and counted."""

    def __init__(self, database: Database, store: Store) -> None:
        self.database = database
        self._store = store
        self._buffers: dict[int, _Buffer] = {}  # By process, since a fork leaves the thread behind.

    def note(
        self,
        entry: Entry,
        actor: Actor[Any, Any] | None,
        message: Message[Any],
        queue: WorkQueue,
        body: bytes,
    ) -> None:
        buffer = self._buffers.get(os.getpid()) or self._start()
        if buffer.size >= MOST_BYTES:
            buffer.drop(1, "its buffer is full")
            return
        try:
            if entry.body:
                drop_sensitive_body(entry, message)
            entry.arguments = pack_arguments(shown_arguments(actor, _as_sent(message, queue, body)))
        except Exception as error:  # The application's own encoder may raise anything.
            buffer.drop(1, f"reading their arguments raised {type(error).__name__}")
            return
        size = _OVERHEAD + len(entry.arguments) + len(entry.error or "") + len(entry.body or b"")
        buffer.size += size
        buffer.noted.append((entry, size))

    def sent(self, send: Send, queue: WorkQueue) -> None:
        """The entry bears the message's own time, which a worker's entries follow whatever its clock says."""
        message, outgoing = send.message, send.outgoing
        at = message.message_timestamp / 1000
        entry = Entry(message.message_id, queue.name, message.actor_name, "queued", at, at)
        if outgoing.due:
            entry.state, entry.due_at, entry.body = "delayed", outgoing.due, outgoing.body
        self.note(entry, send.actor, message, queue, outgoing.body)

    @property
    def worker(self) -> str:
        """This process's name."""
        return (self._buffers.get(os.getpid()) or self._start()).name

    def flush(self) -> None:
        """Write what this process has noted, so that it can read it."""
        if buffer := self._buffers.get(os.getpid()):
            buffer.flush()

    def close(self) -> None:
        if buffer := self._buffers.pop(os.getpid(), None):
            buffer.close()
        self.database.close()

    def _start(self) -> _Buffer:
        fresh = _Buffer(self.database, self._store)
        if (buffer := self._buffers.setdefault(fresh.pid, fresh)) is fresh:
            fresh.start()
        return buffer


class _Buffer:
    def __init__(self, database: Database, store: Store) -> None:
        self.noted: deque[tuple[Entry, int]] = deque()  # With their sizes.
        self.size = 0
        self.pid = os.getpid()
        self.name = f"{os.environ.get('DYNO') or socket.gethostname()}:{self.pid}"
        self._database, self._store = database, store
        self._writing = threading.Lock()
        self._uncounted = 0
        self._counting = False
        self._works = True  # Whether the last batch could be written.
        self._outage = OutageLog(log, "The history waits in memory. %s", "The history is written again.")
        self._loss = OutageLog(
            log,
            "The history drops entries, as %s. jobs_history_dropped_total counts them. Jobs are not affected.",
            "The history has caught up, and drops no more entries.",
        )
        self._timer = background.Periodic(
            "history", self.flush, lambda: _REST if self._outage.problem else _INTERVAL, first=_INTERVAL
        )

    def start(self) -> None:
        atexit.register(self.close)
        with suppress(RuntimeError):  # No thread starts while the interpreter shuts down.
            self._timer.start()

    def close(self) -> None:
        atexit.unregister(self.close)
        if self.pid == os.getpid():
            self._timer.stop(_AT_EXIT)
            if self.noted:
                self._counting = True
                self.drop(len(self.noted), "the process ends before they could be written")
            self._count(again=False)

    def drop(self, count: int, why: str) -> None:
        self._uncounted += count
        self._loss.note(why)
        if not self._counting:
            self._counting = True
            background.later(_REST, self._count)

    def flush(self) -> None:
        with self._writing:
            left = len(self.noted)
            while left:
                batch, size = self._front(left)
                try:
                    self._works = self._write(batch)
                except DatabaseUnavailable as error:
                    self._outage.note(error)
                    return
                self._outage.note(None)
                for _ in batch:
                    self.noted.popleft()
                left -= len(batch)
                self.size -= size
            if self._works and not self._counting:
                self._loss.note(None)

    def _front(self, most: int) -> tuple[list[Entry], int]:
        """The oldest entries. They stay in the buffer until they are written."""
        batch = list(islice(self.noted.copy(), min(most, _BATCH_BYTES // _OVERHEAD)))
        sizes = list(accumulate([size for _, size in batch]))
        del batch[bisect_left(sizes, _BATCH_BYTES) + 1 :]
        return [entry for entry, _ in batch], sizes[len(batch) - 1]

    def _write(self, batch: list[Entry]) -> bool:
        from jobs.database import history

        try:
            history.write(self._database, batch)
        except DatabaseUnavailable:
            raise
        except Exception as error:  # Another try would fail again.
            self.drop(len(batch), f"writing them raised {describe(error).splitlines()[0]:.300}")
            return False
        return True

    def _count(self, again: bool = True) -> None:
        """Off the writer's thread, which may be stuck."""
        if count := self._uncounted:
            with suppress(RedisUnavailable):
                self._store.call(lambda client: client.incrby(self._store.key("history", "dropped"), count))
                self._uncounted -= count
        self._counting = bool(count)
        if count and again:
            background.later(_REST, self._count)


def _as_sent(message: Message[Any], queue: WorkQueue, body: bytes) -> Message[Any]:
    """The job may have changed a list or a dict that it was given, so those are read again from its bytes."""
    values = (*message.args, *message.kwargs.values()) if message.kwargs else message.args
    if not _UNCHANGING.issuperset(map(type, values)):
        with suppress(InvalidJob):
            return replace(queue.decode(body, {}) or message, options=message.options)
    return message
