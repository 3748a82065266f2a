"""One thread reads for every tab, and only while some tab is looking."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from jobs.core.background import Periodic

_INTERVAL = 1.0
_ATTENTION = 10.0  # How long after the last look it goes on.


class Refresher:
    """Calls `refresh` once a second. After a slow call it rests for `patience` times as long as that took."""

    def __init__(self, name: str, refresh: Callable[[], None], patience: float = 0.0) -> None:
        self._name, self._refresh, self._patience = name, refresh, patience
        self._lock = threading.Lock()
        self._rounds: Periodic | None = None
        self._wanted_until = self._pause = 0.0
        self._refreshed = threading.Event()

    def look(self, wait: float = 0.0) -> None:
        """Keep it going. If it had stopped, wait so long for its first round."""
        with self._lock:
            self._wanted_until = time.monotonic() + _ATTENTION
            if not (self._rounds and self._rounds.running):
                self._refreshed.clear()
                self._rounds = Periodic(self._name, self._round, lambda: self._pause).start()
        self._refreshed.wait(wait)

    def _round(self) -> None:
        with self._lock:
            if (started := time.monotonic()) > self._wanted_until and self._rounds:
                self._rounds.stop()
                return
        try:
            self._refresh()
        finally:
            self._refreshed.set()
            took = time.monotonic() - started
            self._pause = max(_INTERVAL - took, min(took * self._patience, 3.0), 0.05)
