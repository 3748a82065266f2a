"""Keeping up with the catalog's deploys. Reading them takes a lock, so each new one is heard as it is added."""

from __future__ import annotations

import math
import threading
import time

from jobs.backends.base import Delivery, Deploy
from jobs.backends.rabbitmq.amqp import Binding, Queue, Topology
from jobs.backends.rabbitmq.catalog import Catalog, Entry, deploys_in, read_entry
from jobs.backends.rabbitmq.client import Client
from jobs.core.envelope import new_id

_TRUSTED = 60.0  # Seconds. Nobody hears of a pruning, or of what the first release adds.
_WINDOW = 100


class Follower:
    """It serves one process, for as long as the client's `loop` runs."""

    def __init__(self, client: Client, catalog: Catalog) -> None:
        self.loop = client.loop
        self._client, self._catalog = client, catalog
        queue = Queue(f"{catalog.name}.{new_id()}", {}, exclusive=True)
        self._topology = Topology((*catalog.topology.parts, queue, Binding(catalog.name, queue.name)))
        self._consumer = client.consumer(queue.name, self._topology, self._hear)
        self._lock = threading.Lock()
        self._entries: list[Entry] = []
        self._deploys: dict[str, list[Deploy]] | None = None
        self._connection: object = None  # The queue ends with it.
        self._until = -math.inf

    @property
    def known(self) -> dict[str, list[Deploy]] | None:
        return self._deploys if self._hearing else None

    def follow(self) -> dict[str, list[Deploy]]:
        if not self._hearing:
            self._read()
        with self._lock:
            entries = list(self._entries)
        deploys = deploys_in(entries)
        with self._lock:
            self._deploys = deploys if len(entries) == len(self._entries) else None
        return deploys

    @property
    def _hearing(self) -> bool:
        unbroken = self._consumer.consuming and self._client.connection is self._connection
        return unbroken and time.monotonic() < self._until

    def _read(self) -> None:
        """The queue is bound first, so no entry falls between the two."""
        with self._lock:
            self._entries, self._deploys, self._until = [], None, -math.inf
        connection = self._client.connection
        self._client.declare(self._topology)
        if not self._consumer.window:
            self.loop.soon(lambda: self._consumer.take(_WINDOW))
        found = self._catalog.entries()
        with self._lock:
            self._entries += found
            self._connection, self._until = connection, time.monotonic() + _TRUSTED

    def _hear(self, delivery: Delivery) -> None:
        delivery.complete()
        if (entry := read_entry(delivery.body)) is not None and entry["kind"] == "subscribers":
            with self._lock:
                self._entries.append(entry)
                self._deploys = None
