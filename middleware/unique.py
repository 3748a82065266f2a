"""`unique`: a send is dropped while an equal job is confirmed and has not started. In doubt, it is sent.

A sender notes its job before publishing, and turns the note into the mark `waiting` at the confirm. A worker
removes both before the job starts, so a job that starts before its confirm is seen leaves no mark behind.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import dramatiq

from jobs.client.bulk import open_bulk
from jobs.client.hooks import Middleware
from jobs.client.sender import Send
from jobs.core.errors import Error, RedisUnavailable
from jobs.core.job import Job
from jobs.core.keys import Key
from jobs.core.outcomes import Dead, Done, Outcome
from jobs.middleware.scopes import key_of, owner_of, short_name

log = logging.getLogger("jobs")

OPTION = "unique_key"
_TRUSTED_SECONDS = 3600  # A job can vanish unseen, as when its queue is deleted, so no mark lasts for ever.
# A job with one of these does more than its own work, so no other can stand in for it.
_AWAITED = ("pipe_target", "on_success", "on_failure", "on_retry_exhausted", "on_dead")

_NOTE = """
local waiting = redis.call('HGET', KEYS[1], 'waiting')
if waiting and not redis.call('ZSCORE', ARGV[3], waiting) then return {'waiting', waiting} end
if ARGV[4] == '1' and redis.call('HLEN', KEYS[1]) > (waiting and 1 or 0) then return {'unconfirmed'} end
if waiting then redis.call('HDEL', KEYS[1], 'waiting') end
redis.call('HSET', KEYS[1], 'sending ' .. ARGV[1], 1)
redis.call('EXPIRE', KEYS[1], ARGV[2])
return {'noted'}
"""
_CONFIRM = """
if redis.call('HDEL', KEYS[1], 'sending ' .. ARGV[1]) == 1 then
  redis.call('HSET', KEYS[1], 'waiting', ARGV[1])
  redis.call('EXPIRE', KEYS[1], ARGV[2])
end
"""
_FORGET = """
redis.call('HDEL', KEYS[1], 'sending ' .. ARGV[1])
if redis.call('HGET', KEYS[1], 'waiting') == ARGV[1] then redis.call('HDEL', KEYS[1], 'waiting') end
"""


class Unique(Middleware):
    actor_options = {"unique"}
    without_actor = True

    def __init__(self) -> None:
        self._keys: dict[str, Key] = {}

    def after_declare_actor(self, broker: dramatiq.Broker, actor: dramatiq.Actor[Any, Any]) -> None:
        if (spec := actor.options.get("unique")) is not None:
            self._keys[actor.actor_name] = key_of(spec, actor, "unique")

    def before_send(self, send: Send) -> None:
        actor, options = send.actor, send.message.options
        if actor is None or send.queue is None or (key := self._keys.get(actor.actor_name)) is None:
            return
        if send.follow_up or any(options.get(name) for name in _AWAITED):
            options.pop(OPTION, None)
        else:
            options[OPTION] = short_name(owner_of(actor), key(*send.arguments))

    def wants_send(self, send: Send) -> bool:
        return OPTION in send.message.options and not send.follow_up

    def admit_send(self, send: Send) -> bool:
        bulk = open_bulk()
        try:
            answer = self._note(send, patient=bulk is not None)
            if bulk is not None and answer[0] == "unconfirmed":  # Most likely by this very bulk.
                bulk.wait()
                answer = self._note(send, patient=False)
        except RedisUnavailable as error:
            log.debug("Sending without looking for an equal job. %s", error)
            return True
        if answer[0] == "waiting":
            send.message = dataclasses.replace(send.message, message_id=answer[1])
            return False
        send.state["unique"] = True
        return True

    def after_send(self, send: Send, error: Error | None) -> None:
        if send.state.pop("unique", False):
            with suppress(RedisUnavailable):
                self._run(_CONFIRM if send.status == "sent" else _FORGET, send)

    def after_purge(self, queue: str) -> None:
        def forget(client: Any) -> None:
            marks = client.scan_iter(self._mark(queue, "*"), count=1000)
            while some := list(islice(marks, 1000)):
                client.unlink(*some)

        try:
            self.broker.store.call(forget)
        except RedisUnavailable as error:
            log.warning("Sends equal to a purged unique= job may be dropped for an hour. %s", error)

    def unmark(self, queue: str, jobs: Iterable[Mapping[str, Any]]) -> None:
        """Before jobs with these options leave for another queue, whose workers would not remove their marks."""
        if marks := [self._mark(queue, str(options[OPTION])) for options in jobs if OPTION in options]:
            try:
                self.broker.store.call(lambda client: client.unlink(*marks))
            except RedisUnavailable as error:
                log.warning("Sends equal to a moved unique= job may be dropped for an hour. %s", error)

    def applies_to(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        return True  # What counts is whether the sender's version of the actor left a mark.

    def needs_options(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        return True

    def wants(self, job: Job) -> bool:
        return OPTION in job.options

    def admit(self, job: Job) -> Outcome | None:
        """It is asked after the limits, so a job that one of them holds back still counts as waiting."""
        if job.actor is not None:
            self._forget(job)
        return None

    def conclude(self, job: Job, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Done | Dead) and OPTION in job.options:
            self._forget(job)
        return outcome

    def _forget(self, job: Job) -> None:
        self.broker.store.run(_FORGET, [self._mark(job.queue.name, str(job.options[OPTION]))], job.id)
        del job.options[OPTION]

    def _note(self, send: Send, *, patient: bool) -> list[str]:
        answer: list[str] = self._run(_NOTE, send, self.broker.store.key("cancelled"), int(patient))
        return answer

    def _run(self, script: str, send: Send, *args: str | int) -> Any:
        mark = self._mark(send.label, send.message.options[OPTION])
        lifetime = _TRUSTED_SECONDS + int(send.delay)
        return self.broker.store.run(script, [mark], send.message.message_id, lifetime, *args)

    def _mark(self, queue: str, name: str) -> str:
        return self.broker.store.key("unique", queue, name)
