"""The dashboard on its own, served by waitress."""

from __future__ import annotations

import logging
import signal
import socket
from collections.abc import Iterable
from contextlib import ExitStack, closing

from waitress.server import create_server

from jobs.core.errors import ConfigError, Error
from jobs.dashboard.app import MAX_REQUEST_BYTES, create_app
from jobs.dashboard.playground import Playground
from jobs.dashboard.security import Door, host_name, is_loopback

log = logging.getLogger("jobs.dashboard")

_THREADS = 16


def door_for(host: str, password: str, allowed_hosts: Iterable[str]) -> Door:
    """Refuse an open door on any address but loopback."""
    host, allowed = host.lower(), list(allowed_hosts)
    if not password and not is_loopback(host):
        raise ConfigError(
            f"Other machines could reach the dashboard on {host}, and it can discard jobs. "
            "Set JOBS_DASHBOARD_PASSWORD, or bind to 127.0.0.1."
        )
    for name in allowed:
        if not host_name(name):
            raise ConfigError(f"--allow-host must be a host name, such as jobs.example.com, not {name!r}.")
    own = [] if is_loopback(host) else [host, socket.gethostname().lower()]
    return Door(frozenset([*map(host_name, allowed), *own]), password, host in ("0.0.0.0", "::"))


def serve(address: tuple[str, int], door: Door, *, read_only: bool, playground: bool) -> None:
    """Serve until SIGINT or SIGTERM."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A page's modules all come at once.
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(*address))
        demo = stack.enter_context(closing(Playground())) if playground else None
        app = create_app(read_only=read_only, door=door, playground=demo)
        server = create_server(
            app, sockets=[listener], threads=_THREADS, max_request_body_size=MAX_REQUEST_BYTES, ident="jobs"
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        app.extensions["summary"].refresher.look()  # So that the first visitor finds a summary.
        host, port = address[0], listener.getsockname()[1]
        log.info("The dashboard is at http://%s:%d/", f"[{host}]" if ":" in host else host, port)
        server.run()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Error(f"The dashboard cannot listen on {host}:{port}: {error.strerror}.") from error
