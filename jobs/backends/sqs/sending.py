"""Where a job, an event or a dead letter goes, and as which entry of a batch."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from jobs.backends.base import Confirmed
from jobs.backends.outgoing import Outgoing, OutgoingEvent, OutgoingJob, OutgoingLetter
from jobs.backends.sqs import wire
from jobs.backends.sqs.batches import PUBLISH, SEND, Entry
from jobs.backends.sqs.catalog import Catalog
from jobs.backends.sqs.names import Names, group_id
from jobs.backends.sqs.options import LONGEST_DELAY
from jobs.core.envelope import new_id
from jobs.core.errors import ConfigError
from jobs.core.queues import WorkQueue, no_partitions

_ONE_GROUP = "all"


class Router:
    def __init__(self, names: Names, catalog: Catalog, address: Callable[[Outgoing], dict[str, Any]]) -> None:
        self._names, self._catalog, self._address = names, catalog, address

    def entry(self, message: Outgoing, confirmed: Confirmed, timeout: float | None, name: str = "") -> Entry:
        """With a `name`, it goes to that queue on AWS."""
        note = wire.Note(message.headers or {}, due=message.due)
        entry = Entry(SEND, name, dict, confirmed, timeout)
        wait, topic = message.due - time.time(), ""
        more: Callable[[], dict[str, Any]] = partial(_delay, message.due)
        if name:
            pass
        elif isinstance(message, OutgoingLetter):
            note.expires = time.time() + message.retention
            entry.name = self._names.queue(message.queue.name, "dead")
            entry.create = partial(self._catalog.make_all, message.queue)
        elif wait > (LONGEST_DELAY if isinstance(message, OutgoingJob) and message.order_key is None else 0):
            note.to = self._address(message)
            entry.name, entry.create = self._names.delayed, self._catalog.make_delayed
        elif isinstance(message, OutgoingJob):
            more = self._route_job(message, entry)
        else:
            assert isinstance(message, OutgoingEvent)
            more, topic = self._route_event(message, entry), message.topic
        text, attributes, entry.size = wire.pack(message.body, note, topic)
        fields = {"Message" if topic else "MessageBody": text, "MessageAttributes": attributes}
        entry.fields = lambda: fields | more()
        return entry

    def _route_job(self, job: OutgoingJob, entry: Entry) -> Callable[[], dict[str, Any]]:
        queue, key = job.queue, job.order_key
        entry.create = partial(self._catalog.make_all, queue)
        if key is None:
            entry.name = self._names.queue(queue.name, "urgent" if job.priority < 0 else "main")
            tenant = {} if job.fair_key is None else {"MessageGroupId": group_id(job.fair_key)}
            return lambda: tenant | _delay(job.due)
        entry.name = self._names.queue(queue.name, "ordered")
        entry.chain = entry.name, key if queue.partitions > 1 else None
        return partial(self._in_order, queue, key, new_id())

    def _route_event(self, event: OutgoingEvent, entry: Entry) -> Callable[[], dict[str, Any]]:
        key = event.order_key
        entry.action, entry.name = PUBLISH, self._names.topic if key is None else self._names.keyed_topic
        entry.create = partial(self._make_topic, entry.name)
        if key is None:
            return dict
        entry.chain = entry.name, key
        return partial(dict, MessageGroupId=group_id(key), MessageDeduplicationId=new_id())

    def _make_topic(self, name: str) -> None:
        self._catalog.make_delayed()  # A topic's ARN needs the account, which a queue's URL tells.
        self._catalog.make_topic(name)

    def _in_order(self, queue: WorkQueue, key: str, identity: str) -> dict[str, Any]:
        """Every try has the same id, so SQS keeps one copy even if a reply is lost."""
        if not (partitions := queue.partitions or self._catalog.partitions(queue.name)):
            raise ConfigError(no_partitions(queue.name))
        group = _ONE_GROUP if partitions == 1 else group_id(key)
        return {"MessageGroupId": group, "MessageDeduplicationId": identity}


def _delay(due: float) -> dict[str, Any]:
    wait = due - time.time()
    return {"DelaySeconds": min(math.ceil(wait), LONGEST_DELAY)} if wait > 0 else {}
