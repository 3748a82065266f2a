"""Workers scaled by any program, such as `docker compose`."""

import math
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import zlib
from collections.abc import Sequence

from jobs.autoscale.targets.base import Target, TargetError, Worker
from jobs.core.errors import ConfigError

PLACEHOLDER = "{count}"
_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", ">", ">>", "<"}


class Command(Target):
    """Runs a program with the count in its arguments. No shell is involved.

    The program cannot be asked for the count. Its last order is believed for `trust` seconds, and
    after that the workers' heartbeats are, so that a pool changed by hand is put right.
    """

    def __init__(self, template: str, *, timeout: float = 120, trust: float = 300) -> None:
        try:
            self._argv = shlex.split(template)
        except ValueError as error:
            raise ConfigError(f"--command cannot be split into words: {error}.") from error
        if not any(PLACEHOLDER in word for word in self._argv[1:]):
            raise ConfigError(f"--command needs {PLACEHOLDER} in its arguments, for the number of workers.")
        if operators := _SHELL_OPERATORS.intersection(self._argv):
            raise ConfigError(
                f"--command runs without a shell, so {min(operators)} has no meaning. Use a script."
            )
        if shutil.which(self._argv[0]) is None:
            raise ConfigError(f"--command: there is no program {self._argv[0]!r}.")
        self._program = os.path.basename(self._argv[0])
        # The arguments may hold a secret, so only their checksum is shown.
        self.name = f"command:{self._program}/{zlib.crc32(shlex.join(self._argv[1:]).encode()):08x}"
        self.patience, self._trust = timeout, trust
        self._ordered, self._confirmed_at = 0, -math.inf

    def count(self, workers: Sequence[Worker]) -> int:
        if len(workers) == self._ordered and self._confirmed_at > -math.inf:
            self._confirmed_at = time.monotonic()
        return self._ordered if time.monotonic() - self._confirmed_at < self._trust else len(workers)

    def scale(self, current: int, wanted: int, workers: Sequence[Worker]) -> int:
        if wanted < current and any(worker.at_risk for worker in workers):
            return current  # there is no telling which workers the program would stop
        self._run([word.replace(PLACEHOLDER, str(wanted)) for word in self._argv])
        self._ordered, self._confirmed_at = wanted, time.monotonic()
        return wanted

    def stand_down(self) -> None:
        self._confirmed_at = -math.inf

    def _run(self, argv: list[str]) -> None:
        # A file, not a pipe: the program may leave workers behind that keep its output open.
        with tempfile.TemporaryFile() as output:
            try:
                process = subprocess.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
                )
            except OSError as error:
                raise TargetError(f"Could not run {self._program}: {error}") from error
            try:
                status = process.wait(self.patience)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise TargetError(f"{self._program} did not finish in {self.patience:g} s.") from None
            if status:
                output.seek(max(output.seek(0, os.SEEK_END) - 500, 0))
                tail = output.read().decode(errors="replace").strip()
                raise TargetError(f"{self._program} exited with status {status}: {tail!r}")
