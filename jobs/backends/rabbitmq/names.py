"""What things are called on the broker. Stored data depends on every name here."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

SLOTS = 256


def slot_of(key: str) -> int:
    """The slot of an ordering key: the same in every process, language and version."""
    return zlib.crc32(key.encode()) % SLOTS


@dataclass(frozen=True)
class Names:
    namespace: str

    def own(self, name: str) -> str:
        """An exchange or a queue of our own making."""
        return f"{self.namespace}:{name}"

    @property
    def work(self) -> str:
        return f"{self.namespace}.work"

    @property
    def events(self) -> str:
        return f"{self.namespace}.events"

    def queue(self, queue: str) -> str:
        return f"{self.namespace}.{queue}"

    def urgent(self, queue: str) -> str:
        return f"{self.namespace}.{queue}:urgent"

    def partition(self, queue: str, index: int) -> str:
        return f"{self.namespace}.{queue}:partition.{index}"

    def dead(self, queue: str) -> str:
        return f"{self.namespace}.{queue}:dead"
