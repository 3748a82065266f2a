"""The members of a fan-out: messages or pipelines, each marked with its place."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import dramatiq
import msgspec
from dramatiq import Message

from jobs.app.broker import Broker
from jobs.core.arguments import arguments_of
from jobs.core.errors import InvalidJob
from jobs.core.fan_in import MAX_MEMBERS, OPTION, Place

Member = Message[Any] | dramatiq.pipeline


def checked(broker: Broker, members: Iterable[Member], caller: str) -> list[Member]:
    """Refuse a bad member before any is sent."""
    if not isinstance(members, Iterable):
        raise InvalidJob(f"{caller} takes a list of messages, such as [resize.message(p) for p in photos].")
    found = list(itertools.islice(members, MAX_MEMBERS + 1))
    if len(found) > MAX_MEMBERS:
        raise InvalidJob(f"{caller} takes at most {MAX_MEMBERS:,} members. Let each member do more work.")
    for index, member in enumerate(found):
        if not isinstance(member, Message | dramatiq.pipeline) or not steps(member):
            raise InvalidJob(
                f"{caller}: member {index} is {member!r:.80}. Pass actor.message(...), or a pipeline of them."
            )
        first = steps(member)[0]
        arguments_of(broker.actor_named(first.actor_name), first)
    return found


def steps(member: Member) -> list[Message[Any]]:
    return [member] if isinstance(member, Message) else member.messages


def total_delay(member: Member) -> float:
    return float(sum(step.options.get("delay") or 0 for step in steps(member)) / 1000)


def enlist(broker: Broker, member: Member, place: Place) -> None:
    """Send it. Every step of a pipeline is marked, since any of them may be the one that dies."""
    mark = msgspec.to_builtins(place)
    marked = [step.copy(options={OPTION: mark}) for step in steps(member)]
    first = marked[0] if len(marked) == 1 else dramatiq.pipeline(marked, broker=broker).messages[0]
    broker.enqueue(first, delay=first.options.get("delay"))
