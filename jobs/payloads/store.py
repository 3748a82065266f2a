"""Putting a large body in the store on its way to the broker, and reading it back."""

from __future__ import annotations

import logging
from collections.abc import Callable

from jobs.backends.base import Backend
from jobs.backends.outgoing import Outgoing, OutgoingEvent, OutgoingJob
from jobs.core import envelope, references
from jobs.core.errors import InvalidJob
from jobs.core.queues import Broadcast
from jobs.core.references import Reference
from jobs.core.settings import Settings
from jobs.payloads import summaries
from jobs.payloads.bucket import Bucket
from jobs.payloads.claims import Claims
from jobs.payloads.files import BODIES, SETTING, Files, StoreUnavailable
from jobs.payloads.folder import Folder
from jobs.redis.store import Store

log = logging.getLogger("jobs")

ALWAYS_FITS = 128 * 2**10  # Every backend takes this many bytes, so none is asked about them.


class PayloadMissing(InvalidJob):
    """The store can be reached, and does not have what a reference names."""


class Payloads:
    """Without `payload_url` it refuses what is too large, and its store is always unavailable."""

    def __init__(
        self, settings: Settings, backend: Backend, store: Store, clock: Callable[[], float]
    ) -> None:
        self.enabled = bool(settings.payload_url)
        self.files: Files = Bucket(settings) if settings.payload_url.startswith("s3:") else Folder(settings)
        self.claims = Claims(self.files, store, settings.dead_retention, clock)
        self._backend = backend

    def limit(self, message: Outgoing) -> float:
        """With no store, encoding has applied our own limit, and encryption may have passed it since."""
        largest = self._backend.largest_body(message)
        return min(largest, envelope.MAX_BYTES) if self.enabled else largest

    def is_large(self, message: Outgoing, subject: str = "The message") -> bool:
        """Whether its body must go to the store. Raises InvalidJob if there is none."""
        if (size := len(message.body)) <= ALWAYS_FITS or size <= (limit := self.limit(message)):
            return False
        if not self.enabled:
            raise InvalidJob(
                f"{subject} has {size:,} bytes, and the broker's limit is {limit:,.0f}. {envelope.TOO_LARGE}"
            )
        return True

    def offload(self, message: Outgoing) -> None:
        """If its body is large, store that, and leave a reference in the message. It blocks."""
        if not (message.reference or self.is_large(message)):
            return
        stand_in = message.reference or summaries.reference_to(message)
        reference = references.parse(stand_in)
        self.files.put(f"{BODIES}/{reference.name}", message.body)
        try:
            if isinstance(message, OutgoingEvent):
                self.claims.for_subscribers(reference, message, self._backend)
            elif isinstance(message, OutgoingJob) and isinstance(message.queue, Broadcast):
                self.claims.keep(reference, message.queue.name)
        except Exception:
            if not message.reference:  # An outbox's row may have been published before, and will be again.
                self.withdraw(stand_in)
            raise
        message.body, message.reference = stand_in, b""

    def withdraw(self, body: bytes) -> None:
        """Remove the payload, if any, of a message that is known not to have reached the broker."""
        if (reference := references.read(body)) is not None:
            try:
                self.claims.remove(reference.name)
            except StoreUnavailable as error:
                log.warning("The payload %s of an unsent message is left behind. %s", reference.name, error)

    def read(self, body: bytes) -> bytes:
        """The body itself, or the one that it refers to. Raises StoreUnavailable or PayloadMissing."""
        if (reference := references.read(body)) is None:
            return body
        if (payload := self.files.get(f"{BODIES}/{reference.name}")) is None:
            raise missing(reference)
        if len(payload) != reference.size:
            raise PayloadMissing(
                f"The payload {reference.name} has {len(payload):,} bytes, and {reference.size:,} were sent."
            )
        return payload


def missing(reference: Reference) -> PayloadMissing:
    return PayloadMissing(
        f"The payload {reference.name} is not in the store. It was deleted, or its sender has another {SETTING}."
    )
