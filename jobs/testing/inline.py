"""A worker without threads: the real executor, one delivery at a time, on the caller's thread."""

from __future__ import annotations

import asyncio
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from dramatiq.asyncio import EventLoopThread, get_event_loop_thread, set_event_loop_thread
from dramatiq.middleware import Interrupt

from jobs.app.broker import Broker
from jobs.backends.memory import MemoryBackend, MemoryDelivery
from jobs.core import retry_state
from jobs.core.functions import start_event_loop
from jobs.core.job import Job
from jobs.core.queues import WorkQueue
from jobs.execution.executor import Executor, advance, invoke
from jobs.execution.ordering import OrderedJobs
from jobs.testing.clock import Clock
from jobs.workflows.aggregators import Aggregator, halves, own_error

T = TypeVar("T")

# Anything else, such as Ctrl-C or pytest.fail(), is meant for the test.
_FAILURES = (Exception, Interrupt, SystemExit, asyncio.CancelledError)


class InlineWorker:
    def __init__(self, broker: Broker, backend: MemoryBackend, clock: Clock) -> None:
        self.ended: deque[Job] = deque()
        self._broker, self._backend, self._clock = broker, backend, clock
        self._executor = Executor(broker, clock.later, _FAILURES)
        self._executor.completion.keeps_errors = True
        self._orderings: dict[str, OrderedJobs] = {}
        self._startable: deque[Job] = deque()
        self._repeats: deque[Job] = deque()
        self._executions: dict[Job, Coroutine[Any, Any, None]] = {}
        self._batches: dict[Aggregator[Any], list[Job]] = {}
        self._loop: EventLoopThread | None = None
        self._earlier_loop = get_event_loop_thread()

    def work(self, queues: list[WorkQueue]) -> bool:
        """Do one piece of work. False if there is none, until time moves."""
        self._clock.run_due()
        if full := next((actor for actor, jobs in self._batches.items() if len(jobs) == actor.size), None):
            self._run_batch(full, self._batches.pop(full))
        elif ready := self._repeats or self._startable:
            job = ready.popleft()
            self._executions[job] = self._execute(job)
            advance(self._executions[job])
        elif delivery := self._backend.next_delivery(queues):
            self._receive(delivery, self._orderings)
        elif self._batches:
            self._run_batch(*self._batches.popitem())
        else:
            return False
        self._clock.run_due()
        return True

    def repeat(self, job: Job) -> None:
        """Deliver a job again before anything else, as if its ack had been lost."""
        assert isinstance(job.delivery, MemoryDelivery)
        waiting = len(self._startable)
        # A held job's attempts are in no header, and the repeat is of the attempt that succeeded.
        self._receive(job.delivery.again(), {}, retry_state.pack(job.message, {}) if job.ordering else None)
        self._repeats += [self._startable.pop() for _ in range(len(self._startable) - waiting)]

    def close(self) -> None:
        if self._loop is not None:
            self._loop.stop()
            self._loop.join()
            set_event_loop_thread(self._earlier_loop)

    async def step(self, job: Job, step: Callable[[Job], T]) -> T:
        assert job.context is not None
        return job.context.run(step, job)

    async def call(self, job: Job) -> None:
        if isinstance(job.actor, Aggregator):
            self._batches.setdefault(job.actor, []).append(job)
            await _suspend()
        else:
            assert job.context is not None
            job.result, job.error = self._call(job.context, partial(invoke, job), job.plan.is_async)

    def _receive(
        self, delivery: MemoryDelivery, orderings: dict[str, OrderedJobs], state: str | None = None
    ) -> None:
        job = self._executor.receive(self._broker.queues[delivery.queue], delivery, state)
        if job is None or delivery.source is None:
            return
        if delivery.source.kind in ("main", "urgent"):
            self._startable.append(job)
            return
        if delivery.queue not in orderings:
            ordered = delivery.source.kind == "ordered"
            orderings[delivery.queue] = OrderedJobs(
                self._executor, self._startable.append, self._clock.later, ordered=ordered
            )
        orderings[delivery.queue].add(job)

    async def _execute(self, job: Job) -> None:
        job.context, job.round_size = Context(), int("quarantined" in job.options)
        if job.plan.is_async:
            self._start_loop()
        await self._executor.execute(job, self)
        del self._executions[job]
        self.ended.append(job)

    def _run_batch(self, actor: Aggregator[Any], jobs: list[Job]) -> None:
        values = [[*each.arguments[0], *each.arguments[1].values()][0] for each in jobs]
        assert jobs[0].context is not None
        _, error = self._call(jobs[0].context.copy(), partial(actor.run, values), actor.is_async)
        parts = halves(jobs, error)
        for part in parts:
            self._run_batch(actor, part)
        for job in [] if parts else jobs:
            job.error = own_error(error)
            advance(self._executions[job])

    def _call(
        self, context: Context, call: Callable[[], Any], is_async: bool
    ) -> tuple[Any, BaseException | None]:
        try:
            if not is_async:
                return context.run(call), None
            loop = self._start_loop().loop
            result, error = context.run(asyncio.run_coroutine_threadsafe, _outcome(call), loop).result()
            if error is not None:
                raise error
        except _FAILURES as failure:
            return None, failure
        return result, None

    def _start_loop(self) -> EventLoopThread:
        """A loop of our own, as the test's thread may be running one already."""
        self._loop = self._loop or start_event_loop()
        return self._loop


async def _outcome(call: Callable[[], Awaitable[Any]]) -> tuple[Any, BaseException | None]:
    try:
        return await call(), None
    except BaseException as error:  # SystemExit in a task would end the whole loop.
        return None, error


@types.coroutine
def _suspend() -> Generator[None, None, None]:
    """Leave an execution until it is advanced again."""
    yield
