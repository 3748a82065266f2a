"""Database connections are tidied around a job, as they are around a request. Caches are lent to it."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django import db
from django.core.cache import caches
from django.db import connections

from jobs.app.broker import Broker
from jobs.client.hooks import Middleware
from jobs.contrib.django import internals
from jobs.core.job import Job, running_job
from jobs.core.outcomes import Outcome

log = logging.getLogger("jobs.django")


def under_test_kit(broker: Broker) -> bool:
    return broker.backend.name == "memory"


class Connections(Middleware):
    def __init__(self) -> None:
        self._async_jobs = 0
        self._idle_caches: dict[str, list[Any]] = defaultdict(list)

    def before_worker_boot(self, broker: Any, worker: Any) -> None:
        """Django keeps a cache's client in the context. That is new for each job, and each would connect anew."""
        caches.create_connection = partial(self._lend_cache, caches.create_connection)  # type: ignore[method-assign]

    def observe(self, job: Job, outcome: Outcome) -> None:
        for alias, cache in () if job.abandoned else job.state.pop("django_caches", ()):
            self._idle_caches[alias].append(cache)

    def _lend_cache(self, create: Callable[[str], Any], alias: str) -> Any:
        """To one job at a time, as not every client may be shared between threads."""
        if (job := running_job()) is None:
            return create(alias)
        try:
            cache = self._idle_caches[alias].pop()
        except IndexError:
            cache = create(alias)
        job.state.setdefault("django_caches", []).append((alias, cache))
        return cache

    @contextmanager
    def around(self, job: Job) -> Iterator[None]:
        # The test kit runs jobs inside a test's own transaction, which is not ours to end.
        in_use = {each.alias for each in connections.all(initialized_only=True) if each.in_atomic_block}
        if under_test_kit(self.broker):
            job.state["django_connections"] = connections.all()
        _tidy()
        try:
            yield
        finally:
            _drop_open_transactions(in_use)
            _tidy()

    async def acall(self, job: Job, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """Async jobs share the one thread of `sync_to_async`, so only the last to end may close its connection."""
        if lent := job.state.get("django_connections"):
            await sync_to_async(_borrow)(lent)
            try:
                return await proceed()
            finally:
                await sync_to_async(_give_back)(lent)
        self._async_jobs += 1
        try:
            await sync_to_async(_tidy)(close=self._async_jobs == 1)
            return await proceed()
        finally:
            self._async_jobs -= 1
            if not self._async_jobs:
                await sync_to_async(_tidy)()


def _borrow(lent: list[Any]) -> None:
    """In a test, an async job must see the test's rows, and its writes must be rolled back with them."""
    for each in lent:
        each.inc_thread_sharing()
        connections[each.alias] = each


def _give_back(lent: list[Any]) -> None:
    for each in lent:
        del connections[each.alias]
        each.dec_thread_sharing()


def _tidy(*, close: bool = True) -> None:
    for each in connections.all(initialized_only=True):
        if each.connection is None or each.in_atomic_block:
            continue
        each.queries_log.clear()  # With DEBUG it would keep thousands of statements.
        internals.check_before_next_query(each)  # A worker can idle for hours.
        if close:
            each.close_if_unusable_or_obsolete()


def _drop_open_transactions(in_use: set[str]) -> None:
    """A time limit can strike inside `atomic()` itself. Later jobs would then never commit."""
    for each in connections.all(initialized_only=True):
        if each.in_atomic_block and each.alias not in in_use:
            log.warning("The job left a transaction open on %r, which is rolled back.", each.alias)
            with suppress(db.Error):
                each.close()
            del connections[each.alias]
