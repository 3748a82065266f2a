"""The limits, weights and pauses that are set at run time, as a process knows them."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

RATE, CONCURRENCY, WEIGHT, PAUSED = "rate_limit", "concurrency", "weight", "paused"
EVERY_KEY = ""
LONGEST_KEY = 200
_HASHED = re.compile(r"#[0-9a-f]{64}")


def stored_key(key: str) -> str:
    """A key, or any other text of a user's, as the database can index it."""
    if (len(key) <= LONGEST_KEY and key.isprintable()) or _HASHED.fullmatch(key):
        return key
    return "#" + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def blocker(kind: str, name: str, key: str) -> str:
    """What a line that waits for this limit is marked with. With no key, it is the prefix of them all."""
    return f"{kind}\t{name}\t{key}"


class Limit(NamedTuple):
    kind: str
    name: str  # A limit's or an actor's, or for a weight or a pause, a queue's.
    key: str
    value: str | None  # None once it has been cleared.

    def __str__(self) -> str:
        if self.kind == PAUSED:
            return (
                f"The key {self.key!r} of the queue {self.name} is {'paused' if self.value else 'resumed'}."
            )
        whose = f" for {self.key!r}" if self.key else ""
        return f"The {self.kind} of {self.name}{whose} is {self.value or 'cleared'}."


class DeclaredLimit(NamedTuple):
    """A limit that can be set, because the jobs of `actor` pass through the database."""

    kind: str
    actor: str
    name: str
    queue: str
    keyed: bool
    value: str | None  # None if the code sets none.
    has_keys: bool  # The actor's jobs wait by key, so that a key can be weighed or paused.


class Limits:
    """One thread updates it, and any may read it."""

    def __init__(self) -> None:
        self.revision = 0.0
        self._values: dict[tuple[str, str, str], str] = {}
        self._names = Counter[tuple[str, str]]()

    def update(self, changes: Iterable[Limit]) -> None:
        for kind, name, key, value in changes:
            self._names[kind, name] += (value is not None) - ((kind, name, key) in self._values)
            if value is None:
                self._values.pop((kind, name, key), None)
            else:
                self._values[kind, name, key] = value

    def has(self, kind: str, name: str) -> bool:
        """Whether any key has one."""
        return self._names[kind, name] > 0

    def get(self, kind: str, name: str, key: str) -> str | None:
        return self._values.get((kind, name, key)) or self._values.get((kind, name, EVERY_KEY))

    def weight(self, queue: str, key: str) -> float:
        return float(self.get(WEIGHT, queue, key) or 1)

    def is_paused(self, queue: str, key: str) -> bool:
        return (PAUSED, queue, key) in self._values
