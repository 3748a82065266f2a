"""Whether a changed job fits its actor: the imported one, or else the one that the running workers outline."""

from __future__ import annotations

from typing import Any

from dramatiq import Message

from jobs.app.broker import Broker
from jobs.core.arguments import Arguments, arguments_of
from jobs.core.errors import InvalidJob, RedisUnavailable
from jobs.core.outline import Outline, outline_of
from jobs.core.text import suggest
from jobs.redis import outlines
from jobs.redis.heartbeats import live_workers


class Fitting:
    """It refuses only what is known not to fit. Redis is asked once for each queue."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._told: dict[str, list[dict[str, Outline]]] = {}

    def arguments(self, message: Message[Any], queue: str) -> Arguments:
        """As the actor would get them, or as they are if it is not known. Raises InvalidJob."""
        if actor := self._broker.actor_named(message.actor_name):
            return arguments_of(actor, message)
        misfit = None
        for outline in self._outlines(message.actor_name, queue):  # During a deploy there are several.
            if (signature := outline.signature()) is None:
                return message.args, message.kwargs
            try:
                return signature.load(message.args, message.kwargs, {}, partial=outline.partial)
            except InvalidJob as error:
                misfit = error
        if misfit:
            raise misfit
        return message.args, message.kwargs

    def check_destination(self, actor: str, queue: str, partitions: int) -> None:
        known = {name for actors in self._workers(queue) for name in actors}
        if known and actor not in known:
            raise InvalidJob(f"No running worker of {queue} has the actor {actor!r}.{suggest(actor, known)}")
        imported = self._broker.actor_named(actor)
        found = [outline_of(imported)] if imported else self._outlines(actor, queue)
        if not partitions and any(outline.ordered for outline in found):
            raise InvalidJob(f"The jobs of {actor} are ordered, and {queue} has no partitions.")

    def _outlines(self, actor: str, queue: str) -> list[Outline]:
        return [actors[actor] for actors in self._workers(queue) if actor in actors]

    def _workers(self, queue: str) -> list[dict[str, Outline]]:
        """Nothing, unless every worker of the queue has told its actors."""
        if queue not in self._told:
            try:
                told = outlines.of_queue(self._broker.store, live_workers(self._broker.store), queue)
            except RedisUnavailable:
                told = []
            self._told[queue] = [] if None in told else [each for each in told if each is not None]
        return self._told[queue]
