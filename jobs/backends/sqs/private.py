"""A queue for one process: of a broadcast, or of a listener.

SQS has no queue that ends with its owner. So each owner stamps its own, and removes those of the silent.
"""

from __future__ import annotations

import logging
import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

from jobs.backends.sqs import errors, layout
from jobs.backends.sqs.catalog import Catalog
from jobs.backends.sqs.client import Client
from jobs.backends.sqs.subscriptions import Subscriptions
from jobs.core.background import Periodic
from jobs.core.errors import Error
from jobs.core.events.interest import Interest

log = logging.getLogger("jobs.sqs")

SEEN_TAG = "jobs:seen"
_STAMP_EVERY = 15.0
_ALIVE = 45.0
_SILENCE = 600.0


class PrivateQueues:
    def __init__(self, client: Client, catalog: Catalog, subscriptions: Subscriptions) -> None:
        self._client, self._catalog, self._subscriptions = client, catalog, subscriptions
        self._topics = client.names.topic, client.names.keyed_topic
        self._own: set[str] = set()
        self._swept = -math.inf
        self._stamping: Periodic | None = None

    def new_name(self, owner: str) -> str:
        return self._client.names.private(owner) + secrets.token_hex(6)

    def open(self, name: str, interests: Sequence[Interest]) -> None:
        self._sweep()
        self._own.add(name)
        self._catalog.make(layout.Queue(name, {SEEN_TAG: str(int(time.time()))}, open_to_topics=True))
        for topic in self._topics:
            self._subscriptions.subscribe(topic, name, interests)
        if self._stamping is None:
            self._stamping = Periodic("stamps", self._stamp, _STAMP_EVERY, first=_STAMP_EVERY).start()

    def alive(self, owner: str) -> list[str]:
        silences = self._silences(self._client.names.private(owner))
        return [name for name, silence in silences.items() if silence < _ALIVE]

    def remove(self, names: set[str]) -> None:
        self._own -= names
        try:
            for topic in self._topics if names else ():
                self._subscriptions.unsubscribe(topic, names)
            for name in names:
                with suppress(errors.Missing):
                    self._client.call("sqs:DeleteQueue", name)
        except Error as error:
            log.warning("%s is left for another process to remove. %s", ", ".join(sorted(names)), error)

    def close(self) -> None:
        if self._stamping is not None:
            self._stamping.stop()
        self.remove(self._own.copy())

    def _stamp(self) -> None:
        for name in self._own.copy():
            with suppress(errors.Missing):  # Its consumer makes it again.
                self._client.call("sqs:TagQueue", name, Tags={SEEN_TAG: str(int(time.time()))})
        self._sweep()

    def _sweep(self) -> None:
        if time.monotonic() - self._swept > _SILENCE:
            self._swept, silences = time.monotonic(), self._silences(self._client.names.privates)
            self.remove({name for name, silence in silences.items() if silence > _SILENCE} - self._own)

    def _silences(self, prefix: str) -> dict[str, float]:
        """For how long the owner of each queue has not stamped it."""
        found = {name: self._client.tags(name) or {} for name in self._client.listed(prefix)}
        return {name: time.time() - float(tags[SEEN_TAG]) for name, tags in found.items() if SEEN_TAG in tags}
