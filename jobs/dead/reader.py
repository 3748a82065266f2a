"""Going through the dead queues. Letters are held unacked, and go back unless they are removed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Literal

from jobs.app.broker import Broker
from jobs.backends.base import Delivery, Reading
from jobs.core import dead_letter, sensitive
from jobs.dead.letter import Letter, decrypted, shown
from jobs.dead.selection import Selection
from jobs.inspection import dead_queues, depths
from jobs.payloads.files import StoreUnavailable
from jobs.payloads.store import PayloadMissing

log = logging.getLogger("jobs.dead")

Progress = Callable[[int, int], object]
_TELL_EVERY = 250


class Reader:
    """One pass over the queues that a selection names. To "try" `payloads` is to do without in an outage."""

    def __init__(
        self,
        broker: Broker,
        selection: Selection,
        progress: Progress | None,
        *,
        payloads: Literal["skip", "try", "read"] = "skip",
    ) -> None:
        self.broker = broker
        self._payloads = payloads
        self.selection = selection
        self.partitions = broker.backend.queues()
        names = [depths.find_queue(broker, selection.queue)] if selection.queue else list(self.partitions)
        self._counts = {name: n or 0 for name, n in depths.dead_counts(broker, names).items() if n != 0}
        self.other_versions: set[str] = set()  # The selected ids that were met as another version.
        self._progress = progress
        self._seen = dict.fromkeys(self._counts, 0)

    @property
    def queues(self) -> list[str]:
        return list(self._counts)

    def letters(self, *queues: str) -> Generator[Letter, None, None]:
        for queue in queues:
            with self.hold(queue) as hold:
                for letter, delivery in hold:
                    yield self._in_full(letter, delivery)

    @contextmanager
    def hold(self, queue: str) -> Iterator[Hold]:
        # The count has to be in Redis before the first letter leaves the broker's own count.
        (depth,) = self.broker.backend.dead_depths([queue])
        counting = not depth or bool(depth.consumers) or depths.note_held(self.broker, queue, depth.ready)
        with dead_queues.read(self.broker, queue) as reading:
            yield Hold(self, queue, reading, counting)

    def tell(self, queue: str, unread: int) -> None:
        """Progress never goes back, even if a queue is read again from its start."""
        self._counts[queue] = max(self._counts[queue], unread)
        self._seen[queue] = max(self._seen[queue], self._counts[queue] - unread)
        if self._progress is not None:
            self._progress(sum(self._seen.values()), sum(self._counts.values()))

    def _in_full(self, letter: Letter, delivery: Delivery) -> Letter:
        if not letter.abridged or self._payloads == "skip":
            return letter
        story, stored = dead_letter.unpack(delivery, letter.queue)
        try:
            real = decrypted(story, stored, self.broker.payloads.read(stored))
        except (PayloadMissing, StoreUnavailable) as error:
            if self._payloads == "read" and isinstance(error, StoreUnavailable):
                raise
            log.warning("The letter %s stays abridged. %s", letter.id, error)
            return letter
        return shown(real, sensitive.places_in_headers(delivery.headers))


class Hold:
    """The selected letters of one queue, which no other reader sees meanwhile."""

    def __init__(self, reader: Reader, queue: str, reading: Reading, counting: bool) -> None:
        self._reader = reader
        self._queue = queue
        self._reading = reading
        self._counting = counting
        self._left = self._unread = reading.total
        self.remove([])

    def __iter__(self) -> Iterator[tuple[Letter, Delivery]]:
        for delivery in self._reading:
            real = decrypted(*dead_letter.unpack(delivery, self._queue))
            letter = shown(real, sensitive.places_in_headers(delivery.headers))
            self._unread -= 1
            if letter in self._reader.selection:
                yield letter, delivery
            elif self._reader.selection.is_other_version(letter):
                self._reader.other_versions.add(letter.id)
            if self._unread % _TELL_EVERY == 0:
                self._reader.tell(self._queue, self._unread)

    def remove(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            delivery.complete()
        self._left -= len(deliveries)
        self._counting = self._counting and depths.note_held(self._reader.broker, self._queue, self._left)
        self._reader.tell(self._queue, self._unread)
