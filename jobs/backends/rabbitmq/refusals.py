"""What RabbitMQ means when it closes a channel, and what to tell whoever asked."""

from __future__ import annotations

import re

from pika.exceptions import ChannelClosedByBroker

from jobs.core.errors import BrokerUnavailable, ConfigError, Error, InvalidJob

FORBIDDEN, NOT_FOUND, LOCKED, CONFLICT = 403, 404, 405, 406

_SIZE_LIMIT = re.compile(r"larger than (?:configured )?max size (\d+)")
_NO_RIGHT = re.compile(r"access to (?:topic '(.*)' in )?exchange '(.*?)' in vhost")


class QueueLimit(ConfigError):
    """The virtual host, or the cluster, may have no more queues."""


def of_request(error: ChannelClosedByBroker) -> Error:
    text = f"RabbitMQ refused: {error.reply_text}."
    if error.reply_code == FORBIDDEN:
        return ConfigError(
            f"{text} Give the user configure, write and read rights on the namespace, such as ^jobs[.:]"
        )
    if "queue limit" in error.reply_text:
        return QueueLimit(
            f"{text} Raise max-queues. A namespace needs 31 queues, 3 more for each of its own, 1 for each "
            "partition, and 1 for each process."
        )
    return (ConfigError if error.reply_code == CONFLICT else BrokerUnavailable)(text)


def is_final(error: ChannelClosedByBroker) -> bool:
    """Whether the message that caused it would cause it again."""
    return error.reply_code in (FORBIDDEN, CONFLICT)


def of_message(error: ChannelClosedByBroker) -> Error:
    if error.reply_code == FORBIDDEN:
        return of_request(error)
    return InvalidJob(f"RabbitMQ refused the message: {error.reply_text}.")


def concerns(error: ChannelClosedByBroker, address: tuple[str, str], size: int) -> bool | None:
    """Whether the refusal holds for a message of this exchange, key and size. None if its words do not say."""
    if limit := _SIZE_LIMIT.search(error.reply_text):
        return size > int(limit[1])
    if denied := _NO_RIGHT.search(error.reply_text):
        return denied[2] == (address[0] or "amq.default") and denied[1] in (None, address[1])
    return None
