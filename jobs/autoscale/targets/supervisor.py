"""Workers as one group of supervisord's processes, started and stopped over XML-RPC."""

import base64
import http.client
import socket
import xmlrpc.client
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit
from xml.parsers.expat import ExpatError

from jobs.autoscale.targets.base import TIMEOUT, Target, TargetError, Worker, removable
from jobs.core.errors import ConfigError

_UP = {"STARTING", "RUNNING", "BACKOFF"}
_DOWN = {"STOPPED", "EXITED", "FATAL"}
_ALREADY_STARTED, _NOT_RUNNING = 60, 70


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(TIMEOUT)
        self.sock.connect(self._path)


class Supervisor(Target):
    """Keeps some of a group's `numprocs` processes running."""

    startup = 3.0

    def __init__(self, url: str, group: str) -> None:
        try:
            self._url = parts = urlsplit(url.strip())
            valid = parts.path if parts.scheme == "unix" else parts.scheme == "http" and parts.hostname
            port = parts.port
        except ValueError:
            valid = False
        if not valid:
            raise ConfigError(
                "--supervisor-url must be like unix:///run/supervisor.sock or "
                "http://user:password@127.0.0.1:9001, with the password percent-encoded."
            )
        self._group = group
        self._port = port or 80
        local = parts.scheme == "unix" or parts.hostname in ("localhost", "127.0.0.1", "::1")
        host = socket.gethostname() if local else parts.hostname
        self.name = f"supervisor:{host}{parts.path if parts.scheme == 'unix' else f':{self._port}'}/{group}"

    def count(self, workers: Sequence[Worker]) -> int:
        return sum(process["statename"] in _UP for process in self._processes())

    def scale(self, current: int, wanted: int, workers: Sequence[Worker]) -> int:
        processes = self._processes()
        up = [process for process in processes if process["statename"] in _UP]
        if wanted >= len(up):
            down = [process for process in processes if process["statename"] in _DOWN]
            if wanted > len(up) and not down:
                raise TargetError(
                    f"All {len(processes)} processes of the group {self._group!r} are running or stopping. "
                    "To run more, raise its numprocs."
                )
            down.sort(key=lambda process: process["statename"] == "FATAL")
            return len(up) + self._each("startProcess", down[: wanted - len(up)])
        # A process in BACKOFF has no pid, so each gets a number that no worker has.
        by_pid = {process["pid"] or -1 - n: process for n, process in enumerate(up)}
        pids = removable(list(by_pid), workers, lambda worker: worker.pid)[: len(up) - wanted]
        return len(up) - self._each("stopProcess", [by_pid[pid] for pid in pids])

    def _each(self, method: str, processes: list[dict[str, Any]]) -> int:
        for process in processes:
            self._call(method, f"{self._group}:{process['name']}", False)
        return len(processes)

    def _processes(self) -> list[dict[str, Any]]:
        everything = self._call("getAllProcessInfo")
        processes = [process for process in everything if process["group"] == self._group]
        if not processes:
            groups = ", ".join(sorted({process["group"] for process in everything})) or "none"
            raise TargetError(f"supervisord has no group {self._group!r}. Its groups: {groups}.")
        return processes

    def _call(self, method: str, *arguments: str | bool) -> Any:
        request = xmlrpc.client.dumps(arguments, f"supervisor.{method}")
        try:
            return xmlrpc.client.loads(self._post(request))[0][0]
        except xmlrpc.client.Fault as fault:
            if fault.faultCode in (_ALREADY_STARTED, _NOT_RUNNING):
                return None
            raise TargetError(f"supervisord refused {method}: {fault.faultString}") from fault
        except (OSError, http.client.HTTPException, ExpatError, xmlrpc.client.Error) as error:
            raise TargetError(f"Could not reach {self.name}: {error}") from error

    def _post(self, body: str) -> bytes:
        url, headers = self._url, {"Content-Type": "text/xml"}
        if url.username:
            login = f"{unquote(url.username)}:{unquote(url.password or '')}"
            headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        connection = (
            _UnixConnection(url.path)
            if url.scheme == "unix"
            else http.client.HTTPConnection(url.hostname or "", self._port, timeout=TIMEOUT)
        )
        try:
            connection.request("POST", "/RPC2", body.encode(), headers)
            response = connection.getresponse()
            if response.status != 200:
                raise TargetError(f"{self.name} answered {response.status} {response.reason}.")
            return response.read()
        finally:
            connection.close()
