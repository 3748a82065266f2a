"""The playground of `jobsctl dev`: a thread that sends real messages, and real workers that take them."""

from __future__ import annotations

import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

import jobs
from jobs import inspection
from jobs.core.errors import Error
from jobs.dashboard import demo_actors, figures
from jobs.dashboard.actions import Order, Progress
from jobs.dev.process import Server
from jobs.dev.programs import SetupError

LIMITS = {"rate": 200, "consumers": 6}
_TICK = 0.05


class Plan(Order, frozen=True):
    pattern: Literal["direct", "group", "broadcast"] = "direct"
    rate: Annotated[int, msgspec.Meta(ge=1, le=LIMITS["rate"])] = 10
    consumers: Annotated[int, msgspec.Meta(ge=1, le=LIMITS["consumers"])] = 3


class _Consumer(Server):
    """A worker of one thread. Like the local servers, it never outlives this process."""

    def __init__(self, directory: Path, pattern: str) -> None:
        super().__init__(tempfile.mkdtemp(dir=directory))
        self._module = f"{demo_actors.__name__}:{pattern}"

    def command(self) -> list[str]:
        return [sys.executable, "-m", "jobs", "worker", self._module, "--processes", "1", "--threads", "1"]

    def process_options(self) -> dict[str, Any]:
        return {"env": demo_actors.environment()}

    def is_ready(self) -> bool:
        return self.log_path.exists() and b"Worker ready" in self.log_path.read_bytes()


class Playground:
    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="jobs-playground-")
        self._lock = threading.Lock()
        self._plan = Plan()
        self._running = False  # It stays true while one pattern's consumers make way for another's.
        self._consumers: list[_Consumer] = []
        self._pids: list[int] = []
        self._producer: threading.Thread | None = None
        self._stopping = threading.Event()
        self._sent = self._delivered_before = 0
        self._error: str | None = None

    def by_path(self) -> dict[str, tuple[type[Order], Callable[[Any, Progress], str]]]:
        return {"playground/start": (Plan, self.start), "playground/stop": (Order, self.stop)}

    def state(self) -> dict[str, Any]:
        return {
            "running": self._running,
            "plan": self._plan,
            "limits": LIMITS,
            "capacity": 1 / demo_actors.SECONDS,
            "queues": demo_actors.QUEUES[self._plan.pattern],
            "pids": self._pids,
            "sent": self._sent,
            "delivered_before": self._delivered_before,
            "error": self._error,
        }

    def start(self, plan: Plan, _: Progress) -> str:
        """Start, or change what is running."""
        with self._lock:
            if plan.pattern != self._plan.pattern:
                self._stop()
            if not self._consumers:
                queues = inspection.snapshot(demo_actors.QUEUES[plan.pattern]).queues
                self._sent, self._delivered_before = 0, sum(figures.delivered(each) or 0 for each in queues)
            self._plan, self._running = plan, True
            try:
                self._resize(plan.consumers)
            except SetupError as error:
                self._running = False
                self._stop()
                raise Error(f"A consumer did not start. {error}") from error
            if self._producer is None:
                self._producer = threading.Thread(target=self._produce, name="playground", daemon=True)
                self._producer.start()
        return f"Sending {plan.rate} a second to {plan.consumers} consumer{'s' * (plan.consumers != 1)}."

    def stop(self, _order: Order, _: Progress) -> str:
        with self._lock:
            self._running = False
            self._stop()
        return "Stopped the playground, and emptied its queues."

    def close(self) -> None:
        self._stopping.set()
        for consumer in self._consumers:
            consumer.kill()
        self._directory.cleanup()

    def _stop(self) -> None:
        self._stopping.set()
        if self._producer:
            self._producer.join()
        self._producer, self._error = None, None
        self._stopping.clear()
        if self._consumers:
            self._resize(0)
            demo_actors.empty(self._plan.pattern)

    def _resize(self, count: int) -> None:
        while len(self._consumers) > count:
            self._consumers.pop().stop()
        while len(self._consumers) < count:
            self._consumers.append(_Consumer(Path(self._directory.name), self._plan.pattern))
        self._pids = [consumer.start(wait=False).pid for consumer in self._consumers]
        for consumer in self._consumers:
            consumer.start()

    def _produce(self) -> None:
        owed, then = 0.0, time.monotonic()
        while not self._stopping.wait(_TICK):
            now = time.monotonic()
            owed, then = owed + min(now - then, 1) * self._plan.rate, now  # An outage is not made up for.
            batch, owed = int(owed), owed % 1
            try:
                with jobs.bulk():
                    for number in range(self._sent, self._sent + batch):
                        demo_actors.send(self._plan.pattern, number)
            except Error as error:
                self._error = str(error)
            else:
                self._sent, self._error = self._sent + batch, None
