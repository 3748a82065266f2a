"""Reading the settings, from `configure()` first and the environment second."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from jobs import backends
from jobs.core.durations import parse_duration
from jobs.core.errors import ConfigError
from jobs.core.settings import Settings
from jobs.core.text import suggest
from jobs.core.tls import read_tls_files
from jobs.redis import urls as redis_urls

DEFAULTS = {
    "broker_url": "amqp://guest:guest@127.0.0.1:5672/%2F",
    "broker_ca_file": "",
    "broker_cert_file": "",
    "broker_key_file": "",
    "redis_url": "redis://127.0.0.1:6379/0",
    **dict.fromkeys(redis_urls.TLS_FILES, ""),
    "namespace": "jobs",
    "send_timeout": "10s",
    "dead_retention": "14d",
    "unknown_actor_wait": "1h",
    "longest_hold": "15m",
    "on_dead": "",
}
_LONGEST_RETENTION = 3650 * 86400  # RabbitMQ refuses an expiry of more than ten years.


def read_settings(given: Mapping[str, object]) -> Settings:
    for name in given:
        if name not in DEFAULTS:
            raise ConfigError(f"There is no setting {name!r}.{suggest(name.lower(), DEFAULTS)}")

    def get(name: str) -> object:
        value = given.get(name)
        if value is None:
            return os.environ.get(f"JOBS_{name.upper()}", "").strip() or DEFAULTS[name]
        return value

    def seconds(name: str) -> float:
        value = parse_duration(get(name), name).total_seconds()
        if not 0 < value <= _LONGEST_RETENTION:
            raise ConfigError(f"{name}={get(name)!r} must be more than zero and at most ten years.")
        return value

    return Settings(
        broker_urls=backends.read_urls(get("broker_url")),
        broker_tls=read_tls_files("broker", get),
        redis_url=redis_urls.read(get("redis_url"), {name: get(name) for name in redis_urls.TLS_FILES}),
        namespace=_namespace(get("namespace")),
        send_timeout=seconds("send_timeout"),
        dead_retention=seconds("dead_retention"),
        unknown_actor_wait=seconds("unknown_actor_wait"),
        longest_hold=seconds("longest_hold"),
        on_dead=_actor_name(get("on_dead")),
    )


def _actor_name(value: object) -> str:
    name = getattr(value, "actor_name", value)
    if not isinstance(name, str) or len(name) > 255:
        raise ConfigError(f"on_dead takes an actor or its name, not {value!r:.80}.")
    return name


def _namespace(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]{1,40}", value.strip(), re.ASCII):
        raise ConfigError(f"namespace={value!r} must be 1 to 40 letters, digits, dashes or underscores.")
    if value.strip() == "amq":
        raise ConfigError("namespace='amq' is reserved by RabbitMQ. Choose another.")
    return value.strip()
