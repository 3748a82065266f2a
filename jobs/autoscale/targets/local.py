"""Workers as child processes of the autoscaler."""

import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from jobs.autoscale.targets.base import Target, TargetError, Worker

log = logging.getLogger("jobs.autoscale")

# Workers share this process's group. When the autoscaler dies, the pipe closes and they are stopped.
_WATCHDOG = "import os, signal, sys; sys.stdin.read(); os.killpg(0, signal.SIGTERM)"
_LONGEST_BACKOFF = 30.0


class Local(Target):
    """Stops a worker with SIGTERM, and lets it take as long as its jobs do.

    `command` is given the lowest number, from 0, that no live worker has.
    """

    startup = 3.0

    def __init__(self, name: str, command: Callable[[int], Sequence[str]], *, grace: float) -> None:
        self.name = name
        self._command = command
        self._numbers: dict[subprocess.Popen[bytes], int] = {}
        self._grace = grace
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._running: list[subprocess.Popen[bytes]] = []
        self._draining: list[subprocess.Popen[bytes]] = []
        self._backoff = 0.0
        self._failed_at = -_LONGEST_BACKOFF

    def owns(self, worker: Worker) -> bool:
        here = worker.host == (os.environ.get("DYNO") or socket.gethostname())
        return here and any(process.pid == worker.pid for process in self._running)

    def count(self, workers: Sequence[Worker]) -> int:
        self._draining = [process for process in self._draining if process.poll() is None]
        exited = [process for process in self._running if process.poll() is not None]
        for process in exited:
            self._running.remove(process)
            log.warning("Worker %d exited by itself, with status %d", process.pid, process.returncode)
        if exited:
            again = time.monotonic() - self._failed_at < 2 * _LONGEST_BACKOFF
            self._backoff = min(2 * self._backoff + 1, _LONGEST_BACKOFF) if again else 0
            self._failed_at = time.monotonic()
        return len(self._running)

    def scale(self, current: int, wanted: int, workers: Sequence[Worker]) -> int:
        if wanted > len(self._running) and time.monotonic() < self._failed_at + self._backoff:
            raise TargetError("Workers keep exiting, so the next start is delayed. See their output above.")
        while len(self._running) < wanted:
            self._running.append(self._start())
        load = {worker.pid: (worker.at_risk, worker.busy) for worker in workers}
        self._running.sort(key=lambda process: load.get(process.pid, (False, -1)), reverse=True)
        while len(self._running) > wanted:
            self._draining.append(self._running.pop())
            self._draining[-1].terminate()
        return wanted

    def _start(self) -> subprocess.Popen[bytes]:
        self._numbers = {process: self._numbers[process] for process in self._running + self._draining}
        number = next(n for n in itertools.count() if n not in self._numbers.values())
        try:
            if self._watchdog is None or self._watchdog.poll() is not None:
                self._watchdog = subprocess.Popen(
                    [sys.executable, "-IS", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0
                )
            process = subprocess.Popen(
                self._command(number), stdin=subprocess.DEVNULL, process_group=self._watchdog.pid
            )
        except OSError as error:
            raise TargetError(f"Could not start a worker: {error}") from error
        self._numbers[process] = number
        return process

    def stand_down(self) -> None:
        self.scale(len(self._running), 0, [])

    def close(self) -> None:
        """Drain every worker. After the grace period, a second signal hands its jobs back."""
        self.stand_down()
        deadline = time.monotonic() + self._grace
        for process in self._draining:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)  # On Heroku, a worker ignores a second SIGTERM.
        for process in self._draining:
            process.wait()
        if self._watchdog is not None:
            self._watchdog.communicate()
