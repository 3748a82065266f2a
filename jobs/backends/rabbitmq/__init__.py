"""RabbitMQ: the only code that imports pika, or knows an exchange, a binding or a channel."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jobs.core.settings import Settings, read_url

if TYPE_CHECKING:
    from jobs.backends.base import Backend

SCHEMES = ("amqp", "amqps")


def read_urls(value: str | Sequence[str]) -> list[str]:
    # A comma separates nodes only in front of a scheme, since passwords and TLS options hold commas too.
    urls = re.split(r",\s*(?=\w+://)", value.strip().rstrip(",")) if isinstance(value, str) else value
    return [read_url(url, "broker_url", SCHEMES) for url in urls]


def connect(settings: Settings) -> Backend:
    from jobs.backends.rabbitmq.backend import RabbitMQBackend

    return RabbitMQBackend(settings)
