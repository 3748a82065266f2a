"""Dead letters of jobs that no worker took. Each is completed as a worker would, so every hook is told."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from dramatiq import Message

from jobs.backends.base import Delivery
from jobs.backends.outgoing import Outgoing, OutgoingJob
from jobs.core import envelope
from jobs.core.errors import BrokerUnavailable, InvalidJob
from jobs.core.outcomes import Dead, Reason
from jobs.core.queues import WorkQueue
from jobs.core.text import describe
from jobs.execution.executor import Executor, find_guards
from jobs.execution.on_dead import kept_mark

if TYPE_CHECKING:
    from jobs.app.broker import Broker


def evict(
    broker: Broker, queue: WorkQueue, deliveries: Iterable[Delivery], why: str, reason: Reason = "overflow"
) -> int:
    """Make each a dead letter, and return how many there were once all are confirmed."""
    steps: SimpleQueue[tuple[float, Callable[[], Any]]] = SimpleQueue()
    executor = Executor(
        broker, lambda seconds, step: steps.put((time.monotonic() + seconds, step)), (Exception,)
    )
    count = 0
    for delivery in deliveries:
        count += 1
        if (job := executor.receive(queue, delivery)) is not None:
            find_guards(job)
            executor.completion.start(job, job.verdict or Dead(reason, why))
    deadline = time.monotonic() + broker.settings.send_timeout
    while executor.completion.pending:
        try:
            due, step = steps.get(timeout=max(deadline - time.monotonic(), 0))
        except Empty:
            due = deadline
        if due >= deadline:
            raise BrokerUnavailable(f"{why} No dead letter was confirmed in time, so the job was not stored.")
        time.sleep(max(due - time.monotonic(), 0))
        step()
    return count


def evict_unsent(broker: Broker, queue: WorkQueue, job: Outgoing, why: str) -> bool:
    """Make a dead letter of a job that never reached its queue. False if the broker would not take it."""
    broker.payloads.offload(job)
    unsent = _Unsent(job.body, job.headers or {})
    evict(broker, queue, [unsent], why)
    return unsent.stored


def bury(broker: Broker, callback: Message[Any], error: BaseException) -> None:
    """The letter keeps as much of the callback as the limits allow."""
    why = f"The callback could not be sent. {describe(error)}"
    queue, bare = broker.work_queue(callback.queue_name), replace(callback, args=(), kwargs={})
    for message in (callback, bare, replace(bare, options=kept_mark(callback.options))):
        with suppress(InvalidJob):
            broker.payloads.offload(job := OutgoingJob(queue=queue, body=envelope.encode(message)))
            unsent = _Unsent(job.body, {})
            evict(broker, queue, [unsent], why, "error")
            if unsent.stored:
                return
    raise InvalidJob(f"{why} Its dead letter was refused too.")


@dataclass
class _Unsent(Delivery):
    body: bytes
    headers: Mapping[str, Any]
    stored: bool = False
    key, redelivered, live, delayed = "", False, True, False

    def complete(self) -> None:
        self.stored = True

    def release(self) -> None: ...

    def dead_letter(self) -> None: ...

    def why_moved(self) -> str:
        return ""
