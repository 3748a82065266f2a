"""`cron=` and `every=`: each worker process watches the clock, and Redis lets one of them send each tick."""

from __future__ import annotations

import dataclasses
import json
import logging
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import dramatiq

from jobs.client.actor import Actor
from jobs.client.hooks import Middleware
from jobs.client.sender import capture
from jobs.core import envelope
from jobs.core.arguments import Arguments, Signature
from jobs.core.cron import Ticks, read_ticks, ticks_of
from jobs.core.errors import ConfigError, Error, InvalidJob, RedisUnavailable
from jobs.core.functions import accepts
from jobs.core.logs import OutageLog
from jobs.redis.store import OUTAGES

if TYPE_CHECKING:
    from jobs.app.broker import Broker

log = logging.getLogger("jobs.cron")

_VISIT = 60  # Seconds between a process's visits to Redis while nothing is due.
_LEASE = 5  # Seconds after which another process sends a tick that is still unconfirmed.
_KEPT = 400 * 86400

# KEYS: the schedule's hash, its unconfirmed ticks, the index of schedules.
# A tick is claimed and noted as unconfirmed in one step, so no crash falls between the two. Later ticks
# wait for it, so an outage of the broker piles none up.
_CLAIM = """
local name, spec, fresh, fallback, expected, now, lease, kept = unpack(ARGV, 1, 8)
local stored = redis.call('HGET', KEYS[1], 'spec')
if not stored or (fresh == '1' and stored ~= spec) then
  redis.call('HSET', KEYS[1], 'spec', spec, 'cursor', fallback)
end
local mine = redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now)
if #ARGV > 8 and redis.call('ZCARD', KEYS[2]) == 0 and redis.call('HGET', KEYS[1], 'cursor') == expected then
  mine = {unpack(ARGV, 9)}
  redis.call('HSET', KEYS[1], 'cursor', mine[#mine], 'last', mine[#mine])
end
for _, tick in ipairs(mine) do
  redis.call('ZADD', KEYS[2], lease, tick)
end
redis.call('ZADD', KEYS[3], now, name)
for _, key in ipairs(KEYS) do
  redis.call('EXPIRE', key, kept)
end
return {redis.call('HGET', KEYS[1], 'cursor'), redis.call('ZCARD', KEYS[2]), mine}
"""


@dataclass
class _Watch:
    """What this process knows of one schedule."""

    actor: dramatiq.Actor[Any, Any]
    schedule: Ticks
    cursor: int | None = None  # Every tick up to here is claimed.
    started: int = 0
    visit_at: float = 0.0
    outage: OutageLog = field(default_factory=lambda: OutageLog(log, "Cron cannot send %s", "Cron is back."))

    @property
    def spec(self) -> str:
        return json.dumps([self.schedule.text, self.schedule.zone.key, self.actor.queue_name])


class Cron(Middleware):
    actor_options = {"cron", "timezone", "every", "cron_args", "cron_kwargs"}

    def __init__(self) -> None:
        self._watches: dict[str, _Watch] = {}

    def after_declare_actor(self, broker: Broker, actor: dramatiq.Actor[Any, Any]) -> None:  # type: ignore[override]
        schedule = ticks_of(actor.options, name := actor.actor_name)
        if schedule is not None:
            _check_arguments(actor)
            self._watches[name] = _Watch(actor, schedule)
            if schedule.surprise:
                log.warning("%s", schedule.surprise)
        elif any(_arguments(actor)):
            raise ConfigError(f"{name}: cron_args= and cron_kwargs= go with cron= or every=.")

    def each_second(self, draining: bool) -> None:
        if not draining:
            self.send_due()

    def send_due(self) -> None:
        """Send the ticks that have come. The first call starts any schedule that is new."""
        now = self.broker.clock()
        for name, watch in self._watches.items():
            if now >= watch.visit_at and self.broker.actors.get(name) is watch.actor:
                watch.started = watch.started or int(now)
                try:
                    self._visit(watch)
                    watch.outage.note(None)
                except RedisUnavailable as error:  # The heartbeat warns of it.
                    log.debug("Cron waits. %s", error)
                except (Error, *OUTAGES) as error:
                    watch.outage.note(f"{name} for now, and keeps trying. {error}")

    def next_tick(self) -> float | None:
        """When `send_due` next has something to send."""
        known = [each.schedule.next_after(each.cursor) for each in self._watches.values() if each.cursor]
        return min(known, default=None)

    def reset(self) -> None:
        self._watches = {name: _Watch(each.actor, each.schedule) for name, each in self._watches.items()}

    def _visit(self, watch: _Watch) -> None:
        store, name, now = self.broker.store, watch.actor.actor_name, self.broker.clock()
        keys = [
            store.key("cron", "schedule", name),
            store.key("cron", "unconfirmed", name),
            store.key("cron"),
        ]
        # A second round serves a process that had an old cursor, or none.
        for _ in range(2):
            known = watch.cursor
            due = [] if known is None else watch.schedule.due(known, now)
            details = int(known is None), known or watch.started, known or "", now, now + _LEASE, _KEPT
            cursor, unconfirmed, mine = store.run(_CLAIM, keys, name, watch.spec, *details, *due)
            watch.cursor = int(cursor)
            if mine:
                self._send(watch.actor, sorted(map(int, mine)))
                store.run("return redis.call('ZREM', KEYS[1], unpack(ARGV))", keys[1:2], *mine)
            upcoming = watch.schedule.next_after(watch.cursor)
            # While another process's tick is unconfirmed, we watch for its lease to run out.
            watch.visit_at = now if unconfirmed > len(mine) else min(upcoming, now + _VISIT)
            if upcoming > now:
                break

    def _send(self, actor: dramatiq.Actor[Any, Any], ticks: list[int]) -> None:
        """A sender that dies after its publish leaves a second copy, which the idempotency key stops."""
        broker, (args, kwargs) = self.broker, _arguments(actor)
        call = actor.message(*args, **kwargs)  # Under `capture`, their types would go unnoted.
        with capture() as sends:
            for tick in ticks:
                tick_id = uuid.uuid5(
                    uuid.NAMESPACE_URL, broker.store.key("cron", actor.actor_name, str(tick))
                )
                message = call.copy(options={"idempotency_key": f"cron:{tick}", "cron_tick": tick})
                broker.enqueue(
                    dataclasses.replace(message, message_id=str(tick_id), message_timestamp=tick * 1000)
                )
        broker.sender.store(sends)


def _arguments(actor: dramatiq.Actor[Any, Any]) -> Arguments:
    args, kwargs = actor.options.get("cron_args") or (), actor.options.get("cron_kwargs") or {}
    if not isinstance(args, list | tuple) or not isinstance(kwargs, dict) or set(map(type, kwargs)) - {str}:
        raise ConfigError(f"{actor.actor_name}: cron_args takes a list, and cron_kwargs a dict by name.")
    return tuple(args), kwargs


def _check_arguments(actor: dramatiq.Actor[Any, Any]) -> None:
    name, (args, kwargs) = actor.actor_name, _arguments(actor)
    if not accepts(actor.fn, *args, **kwargs):
        raise ConfigError(
            f"{name}: a tick's arguments do not fit the function. Each parameter needs a default, "
            "or a value in cron_args= or cron_kwargs=."
        )
    if args or kwargs:
        try:
            # Not by the actor's own signature, which would keep the annotations as they are before the module ends.
            if isinstance(actor, Actor):
                args, kwargs = Signature(name, actor.function).dump(args, kwargs, {})
            envelope.encode(dramatiq.Message(actor.queue_name, name, args, kwargs, {}))
        except InvalidJob as error:
            raise ConfigError(str(error)) from None


def schedules(broker: Broker) -> list[dict[str, Any]]:
    """The schedules of the latest workers, soonest first. Raises RedisUnavailable."""
    store = broker.store

    def read(client: Any) -> list[tuple[str, dict[str, str]]]:
        seen = dict(client.zrange(store.key("cron"), 0, -1, withscores=True))
        recently = max(seen.values(), default=0) - 5 * _VISIT
        names = [name for name, at in seen.items() if at >= recently]
        with client.pipeline(transaction=False) as pipeline:
            for name in names:
                pipeline.hgetall(store.key("cron", "schedule", name))
            return list(zip(names, pipeline.execute(), strict=True))

    found = [_describe(name, stored) for name, stored in store.call(read) if stored]
    return sorted(found, key=lambda each: (each["next_run"], each["actor"]))


def _describe(name: str, stored: dict[str, str]) -> dict[str, Any]:
    """A next run in the past is one that no worker has been there to send."""
    cron, zone, queue = json.loads(stored["spec"])
    return {
        "actor": name,
        "queue": queue,
        "cron": cron,
        "timezone": zone,
        "next_run": read_ticks(cron, zone).next_after(int(stored["cursor"])),
        "last_run": int(stored["last"]) if "last" in stored else None,
    }
