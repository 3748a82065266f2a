"""RabbitMQ and Redis on loopback, each with all of its state in one directory."""

import os
import secrets
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from jobs.dev.process import HOST, Server, free_port, is_listening
from jobs.dev.programs import SetupError, install

DEFAULT_RABBITMQ_VERSION = "4.2.5"
REDIS_PACKAGE = "redis-server=8"

# Idle schedulers sleep instead of spinning, nothing listens beyond loopback, and no epmd daemon is left.
_ERLANG_FLAGS = (
    "+sbwt none +sbwtdcpu none +sbwtdio none -kernel inet_dist_use_interface {127,0,0,1} -start_epmd false"
)
# After a crash, a delayed job that was between two queues waits for up to two turns of this timer: 180 s by default.
ADVANCED_CONFIG = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 10000}]}].\n"
_PLAIN_LOG = ("log.console = true", "log.console.use_colors = off", "log.file = false")


def _install_rabbitmq(version: str | None) -> Path:
    version = version or os.environ.get("RABBITMQ_VERSION") or DEFAULT_RABBITMQ_VERSION
    return install(f"rabbitmq-server={version.strip()}")


@dataclass(frozen=True)
class Tls:
    """Paths of the PEM files for a TLS listener."""

    ca: Path
    certificate: Path
    key: Path


class Redis(Server):
    """Keeps its keys over a restart or a kill. `config` holds further lines of redis.conf.

    `package` defaults to the variable REDIS_PACKAGE, and then to a pinned release. It may name Valkey.
    """

    def __init__(
        self, directory: str | Path, *, port: int | None = None, config: Sequence[str] = (), package: str = ""
    ) -> None:
        super().__init__(directory, port)
        self.url = f"redis://{HOST}:{self.port}/0"
        self.config = list(config)
        self.prefix = install(package or os.environ.get("REDIS_PACKAGE", "").strip() or REDIS_PACKAGE)

    def prepare(self) -> None:
        super().prepare()
        lines = [f"bind {HOST}", f"port {self.port}", "appendonly yes", 'save ""', *self.config]
        (self.directory / "redis.conf").write_text("\n".join(lines) + "\n")

    def command(self) -> list[str]:
        return [str(self.prefix / "bin" / "redis-server"), "redis.conf"]

    def is_ready(self) -> bool:
        """The port opens before the keys are loaded, so ask."""
        try:
            with redis.Redis(HOST, self.port, socket_timeout=1, retry=Retry(NoBackoff(), 0)) as client:
                return bool(client.ping())
        except redis.AuthenticationError:
            return True
        except redis.RedisError:
            return False


class Epmd(Server):
    """A private Erlang name server and cookie. Only nodes that share one can see each other."""

    def __init__(self, directory: str | Path, prefix: Path) -> None:
        super().__init__(directory)
        self.prefix = prefix

    def prepare(self) -> None:
        super().prepare()
        cookie = self.directory / ".erlang.cookie"
        if not cookie.exists():
            cookie.touch(mode=0o600)
            cookie.write_text(secrets.token_hex(32))

    def command(self) -> list[str]:
        return [str(self.prefix / "bin" / "epmd"), "-address", HOST, "-port", str(self.port)]


class RabbitMQ(Server):
    """One node. `version` defaults to the variable RABBITMQ_VERSION, and then to a pinned release.

    `config` holds further lines of rabbitmq.conf. `management` adds the HTTP API at `management_url`,
    and `tls` a second listener at `tls_url`.
    """

    def __init__(
        self,
        directory: str | Path,
        *,
        port: int | None = None,
        version: str | None = None,
        config: Sequence[str] = (),
        plugins: Sequence[str] = (),
        management: bool = False,
        tls: Tls | None = None,
        name: str = "rabbit",
        epmd: Epmd | None = None,
    ) -> None:
        super().__init__(directory, port)
        self.prefix = _install_rabbitmq(version)
        self.node = f"{name}@localhost"
        self.url = f"amqp://guest:guest@{HOST}:{self.port}/%2F"
        self.distribution_port = free_port()
        self.epmd = epmd or Epmd(self.directory / "erlang", self.prefix)
        self._owns_epmd = epmd is None
        self.plugins = list(plugins)
        self.config = [f"listeners.tcp.1 = {HOST}:{self.port}", *_PLAIN_LOG]
        self._ports = [self.port]
        self.management_url = self._add_management() if management else None
        self.tls_url = self._add_tls(tls) if tls else None
        self.config += config

    def ctl(self, *args: str, program: str = "rabbitmqctl") -> str:
        """Run `rabbitmqctl`, or a sibling such as `rabbitmq-queues`, on this node and return its output."""
        command = [str(self.prefix / "bin" / program), "--quiet", *args]
        done: subprocess.CompletedProcess[str] = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **self.process_options()
        )
        if done.returncode != 0:
            raise SetupError(f"{program} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def variables(self) -> dict[str, str]:
        """The environment variables that keep this node apart from any other on the machine."""
        return {
            # Ours comes first, or a system Erlang of another release would be used.
            "PATH": f"{self.prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "HOME": str(self.epmd.directory),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self.epmd.port),
            "ERL_FLAGS": _ERLANG_FLAGS,
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_NODE_IP_ADDRESS": HOST,
            "RABBITMQ_NODE_PORT": str(self.port),
            "RABBITMQ_DIST_PORT": str(self.distribution_port),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory / "logs"),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
        }

    def process_options(self) -> dict[str, Any]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RABBITMQ_", "ERL_"))}
        return {"env": inherited | self.variables()}

    def prepare(self) -> None:
        super().prepare()
        (self.directory / "rabbitmq.conf").write_text("\n".join(self.config) + "\n")
        (self.directory / "advanced.config").write_text(ADVANCED_CONFIG)
        (self.directory / "enabled_plugins").write_text(f"[{','.join(self.plugins)}].\n")
        self.epmd.start()

    def command(self) -> list[str]:
        return [str(self.prefix / "bin" / "rabbitmq-server")]

    def is_ready(self) -> bool:
        return all(is_listening(port) for port in self._ports)

    def kill(self) -> None:
        try:
            super().kill()
        finally:
            if self._owns_epmd:
                self.epmd.kill()

    def _add_port(self) -> int:
        self._ports.append(free_port())
        return self._ports[-1]

    def _add_management(self) -> str:
        port = self._add_port()
        self.plugins.append("rabbitmq_management")
        self.config += [f"management.tcp.ip = {HOST}", f"management.tcp.port = {port}"]
        return f"http://{HOST}:{port}"

    def _add_tls(self, tls: Tls) -> str:
        port = self._add_port()
        self.config += [
            f"listeners.ssl.1 = {HOST}:{port}",
            f"ssl_options.cacertfile = {tls.ca}",
            f"ssl_options.certfile = {tls.certificate}",
            f"ssl_options.keyfile = {tls.key}",
        ]
        return f"amqps://guest:guest@{HOST}:{port}/%2F"


class Cluster:
    """RabbitMQ nodes joined into one cluster. `options` go to each node, and `url` lists them all."""

    def __init__(self, directory: str | Path, size: int = 3, **options: Any) -> None:
        directory = Path(directory)
        self.epmd = Epmd(directory / "erlang", _install_rabbitmq(options.get("version")))
        self.nodes: list[RabbitMQ] = []
        for number in range(1, size + 1):
            node = RabbitMQ(directory / f"rabbit{number}", name=f"rabbit{number}", epmd=self.epmd, **options)
            self.nodes.append(node)
            # Each node knows only those before it, so the first founds the cluster without waiting.
            node.config.append("cluster_formation.peer_discovery_backend = classic_config")
            node.config += [
                f"cluster_formation.classic_config.nodes.{index} = {peer.node}"
                for index, peer in enumerate(self.nodes, start=1)
            ]
        self.url = ",".join(node.url for node in self.nodes)

    def start(self) -> Self:
        """New nodes join one at a time. Nodes with data start together, since each waits for its peers."""
        with ExitStack() as on_failure:
            on_failure.callback(self.kill)
            for node in self.nodes:
                node.start(wait=not (node.directory / "data").exists())
            for node in self.nodes:
                node.start()
            on_failure.pop_all()
        return self

    def stop(self) -> None:
        try:
            for node in reversed(self.nodes):
                node.stop()
        finally:
            self.kill()

    def kill(self) -> None:
        for server in (*self.nodes, self.epmd):
            server.kill()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()
