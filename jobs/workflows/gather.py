"""`gather`: ask several actors at once, and take the answers that come in time."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from jobs.app.broker import Broker
from jobs.app.runtime import get_broker
from jobs.client.bulk import bulk
from jobs.client.sender import capture
from jobs.core import background
from jobs.core.conversion import Unresolved, from_wire, resolve
from jobs.core.durations import parse_duration
from jobs.core.envelope import new_id
from jobs.core.errors import InvalidJob
from jobs.core.fan_in import DeadMember, Place
from jobs.core.functions import signature_of
from jobs.redis.fan_in import FanInState
from jobs.workflows.members import Member, checked, enlist, steps

_SPARE_SECONDS = 3600  # How long a state outlives a caller that died.


class Answers(list[Any]):
    """One answer for each member, in order. `missing` has the indexes at which None stands in for one.

    `dead` says why those failed that did. The other missing ones were too late.
    """

    def __init__(self, answers: Iterable[Any], missing: list[int], dead: list[DeadMember]) -> None:
        super().__init__(answers)
        self.missing = missing
        self.dead = dead

    @property
    def complete(self) -> bool:
        return not self.missing


def gather(members: Iterable[Member], *, timeout: timedelta | str) -> Answers:
    """Send the members and wait until all have ended, or for `timeout`. Late ones still run."""
    broker, seconds = get_broker(), parse_duration(timeout, "timeout", InvalidJob).total_seconds()
    deadline = broker.clock() + seconds
    found = checked(broker, members, "gather")
    if not found:
        return Answers([], [], [])
    state = FanInState(broker.store, new_id())
    state.open(len(found), b"", seconds + _SPARE_SECONDS)
    _send_now(broker, found, state.id)
    while (left := deadline - broker.clock()) > 0 and not state.wait(min(left, 1)):
        pass
    state.close(_SPARE_SECONDS)  # So that the three readings agree.
    successes, results, dead = state.successes(len(found)), state.results(), state.dead()
    state.delete()
    answers = (_restore(broker, member, results.get(index)) for index, member in enumerate(found))
    return Answers(answers, [index for index in range(len(found)) if index not in successes], dead)


async def agather(members: Iterable[Member], *, timeout: timedelta | str) -> Answers:
    """Like `gather`, and never blocks the event loop."""
    # A thread of its own: in the loop's small pool, callers would queue up past their timeouts.
    return await asyncio.wrap_future(background.start("gather", lambda: gather(members, timeout=timeout)))


def _send_now(broker: Broker, members: list[Member], id: str) -> None:
    """Past any open transaction, whose commit would come only after the wait."""
    with capture() as sends:
        for index, member in enumerate(members):
            enlist(broker, member, Place(id, index, gather=True))
    with bulk():
        for send in sends:
            send.follow_up = False
            broker.sender.dispatch(send)


def _restore(broker: Broker, member: Member, answer: Any) -> Any:
    """Give an answer the type that its actor is annotated to return, where it fits."""
    actor = broker.actor_named(steps(member)[-1].actor_name)
    if actor is not None and answer is not None:
        with suppress(NameError, TypeError, ValueError):
            kind = resolve(signature_of(actor.fn).return_annotation, actor.fn)
            return answer if isinstance(kind, Unresolved) else from_wire(answer, kind)
    return answer
