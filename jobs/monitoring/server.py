"""The small HTTP server behind `--http`: /metrics, /healthz and /readyz."""

import logging
import re
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterable
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from jobs.core.errors import ConfigError

log = logging.getLogger("jobs.monitoring")

Check = Callable[[], str | None]
"""Gives None while all is well, and otherwise a sentence that says what is wrong."""

_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/\s]*)):)?(?P<port>[0-9]{1,5})")
_TEXT = "text/plain; charset=utf-8"


def parse_address(address: str, option: str = "--http") -> tuple[str, int]:
    """Read HOST:PORT. With no host, it is loopback."""
    match = _ADDRESS.fullmatch(address.strip())
    if match is None or int(match["port"]) > 65535:
        raise ConfigError(f"{option} must be HOST:PORT, such as 127.0.0.1:9191, not {address!r}.")
    return match["ipv6"] or match["host"] or "127.0.0.1", int(match["port"])


class _Handler(BaseHTTPRequestHandler):
    server: "Server"
    timeout = 10

    def do_GET(self) -> None:
        status, content_type, body = self._answer(self.path.partition("?")[0].rstrip("/"))
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, path: str) -> tuple[int, str, bytes]:
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            return 200, content_type, encode(self.server.registry)
        if path not in self.server.checks:
            return 404, _TEXT, b"There are /metrics, /healthz and /readyz.\n"
        problem = self.server.checks[path]()
        return 503 if problem else 200, _TEXT, f"{problem or 'ok'}\n".encode()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Server(socketserver.ThreadingTCPServer):
    """Answers each request on a thread of its own, so that a slow scrape never delays a probe."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, registry: CollectorRegistry, checks: dict[str, Check]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.registry, self.checks = registry, checks
        super().__init__((host, port), _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        log.warning("Could not answer an HTTP request", exc_info=sys.exception())

    def close(self) -> None:
        self.shutdown()
        self.server_close()


def listen(address: str, collectors: Iterable[Collector], *, health: Check, ready: Check) -> Server:
    """Serve in the background until `close()`."""
    host, port = parse_address(address)
    registry = CollectorRegistry()
    for collector in collectors:
        registry.register(collector)
    try:
        server = Server(host, port, registry, {"/healthz": health, "/readyz": ready})
    except OSError as error:
        raise ConfigError(f"--http cannot listen on {host}:{port}: {error.strerror}.") from error
    threading.Thread(target=server.serve_forever, args=[0.1], name="jobs-http", daemon=True).start()
    log.info("Serving /metrics, /healthz and /readyz on %s:%d", *server.server_address[:2])
    return server
