"""Poison fencing: find the job that kills its process, and blame no other.

A redelivered job leaves a mark in Redis while it runs. One that finds its own mark is quarantined: from then on
it runs alone in its process, and one such job at a time on a host. Only deaths while alone are counted.
"""

from __future__ import annotations

import random
import socket
from collections.abc import Iterable
from contextlib import suppress

from dramatiq.middleware import TimeLimitExceeded

from jobs.client.hooks import Middleware
from jobs.core.errors import RedisUnavailable
from jobs.core.job import Job
from jobs.core.outcomes import Dead, Defer, Outcome
from jobs.redis.leases import Lease, new_token

TRIES_ALONE = 3
_MARK_SECONDS = 7 * 86400
_LEASE_MS = 3_000
_OVERRAN = "overran"

# KEYS: the mark, the job's lease, the host's lease. ARGV: tries, the mark's seconds, a lease's term and token.
_RUN_ALONE = """
if redis.call('EXISTS', KEYS[2], KEYS[3]) > 0 then return 'wait' end
local mark = redis.call('GET', KEYS[1])
if mark == 'overran' then return mark end
local deaths = tonumber(mark) or 0
if deaths >= tonumber(ARGV[1]) then return 'dead' end
redis.call('SET', KEYS[1], deaths + 1, 'EX', ARGV[2])
redis.call('SET', KEYS[2], ARGV[4], 'PX', ARGV[3])
redis.call('SET', KEYS[3], ARGV[4], 'PX', ARGV[3])
return 'run'
"""
_UNCOUNT = "if (tonumber(redis.call('GET', KEYS[1])) or 0) > 0 then redis.call('DECR', KEYS[1]) end"


class PoisonFence(Middleware):
    def wants(self, job: Job) -> bool:
        return job.delivery.redelivered or "quarantined" in job.options or "redelivered" in job.options

    def admit(self, job: Job) -> Outcome | None:
        try:
            found = self._ask_alone(job) if job.alone else self._leave_mark(job)
        except RedisUnavailable:  # Plain jobs go on without Redis, but a suspect waits.
            found = "wait" if "quarantined" in job.options else "run"
        if found in ("wait", "suspect"):
            job.options["quarantined"] = True
            return Defer(random.uniform(0.5, 1), "quarantine")
        job.state["poison"] = True
        if found == _OVERRAN:
            raise TimeLimitExceeded("The job held the GIL past its time limit, so its process was killed.")
        if found == "dead":
            return Dead("crash", f"The job's process died each of the {TRIES_ALONE} times that it ran alone.")
        return None

    def conclude(self, job: Job, outcome: Outcome) -> Outcome:
        """The process has lived through it, so the mark goes. That of a condemned job stays until its ack."""
        if isinstance(outcome, Defer) and not job.started:  # It has proved nothing, and comes back as a copy.
            job.options["redelivered"] = True
            if "poison" in job.state:
                self._clear(job, ran=False)
        elif "poison" in job.state and not (isinstance(outcome, Dead) and outcome.reason == "crash"):
            self._clear(job)
            job.options.pop("quarantined", None)
            job.options.pop("redelivered", None)
        return outcome

    def commit(self, job: Job, outcome: Outcome) -> None:
        if "poison" in job.state:
            self._clear(job)

    def accuse(self, identities: Iterable[str], *, alone: bool) -> None:
        """These jobs were past their time limits in a process that no longer answered."""
        with suppress(RedisUnavailable):
            for identity in identities:
                key, mark = self._mark(identity), _OVERRAN if alone else "running"
                self.broker.store.call(lambda client: client.set(key, mark, ex=_MARK_SECONDS))  # noqa: B023

    def _mark(self, identity: str) -> str:
        return self.broker.store.key("poison", identity)

    def _leave_mark(self, job: Job) -> str:
        if "quarantined" in job.options:
            return "suspect"
        key = self._mark(job.identity)
        found = self.broker.store.call(
            lambda client: client.set(key, "running", ex=_MARK_SECONDS, nx=True, get=True)
        )
        return "run" if found is None else _OVERRAN if found == _OVERRAN else "suspect"

    def _ask_alone(self, job: Job) -> str:
        store, token = self.broker.store, new_token()
        keys = [store.key("alone", job.identity), store.key("alone-on", socket.gethostname())]
        terms = TRIES_ALONE, _MARK_SECONDS, _LEASE_MS, token
        found: str = store.run(_RUN_ALONE, [self._mark(job.identity), *keys], *terms)
        for key in keys if found == "run" else ():
            job.claim(key, Lease(store, key, "a turn to run alone", _LEASE_MS, token).keep().release)
        return found

    def _clear(self, job: Job, *, ran: bool = True) -> None:
        del job.state["poison"]
        store, key = self.broker.store, self._mark(job.identity)
        with suppress(RedisUnavailable):
            if job.alone and not ran:  # Its earlier deaths stand.
                store.run(_UNCOUNT, [key])
            else:
                store.call(lambda client: client.delete(key))
